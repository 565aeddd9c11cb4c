"""Faults planted in real and made-up logs must give the right verdict and the right cause."""

import random

import duckdb
import pytest

from experiments.history.planted import plant
from pipeline.history.logs import compare_logs, log_regressions
from pipeline.history.timers import Reading, TimerChange, shares
from pipeline.ingest.megatron.log import read_log
from pipeline.store.store import Store
from pipeline.workflows import demo_logs
from tests.accuracy.logs import dump, steps, timers
from tests.ingest.test_training_logs import nemo, titan, trainer

MCORE, LEGACY = "2026_mcore_llama1b_tp2_dp28.log", "2021_megatron_gpt18b_tp4_pp4.log"


@pytest.fixture
def compare(cli, tmp_path):
    def run(before, after, *options, code=1):
        for name, text in (("old", before), ("new", after)):
            (tmp_path / f"{name}.log").write_text(text)
        cli("ingest", tmp_path / "old.log", tmp_path / "new.log")
        outcome = cli("compare", "old", "new", "--fail-above", "5%", *options, code=code)
        return outcome.json if "--json" in options else " ".join((outcome.out + outcome.err).split())

    return run


@pytest.fixture
def judge(tmp_path):
    def run(*texts):
        logs = []
        for text in texts:
            (tmp_path / "job.log").write_text(text)
            logs.append(read_log(tmp_path / "job.log")[0][0].log)
        step, change = compare_logs(*logs, None, 1.0)
        assert sum(each.change_s for each in step.changes) == pytest.approx(step.total_s, abs=1e-7)
        return step, change, log_regressions(change, 1.0, 0.05)

    return run


@pytest.fixture
def mcore(data):
    return (data / "megatron-logs" / MCORE).read_text()


def noisy(seed, count=40):
    rng = random.Random(seed)
    return [rng.gauss(1000, 10) for _ in range(count)]


def test_a_slower_data_loader_is_named(compare, mcore):
    document = compare(mcore, plant(mcore, lambda _: 250, ["batch-generator"]), "--json")
    [cause] = document["contributions"]
    assert (cause["term"], cause["change_s"]) == ("batch-generator", pytest.approx(0.25))
    assert document["total_change_s"] == pytest.approx(0.25)


def test_a_stall_on_every_fourth_step_fails_the_gate(compare, mcore):
    text = compare(mcore, plant(mcore, lambda step: 4000 * (step % 4 == 0)))
    assert text.startswith("Measured mean step time: 1.355 s -> 2.355 s")
    assert "new stalls every 4 steps, for 4.0" in text and "the mean step time rose by 73.8%" in text


@pytest.mark.parametrize("with_outer", [False, True])
@pytest.mark.parametrize("one_rank", [False, True])
@pytest.mark.parametrize(
    "nested",
    [
        ("batch-generator", "forward-compute", "forward-backward"),
        ("forward-compute", "forward-backward"),
        ("backward-compute", "forward-backward"),
        ("all-grads-sync", "forward-backward"),
        ("optimizer-inner-step", "optimizer"),
        ("params-all-gather", "optimizer"),
        ("optimizer",),
    ],
)
def test_the_innermost_timer_that_grew_takes_the_whole_change(judge, mcore, nested, one_rank, with_outer):
    slowed = plant(mcore, lambda _: 200, nested if with_outer else nested[:1], one_rank)
    step, change, failures = judge(mcore, slowed)
    assert (step.changes[0].term, step.changes[0].change_s) == (nested[0], pytest.approx(0.2))
    assert failures and (nested[0] in [gap.timer for gap in change.wider_gaps]) == one_rank
    assert judge(slowed, mcore)[0].changes[0][1:3] == (nested[0], pytest.approx(-0.2))


@pytest.mark.parametrize("waits_in", ["backward-compute", "all-grads-sync"])
def test_the_timer_in_which_the_other_ranks_wait_is_not_blamed(judge, mcore, waits_in):
    slowed = plant(mcore, lambda _: 200, ["batch-generator", "forward-compute", waits_in], one_rank=True)
    slowed = plant(plant(slowed, lambda _: -200), lambda _: 200, ["forward-backward"])
    assert [each[1:3] for each in judge(mcore, slowed)[0].changes] == [
        ("batch-generator", pytest.approx(0.2))
    ]


def test_one_line_timers_and_stalls_inside_a_timer(judge, data):
    log = (data / "megatron-logs" / LEGACY).read_text()
    step, change, failures = judge(log, plant(log, lambda n: 900 * (n % 30 == 0), ["forward-recv"]))
    assert (step.changes[0][:2], change.after.stalls.period) == (("stalls", "forward-recv"), 30)
    assert failures


@pytest.mark.parametrize("seed", range(50))
def test_the_timers_shares_always_sum_to_the_change(seed):
    rng = random.Random(seed)
    names = ["forward-backward", "forward-compute", "batch-generator", "forward-recv", "optimizer", "our-own"]
    changes = {
        name: TimerChange(
            name, *(Reading(*sorted((rng.random(), rng.random()))) for _ in "ab"), rng.random() / 9, None
        )
        for name in rng.sample(names, rng.randint(0, len(names)))
    }
    total_s = rng.uniform(-1, 1)
    assert sum(shares(total_s, changes).values()) == pytest.approx(total_s)


def test_the_slow_rank_and_the_changed_argument_are_named(compare):
    def log(slow_ms, **changes):
        ranks = "".join(f"     rank {rank:2d}: {300 + slow_ms * (rank == 5):.2f}\n" for rank in range(8))
        each = f"times across ranks (ms):\n  forward-compute:\n{ranks}"
        return dump(**changes) + "".join(steps([1000 + slow_ms], first=n) + each for n in range(1, 9))

    text = compare(log(0, num_workers=8, seed=1), log(150, num_workers=0, seed=2))
    assert "in forward-compute widened from 0 ms to 150 ms" in text and "rank 5, the slowest" in text
    assert "Changed between the two: num_workers 8 -> 0." in text


@pytest.mark.parametrize("period", [2, 3, 7])
def test_the_period_of_stalls_is_found(judge, period):
    slowed = [time + 600 * (step % period == 0) for step, time in enumerate(noisy(1), 1)]
    _, change, failures = judge(steps(noisy(0)), steps(slowed))
    assert (change.after.stalls.period, change.before.stalls) == (period, None) and failures


def test_the_tail_fails_alone_but_one_slow_step_does_not(judge):
    slowed = [time + 120 * (step % 8 == 0) for step, time in enumerate(noisy(1, 200))]
    [failure] = judge(steps(noisy(0, 200)), steps(slowed))[2]
    assert "95th percentile" in failure
    assert judge(steps(noisy(0, 12)), steps([*noisy(1, 11), 1300]))[2] == []


def test_a_slow_stretch_is_no_stall(compare):
    assert "from step 31 to step 40" in compare(steps(noisy(0)), steps([*noisy(1, 30), *[1400] * 10]))


def test_warm_up_and_checkpoints_are_left_out_of_the_gate(compare):
    slowed = steps([9000, 5000, *noisy(1, 18)]) + "saving checkpoint at iteration 20\n"
    text = compare(steps(noisy(0)), slowed + steps([31000, *noisy(2, 9)], first=21), code=0)
    assert "new has 1 checkpoint of 30.0" in text and "Pass" in text


@pytest.mark.parametrize(
    ("after", "said"),
    [
        (dump() + "torch.OutOfMemoryError: CUDA out of memory.\n", "new ran out of memory, with no finished"),
        (
            dump() + steps(noisy(1)) + "RuntimeError: CUDA error: illegal access\n",
            "new failed after step 40: Runt",
        ),
        (
            dump() + steps(noisy(1)).replace("|\n", "| number of skipped iterations:   1 |\n"),
            "made no update",
        ),
    ],
    ids=["memory", "crash", "overflow"],
)
def test_a_run_that_overflows_or_fails_fails_the_gate(compare, after, said):
    assert said in compare(dump() + steps(noisy(0)), after).partition("FAIL")[2]


@pytest.mark.parametrize("write", [nemo, trainer, lambda times: titan(times, start="")])
def test_logs_that_state_no_job_are_compared(compare, write):
    document = compare(write([1.0] * 9), write([1.25] * 9), "--json")
    assert document["total_change_s"] == pytest.approx(0.25, rel=1e-3)


def test_twice_the_batch_in_twice_the_time_is_no_regression(compare):
    assert "The jobs differ" in compare(steps(noisy(0)), steps([2 * ms for ms in noisy(1)], batch=64), code=0)
    assert "The jobs differ" in compare(titan([1] * 9, start=""), titan([2] * 9, 16384, ""), code=0)


def test_a_log_stored_without_its_steps_gains_them_and_keeps_its_id(cli, home, tmp_path):
    (tmp_path / "job.log").write_text(dump() + steps(noisy(0)) + timers(optimizer=(2, 3)))
    cli("ingest", tmp_path / "job.log")
    with duckdb.connect(home / "store.duckdb") as connection:
        connection.execute("DELETE FROM raw.run_steps; DELETE FROM raw.run_timers")
        connection.execute(
            "UPDATE raw.measured_runs SET run_id = 'early', log_id = NULL, mean_step_time_s = NULL"
        )
    for status in ("relabelled", "unchanged"):
        [item] = cli("ingest", tmp_path / "job.log", "--json").json["items"]
        assert (item["id"], item["status"]) == ("early", status)
    query = "SELECT step, most_s, mean_step_time_s > 0.9 FROM run_timers JOIN measured_runs USING (run_id)"
    assert [list(row.values()) for row in cli("sql", query, "--json").json] == [[40, 0.003, True]]


def test_a_linked_run_is_set_beside_its_plan_term_by_term(cli, tmp_path):
    job = (
        "--model llama3-8b --device h100-sxm-80gb --seq-len 4096 --nodes 1 --global-batch 32 --micro-batch 1"
    )
    search = cli(
        "search", *job.split(), "--tp", 2, "--cp", 1, "--pp", 2, "--vpp", 1, "--zero", 1, "--json"
    ).json
    each = timers(forward_compute=(700, 900), batch_generator=100, backward_compute=1500, optimizer=50)
    (tmp_path / "job.log").write_text(dump() + "".join(steps([3000], first=n) + each for n in range(1, 6)))
    cli("ingest", tmp_path / "job.log", "--candidate", "last:1")
    document = cli("compare", "job", "--json").json
    terms = document["predicted_vs_measured"][0]["terms"]
    assert [term["measured_s"] for term in terms] == pytest.approx([0.1, 0.8, 1.5, 0, 0.05, 0.55])
    assert sum(term["predicted_s"] for term in terms) == pytest.approx(search["candidates"][0]["step_time_s"])
    assert 1.5 < terms[2]["predicted_s"] / terms[1]["predicted_s"] < 2.6 and terms[-1]["predicted_s"] > 0
    assert document["total_change_s"] == pytest.approx(3 - search["candidates"][0]["step_time_s"])


def test_the_demo_names_both_of_its_planted_faults(cli, home):
    for _ in range(2):
        demo_logs.store_logs(Store(home))
    document = cli("compare", demo_logs.OLD, demo_logs.NEW, "--json").json
    assert [each["term"] for each in document["contributions"][:2]] == ["batch-generator", "stalls"]
    assert document["after"]["stalls"]["period"] == demo_logs.STALL_EVERY
    assert "No run has both" in cli("calibrate", "--name", "x", "--device", "h100-sxm-80gb", code=2).err
