"""LoRA and packed documents, against torch's own counts and against jobs that must cost the same."""

from pathlib import Path

import pytest

import pipeline
from pipeline.spec.errors import InputError
from pipeline.spec.lora import adapted_matrices, adapted_projections
from tests.accuracy.tables import write_runs

JOB = {"model": "llama3-8b", "device": "h100-sxm-80gb", "seq_len": 4096, "nodes": 1, "global_batch": 32}
CASES = Path(__file__).parents[1] / "launch" / "cases"


def test_only_the_adapters_have_gradients_and_optimizer_state():
    full, tuned = (
        pipeline.simulate(**JOB, **more) for more in ({}, {"lora_rank": 8, "lora_targets": "qkv,wo"})
    )
    (before,), (after,) = full["stages"], tuned["stages"]
    adapters = 4_718_592  # torchtitan's count for these matrices and this rank
    assert (after["gradient_bytes"], after["optimizer_bytes"]) == pytest.approx(
        (4 * adapters, 12 * adapters), rel=1e-3
    )
    assert after["weight_bytes"] == before["weight_bytes"]
    assert (
        after["forward_s"] > before["forward_s"]
        and after["forward_s"] < after["backward_s"] < 0.7 * before["backward_s"]
    )


def test_the_flops_are_those_that_torch_counts_for_frozen_weights(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=512, attn_implementation="eager")
    config.save_pretrained(tmp_path)

    def counted(frozen):
        model = transformers.LlamaForCausalLM(config).requires_grad_(not frozen)
        with FlopCounterMode(display=False) as counter:
            model(inputs_embeds=torch.zeros(1, 64, 128, requires_grad=True)).logits.sum().backward()
        return counter.get_total_flops()

    def ours(**more):
        found = pipeline.simulate(
            **JOB | {"model": tmp_path, "seq_len": 64, "global_batch": 1, "devices_per_node": 1}, **more
        )
        return found["mfu"] * found["step_time_s"] * 989e12

    assert ours() - ours(lora_rank=4) == pytest.approx(counted(False) - counted(True), rel=2e-3)


def test_a_four_bit_base_is_a_quarter_of_the_layers_weights_and_slower():
    job = JOB | {"lora_rank": 16, "target": "mindspeed"}
    plain, quantised = pipeline.simulate(**job), pipeline.simulate(**job, qlora=True)
    tables, layers = 2 * 128256 * 4096, 32 * 218_112_000
    assert quantised["stages"][0]["weight_bytes"] == pytest.approx(2 * tables + 0.516 * layers, rel=1e-3)
    assert quantised["step_time_s"] > plain["step_time_s"]
    with pytest.raises(InputError, match="no 4-bit base"):
        pipeline.simulate(**JOB, lora_rank=16, qlora=True)


@pytest.mark.parametrize(
    "more", [{"lora_rank": 16, "lora_targets": ["q_proj", "v_proj"]}, {"packed_mean_len": "1k"}]
)
def test_a_stored_profile_gives_what_an_estimate_does(more):
    pipeline.estimate(model=JOB["model"], device=JOB["device"], seq_len="4k", tp=1, micro_batch=1, name="p")
    stored = pipeline.simulate(profile="p", nodes=1, global_batch=32, **more)
    assert stored["step_time_s"] == pytest.approx(pipeline.simulate(**JOB, **more)["step_time_s"], rel=0.03)
    assert (
        stored["step_time_s"] < 0.96 * pipeline.simulate(profile="p", nodes=1, global_batch=32)["step_time_s"]
    )


def test_packed_documents_cost_what_sequences_of_their_length_do():
    packed = pipeline.simulate(**JOB | {"seq_len": "16k", "packed_mean_len": "2k"})
    apart = pipeline.simulate(**JOB | {"seq_len": 2048, "global_batch": 256, "micro_batch": 8})
    assert packed["seq_len"] == 16384
    assert (packed["step_time_s"], packed["mfu"]) == pytest.approx(
        (apart["step_time_s"], apart["mfu"]), rel=0.01
    )


@pytest.mark.parametrize(("name", "device"), [("lora.sh", "910b-64gb"), ("lora_70b.sh", "h100-sxm-80gb")])
def test_published_lora_scripts_fit_and_keep_their_adapters(name, device, tmp_path):
    found = pipeline.simulate(script=CASES / name, device=device)
    assert found["fits"] and found["lora_rank"] == 16 and "another model" not in " ".join(found["notes"])
    pipeline.plan(script=CASES / name, device=device, cp=1, micro_batch=1, vpp=1, keep=3, track="none")
    pipeline.export("last", script=CASES / name, output=tmp_path / "new.sh")
    assert (
        "--lora-r 16 --lora-alpha 32 --lora-target-modules linear_qkv linear_proj"
        in (tmp_path / "new.sh").read_text()
    )


def test_a_row_has_the_price_of_the_options(tmp_path):
    row = {"devices": 8, "global_batch": 32, "lora_rank": 16, "packed_mean_len": 512, "step_time_s": 1}
    (run,) = pipeline.validate(write_runs(tmp_path / "runs.csv", [row]))["runs"]
    wanted = pipeline.simulate(**JOB, zero=1, lora_rank=16, packed_mean_len=512)
    assert run["predicted_step_time_s"] == pytest.approx(wanted["step_time_s"])


def test_targets_are_read_in_any_frameworks_names():
    assert adapted_projections("QKV") == ("q_proj", "k_proj", "v_proj")
    assert adapted_matrices("v_proj, w2") == ("linear_qkv", "linear_fc2")
    with pytest.raises(InputError, match="Did you mean q_proj"):
        adapted_projections("q_porj")
    with pytest.raises(InputError, match="needs --lora-rank"):
        pipeline.simulate(**JOB, lora_targets="qkv")


@pytest.mark.parametrize("target", ["megatron", "deepspeed"])
def test_zero_3_shards_experts_that_have_no_adapters(target):
    job = JOB | {"model": "gpt-oss-20b", "zero": 3, "target": target}
    full, tuned = (pipeline.simulate(**job, **more) for more in ({}, {"lora_rank": 8, "lora_targets": "qkv"}))
    assert tuned["stages"][0]["weight_bytes"] == full["stages"][0]["weight_bytes"] < 6 * 2**30


def test_an_export_says_that_packing_is_left_to_the_data_loader():
    pipeline.plan(**JOB, packed_mean_len=500, tp=2, pp=1, cp=1, zero=1, micro_batch=1, track="none")
    assert any("packed documents" in note for note in pipeline.export("last")["notes"])


def test_small_adapters_do_not_slow_the_gathering_of_frozen_weights():
    job = JOB | {"model": "llama3-70b", "nodes": 4, "zero": 3}
    small, large = (pipeline.simulate(**job, lora_rank=rank, lora_targets="q_proj") for rank in (1, 256))
    assert small["step_time_s"] <= large["step_time_s"]
