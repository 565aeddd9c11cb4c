"""`calibrate`, on runs whose times are the predictions of a cluster that is known to differ."""

import pytest

from pipeline.planning.constants import shipped_constants
from tests.accuracy.tables import write_runs

LAYOUTS = [
    {"tp": tp, "pp": pp, "sp": 1, "global_batch": batch}
    for batch in (64, 16, 256)
    for tp, pp in ((2, 1), (4, 2), (8, 1), (2, 4))
]


@pytest.fixture
def predict(cli, tmp_path):
    def run(rows, *options, key="predicted_step_time_s"):
        document = cli("validate", write_runs(tmp_path / "all.csv", rows), "--json", *options).json
        return [one[key] for one in document["runs"]]

    return run


@pytest.fixture
def calibrate(cli, tmp_path):
    def run(times, *options, column="step_time_s"):
        rows = [{"step_time_s": 1} | row | {column: time} for row, time in zip(LAYOUTS, times, strict=False)]
        path = write_runs(tmp_path / "ours.csv", rows)
        return cli("calibrate", path, "--name", "ours", "--json", *options).json

    return run


@pytest.mark.parametrize("factor", [0.8, 1.3, 2.5])
def test_three_runs_help(predict, calibrate, factor):
    truth = [factor * time for time in predict(LAYOUTS)]
    document = calibrate(truth[:3])
    assert predict(LAYOUTS, "--calibration", "ours") == pytest.approx(truth, rel=0.04)
    assert document["error_before"] == pytest.approx(abs(1 / factor - 1))
    assert 0 < document["leave_one_out_error"] < 0.05


@pytest.mark.parametrize(("runs", "stray"), [(3, 5), (4, 0.2), (4, 1.5), (8, 100)])
def test_one_outlier_does_no_harm(predict, calibrate, runs, stray):
    truth = [1.2 * time for time in predict(LAYOUTS)]
    document = calibrate([truth[0] * stray, *truth[1:runs]])
    assert predict(LAYOUTS, "--calibration", "ours") == pytest.approx(truth, rel=0.04)
    assert document["outliers"] == ["ours.csv:2"]


def test_runs_that_agree_with_the_defaults_change_nothing(predict, calibrate):
    calibrate(predict(LAYOUTS))
    assert predict(LAYOUTS, "--calibration", "ours") == pytest.approx(predict(LAYOUTS), rel=1e-6)


def test_one_run_is_pulled_toward_the_defaults(predict, calibrate):
    before = predict(LAYOUTS)[0]
    assert calibrate([1.1 * before])["leave_one_out_error"] is None
    assert 1.03 < predict(LAYOUTS, "--calibration", "ours")[0] / before < 1.095


def test_a_slow_network_is_put_down_to_the_network(predict, calibrate):
    truth = predict([row | {"inter_node_gbit_per_node": 800} for row in LAYOUTS])
    by = calibrate(truth[:8])["corrections"]
    assert by["sync"] > 1.5
    assert by["compute"] == pytest.approx(1, abs=0.05)
    assert predict(LAYOUTS, "--calibration", "ours") == pytest.approx(truth, rel=0.06)


def test_a_slow_attention_kernel_is_put_down_to_attention(cli, predict, tmp_path, monkeypatch):
    rows = [row | {"seq_len": length} for row in LAYOUTS[:2] for length in (4096, 8192, 16384, 65536)]
    with monkeypatch.context() as patch:
        base = shipped_constants().tables["base"]
        patch.setitem(base, "attention", base["attention"] / 2)
        truth = predict(rows)
    measured = [row | {"step_time_s": time} for row, time in zip(rows, truth, strict=True)]
    by = cli("calibrate", write_runs(tmp_path / "ours.csv", measured), "--name", "ours", "--json").json
    assert by["corrections"]["attention"] == pytest.approx(2, rel=0.15)
    # Attention has more of the backward pass than of the forward one, which a calibration does not know.
    assert by["corrections"]["compute"] == pytest.approx(1, abs=0.08)
    assert by["leave_one_out_error"] < by["error_before"] / 2


def test_memory_is_calibrated_too(predict, calibrate):
    key = "predicted_peak_memory_bytes"
    truth = predict([row | {"micro_batch": 2} for row in LAYOUTS[:4]], key=key)
    assert (
        calibrate([size / 2**30 for size in truth], column="peak_memory_gib")["corrections"]["activations"]
        > 1.3
    )


def test_search_and_simulate_apply_it_and_warn_on_another_cluster(cli, predict, calibrate):
    calibrate([1.3 * time for time in predict(LAYOUTS)], "--cluster", "east")
    job = "--model llama3-8b --device h100-sxm-80gb --nodes 2 --global-batch 64 --seq-len 4096 --zero 1"
    plan = f"{job} --tp 2 --sp --pp 1 --cp 1 --micro-batch 1 --recompute none --no-overlap --json".split()
    simulated = cli("simulate", *plan, "--calibration", "ours", "--cluster", "west")
    searched = cli("search", *plan, "--calibration", "ours", "--cluster", "east")
    expected = pytest.approx(predict(LAYOUTS, "--calibration", "ours")[0], rel=1e-9)
    assert simulated.json["step_time_s"] == expected
    assert searched.json["candidates"][0]["step_time_s"] == expected
    assert "fitted on the cluster east" in simulated.err + simulated.out
    assert "fitted on" not in searched.err + searched.out


def test_bad_requests_are_refused(cli, tmp_path):
    untimed = write_runs(tmp_path / "untimed.csv", [{}])
    assert "step_time_s" in cli("calibrate", untimed, "--name", "x", code=2).err
    assert "No calibration" in cli("validate", untimed, "--calibration", "x", code=2).err


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_times_in_another_unit_are_refused(cli, predict, tmp_path, factor):
    rows = [row | {"step_time_s": factor * time} for row, time in zip(LAYOUTS, predict(LAYOUTS), strict=True)]
    path = write_runs(tmp_path / "ours.csv", rows)
    assert "in the unit" in cli("calibrate", path, "--name", "x", code=2).err
    assert "No calibration" in cli("validate", path, "--calibration", "x", code=2).err
