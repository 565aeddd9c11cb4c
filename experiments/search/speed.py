"""How fast the search is: against Tinker, against a plain DP, as the job grows, and on the largest models.

Run from the checkout: python -m experiments.search.speed ../shared/data
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from experiments.search.cubic_dp import cubic_search
from pipeline.planning.options import PlanRequest
from pipeline.search.search import search
from pipeline.spec.problem import Space
from pipeline.store.store import Store
from pipeline.workflows.resolve import resolve

REPEATS = 5
JOBS = Path(__file__).parents[1] / "jobs"
PUBLISHED = {
    "deepseek-v3": ("--tp", 1, "--pp", 16, "--ep", 64),
    "llama3.1-405b": ("--tp", 8, "--pp", 16),
}


def command(*arguments):
    """Wall seconds, peak resident MB and the output of a fresh process."""
    started = perf_counter()
    words = [str(Path(sys.executable).with_name("stagewise")), *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return perf_counter() - started, usage.ru_maxrss / 1024, output


def repeated(*arguments):
    """Medians of the whole command's seconds and of `search_seconds`, its peak MB, and its document."""
    runs = [command(*arguments) for _ in range(REPEATS)]
    documents = [json.loads(command(*arguments, "--json")[2]) for _ in range(REPEATS)]
    search_s = median(document["search_seconds"] for document in documents)
    return median(run[0] for run in runs), search_s, max(run[1] for run in runs), documents[0]


def timed(function, *arguments):
    started = perf_counter()
    return function(*arguments), perf_counter() - started


def against_tinker(data):
    with (data / "tinker" / "reference.csv").open() as file:
        rows = [
            row for row in csv.DictReader(file) if row["rank"] == "1" and float(row["search_cpu_s"]) > 100
        ]
    print("| job | Tinker CPU s | search_seconds | ratio | plain DP s | ratio | whole command s | MB |")
    for row in rows:
        command("ingest", data / "tinker" / row["profile"])
        options = {key: row[key] for key in ("profile", "nodes")} | {"global_batch": int(row["global_batch"])}
        options["memory_limit"] = f"{row['memory_limit_mib']}MiB"
        words = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
        wall_s, search_s, peak_mb, document = repeated("search", *words)
        problem = resolve(Store(None), PlanRequest(**options)).problem
        plain_best_s, plain_s = timed(cubic_search, problem)
        assert document["candidates"][0]["step_time_s"] <= plain_best_s * (1 + 1e-9)
        tinker_s = float(row["search_cpu_s"])
        print(
            f"| {row['profile']}, {row['nodes']} nodes | {tinker_s:.0f} | {search_s:.3f} | "
            f"{tinker_s / search_s:,.0f} "
            f"| {plain_s:.2f} | {plain_s / search_s:.0f} | {wall_s:.2f} | {peak_mb:.0f} |"
        )


def growth():
    request = PlanRequest(profile="dense70b", nodes=32, global_batch=1024, memory_limit="76000MiB")
    base = resolve(Store(None), request).problem
    print("\n| layers | devices | search s | growth | plain DP s, two layouts | growth |")
    first = None
    for more_layers, more_devices in ((1, 1), (10, 1), (1, 10), (10, 10)):
        blocks = tuple(
            replace(b, count=b.count * more_layers) if b.role == "layer" else b for b in base.profile.blocks
        )
        job = replace(base.job, nodes=32 * more_devices, global_batch=1024 * more_devices)
        # Memory grows with the layers, so that as many layouts fit and neither search ends early.
        job = replace(job, memory_limit_bytes=job.memory_limit_bytes * more_layers)
        problem = replace(base, profile=replace(base.profile, blocks=blocks), job=job)
        ours_s = median(search(problem, Space()).search_seconds for _ in range(REPEATS))
        # The whole space would take the plain DP over ten minutes at 800 layers.
        pins = {"tp": (8,), "sp": (True,), "micro_batch": (1,), "zero": (1,), "pp": (4, 8)}
        plain_s = timed(partial(cubic_search, **pins), problem)[1]
        first = first or (ours_s, plain_s)
        print(
            f"| {problem.profile.layers} | {job.devices:,} | {ours_s:.3f} | {ours_s / first[0]:.1f} "
            f"| {plain_s:.2f} | {plain_s / first[1]:.1f} |"
        )


def large_models():
    print(
        "\n| job | layouts | search_seconds | whole command s | MB | best plan | step s | "
        "MFU | published layout s |"
    )
    for path in sorted(JOBS.glob("*.toml")):
        wall_s, search_s, peak_mb, document = repeated("search", "--job", path)
        best, published = document["candidates"][0], "-"
        if path.stem in PUBLISHED:
            pinned = json.loads(command("search", "--job", path, *PUBLISHED[path.stem], "--json")[2])[
                "candidates"
            ]
            published = f"{pinned[0]['step_time_s']:.2f}"
        layouts = sum(document["rejections"].values()) + sum(not c["leaner"] for c in document["candidates"])
        print(
            f"| {path.stem} | {layouts:,} | {search_s:.2f} | {wall_s:.2f} | {peak_mb:.0f} | "
            f"{best['strategy']} "
            f"| {best['step_time_s']:.2f} | {best['mfu']:.1%} | {published} |"
        )


def main(data):
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(STAGEWISE_HOME=home, STAGEWISE_TRACK="none")
        against_tinker(data)
        large_models()
        print(f"\n--help: {median(command('--help')[0] for _ in range(REPEATS)):.2f} s")
        growth()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
