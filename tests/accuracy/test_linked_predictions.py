"""A run has one prediction, linked or not, and is told why its candidate's is another."""

import json

import pytest

LLAMA_1B = {
    "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
    "num_key_value_heads": 8, "num_hidden_layers": 16, "vocab_size": 128256, "tie_word_embeddings": True,
}  # fmt: skip
DEVICE = ("--device", "h100-sxm-80gb")
PLAN = "--nodes 7 --global-batch 336 --seq-len 8192 --tp 2 --cp 1 --pp 1 --micro-batch 4 --zero 1 --overlap"


@pytest.fixture
def search(cli, tmp_path):
    config = tmp_path / "llama-1b.json"
    config.write_text(json.dumps(LLAMA_1B))
    pins = (*PLAN.split(), "--sp", "--recompute", "none")
    return lambda *more: cli("search", "--model", config, *DEVICE, *pins, *more, "--json").json


def predicted(outcome):
    [run] = outcome.json["runs"]
    return {key: value for key, value in run.items() if key.startswith("predicted")}


def test_linking_a_log_to_a_search_with_other_kernels_changes_no_prediction(cli, data, search):
    log = data / "megatron-logs" / "2026_mcore_llama1b_tp2_dp28.log"
    cli("ingest", log, *DEVICE)
    unlinked = predicted(cli("validate", "--json"))
    search("--no-fused-cross-entropy")
    cli("ingest", log, "--candidate", "last:1")
    linked = cli("validate", "--json")
    assert predicted(linked) == unlinked
    assert "fused_cross_entropy True, not False" in " ".join(linked.err.split())


def test_a_calibrated_candidate_is_explained_and_the_calibration_makes_them_agree(cli, search, tmp_path):
    time_s, runs = search()["candidates"][0]["step_time_s"], tmp_path / "runs.csv"
    header = "devices,seq_len,global_batch,micro_batch,tp,pp,zero,overlap,step_time_s"
    runs.write_text(f"{header}\n56,8192,336,4,2,1,1,1,{1.3 * time_s}\n")
    cli("ingest", runs, "--candidate", "last:1")
    assert "predicted here" not in cli("validate").err
    cli("calibrate", "--name", "ours")
    calibrated_s = search("--calibration", "ours")["candidates"][0]["step_time_s"]
    cli("ingest", runs, "--candidate", "last:1")

    told = " ".join(cli("validate", "--plot", tmp_path / "plot.html").err.split())
    for text in (told, (tmp_path / "plot.html").read_text("utf-8")):
        assert f"which predicted {calibrated_s:.4g} s" in text and "add --calibration ours" in text
    agreed = cli("validate", "--calibration", "ours", "--json")
    assert predicted(agreed)["predicted_step_time_s"] == pytest.approx(calibrated_s, rel=0.005)
    assert "predicted here" not in agreed.err
