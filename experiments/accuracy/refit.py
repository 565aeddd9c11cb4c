"""Refits the default constants to the public runs, and measures them on runs left out of the fit.

    python experiments/accuracy/refit.py ../shared/data             # from the shipped constants
    python experiments/accuracy/refit.py ../shared/data --afresh    # from the priors
    python experiments/accuracy/refit.py ../shared/data --write     # and ship the result
    python experiments/accuracy/refit.py ../shared/data --rounds 0  # score the shipped constants as they are

It prints the tables of docs/accuracy.md.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np
from figures import NOISY, error_tables, print_figures
from fitting import Fit, MemoryFit, Tables, TimeFit, device_of, predictions
from parameters import CENTRES

from pipeline.accuracy.prediction import Basis, build_case, predict
from pipeline.accuracy.scoring import Scored
from pipeline.curves.derive import derive_curves
from pipeline.ingest.native import read_folder
from pipeline.ingest.runs_csv import read_runs
from pipeline.planning.constants import BASE, CONSTANTS_FILE, SEEN, Constants, shipped_constants
from pipeline.planning.problem import Profiled
from pipeline.spec.run import MeasuredRun

FOLDS = 4
LARGE_SOURCE_RUNS = 300

HOLD_OUT: dict[str, Callable[[MeasuredRun], Hashable]] = {
    "model": lambda run: run.model,
    "width": lambda run: run.setup.widths.hidden,
    "source": lambda run: run.source,
}


class Solved:
    """A fit to all its runs, with the slopes there."""

    def __init__(self, fit: Fit, taken: np.ndarray, start: Tables, rounds: int) -> None:
        self.fit, self.taken = fit, taken
        centres = [CENTRES[name] if table == BASE else 1.0 for table, name in fit.keys]
        values = [start.get(table, {}).get(name) for table, name in fit.keys]
        self.x = np.log([(value or centre) / centre for value, centre in zip(values, centres, strict=True)])
        if not rounds:
            self.slopes = fit.slopes(self.x, taken)
        for _ in range(rounds):
            self.slopes = fit.slopes(self.x, taken)
            self.x, cost = fit.improve(self.x, self.slopes, taken, steps=4)
            print(
                f"{type(fit).__name__}: {len(fit.keys)} parameters, {taken.sum()} runs, loss {cost:.1f}",
                flush=True,
            )

    def tables(self, left_out: set[int]) -> Tables:
        used = self.taken & np.array([id(run) not in left_out for run in self.fit.runs])
        same = (used == self.taken).all()
        return self.fit.tables(self.x if same else self.fit.without(self.x, self.slopes, used))


def sample(runs: Sequence[MeasuredRun]) -> np.ndarray:
    """Of a large source, one depth for each width: depth teaches the fit nothing, and runs cost time."""
    sizes = Counter(run.source for run in runs)
    depths: dict[Hashable, set[int]] = {}
    for run in runs:
        depths.setdefault((run.source, run.setup.widths.hidden), set()).add(run.setup.widths.layers)
    middle = {key: sorted(layers)[(len(layers) - 1) // 2] for key, layers in depths.items()}
    return np.array(
        [
            sizes[run.source] < LARGE_SOURCE_RUNS
            or run.setup.widths.layers == middle[run.source, run.setup.widths.hidden]
            for run in runs
        ]
    )


def merged(solved: Sequence[Solved], left_out: set[int]) -> Tables:
    time, memory = (one.tables(left_out) for one in solved)
    # The memory fit leaves the base values as they are.
    return {name: memory.get(name, {}) | time.get(name, {}) for name in time | memory}


def held_out(runs: Sequence[MeasuredRun], solved: Sequence[Solved], by: str) -> list[Scored]:
    """Every run, predicted with constants that were fitted without its group."""
    groups = sorted({(run.source, HOLD_OUT[by](run)) for run in runs})
    folds = len(groups) if by == "source" else FOLDS
    fold_of = {group: index % folds for index, group in enumerate(groups)}
    scored = []
    for fold in range(folds):
        own = [run for run in runs if fold_of[run.source, HOLD_OUT[by](run)] == fold]
        scored += map(Scored, own, predictions(own, merged(solved, set(map(id, own)))))
    return scored


def from_profile(folder: Path, tables: Tables) -> list[Scored]:
    profile = read_folder(folder)
    basis = Basis(device_of(profile.info.device), Profiled("", profile.info, derive_curves(profile)))
    runs, _ = read_runs(folder / "runs.csv")
    return [Scored(run, predict(build_case(run.setup, basis, Constants(tables)))) for run in runs]


def write_constants(tables: Tables) -> None:
    lines = [
        "# Written by experiments/accuracy/refit.py; docs/accuracy.md has the method.",
        "# A constant is its base value times its factors for the device's generation and for the framework.",
    ]
    for name, table in tables.items():
        factors = name in tables[SEEN] or (any(key in CENTRES for key in table) and name != BASE)
        kept = {key: value for key, value in table.items() if not factors or abs(value - 1) >= 0.005}
        lines += ["", f"[{name}]", *(f"{key} = {float(f'{value:.4g}')!r}" for key, value in kept.items())]
    CONSTANTS_FILE.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds runs/training.csv")
    parser.add_argument("--afresh", action="store_true", help="start from the priors")
    parser.add_argument(
        "--rounds", type=int, help="how often to improve the constants (1, or 6 with --afresh)"
    )
    parser.add_argument("--write", action="store_true", help=f"write {CONSTANTS_FILE.name}")
    options = parser.parse_args()
    runs, _ = read_runs(options.data / "runs" / "training.csv")
    start = {} if options.afresh else shipped_constants().tables
    rounds = (6 if options.afresh else 1) if options.rounds is None else options.rounds
    fits = TimeFit(runs, NOISY), MemoryFit(runs)
    solved = [Solved(fit, sample(fit.runs), start, rounds) for fit in fits]
    tables = merged(solved, set())
    scored = {"nothing": list(map(Scored, runs, predictions(runs, tables)))}
    scored |= {by: held_out(runs, solved, by) for by in HOLD_OUT}
    profiled = from_profile(options.data / "native" / "opt350m-gh200", tables)
    print_figures(scored, profiled)
    if options.write:
        seen = Counter(device_of(run.setup.device).generation for run in runs)
        write_constants(tables | {SEEN: dict(sorted(seen.items()))} | error_tables(scored, profiled))


if __name__ == "__main__":
    main()
