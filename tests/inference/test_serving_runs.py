"""Measured runs of continuous batching: reading them, the accuracy on them, and calibration."""

import csv
import json
import random
import shutil

import numpy as np
import pytest

import pipeline
from pipeline.accuracy.inference_engines import preset_constants
from pipeline.accuracy.serving_fit import ServingRuns
from pipeline.analytic.serving import estimate_serving
from pipeline.ingest.inference_runs import read_inference_runs
from pipeline.spec.serving import ServingConstants
from pipeline.store.store import Store
from pipeline.workflows.inference.runs import price_runs, serving_observations

RUN = {
    "engine": "SGLang", "model": "llama3-8b", "device": "h100-sxm-80gb", "devices": 2, "tp": 2,
    "weight_dtype": "fp8", "kv_dtype": "", "input_len": 900, "output_len": 300, "concurrency": 16,
    "batch": "", "ttft_ms": "", "tpot_ms": "", "total_ms": "", "output_tokens_per_s": "",
}  # fmt: skip
PREDICTED = ("ttft_ms", "tpot_ms", "output_tokens_per_s")


def write_runs(path, changes, encoding="utf-8", delimiter=","):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, RUN, delimiter=delimiter)
        writer.writeheader()
        writer.writerows({**RUN, **change} for change in changes)
    return path


def predictions(document):
    return [[run[f"predicted_{key}"] for key in PREDICTED] for run in document["runs"]]


@pytest.fixture(scope="module")
def public(data, tmp_path_factory):
    runs, notices = read_inference_runs(data / "serving" / "runs.csv")
    priced, notes = price_runs(Store(tmp_path_factory.mktemp("home")), runs)
    observed = serving_observations(priced)
    assert (len(observed), notices) == (len(runs), []), "every public run must be priced"
    assert not [note for note in notes if "too large" in note], "every public run must fit"
    return ServingRuns(observed)


def test_the_error_with_whole_models_left_out_meets_its_targets(public):
    tpot, ttft, throughput = np.nanmedian(np.abs(public.left_out_errors(public.models, {})[0]), axis=1)
    assert tpot <= 0.10
    assert ttft <= 0.30
    assert throughput <= 0.12


def test_the_presets_are_what_the_experiment_fits(public):
    everything = np.arange(len(public.models))
    shipped, again = (
        public.errors(everything, each)
        for each in (preset_constants(ServingConstants), public.fit(everything, {}))
    )
    assert np.nanmax(np.abs(np.log((1 + shipped) / (1 + again)))) < 0.03


def test_a_model_left_out_has_no_say_in_its_own_prediction(public):
    observed = public.observations[::25]
    inside = np.array([run.service.deployment.model.name.startswith("gpt") for run in observed])
    doubled = [
        run._replace(tpot_s=run.tpot_s and run.tpot_s * (1 + own))
        for run, own in zip(observed, inside, strict=True)
    ]
    before, after = (
        ServingRuns(runs).left_out_errors(inside, {})[0][0, inside] + 1 for runs in (observed, doubled)
    )
    assert after == pytest.approx(before / 2, nan_ok=True)


def test_validate_and_infer_agree_and_no_measurement_is_read(cli, tmp_path):
    rows = [{}, {"tpot_ms": 9, "ttft_ms": 80}, {"concurrency": ""}, {"devices": 6, "concurrency": 48}]
    online, measured, offline, tripled = predictions(
        pipeline.validate(write_runs(tmp_path / "runs.csv", rows))
    )
    options = {key: RUN[key] for key in ("engine", "model", "device", "tp", "weight_dtype")}
    for concurrency, predicted in ((16, online), ("max", offline)):
        result = pipeline.infer(**options, seq_len=900, generate_len=300, concurrency=concurrency)
        assert predicted == [result[key] for key in PREDICTED]
    assert measured == online
    assert tripled == pytest.approx([*online[:2], 3 * online[2]])


def test_one_file_holds_both_kinds_and_names_what_it_cannot_price(cli, tmp_path):
    rows = [
        {"tpot_ms": 5, "ttft_ms": 90},
        {"concurrency": "", "batch": 4, "total_ms": 2000},
        {"concurrency": "", "output_tokens_per_s": 30000},
        *({"model": "ours"}, {"devices": 3}, {"weight_dtype": "fp6"}),
    ]
    path = write_runs(tmp_path / "runs.csv", rows)
    document = cli("validate", path, "--json", "--plot", tmp_path / "plot.html").json
    assert [document["summary"][key]["runs"] for key in ("time", "tpot", "ttft", "throughput")] == [
        1,
        1,
        1,
        1,
    ]
    for run, cause in zip(document["runs"][3:], ("no folder beside", "no multiple", "fp6"), strict=True):
        assert cause in run["reason"]
    assert max(map(len, cli("validate", path).out.splitlines())) <= 100
    assert "line 2, column batch" in cli("validate", write_runs(path, [{"batch": 4}]), code=2).err


def test_a_spreadsheets_file_reads_like_the_clean_one(tmp_path):
    clean = read_inference_runs(write_runs(tmp_path / "clean.csv", [{"tpot_ms": "8.25", "input_len": 899.6}]))
    saved = write_runs(tmp_path / "saved.csv", [{"tpot_ms": "8,25", "weight_dtype": " FP8"}], "utf-16", ";")
    assert read_inference_runs(saved) == clean


def test_stored_runs_keep_the_model_of_the_folder_beside_them(cli, tmp_path):
    (tmp_path / "ours").mkdir()
    shape = {
        "num_hidden_layers": 8,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "intermediate_size": 8192,
    }
    quantization = {"quant_method": "fp8", "ignored_layers": ["self_attn"]}
    config = {"model_type": "llama", "vocab_size": 999, **shape, "quantization_config": quantization}
    (tmp_path / "ours" / "config.json").write_text(json.dumps(config))
    path = write_runs(
        tmp_path / "runs.csv", [{"model": "ours", "concurrency": "", "output_tokens_per_s": 5e4}]
    )
    from_file = cli("validate", path, "--json").json
    for _ in range(2):
        cli("ingest", path)
    shutil.rmtree(tmp_path / "ours")
    assert cli("validate", "--json").json["runs"] == from_file["runs"]
    stored = cli("sql", "SELECT batching, output_tokens_per_s FROM inference_runs", "--json").json
    assert stored == [{"batching": "continuous", "output_tokens_per_s": 5e4}]


def test_calibration_recovers_an_engine_from_noisy_runs(cli, tmp_path):
    truth = preset_constants(ServingConstants)["sglang"]._replace(
        memory_efficiency=0.45, flops_efficiency=0.6
    )
    chance = random.Random(1)
    sizes = {"concurrency": (1, 8, 64), "input_len": (200, 6000), "output_len": (100, 900)}
    rows = [
        {"model": "llama3-70b", **{key: chance.choice(each) for key, each in sizes.items()}}
        for _ in range(30)
    ]
    path = write_runs(tmp_path / "runs.csv", rows)
    true = [
        estimate_serving(each.estimate.service, truth)
        for each in price_runs(Store(), read_inference_runs(path)[0])[0]
    ]
    noisy = [
        {**row, "tpot_ms": each.tpot_s * chance.gauss(1e3, 20)} for row, each in zip(rows, true, strict=True)
    ]
    fitted = cli(
        "calibrate", write_runs(tmp_path / "measured.csv", noisy[:20]), "--name", "lab", "--json"
    ).json
    assert fitted["left_out_error"] < 0.05 < 0.2 < fitted["error_before"]
    again = predictions(cli("validate", path, "--calibration", "lab", "--json").json)
    assert [each[1] / 1e3 for each in again[20:]] == pytest.approx(
        [each.tpot_s for each in true[20:]], rel=0.08
    )
    arguments = ("infer", "--engine", "sglang", "--calibration", "lab", "--json")
    assert cli(*arguments, "--concurrency", 4).json["calibration"] == "lab"
    assert "no static-batch runs" in " ".join(cli(*arguments).json["notes"])
