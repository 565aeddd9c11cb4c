"""Measures the false alarms and the misses of the gate on real Megatron logs with planted faults.

python experiments/history/gate.py ../shared/data

No public log has a twin, so a pair is made of two draws from one log's steady timings. A draw joins stretches
of five timings (a moving-block bootstrap), which keeps the log's drift, its stalls and its timers. The last
line needs no draws: it compares the two real halves of each log, both ways.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.history.logs import compare_logs, log_regressions
from pipeline.history.timers import STEP, outer_timer
from pipeline.ingest.megatron.log import read_log
from pipeline.spec.steps import STEADY, Timer

LIMIT, STRETCH, FEWEST = 0.05, 5, 15


def part(log, index):
    timers = {
        name: Timer(
            np.arange(index.size), *(column[np.searchsorted(timer.position, index)] for column in timer[1:])
        )
        for name, timer in log.timers.items()
        if np.isin(np.flatnonzero(log.steady), timer.position).all()
    }
    steps = np.arange(1, index.size + 1) * log.interval
    phase = np.full(index.size, STEADY)
    return replace(log, step=steps, time_s=log.time_s[index], phase=phase, skipped=0 * steps, timers=timers)


def draw(log, size, rng):
    steady = np.flatnonzero(log.steady)
    starts = rng.integers(0, steady.size - STRETCH + 1, size // STRETCH)
    return part(log, steady[(starts[:, None] + np.arange(STRETCH)).ravel()])


def planted(log, shares, rng, one_rank):
    """Adds to each timing its share of the mean step, in one random timer and in those around it."""
    added_s, timers = shares * log.time_s.mean(), dict(log.timers)
    name = cause = str(rng.choice(sorted(timers))) if timers else None
    while name not in (None, STEP):
        position, least_s, most_s, rank = timers[name]
        timers[name] = Timer(position, least_s + added_s * (not one_rank), most_s + added_s, rank)
        name = outer_timer(name, timers)
    return replace(log, time_s=log.time_s + added_s, timers=timers), cause


def faults(size, rng):
    """By name: each timing's added share, and whether one rank alone is slow."""
    every = np.ones(size)
    return {
        "none": (0 * every, False),
        "every step 2% slower": (0.02 * every, False),
        "every step 7% slower": (0.07 * every, False),
        "every step 10% slower": (0.1 * every, False),
        "one rank 10% slower": (0.1 * every, True),
        "every step 20% slower": (0.2 * every, False),
        "every fourth step 50% slower": (0.5 * (np.arange(size) % 4 == 0), False),
        "a random tenth of the steps twice as slow": (
            1.0 * rng.permutation(np.arange(size) % 10 == 0),
            False,
        ),
        "the second half 20% slower": (0.2 * (np.arange(size) >= size / 2), False),
    }


def fails(before, after):
    step, change = compare_logs(before, after, None, 1.0)
    return bool(log_regressions(change, 1.0, LIMIT)), step.changes[0].term if step.changes else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds megatron-logs/")
    parser.add_argument("--pairs", type=int, default=50, help="for each log, fault and length")
    options = parser.parse_args()
    logs = [read_log(path)[0][0].log for path in sorted((options.data / "megatron-logs").glob("*.log"))]
    logs, rng = [log for log in logs if log.steady.sum() >= FEWEST], np.random.default_rng(0)
    print(f"{len(logs)} logs, {options.pairs * len(logs)} pairs a cell, the gate at {LIMIT:.0%}\n")
    print("| planted | fails, 20 timings | fails, 100 timings | right timer |\n|---|---|---|---|")
    for fault in faults(10, rng):
        failed, named = {20: [], 100: []}, []
        for size, log in ((size, log) for size in failed for log in logs * options.pairs):
            shares, one_rank = faults(size, rng)[fault]
            after, cause = planted(draw(log, size, rng), shares, rng, one_rank)
            failure, term = fails(draw(log, size, rng), after)
            failed[size].append(failure)
            named += [term == cause] * bool(cause and shares.any())
        right = f"{np.mean(named):.0%}" if named else ""
        print(f"| {fault} | {np.mean(failed[20]):.1%} | {np.mean(failed[100]):.1%} | {right} |")
    halves = [[part(log, index) for index in np.array_split(np.flatnonzero(log.steady), 2)] for log in logs]
    alarms = [fails(*pair[::order])[0] for pair in halves for order in (1, -1)]
    print(f"\nOne real half against the other: {sum(alarms)} of {len(alarms)} fail.")


if __name__ == "__main__":
    main()
