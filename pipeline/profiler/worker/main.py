"""The command line of the one-file worker."""

from __future__ import annotations

import argparse
import collections
import sys
import time
from pathlib import Path
from typing import Any

import torch

from pipeline.profiler.worker.hardware import device_kind
from pipeline.profiler.worker.plan import Plan, SweepError, plan_from_json
from pipeline.profiler.worker.progress import Progress
from pipeline.profiler.worker.rank import run_rank
from pipeline.profiler.worker.sweep import Sweep, follow_sweep, refusals
from pipeline.profiler.worker.team import Team, launched_team, local_team

_CPU_RANKS = 2


def machine_team(devices: int | None, cpu_ranks: int = _CPU_RANKS) -> Team:
    """This machine's accelerators, or a few CPU ranks where it has none."""
    kind = device_kind()
    if kind == "cpu":
        return local_team(kind, devices or max(cpu_ranks, _CPU_RANKS))
    present = getattr(torch, kind).device_count()
    if devices and devices > present:
        raise SweepError(f"--devices {devices} is more than this machine's {present}.")
    return local_team(kind, devices or present)


def _print_progress(progress: Progress) -> None:
    print(progress.problem or progress.describe(), file=sys.stderr, flush=True)


def _lead_sweep(plan: Plan, team: Team, program: Path, folder: Path) -> None:
    try:
        sweep = Sweep(plan, team, program, folder, _print_progress)
        for reason, count in collections.Counter(refusals(plan, team).values()).items():
            print(f"Leaving out {count} points: {reason}.", file=sys.stderr)
        sweep.run()
    finally:
        team.post("end", True)
        # Under Slurm this process serves the store, which the others still read.
        deadline_s = time.monotonic() + 10
        while team.store.add("gone", 0) < team.ranks - len(team.own) and time.monotonic() < deadline_s:
            time.sleep(0.05)
    counts = collections.Counter(sweep.journal.results[task]["status"] for task in sweep.tasks)
    print(f"{counts['ok']} points measured, {counts['oom']} out of memory, {counts['failed']} failed.")
    if not counts["ok"]:
        raise SweepError(f"Nothing could be measured. See {folder / 'logs'}.")
    print(f"Copy {folder} back, and run: stagewise ingest {folder.name}")


def worker_main(plan_values: dict[str, Any], program: Path) -> int:
    parser = argparse.ArgumentParser(
        description="Measure blocks or kernels, and links, and write a Stagewise profile."
    )
    parser.add_argument("--output", type=Path, default=Path("stagewise-profile"), help="the folder to write")
    parser.add_argument("--only", choices=["blocks", "links"], help="measure just these")
    parser.add_argument(
        "--devices", type=int, help="how many to use, without a launcher (default: all, or 1 for kernels)"
    )
    parser.add_argument("--order", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    plan = plan_from_json(plan_values)
    if arguments.order:
        run_rank(plan, arguments.order)
    if arguments.devices is not None and arguments.devices < 1:
        parser.error("--devices must be at least 1")
    if arguments.only:
        plan = (
            plan._replace(links=True, settings={}, kernels=False)
            if arguments.only == "links"
            else plan._replace(links=False)
        )
    try:
        team = launched_team(device_kind()) or machine_team(
            arguments.devices or (1 if plan.kernels and not arguments.only else None)
        )
        if 0 in team.own:
            _lead_sweep(plan, team, program, arguments.output)
        else:
            follow_sweep(team, program, arguments.output)
    except (SweepError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0
