"""How often `compare --fail-above 5%` fails on noise alone, and how often on a real slowdown.

python experiments/history/noise.py PROFILE_FOLDER [--pairs 100]

Each pair is two copies of a profile, with seeded log-normal noise on every repeat of every time. In the
slowed pairs, the second copy's layers also take 20% longer in their backward pass.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.curves.derive import derive_curves
from pipeline.history.comparison import Comparison, Side, regressions
from pipeline.history.profiles import compare_samples
from pipeline.history.step import Plan, priced_change
from pipeline.planning.options import PlanRequest
from pipeline.store.profiles import list_profiles, load_profile
from pipeline.store.store import Store
from pipeline.workflows.ingest import ingest_paths
from pipeline.workflows.plan import run_search

NOISES = ((0.02, 1), (0.02, 3), (0.05, 3), (0.05, 9), (0.1, 3))
"""The standard deviation of one repeat, and the number of repeats."""
THRESHOLD, SLOWDOWN = 0.05, 1.2


def noisy_curves(profile, rng, sigma, repeats, slowdown):
    layers = {block.name for block in profile.info.blocks if "layer" in block.role}

    def jittered(sample):
        cost, factor = sample.cost, slowdown if sample.block in layers else 1
        forward_us, backward_us = (us * rng.lognormvariate(0, sigma) for us in cost[:2])
        return sample._replace(cost=cost._replace(forward_us=forward_us, backward_us=factor * backward_us))

    samples = [jittered(sample) for sample in profile.samples * repeats if sample.cost]
    links = [
        each._replace(time_us=each.time_us * rng.lognormvariate(0, sigma)) for each in profile.links * repeats
    ]
    return derive_curves(replace(profile, samples=tuple(samples), links=tuple(links)))


def gate_fails(search, old, new):
    """Without a plan, and with the search's best."""
    info, strategy = search.problem.profile, search.result.candidates[0].strategy
    series = compare_samples((info, old), (info, new)).series
    step = priced_change(
        *(Plan(replace(search.problem, curves=each), strategy) for each in (old, new)), series
    )
    unpriced = Comparison("profiles", Side("old", "old"), Side("new", "new"), (), series)
    return [bool(regressions(each, THRESHOLD)) for each in (unpriced, replace(unpriced, step=step))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", type=int, default=100)
    arguments = parser.parse_args()
    with TemporaryDirectory() as home:
        store = Store(Path(home))
        ingest_paths(store, [arguments.folder])
        profile_id = list_profiles(store)[0].profile_id
        profile = load_profile(store, profile_id)
        search = run_search(store, PlanRequest(profile=profile_id, nodes=2, global_batch=256, pp=2, keep=1))
    print(
        "| noise | repeats | false alarms | with a plan | slowdowns caught | with a plan |\n"
        + "|---" * 6
        + "|"
    )
    for sigma, repeats in NOISES:
        rng, rounds = random.Random(0), []
        for _ in range(arguments.pairs):
            old, same, slow = (noisy_curves(profile, rng, sigma, repeats, by) for by in (1, 1, SLOWDOWN))
            rounds.append(gate_fails(search, old, same) + gate_fails(search, old, slow))
        shares = " | ".join(f"{sum(column) / len(column):.0%}" for column in zip(*rounds, strict=True))
        print(f"| {sigma:.0%} | {repeats} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
