"""Times whole commands with 1,000 profiles, 1,000 searches and a million candidates stored, and with two.

python experiments/store/scale.py [--size 1000] [--folder KEEP_HERE]

The profiles are one estimate, scaled at random and labelled as different models, clusters and versions. Each
search is a copy of one real search, cut to 1,000 candidates and stored in a transaction of its own.
Filling takes a few minutes and 1 GB; with --folder the stores are kept and used again.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.planning.options import PlanRequest
from pipeline.spec.curves import Curves
from pipeline.spec.profile import Profile
from pipeline.spec.result import Search
from pipeline.store.links import save_links
from pipeline.store.named_queries import named_queries
from pipeline.store.profiles import load_profile, save_profile
from pipeline.store.searches import new_search_id, save_search
from pipeline.store.store import Store
from pipeline.workflows.plan import run_search
from pipeline.workflows.query import run_query

CANDIDATES = 1000
SMALL_SIZE = 2
REPEATS = 5
JOB = ["--nodes", "8", "--global-batch", "512"]
COMMANDS = {
    "profiles --json": ["profiles", "--json"],
    "searches --json": ["searches", "--json"],
    "searches --cluster": ["searches", "--cluster", "cluster-0"],
    "show": ["show", "search-0"],
    "compare two profiles": ["compare", "profile-0", "profile-1"],
    "compare two profiles on a job": ["compare", "profile-0", "profile-1", *JOB],
    "compare two searches": ["compare", "search-0", "search-1"],
    "trends": ["trends", "--model", "model-0"],
    **{f"sql --named {query.name}": ["sql", "--named", query.name] for query in named_queries()},
    "search": ["search", "--profile", "profile-0", *JOB, "--track", "none"],
}


def template(home: Path) -> tuple[Profile, Search]:
    store = Store(home)
    options = {"model": "llama3-70b", "device": "h100-sxm-80gb", "seq_len": 8192}
    search = run_search(
        store, PlanRequest(**options, nodes=8, global_batch=512, keep="all", alternatives="all")
    )
    candidates = [replace(each, stages=tuple(each.stages)) for each in search.result.candidates[:CANDIDATES]]
    assert len(candidates) == CANDIDATES, len(candidates)
    result = replace(search.result, candidates=tuple(candidates))
    return load_profile(store, search.profile_id), replace(search, result=result)


def variant(number: int, profile: Profile, curves: Curves) -> tuple[Profile, Curves]:
    """Twenty versions for each of five clusters and ten models."""
    scale = random.Random(number).uniform(0.9, 1.1)

    def scaled(points):
        return tuple(
            point._replace(cost=point.cost._replace(backward_us=point.cost.backward_us * scale))
            for point in points
        )

    info = replace(
        profile.info,
        name=f"profile-{number}",
        source="imported",
        framework_version=f"0.{number % 20}",
        cluster=f"cluster-{number // 20 % 5}",
        model=f"model-{number // 100}",
        shape=replace(profile.info.shape, vocab=profile.info.shape.vocab + number // 100 * 8192),
    )
    return replace(profile, info=info, samples=scaled(profile.samples)), replace(
        curves, blocks=scaled(curves.blocks)
    )


def filled(store: Store) -> int:
    return run_query(store, "SELECT count(*) AS n FROM searches WHERE name IS NOT NULL")[0]["n"]


def fill(store: Store, size: int, profile: Profile, search: Search) -> None:
    save_links(store, "cluster-1", [link._replace(assumed=False) for link in profile.links])
    for number in range(filled(store), size):
        copy, curves = variant(number, profile, search.problem.curves)
        with store.write():
            own = replace(
                search,
                search_id=new_search_id(),
                name=f"search-{number}",
                created_at=(datetime(2026, 1, 1) + timedelta(hours=number)).isoformat(),
                profile_id=save_profile(store, copy, curves).profile_id,
                problem=replace(search.problem, profile=copy.info, curves=curves),
            )
            save_search(store, own)


def run(arguments: list[str], store: Store) -> tuple[float, float]:
    """Wall and CPU seconds of one command, start-up included."""
    command = [sys.executable, Path(__file__).parents[2] / "cli.py", *arguments]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, env=os.environ | {"STAGEWISE_HOME": str(store.home)}, capture_output=True)
    wall_s, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 0, done.stderr.decode()
    return wall_s, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(folder: Path, size: int) -> None:
    small, large = Store(folder / "small"), Store(folder / f"large-{size}")
    if filled(large) < size:
        made = template(folder / "template")
        fill(small, SMALL_SIZE, *made)
        fill(large, size, *made)
    views = ("profiles", "block_samples", "searches", "candidates", "stages", "rejections")
    [counts] = run_query(large, "SELECT " + ", ".join(f"(SELECT count(*) FROM {v}) AS {v}" for v in views))
    print(", ".join(f"{count:,} {view}" for view, count in counts.items()), end="; ")
    print(
        f"{large.path.stat().st_size / 1e6:,.0f} MB. Medians of {REPEATS}; load {os.getloadavg()[0]:.1f}.\n"
    )
    print("| command | large: wall s | large: CPU s | small: CPU s | CPU ratio |\n|---|---|---|---|---|")
    for name, arguments in COMMANDS.items():
        # In turns, so that a busy spell slows both alike.
        rounds = [(*run(arguments, large), run(arguments, small)[1]) for _ in range(REPEATS)]
        wall_s, cpu_s, small_s = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| `{name}` | {wall_s:.2f} | {cpu_s:.2f} | {small_s:.2f} | {cpu_s / small_s:.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="profiles, and searches")
    parser.add_argument("--folder", type=Path, help="keep the stores here")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        measure(arguments.folder or Path(scratch), arguments.size)


if __name__ == "__main__":
    main()
