"""A calibration corrects certain constants. Over others it is fitted again, or it warns."""

import duckdb
import pytest

from pipeline.planning import constants
from tests.accuracy.tables import write_runs

JOB = "--model llama3-8b --device h100-sxm-80gb --seq-len 4096 --nodes 2 --global-batch 64 --zero 1 --json"


def simulated(cli, tp, *more):
    return cli("simulate", *JOB.split(), "--tp", tp, *more).json


def calibrate(cli, tmp_path, framework, slower):
    times_s = {tp: slower * simulated(cli, tp)["step_time_s"] for tp in (1, 2, 4)}
    rows = [
        {"framework": framework, "flash_attention": 1, "tp": tp, "step_time_s": time_s}
        for tp, time_s in times_s.items()
    ]
    cli("calibrate", write_runs(tmp_path / "runs.csv", rows), "--name", "ours")
    return times_s[2]


def test_exact_runs_of_another_framework_leave_the_prediction_alone(cli, tmp_path):
    measured_s = calibrate(cli, tmp_path, "megatron-legacy", slower=1)
    after = simulated(cli, 2, "--calibration", "ours")
    assert after["step_time_s"] == pytest.approx(measured_s, rel=0.005)
    assert "on the framework megatron-legacy, but this is megatron-core" in " ".join(after["notes"])


def test_a_later_release_fits_it_again(cli, tmp_path, monkeypatch):
    measured_s = calibrate(cli, tmp_path, "Megatron-LM", slower=1.3)
    assert "calibration" not in " ".join(simulated(cli, 2, "--calibration", "ours")["notes"])
    shipped = constants.shipped_constants()
    later = {**shipped.tables, "base": {**shipped.tables["base"], "compute_scale": 1.2}}
    monkeypatch.setitem(vars(shipped), "tables", later)
    monkeypatch.delitem(vars(shipped), "_digest")
    after = simulated(cli, 2, "--calibration", "ours")
    assert simulated(cli, 2)["step_time_s"] > 1.1 * measured_s / 1.3
    assert after["step_time_s"] == pytest.approx(measured_s, rel=0.03)
    assert "was fitted again" in " ".join(after["notes"])


def test_one_without_its_runs_warns(cli, tmp_path, home):
    calibrate(cli, tmp_path, None, slower=1.3)
    with duckdb.connect(home / "store.duckdb") as connection:
        connection.execute("UPDATE raw.calibrations SET constants = [], fitted_runs = '[]'")
    assert "to correct other constants" in " ".join(simulated(cli, 2, "--calibration", "ours")["notes"])
