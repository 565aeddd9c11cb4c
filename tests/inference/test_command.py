"""`stagewise infer` as users run it: output, the store, MLflow and the training mode."""

import shlex

import pytest

from pipeline.store.inference import list_inferences
from pipeline.store.store import Store
from pipeline.tracking.inference import inference_record


def test_the_command_that_a_result_shows_repeats_it(cli):
    arguments = (
        "--model",
        "mixtral-8x7b",
        "--no-kv-cache",
        "--bytes-per-param",
        0.5,
        "--sp",
        2,
        "--engine",
        "a b",
    )
    first = cli("infer", *arguments, "--json").json
    assert cli(*shlex.split(first["command"])[1:], "--json").json == first


def test_the_tables_fit_the_terminal_and_the_detail_can_be_left_out(cli):
    arguments = ("infer", "--model", "deepseek-v3", "--device", "h200-sxm-141gb", "--devices", 64)
    detailed, short = cli(*arguments).out, cli(*arguments, "--no-detail").out
    assert max(map(len, detailed.splitlines())) <= 100
    assert "…" not in detailed
    assert "bound by" in detailed
    assert "bound by" not in short
    assert "Time to first token" in short


def test_a_result_is_stored_once_and_can_be_logged_again(cli):
    result = cli("infer", "--tag", "team=a", "--json").json
    cli("infer", "--tag", "team=a")
    rows = cli(
        "sql", "SELECT inference_id, total_ms, kv_cache_bytes, fits, tags FROM inferences", "--json"
    ).json
    expected = {key: result[key] for key in ("inference_id", "total_ms", "kv_cache_bytes", "fits")}
    assert rows == [{**expected, "tags": {"team": "a"}}]
    (record,) = map(inference_record, list_inferences(Store()))
    assert (record.key, record.metrics["ttft_ms"]) == (result["inference_id"], result["ttft_ms"])


def test_bad_input_stores_nothing(cli, home):
    assert "Did you mean llama2-70b" in cli("infer", "--model", "lama2-70b", code=2).err
    assert not home.exists()


def test_the_plots_are_one_page(cli, tmp_path):
    cli("infer", "--plot", tmp_path / "plots.html")
    page = (tmp_path / "plots.html").read_text()
    assert all(f'data-chart="{name}' in page for name in ("Roofline", "Memory", "Latency"))


JOB = ("--model", "llama3-8b", "--device", "h100-sxm-80gb", "--seq-len", 2048, "--tp", 2, "--zero", 1)


def test_training_mode_is_simulate(cli):
    step = cli(
        "infer", "--mode", "training", *JOB, "--batch", 4, "--dp", 4, "--pp", 2, "--sp", 2, "--json"
    ).json
    simulated = cli("simulate", *JOB, "--nodes", 2, "--global-batch", 16, "--pp", 2, "--sp", "--json").json
    for key in ("step_time_s", "peak_memory_bytes", "fits", "mfu", "tokens_per_device_s"):
        assert step[key] == pytest.approx(simulated[key], rel=1e-12)
    assert "Training step" in cli("infer", "--mode", "training", *JOB).out


@pytest.mark.parametrize(
    ("option", "value", "key"),
    [
        *(
            (f"--{name}-efficiency", 0.1, "step_time_s")
            for name in ("flops", "memory", "intra-node", "inter-node")
        ),
        ("--zero", 0, "peak_memory_bytes"),
        ("--bytes-per-param", 4, "peak_memory_bytes"),
    ],
)
def test_training_inputs_take_effect(cli, option, value, key):
    arguments = ("infer", "--mode", "training", *JOB, "--dp", 8, "--json")
    assert cli(*arguments, option, value).json[key] > cli(*arguments).json[key]


def test_a_tp_that_follows_from_sp_is_announced(cli):
    assert any(note.startswith("tp is 2,") for note in cli("infer", "--sp", 2, "--json").json["notes"])
    assert not any("tp is" in note for note in cli("infer", "--sp", 2, "--tp", 2, "--json").json["notes"])


@pytest.mark.parametrize("load", [(), ("--concurrency", 2)])
@pytest.mark.parametrize("model", ["qwen3.5-27b", "glm-5", "deepseek-v4-flash"])
def test_hybrid_and_sparse_models_are_shown_and_drawn(cli, tmp_path, model, load):
    for seq_len in (1, 9000):
        arguments = ("--model", model, "--device", "b300-sxm", "--tp", 8, "--seq-len", seq_len, *load)
        assert "It fits" in cli("infer", *arguments, "--plot", tmp_path / "plots.html").out
