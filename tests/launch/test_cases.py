"""Scripts and logs that were once misread or refused. The right answers are in cases/README.md."""

import pytest

from pipeline.spec.errors import OTHER_MODEL
from pipeline.workflows.script import read_script
from tests.launch.plans import CASES

GPU, NPU = ("--device", "h100-sxm-80gb"), ("--device", "910b-64gb")
GATED = 602_441_728


@pytest.fixture
def priced(cli, tmp_path):
    """`simulate --json` of a case, with one text in it replaced."""

    def run(name, device, *options, old="", new=""):
        path = CASES / name
        if old:
            assert old in path.read_text()
            (path := tmp_path / name).write_text((CASES / name).read_text().replace(old, new))
        return cli("simulate", "--script", path, *device, *options, "--json").json

    return run


def refusal(cli, name):
    return " ".join(cli("simulate", "--script", CASES / name, *GPU, code=2).err.split())


def test_gelu_tanh_gates_the_mlp(priced):
    tanh, geglu = priced("gelu_tanh.sh", NPU), priced("gelu_tanh.sh", NPU, old="gelu-tanh", new="geglu")
    assert (tanh["parameters"], tanh["step_time_s"]) == (GATED, geglu["step_time_s"])


def test_simulate_shows_the_parameters_that_it_read(cli):
    assert f"{GATED:,} parameters" in cli("simulate", "--script", CASES / "gelu_tanh.sh", *NPU).out


def test_mindspeeds_interleaved_window_is_megatrons_every_second_layer(priced):
    name, spelled = "interleaved_window.sh", "--window-size 1024,0 --window-attn-skip-freq 2"
    found, same = priced(name, NPU), priced(name, NPU, old="--interleave-sliding-window 1024", new=spelled)
    assert [layer.window for layer in read_script(CASES / name).recipe.model.stack] == [1024, None] * 4
    assert found["step_time_s"] == same["step_time_s"]
    assert any("as a mask" in note for note in found["notes"])


@pytest.mark.parametrize("name", ["linear_attention_mindspeed.sh", "linear_attention_megatron.sh"])
def test_three_layers_in_four_have_linear_attention(priced, name):
    model = read_script(CASES / name).recipe.model
    assert [layer.mixer for layer in model.stack] == [*["delta_net"] * 3, "attention"] * 2
    # In a delta net: q, k, v, the gate, two numbers a head; the convolution; A, dt and the norm; the output.
    mixer = 2048 * (2 * 2048 + 2 * 4096 + 2 * 32) + 4 * (2 * 2048 + 4096) + 2 * 32 + 128 + 4096 * 2048
    assert priced(name, GPU)["parameters"] == GATED + 6 * (mixer - 4 * 2048 * 2048)


def test_sparse_attention_has_an_indexer_and_reads_few_keys(priced):
    name = "sparse_attention.sh"
    sparse, dense = priced(name, NPU), priced(name, NPU, old="--enable-dsa-indexer")
    assert read_script(CASES / name).recipe.model.indexer.top_k == 512
    assert sparse["parameters"] > dense["parameters"]
    assert sparse["step_time_s"] != dense["step_time_s"]


def test_zero_experts_take_their_share_and_an_unknown_spec_is_named_first(cli, priced):
    name = "zero_experts.sh"
    assert priced(name, NPU)["step_time_s"] < priced(name, NPU, old="--num-zero-experts 8")["step_time_s"]
    said = cli("simulate", "--script", CASES / name, *NPU).err
    assert said.startswith(OTHER_MODEL)
    assert "my.longcat_spec" in said


def test_a_hybrid_pattern_gives_each_slot_its_kind():
    stack = read_script(CASES / "hybrid_pattern.sh").recipe.model.stack
    kinds = [layer.feed_forward if layer.mixer == "none" else layer.mixer for layer in stack]
    assert kinds == [*["mamba", "mlp"] * 3, "attention", "mlp"]


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("encoder_decoder.sh", "--decoder-num-layers gives the model an encoder and a decoder"),
        ("vision_language.sh", "--img-h gives the model a vision tower"),
        ("guard_exit.sh", "rests on $HEAD. Give --set HEAD=VALUE"),
        ("no_vocab.sh", "--vocab-size N"),
    ],
)
def test_a_refusal_names_the_cause_and_the_way_out(cli, name, named):
    assert named in refusal(cli, name)


def test_the_ways_out_work(priced):
    assert priced("guard_exit.sh", GPU, "--set", "HEAD=node1")["parameters"] == GATED
    assert priced("no_vocab.sh", GPU, "--vocab-size", 32000)["parameters"] == GATED
    beside = priced("vision_language.sh", GPU, "--model", "llama3.2-1b")
    assert beside["seq_len"] == 4096
    assert "--freeze-LM" in beside["notes"][0]


def test_a_scripts_own_noop_layers_launch(priced):
    found = priced("noop_false_warning.sh", NPU)
    assert found["launchable"]
    assert not [note for note in found["notes"] if "would not launch" in note]


def test_a_sourced_file_gives_the_shape(priced):
    found = priced("sourced_shape.sh", GPU)
    assert (found["tp"], found["pp"], found["parameters"]) == (2, 1, GATED)


def test_printf_sets_a_variable():
    assert read_script(CASES / "printf_v.sh").recipe.model.experts.dense_layers == (0,)


def test_swift_takes_megatrons_flags_with_underscores(priced):
    found = priced("swift_style.sh", GPU, "--model", "qwen3-8b", "--nodes", 1)
    plan = [found[key] for key in ("tp", "pp", "sp", "seq_len", "global_batch", "devices", "dtype")]
    assert plan == [2, 2, True, 4096, 16, 8, "bf16"]


@pytest.fixture
def validated(cli):
    return lambda name: cli("validate", CASES / name, *GPU, "--json").json["runs"][0]


@pytest.mark.parametrize("name", ["split_dump_line.log", "new_megatron.log"])
def test_a_cut_line_and_current_megatron_are_priced_as_the_control(validated, name):
    assert validated(name)["predicted_step_time_s"] == validated("control.log")["predicted_step_time_s"]


def test_a_log_of_linear_attention_is_not_priced_as_full_attention(validated):
    linear, control = (validated(name) for name in ("linear_attention.log", "control.log"))
    assert linear["predicted_step_time_s"] != control["predicted_step_time_s"]


def test_the_names_of_2021_are_read(cli):
    cli("ingest", CASES / "old_names.log")
    (row,) = cli("sql", "SELECT tp, micro_batch, step_time_s FROM measured_runs", "--json").json
    assert list(row.values()) == [2, 1, 0.4]


def test_a_lora_script_fits_and_keeps_its_adapters_through_a_rewrite(cli, priced, tmp_path):
    assert priced("lora.sh", NPU)["fits"]
    cli("search", "--script", CASES / "lora.sh", *NPU, "--tp", 2, "--cp", 1, "--pp", 2, "--no-overlap")
    cli("export", "last", "--script", CASES / "lora.sh", "-o", new := tmp_path / "new.sh")
    assert "--lora-r 16 --lora-alpha 32 --lora-target-modules linear_qkv linear_proj" in new.read_text()
