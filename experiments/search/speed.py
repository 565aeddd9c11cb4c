"""How fast the search is: against Tinker, against a plain DP, as the job grows, and on the largest models.

Run from the checkout: python -m experiments.search.speed ../shared/data [tinker] [growth] [large]
All times are CPU seconds. Other work on the machine only adds to them, so each is the least of its repeats.
"""

import csv
import gc
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import process_time

from experiments.search.cubic_dp import cubic_search
from pipeline.frameworks.registry import parse_target
from pipeline.planning.options import PlanRequest
from pipeline.search.search import search
from pipeline.spec.problem import Space
from pipeline.store.store import Store
from pipeline.workflows.job_file import request_from
from pipeline.workflows.resolve import resolve

JOBS = Path(__file__).parents[1] / "jobs"
TINKERS_SPACE = Space(cp=(1,), vpp=(1,), zero=(0, 1), overlap=False, alternatives=0, keep=None)
"""As `stagewise tinker` searches: every layout that fits gets its best split, and no leaner ones."""


def command(*arguments):
    """The CPU seconds of a fresh process."""
    words = [str(Path(sys.executable).with_name("stagewise")), *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"stagewise {' '.join(words[1:])} failed"
    return usage.ru_utime + usage.ru_stime


def timed(repeats, function, *arguments):
    times_s = []
    for _ in range(repeats):
        gc.collect()
        started = process_time()
        result = function(*arguments)
        times_s.append(process_time() - started)
    return result, min(times_s)


def tinker_problem(data, profile, nodes, global_batch, memory_limit_mib):
    command("ingest", data / "tinker" / profile)
    limit = f"{memory_limit_mib}MiB"
    request = PlanRequest(profile=profile, nodes=nodes, global_batch=int(global_batch), memory_limit=limit)
    return resolve(Store(None), request).problem


def tinker(data):
    with (data / "tinker" / "reference.csv").open() as file:
        rows = [
            row for row in csv.DictReader(file) if row["rank"] == "1" and float(row["search_cpu_s"]) > 100
        ]
    print("\n| job | Tinker | ours, its space | ratio | with leaner splits | ratio | plain DP | ratio |")
    for row in rows:
        job = (row[key] for key in ("profile", "nodes", "global_batch", "memory_limit_mib"))
        problem, tinker_s = tinker_problem(data, *job), float(row["search_cpu_s"])
        found, own_s = timed(20, search, problem, TINKERS_SPACE)
        default_s = timed(20, search, problem, Space())[1]
        plain_best_s, plain_s = timed(1, cubic_search, problem)
        assert found.candidates[0].step_time_s <= plain_best_s * (1 + 1e-9)
        print(
            f"| {row['profile']}, {row['nodes']} nodes | {tinker_s:.0f} | {own_s:.3f} "
            f"| {tinker_s / own_s:,.0f} | {default_s:.3f} | {tinker_s / default_s:,.0f} "
            f"| {plain_s:.1f} | {plain_s / own_s:.0f} |"
        )


def growth(data):
    base = tinker_problem(data, "dense70b", 32, 1024, 76000)
    print("\n| layers | devices | 1F1B only | with interleaving |")
    for more_layers, more_devices in ((1, 1), (5, 1), (50, 1), (1, 10)):
        blocks = tuple(
            replace(b, count=b.count * more_layers) if b.role == "layer" else b for b in base.profile.blocks
        )
        job = replace(base.job, nodes=32 * more_devices, global_batch=1024 * more_devices)
        # Memory grows with the layers, so that as many layouts fit and the search does not end early.
        job = replace(job, memory_limit_bytes=job.memory_limit_bytes * more_layers)
        problem = partial(replace, base, profile=replace(base.profile, blocks=blocks))
        plain_s, interleaved_s = (
            timed(2, search, problem(job=replace(job, target=target)), Space())[1]
            for target in (job.target, parse_target("megatron"))
        )
        print(
            f"| {base.profile.layers * more_layers:,} | {job.devices:,} "
            f"| {plain_s:.2f} | {interleaved_s:.2f} |"
        )


def large(_):
    print("\n| job | devices | layouts | search | whole command |")
    for path in sorted(JOBS.glob("*.toml")):
        request = request_from({}, path)
        problem = resolve(Store(None), request).problem
        found, search_s = timed(2, search, problem, request.space())
        layouts = len(found.rejections) + sum(not candidate.leaner for candidate in found.candidates)
        whole_s = min(command("search", "--job", path) for _ in range(2))
        print(f"| {path.stem} | {problem.job.devices:,} | {layouts:,} | {search_s:.2f} | {whole_s:.2f} |")


def main(data, names):
    gc.set_threshold(200_000)  # As the command does.
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(STAGEWISE_HOME=home, STAGEWISE_TRACK="none")
        for part in (tinker, growth, large):
            if part.__name__ in names or not names:
                part(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
