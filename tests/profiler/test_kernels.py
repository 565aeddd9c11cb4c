"""Kernel rates are measured by the one-file worker, and then stored, compared and used like any profile."""

import random
import subprocess
import sys

import pytest

from pipeline.ingest.native import read_folder
from pipeline.spec.errors import InputError
from tests.ingest.files import kernels_folder, native_folder
from tests.release.running import INPUTS

JOB = ("--model", "llama3-8b", "--seq-len", 4096, "--nodes", 1, "--global-batch", 8)
PLAN = (*JOB, "--tp", 1, "--zero", 1, "--micro-batch", 1)


def step_s(cli, *options):
    return cli("simulate", *PLAN, *options, "--json").json["step_time_s"]


def test_the_worker_times_this_machine_and_a_search_uses_it(cli, tmp_path):
    pytest.importorskip("torch")
    cli("profile", "--kernels", "--repeats", 1, "--cluster", "desk", "--write-worker", tmp_path / "worker.py")
    done = subprocess.run(
        [sys.executable, "worker.py", "--output", "card"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    profile = read_folder(tmp_path / "card")
    assert (profile.info.name, profile.info.source, profile.info.cluster) == (
        "cpu-kernels",
        "measured",
        "desk",
    )
    kinds = {"copy", "cast", "matmul", "grouped", "attention", "attention_backward"}
    assert {sample.kernel for sample in profile.kernels} == kinds
    cli("ingest", tmp_path / "card")
    job = ("--model", "gpt2", "--seq-len", 256, "--nodes", 1, "--devices-per-node", 1, "--global-batch", 1)
    result = cli("search", "--profile", "cpu-kernels", *job, "--memory-limit", "64GiB", "--json").json
    assert result["candidates"] and any("cpu is no known device" in note for note in result["notes"])


def test_estimates_follow_the_stored_rates(cli, tmp_path):
    sheet = ("--device", "mi300x-192gb")
    borrowed_s = step_s(cli, *sheet)
    for name, tflops, day in (("fast", 40, 1), ("slow", 20, 2)):
        folder = kernels_folder(
            tmp_path / name, sheet[1], tflops, cluster=name, measured_at=f"2026-01-0{day}T00:00:00Z"
        )
        cli("ingest", folder)
    fast_s, slow_s = step_s(cli, "--profile", "fast"), step_s(cli, "--profile", "slow")
    flops = cli("flops", *JOB[:4], "--json").json["total_flops"]
    # At such low rates the products are nearly all of a step. Training sustains less than a kernel alone.
    assert 1 < fast_s / (flops / 40e12) < 1.5 and slow_s == pytest.approx(2 * fast_s, rel=0.05)
    assert step_s(cli, *sheet) == slow_s
    assert step_s(cli, *sheet, "--cluster", "fast") == fast_s
    cli("delete", "profile", "slow", "--yes")
    cli("delete", "profile", "fast", "--yes")
    assert step_s(cli, *sheet) == borrowed_s


def test_they_are_compared_and_travel_in_bundles(cli, tmp_path):
    cli("ingest", kernels_folder(tmp_path / "old"), kernels_folder(tmp_path / "new", tflops=320))
    ratios = {one["kernel"]: one["ratio"] for one in cli("compare", "old", "new", "--json").json["kernels"]}
    assert ratios == pytest.approx({"matmul": 1.25, "copy": 1})
    assert "matmul bf16 rose by 25.0%" in cli("compare", "old", "new", "--fail-above", "5%", code=1).err
    assert "Predicted step time" in cli("compare", "old", "new", "--script", INPUTS / "train.sh").out
    cli("bundle", "export", tmp_path / "all.zip")
    elsewhere = ("--home", tmp_path / "elsewhere")
    cli("bundle", "import", tmp_path / "all.zip", *elsewhere)
    assert step_s(cli, "--profile", "new", *elsewhere) == step_s(cli, "--profile", "new")


def test_misuse_is_refused_with_the_fix(cli, tmp_path):
    cli("ingest", kernels_folder(tmp_path / "card"), native_folder(tmp_path / "tiny"))
    assert "Leave out --model" in cli("profile", "--kernels", "--model", "gpt2", code=2).err
    assert "Add --model" in cli("search", "--profile", "card", *JOB[2:], code=2).err
    assert "profile of kernels" in cli("compare", "card", "tiny", code=2).err
    assert "kernel_samples" in cli("curves", "card", code=2).err
    assert "card" not in cli("trends").out


def test_a_damaged_table_is_read_or_refused(tmp_path):
    folder, rng, outcomes = kernels_folder(tmp_path / "card"), random.Random(0), set()
    rows = [line.split(",") for line in (folder / "kernels.csv").read_text().splitlines()]
    for _ in range(150):
        damaged = [list(row) for row in rows]
        rng.choice(damaged)[rng.randrange(7)] = rng.choice(
            ["", "0", "-1", "1e999", "nan", "x", "7", "all_reduce"]
        )
        (folder / "kernels.csv").write_text("\n".join(map(",".join, damaged)))
        try:
            outcomes.add(
                all(sample.time_us > 0 and sample.work > 0 for sample in read_folder(folder).kernels)
            )
        except InputError as error:
            outcomes.add("kernels.csv" in str(error) and "refused")
    assert outcomes == {True, "refused"}
