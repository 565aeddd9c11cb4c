"""`validate`: the same numbers as `simulate`, from the setup alone, scored as the docs say."""

import pytest

from pipeline.spec.units import GIB
from tests.accuracy.logs import dump, memory, steps
from tests.accuracy.tables import write_runs

JOB = ("--device", "h100-sxm-80gb", "--nodes", 2, "--global-batch", 64, "--seq-len", 4096, "--zero", 1)


@pytest.fixture
def validate(cli, tmp_path):
    def run(rows, *options):
        return cli("validate", write_runs(tmp_path / "runs.csv", rows), "--json", *options).json

    return run


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({}, ""),
        ({"tp": 2, "sp": 1, "pp": 2, "vpp": 2, "overlap": 1}, "--tp 2 --sp --pp 2 --vpp 2 --overlap"),
        (
            {"pp": 4, "layers_per_stage": "8,9,9,6", "recompute": "3,2,1,0"},
            "--layers-per-stage 8,9,9,6 --recompute 3,2,1,0",
        ),
        ({"pp": 2, "vpp": 2, "recompute": "4,2"}, "--pp 2 --vpp 2 --recompute 4,2"),
        ({"tp": 4, "cp": 2, "recompute": "selective"}, "--tp 4 --cp 2 --recompute selective"),
        ({"zero": 3, "recompute": "full", "micro_batch": 2}, "--zero 3 --recompute full --micro-batch 2"),
    ],
)
def test_a_run_is_priced_as_simulate_prices_it(cli, validate, row, options):
    simulated = cli("simulate", "--model", "llama3-8b", *JOB, *options.split(), "--json").json
    (run,) = validate([row])["runs"]
    assert run["predicted_step_time_s"] == pytest.approx(simulated["step_time_s"], rel=1e-9)
    assert (run["predicted_peak_memory_bytes"], run["fits"]) == (
        simulated["peak_memory_bytes"],
        simulated["fits"],
    )


def test_a_run_from_a_profile_is_priced_as_simulate_prices_it(cli, data):
    folder, profile = data / "native" / "opt350m-gh200", ("--profile", "opt350m-gh200", "--json")
    cli("ingest", folder)
    run = cli("validate", folder / "runs.csv", *profile).json["runs"][7]
    plan = "--nodes 8 --global-batch 512 --tp 4 --micro-batch 8 --layers-per-stage 4,7,7,6"
    simulated = cli("simulate", *profile, *plan.split()).json
    assert run["predicted_step_time_s"] == pytest.approx(simulated["step_time_s"], rel=1e-9)


def test_a_prediction_reads_no_measurement_and_no_label(validate):
    told = {"source": "nanotron", "sweep": "x", "note": "3.1 s", "model": "gpt3-175b", "status": "oom"}
    measured = {"step_time_s": 3.1, "peak_memory_gib": 12, "memory_kind": "nvidia-smi"}
    keys = ("predicted_step_time_s", "predicted_peak_memory_bytes", "fits")
    bare, full = ([run[key] for key in keys] for run in validate([{}, told | measured])["runs"])
    assert bare == full
    assert bare[0] > 0


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"device": "tpu-v5"}, "Unknown device"),
        ({"device": None}, "--device"),
        ({"seq_len": None}, "seq_len"),
        ({"hidden": None}, "shape"),
        ({"tp": 3}, "16 devices"),
        ({"dp": 4}, "16 devices"),
        ({"micro_batch": 3}, "does not divide"),
        ({"pp": 2, "layers_per_stage": "10,10"}, "32 layers"),
        ({"dtype": "fp8"}, "fp8"),
        ({"devices": 2**21, "global_batch": 2**21}, "limit"),
    ],
)
def test_a_row_that_cannot_be_priced_keeps_its_place_and_says_why(validate, row, reason):
    bad, good = validate([row, {}])["runs"]
    assert (bad["predicted_step_time_s"], bad["predicted_peak_memory_bytes"], bad["fits"]) == (None,) * 3
    assert reason in bad["reason"]
    assert good["predicted_step_time_s"] > 0


def test_a_preset_stands_in_for_widths_that_are_not_stated(validate):
    widths = ("layers", "hidden", "ffn_hidden", "gated_mlp", "heads", "kv_heads", "vocab", "tied_embeddings")
    stated, named = validate([{}, dict.fromkeys(widths) | {"model": "llama3-8b"}])["runs"]
    assert named["predicted_step_time_s"] == stated["predicted_step_time_s"]


def test_errors_regret_and_verdicts_are_what_the_measurements_imply(validate):
    layouts = [
        {"tp": tp, "pp": pp, "sp": 1, "sweep": "s"} for tp, pp in ((2, 1), (4, 1), (8, 1), (2, 2), (4, 2))
    ]
    times = [run["predicted_step_time_s"] for run in validate(layouts)["runs"]]
    pick, runner_up = sorted(times)[:2]
    measured = [runner_up * 1.25 if time == pick else time for time in times]
    rows = [row | {"step_time_s": time} for row, time in zip(layouts, measured, strict=True)]
    rows += [{"tp": 8, "status": "oom"}, {"zero": 0, "status": "ok"}, {"zero": 0, "status": "oom"}]
    score = validate(rows)["summary"]["by_source"]["runs"]
    assert score["regret"] == pytest.approx(0.25)
    assert score["time"]["median"] == pytest.approx(0, abs=1e-12)
    assert score["time"]["p90"] == pytest.approx(0.6 * (1 - pick / runner_up / 1.25))
    assert (score["verdicts"], score["wrong_fits"], score["wrong_does_not_fit"]) == (8, 1, 1)


def test_memory_is_compared_with_the_counter_that_was_read(validate):
    kinds = ("allocated", "reserved", "nvidia-smi")
    runs = validate([{"tp": 2, "peak_memory_gib": 50, "memory_kind": kind} for kind in kinds])["runs"]
    allocated, reserved, smi = (run["predicted_counter_bytes"] for run in runs)
    assert runs[2]["predicted_peak_memory_bytes"] == allocated < reserved < smi
    assert runs[2]["memory_error"] == pytest.approx(smi / (50 * GIB) - 1)


def test_what_was_assumed_is_said(cli, tmp_path):
    err = " ".join(cli("validate", write_runs(tmp_path / "runs.csv", [{"vocab": None}])).err.split())
    assert "vocab = 128256 (1 run)" in err
    assert "inter_node_gbit_per_node = 3200" in err
    assert "kv_heads" not in err


def test_a_stated_network_is_used(validate):
    slow, fast = validate([{"inter_node_gbit_per_node": 100}, {"inter_node_gbit_per_node": 3200}])["runs"]
    # Each node's share of 8 billion gradients and weights must cross 12.5 GB/s.
    assert slow["predicted_step_time_s"] - fast["predicted_step_time_s"] > 8e9 * 6 / 12.5e9 / 2


def test_an_unknown_framework_is_slower_than_megatron_and_has_a_wider_range(validate):
    known, unknown = validate([{"framework": name} for name in ("megatron-core", "our-own")])["runs"]
    assert 1 < unknown["predicted_step_time_s"] / known["predicted_step_time_s"] < 1.5
    assert (
        unknown["predicted_high_s"] / unknown["predicted_low_s"]
        > known["predicted_high_s"] / known["predicted_low_s"]
    )


def test_stored_runs_and_logs_are_validated_too(cli, tmp_path):
    log = tmp_path / "job.log"
    log.write_text(dump() + steps([9000, 8000, 2500]) + memory(50_000))
    assert "No measured runs" in cli("validate", code=2).err
    direct = cli("validate", log, "--device", "h100-sxm-80gb", "--json").json["runs"][0]
    cli("ingest", log, "--device", "h100-sxm-80gb")
    stored = cli("validate", "--json").json["runs"][0]
    assert stored["predicted_step_time_s"] == direct["predicted_step_time_s"]
    assert stored["time_error"] == pytest.approx(stored["predicted_step_time_s"] / 2.5 - 1)


def test_the_plot_holds_each_run_and_keeps_text_as_text(validate, tmp_path):
    plot = tmp_path / "plot.html"
    validate([{"source": "<script>alert(1)</script>", "step_time_s": 2.71828}], "--plot", plot)
    page = plot.read_text()
    assert '"x":[2.71828]' in page
    assert "<script>alert(1)" not in page
