"""Measured inference runs: reading them, the model's accuracy on them, and calibration."""

import csv
import random

import numpy as np
import pytest

from pipeline.accuracy.inference_engines import choose_engine, engine_key, engine_presets
from pipeline.accuracy.inference_fit import fit_engines, left_out_errors, row_folds
from pipeline.analytic.inference import estimate_inference
from pipeline.ingest.inference_runs import read_inference_runs
from pipeline.store.store import Store
from pipeline.workflows.inference.runs import observations, price_runs

RUN = {
    "source": "ours", "engine": "vLLM", "device": "a100-sxm-80gb", "tp": 1, "pp": 1, "model": "mine",
    "layers": 32, "hidden": 4096, "ffn_hidden": 14336, "gated_mlp": 1, "heads": 32, "kv_heads": 8,
    "vocab": 128256, "dtype": "fp16", "batch": 4, "input_len": 200, "output_len": 50,
    "ttft_ms": "", "tpot_ms": "", "total_ms": "", "note": "",
}  # fmt: skip


def write_runs(path, changes, encoding="utf-8", delimiter=","):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, RUN, delimiter=delimiter)
        writer.writeheader()
        writer.writerows({**RUN, **change} for change in changes)
    return path


def predictions(cli, path, *arguments):
    return [run["predicted_total_ms"] for run in cli("validate", path, *arguments, "--json").json["runs"]]


@pytest.fixture(scope="module")
def public(data, tmp_path_factory):
    runs, _ = read_inference_runs(data / "runs" / "inference.csv")
    priced, _ = price_runs(Store(tmp_path_factory.mktemp("home")), runs)
    observed = observations(priced)
    assert len(observed) == len(runs), "every public run must be priced"
    return priced, observed


# The median and the 90th percentile, with the engine and without: a little above docs/inference.md.
@pytest.mark.parametrize(
    ("left_out", "most"),
    [
        ("rows", [0.042, 0.135, 0.082, 0.22]),
        ("model", [0.057, 0.22, 0.099, 0.23]),
        ("source", [0.14, 0.335, 0.167, 0.34]),
    ],
)
def test_the_error_on_runs_left_out_gets_no_worse(public, left_out, most):
    priced, observed = public
    groups = {
        "rows": row_folds(len(priced)),
        "model": [each.run.setup.model for each in priced],
        "source": [each.run.source for each in priced],
    }
    errors = np.percentile(np.abs(left_out_errors(observed, groups[left_out])), (50, 90), axis=1).T.ravel()
    assert (errors <= most).all(), errors


def test_the_presets_are_what_the_experiment_fits(public):
    """Case by case, since errors cancel in a median."""
    priced, observed = public
    refitted = fit_engines(observed)
    assert set(refitted) == set(engine_presets())
    for each in priced:
        again = estimate_inference(each.estimate.deployment, refitted[each.engine])
        assert again.total_s == pytest.approx(each.estimate.total_s, rel=0.02), each.run


def test_a_run_left_out_has_no_say_in_its_own_prediction(public):
    observed = public[1][::9]
    groups = row_folds(len(observed))
    doubled = [
        run._replace(total_s=2 * run.total_s, ttft_s=None) if group == 0 else run
        for run, group in zip(observed, groups, strict=True)
    ]
    before, after = (
        left_out_errors(runs, groups).engine_known[np.equal(groups, 0)] + 1 for runs in (observed, doubled)
    )
    assert after == pytest.approx(before / 2)


def test_a_prediction_reads_only_the_setup(cli, tmp_path):
    rows = [
        {},
        {"total_ms": 5, "ttft_ms": 1, "tpot_ms": 2},
        {"source": "x", "note": "total 9 ms", "model": "y"},
    ]
    first, *others = predictions(cli, write_runs(tmp_path / "runs.csv", rows))
    assert others == [first, first]


def test_validate_and_infer_agree(cli, tmp_path):
    shapeless = dict.fromkeys(
        ("layers", "hidden", "ffn_hidden", "gated_mlp", "heads", "kv_heads", "vocab"), ""
    )
    path = write_runs(tmp_path / "runs.csv", [{}, {**shapeless, "model": "llama3-8b"}])
    arguments = ("--model", "llama3-8b", "--engine", "vllm", "--tp", 1, "--batch", 4, "--input-len", 200)
    total_ms = cli("infer", *arguments, "--output-len", 50, "--json").json["total_ms"]
    assert predictions(cli, path) == pytest.approx([total_ms, total_ms])


def test_a_row_that_cannot_be_priced_has_a_reason(cli, tmp_path):
    rows = [
        {"device": "tpu-v9"},
        {"tp": 7},
        {"hidden": ""},
        {"dtype": "fp3"},
        {"engine": "SGLang", "total_ms": 700},
    ]
    document = cli("validate", write_runs(tmp_path / "runs.csv", rows), "--json").json
    *refused, priced = document["runs"]
    for run, cause in zip(refused, ("tpu-v9", "tp 7", "hidden", "fp3"), strict=True):
        assert run["predicted_total_ms"] is None
        assert cause in run["reason"]
    assert priced["constants_of"] == "generic"
    assert document["summary"]["time"]["median"] == pytest.approx(abs(priced["predicted_total_ms"] / 700 - 1))
    assert "'SGLang'" in document["notes"][0]
    assert "not priced: tp 7" in cli("validate", tmp_path / "runs.csv").err


def test_a_spreadsheets_file_reads_like_the_clean_one(tmp_path):
    clean = read_inference_runs(write_runs(tmp_path / "clean.csv", [{"total_ms": "812.5"}]))
    saved = write_runs(tmp_path / "saved.csv", [{"total_ms": "812,5", "dtype": "FP16"}], "utf-16", ";")
    assert read_inference_runs(saved) == clean


@pytest.mark.parametrize("change", [{"batch": -1}, {"total_ms": 0}, {"total_ms": "fast"}])
def test_a_bad_cell_is_named(cli, tmp_path, change):
    error = cli("validate", write_runs(tmp_path / "runs.csv", [{}, change]), code=2).err
    assert f"line 3, column {next(iter(change))}" in error


@pytest.mark.parametrize(
    ("name", "key", "used"),
    [
        ("vLLM", "vllm", "vllm"),
        ("vllm 0.6.3", "vllm@0.6.3", "vllm"),
        ("TRT-LLM v0.5.0", "tensorrt-llm@0.5", "tensorrt-llm@0.5"),
        ("tensorrt_llm@0.6.1", "tensorrt-llm@0.6.1", "tensorrt-llm@0.6.1"),
        ("Faster Transformer", "fastertransformer", "fastertransformer"),
        ("llama.cpp", "llamacpp", "generic"),
        (None, "generic", "generic"),
    ],
)
def test_an_engine_falls_back_to_its_family_and_then_to_all(name, key, used):
    choice = choose_engine(name)
    assert (engine_key(name), choice.fit.engine, choice.is_exact) == (key, used, key == used)


def test_calibration_recovers_an_engine_from_noisy_runs(cli, tmp_path):
    truth = engine_presets()["generic"].constants._replace(memory_efficiency=0.5, flops_efficiency=0.45)
    chance = random.Random(1)
    sizes = {"tp": (1, 2, 4), "batch": (1, 8, 64), "input_len": (64, 1500), "output_len": (8, 300)}
    rows = [
        {"engine": "ours", **{key: chance.choice(values) for key, values in sizes.items()}} for _ in range(40)
    ]
    path = write_runs(tmp_path / "runs.csv", rows)
    priced, _ = price_runs(Store(), read_inference_runs(path)[0])
    true_ms = [estimate_inference(each.estimate.deployment, truth).total_s * 1e3 for each in priced]
    noisy = [{**row, "total_ms": ms * chance.gauss(1, 0.02)} for row, ms in zip(rows, true_ms, strict=True)]

    cli("ingest", write_runs(tmp_path / "measured.csv", noisy[:25]))
    cli("ingest", tmp_path / "measured.csv")
    fitted = cli("calibrate", "--name", "lab", "--json").json
    assert fitted["runs"] == 25
    assert fitted["left_out_error"] < 0.04 < 0.2 < fitted["error_before"]
    assert predictions(cli, path, "--calibration", "lab")[25:] == pytest.approx(true_ms[25:], rel=0.06)
    result = cli("infer", "--engine", "ours", "--calibration", "lab", "--json").json
    assert result["constants"]["memory_efficiency"] == pytest.approx(0.5, rel=0.1)
    stored = cli(
        "sql", "SELECT name, engine, runs FROM inference_calibrations ORDER BY engine", "--json"
    ).json
    assert stored == [{"name": "lab", "engine": engine, "runs": 25} for engine in ("generic", "ours")]
    assert "Did you mean lab" in cli("infer", "--calibration", "lob", code=2).err


def test_calibration_needs_a_measurement(cli, tmp_path):
    assert "total_ms" in cli("calibrate", write_runs(tmp_path / "a.csv", [{}]), "--name", "x", code=2).err
    assert (
        "one run" in cli("calibrate", write_runs(tmp_path / "b.csv", [{"total_ms": 900}]), "--name", "x").err
    )


@pytest.mark.parametrize("command", [("validate",), ("calibrate", "--name", "lab"), ("ingest",)])
def test_a_misspelt_column_gets_a_notice(cli, tmp_path, command):
    path = write_runs(tmp_path / "runs.csv", [{"total_ms": 800}])
    assert "is not used" not in cli(*command, path).err
    path.write_text(path.read_text().replace("kv_heads", "kv_head"))
    assert "kv_head is not used. Did you mean kv_heads" in " ".join(cli(*command, path).err.split())
