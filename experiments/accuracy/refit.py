"""Refits the constants to the public runs, and measures them on runs left out of the fit.

    python experiments/accuracy/refit.py ../shared/data             # from the shipped constants
    python experiments/accuracy/refit.py ../shared/data --afresh    # from the priors
    python experiments/accuracy/refit.py ../shared/data --write     # and ship the result

It prints the tables of docs/accuracy.md.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from batch import Batch, device_of
from figures import error_tables, group_of, is_modern, print_figures
from fitting import Fit, MemoryFit, Tables, TimeFit, family
from parameters import CENTRES

from pipeline.accuracy.prediction import Basis, build_case, predict
from pipeline.accuracy.scoring import Scored, score_sources
from pipeline.curves.derive import derive_curves
from pipeline.frameworks.megatron import Megatron
from pipeline.ingest.native import read_folder
from pipeline.ingest.runs_csv import read_runs
from pipeline.planning.constants import BASE, CONSTANTS_FILE, ERRORS, Constants, shipped_constants
from pipeline.planning.problem import Profiled
from pipeline.spec.errors import InputError
from pipeline.spec.run import MeasuredRun

FILES = ("training.csv", "modern.csv")
MODEL_FOLDS = 8
LARGE_SOURCE_RUNS = 300
SHORT_STEP = 0.3
"""After a step that is shorter in every logarithm, the slopes still hold."""

HOLD_OUT: dict[str, Callable[[MeasuredRun], Hashable]] = {
    "model": family,
    "device": lambda run: run.setup.device,
    "source": lambda run: run.source,
}


class Solved:
    """A fit to all its runs, with the slopes there."""

    def __init__(self, fit: Fit, start: Tables, rounds: int) -> None:
        self.fit, everything = fit, np.ones(len(fit.runs), dtype=bool)
        centres = [CENTRES[name] if table == BASE else 1.0 for table, name in fit.keys]
        values = [start.get(table, {}).get(name) for table, name in fit.keys]
        self.x = np.log([(value or centre) / centre for value, centre in zip(values, centres, strict=True)])
        self.at = fit.linearise(self.x)
        for _ in range(rounds):
            self.x, before = fit.step(self.x, self.at, everything), self.x
            self.at = fit.linearise(self.x)
            moved = np.abs(self.x - before).max()
            print(
                f"{type(fit).__name__}: {len(fit.runs)} runs, longest step {moved:.2f}",
                flush=True,
            )

    def without(self, is_left_out: Callable[[MeasuredRun], bool], rounds: int) -> Tables:
        """From the solution for all runs to the one for the others alone."""
        used = ~np.array(list(map(is_left_out, self.fit.runs)))
        if used.all():
            return self.fit.tables(self.x)
        x = self.fit.step(self.x, self.at, used, np.inf) if used.any() else 0 * self.x
        before = self.x
        for _ in range((rounds - 1) * used.any()):
            if np.abs((x - before) * self.fit.shipped * (x != 0)).max() > SHORT_STEP:
                x, before = self.fit.step(x, self.fit.linearise(x), used), x
        return self.fit.tables(x)


def read_all(data: Path) -> dict[str, list[MeasuredRun]]:
    """By file, the runs that can be priced."""
    found: dict[str, list[MeasuredRun]] = {}
    for name in FILES:
        found[name], reasons = [], Counter()
        for run in read_runs(data / "runs" / name)[0]:
            try:
                build_case(run.setup, Basis(device_of(run.setup.device)))
                found[name].append(run)
            except InputError as error:
                reasons[str(error)] += 1
        for reason, count in reasons.items():
            print(f"{name}: {count} runs are not priced. {reason}")
    return found


def sample(runs: Sequence[MeasuredRun]) -> list[MeasuredRun]:
    """Of a large source, one depth for each width: depth teaches the fit nothing, and runs cost time.

    Fine-tuning runs are left out, as they do not say how long their packed documents are.
    """
    runs = [run for run in runs if run.setup.task in (None, "pretrain")]
    sizes = Counter(run.source for run in runs)
    depths: dict[Hashable, set[int]] = {}
    for run in runs:
        depths.setdefault((run.source, run.setup.widths.hidden), set()).add(run.setup.widths.layers)
    middle = {key: sorted(layers)[(len(layers) - 1) // 2] for key, layers in depths.items()}
    return [
        run
        for run in runs
        if sizes[run.source] < LARGE_SOURCE_RUNS
        or run.setup.widths.layers == middle[run.source, run.setup.widths.hidden]
    ]


def merged(solved: Sequence[Solved], is_left_out: Callable[[MeasuredRun], bool], rounds: int = 1) -> Tables:
    time, memory = (one.without(is_left_out, most) for one, most in zip(solved, (rounds, 1), strict=True))
    # The memory fit leaves the base values as they are.
    return {name: memory.get(name, {}) | time.get(name, {}) for name in time | memory}


def scored_with(runs: Sequence[MeasuredRun], tables: Tables) -> list[Scored]:
    constants = Constants(tables)
    return [
        Scored(run, predict(build_case(run.setup, Basis(device_of(run.setup.device)), constants)))
        for run in runs
    ]


def held_out(runs: Sequence[MeasuredRun], solved: Sequence[Solved], by: str, rounds: int) -> Iterator[Scored]:
    """Every run, predicted with constants that were fitted without its group, in either file."""
    group = HOLD_OUT[by]
    # Models with experts come first, so that each of those few is in a fold of its own.
    groups = list(
        dict.fromkeys(
            map(group, sorted(runs, key=lambda run: (not run.setup.widths.experts, run.source, group(run))))
        )
    )
    folds = MODEL_FOLDS if by == "model" else len(groups)
    for fold in range(folds):
        own = set(groups[fold::folds])
        tables = merged(solved, lambda run, own=own: group(run) in own, rounds)
        yield from scored_with([run for run in runs if group(run) in own], tables)


def with_borrowed_rates(scored: Sequence[Scored], tables: Tables) -> list[Scored]:
    """Dense runs on Hopper and Blackwell as if only the spec sheet were known, with the A100's rates."""
    found = []
    for one in scored:
        if is_modern(one) and group_of(one) == "dense":
            device = replace(
                device_of(one.run.setup.device), name="unknown", generation="unknown", power_w=None
            )
            found.append(
                Scored(one.run, predict(build_case(one.run.setup, Basis(device), Constants(tables))))
            )
    return found


def from_profile(folder: Path, tables: Tables) -> list[Scored]:
    profile = read_folder(folder)
    basis = Basis(device_of(profile.info.device), Profiled("", profile.info, derive_curves(profile)))
    runs, _ = read_runs(folder / "runs.csv")
    return [Scored(run, predict(build_case(run.setup, basis, Constants(tables)))) for run in runs]


def write_constants(tables: Tables) -> None:
    lines = [
        "# Written by experiments/accuracy/refit.py; docs/accuracy.md has the method.",
        "# A constant is its base value. Without Transformer Engine it is multiplied by its factors in",
        "# [unfused] and in the framework's own table.",
    ]
    for name, table in tables.items():
        is_factor = name not in (BASE, *ERRORS)
        kept = {key: value for key, value in table.items() if not is_factor or abs(value - 1) >= 0.01}
        lines += ["", f"[{name}]", *(f"{key} = {float(f'{value:.4g}')!r}" for key, value in kept.items())]
    CONSTANTS_FILE.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds runs/training.csv")
    parser.add_argument("--afresh", action="store_true", help="start from the priors")
    parser.add_argument("--rounds", type=int, help="steps of the fit (3, or 8 with --afresh)")
    parser.add_argument(
        "--fold-rounds", type=int, default=2, help="most steps of each refit that leaves runs out (2)"
    )
    parser.add_argument("--write", action="store_true", help=f"write {CONSTANTS_FILE.name}")
    parser.add_argument("--quick", action="store_true", help="leave no runs out, and keep the shipped ranges")
    options = parser.parse_args()
    by_file = read_all(options.data)
    runs = [run for own in by_file.values() for run in own]
    batches = list(map(Batch, sample(runs)))
    # Automodel takes the base constants, but its own pipelines and experts should not set them.
    batches = [
        one for one in batches if not one.framework.fused_kernels or issubclass(one.framework, Megatron)
    ]
    start = {} if options.afresh else shipped_constants().tables
    rounds = (8 if options.afresh else 3) if options.rounds is None else options.rounds
    solved = [Solved(TimeFit(batches), start, rounds), Solved(MemoryFit(batches), start, (rounds + 1) // 2)]
    tables = merged(solved, lambda run: False)
    if options.quick:
        if options.write:
            write_constants(tables | {name: dict(shipped_constants().tables[name]) for name in ERRORS})
        for score in score_sources(scored_with(runs, tables)):
            print(
                f"{score.source}: median error {score.time.median:.1%}, {score.wrong_does_not_fit} wrong no"
            )
        return
    scored = {"nothing": scored_with(runs, tables)}
    older, modern = by_file.values()
    for by, predicted in (("model", runs), ("device", modern), ("source", older)):
        scored[by] = list(held_out(predicted, solved, by, options.fold_rounds))
    profiled = from_profile(options.data / "native" / "opt350m-gh200", tables)
    errors = error_tables(scored, profiled, with_borrowed_rates(scored["nothing"], tables))
    print_figures(scored, profiled, errors)
    if options.write:
        write_constants(tables | errors)


if __name__ == "__main__":
    main()
