"""Schedules as users meet them: options, scripts, exports, the store and the runs file."""

import csv
from collections import defaultdict
from statistics import median

import pytest

JOB = ("--model", "llama3-8b", "--device", "h100-sxm-80gb", "--seq-len", 4096, "--nodes", 1)
JOB += ("--global-batch", 32, "--tp", 1, "--cp", 1, "--micro-batch", 1, "--zero", 1)
SCRIPT = """torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py --use-mcore-models --bf16 \\
  --use-flash-attn --ffn-hidden-size 8192 \\
  --num-layers 16 --noop-layers 14,15 --hidden-size 2048 --num-attention-heads 16 \\
  --swiglu --untie-embeddings-and-output-weights --vocab-size 32000 --seq-length 4096 \\
  --max-position-embeddings 4096 --micro-batch-size 1 --global-batch-size 64 --use-distributed-optimizer \\
  --pipeline-model-parallel-size 4 --schedules-method dualpipev
"""


@pytest.mark.parametrize(
    ("given", "schedule", "vpp"),
    [
        ((), "1f1b", 1),
        (("--vpp", 4), "interleaved-1f1b", 4),
        (("--schedule", "interleaved-1f1b"), "interleaved-1f1b", 2),
        (("--schedule", "zb-1p"), "zb-1p", 1),
        (("--schedule", "ZBVZeroBubble"), "zb-v", 2),
    ],
)
def test_simulate_names_the_schedule_and_gives_it_its_chunks(cli, given, schedule, vpp):
    plan = cli("simulate", *JOB, "--pp", 4, *given, "--json").json
    assert (plan["schedule"], plan["vpp"], plan["launchable"]) == (schedule, vpp, "1f1b" in schedule)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (("--pp", 4, "--schedule", "gpipe"), "Unknown --schedule"),
        (("--pp", 4, "--schedule", "zb-v", "--vpp", 4), "vpp is 2, not 4"),
        (("--pp", 1, "--schedule", "zb-1p"), "needs pp above 1"),
        (("--pp", 4, "--schedule", "interleaved-1f1b", "--vpp", 1), "--vpp above 1"),
        (("--pp", 8, "--schedule", "dualpipev", "--global-batch", 8), "at least 15 micro-batches"),
        (
            (
                "--pp",
                8,
                "--schedule",
                "dualpipev",
                "--global-batch",
                15,
                "--target",
                "torchtitan",
                "--zero",
                3,
            ),
            "as many micro-batches as its 16 chunks",
        ),
        (("--pp", 4, "--schedule", "zb-v", "--target", "megatron"), "has no zb-v schedule"),
    ],
)
@pytest.mark.parametrize("command", ["simulate", "search"])
def test_a_schedule_that_cannot_run_is_refused_with_its_cause(cli, command, given, cause):
    assert cause in " ".join(cli(command, *JOB, *given, code=2).err.split())


def test_a_search_tries_the_schedules_of_its_target_and_stores_them(cli):
    def searched(*more):
        return {c["schedule"] for c in cli("search", *JOB, "--pp", 4, *more, "--json").json["candidates"]}

    assert searched() == {"1f1b", "interleaved-1f1b"}
    assert searched("--schedule", "1f1b") == {"1f1b"}
    assert searched("--target", "mindspeed") == {"1f1b", "interleaved-1f1b", "dualpipev"}
    stored = cli("sql", "SELECT DISTINCT schedule FROM candidates", "--json").json
    assert {row["schedule"] for row in stored} == {"1f1b", "interleaved-1f1b", "dualpipev"}
    assert not cli("sql", "FROM candidates WHERE schedule = 'dualpipev' AND overlap", "--json").json
    assert cli("rerun", "last", "--json").json["same_result"]


def test_a_dualpipev_script_is_priced_as_written_and_its_rewrite_is_the_plan(cli, tmp_path):
    (script := tmp_path / "train.sh").write_text(SCRIPT)
    on = ("--device", "h100-sxm-80gb", "--json")
    plan = cli("simulate", "--script", script, *on).json
    assert (plan["schedule"], plan["layers_per_stage"], plan["launchable"]) == (
        "dualpipev",
        [2, 4, 4, 4],
        True,
    )
    pins = ("--schedule", "dualpipev", "--pp", 2, "--tp", 1)
    best = cli("search", "--script", script, *pins, *on).json["candidates"][0]
    cli("export", "last:1", "--script", script, "-o", rewritten := tmp_path / "new.sh")
    assert "virtual" not in rewritten.read_text()
    again = cli("simulate", "--script", rewritten, *on).json
    assert (again["schedule"], again["layers_per_chunk"]) == ("dualpipev", best["layers_per_chunk"])
    assert again["step_time_s"] == pytest.approx(best["step_time_s"])


def test_the_gain_over_1f1b_is_within_three_points_of_the_published_runs(cli, data):
    path = data / "runs" / "zero-bubble.csv"
    with path.open() as file:
        rows = list(csv.DictReader(file))
    runs, misses = cli("validate", path, "--json").json["runs"], defaultdict(list)

    def job(row):
        return row["sweep"], row["note"].split(";")[0]

    plain = {job(row): run for row, run in zip(rows, runs, strict=True) if row["schedule"] == "1f1b"}
    for row, run in zip(rows, runs, strict=True):
        assert (run["predicted_step_time_s"] is None) == (row["schedule"] == "zb-2p")
        if row["schedule"] in ("zb-1p", "zb-v"):
            times = ("predicted_step_time_s", "measured_step_time_s")
            predicted, measured = (plain[job(row)][time] / run[time] for time in times)
            misses[row["schedule"]].append(abs(predicted - measured))
    assert median(misses["zb-1p"] + misses["zb-v"]) < 0.03
