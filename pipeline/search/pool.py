"""All legal layouts of a search under one index, solved in batches that share pp, vpp and schedule."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Floats, Ints, level_split, starts_of
from pipeline.search.cost import price_all
from pipeline.search.cost_model import CostModel
from pipeline.search.legality import recompute_rejection, split_rule
from pipeline.search.load import PER_STAGE, rank_load
from pipeline.search.schedules.base import Schedule
from pipeline.search.split.polish import FEW_CHUNKS
from pipeline.search.split.solver import ANY_COUNT, Solver
from pipeline.search.split.task import Plans
from pipeline.spec.result import Candidate
from pipeline.spec.strategy import Layout, Strategy

_BOUND_CELLS_AT_ONCE = 200_000


class Found(NamedTuple):
    """A layout's plan. Sorting puts the fastest first, and is the same on every run."""

    step_s: float
    peak_bytes: float
    position: int
    """The layout's index in the pool."""
    split: tuple[int, ...]
    counts: tuple[int, ...]


class Bounded(NamedTuple):
    """Per layout, what no split gets under."""

    least_s: Floats
    """Infinite if no split fits."""
    least_bytes: Floats
    unlimited_s: Floats
    """The same as `least_s` if memory were unlimited."""


class Pool:
    def __init__(self, model: CostModel, recompute: str) -> None:
        self._model, layers = model, model.chain.layers
        named = {"auto": ANY_COUNT, "per-stage": PER_STAGE, "none": 0, "selective": 0, "full": layers}
        self._count = named[recompute] if recompute in named else min(int(recompute), layers)
        self.limit_bytes = model.problem.job.memory_limit_bytes
        self.layouts: list[Layout] = []
        self.least_s, self.least_bytes, self.unlimited_s = np.zeros((len(Bounded._fields), 0))
        self._seen: set[Layout] = set()
        self._solvers: list[Solver] = []
        self._numbers: dict[Schedule, int] = {}
        self._groups, self._rows = np.zeros((2, 0), np.int64)
        """Per layout: its solver, and its row there."""

    def extend(
        self, layouts: Iterable[Layout], wanted: Callable[[Layout, float, float], bool] | None = None
    ) -> Ints:
        """Adds those that it has not seen, and returns their positions.

        `wanted` chooses among them by `least_s` and `unlimited_s`.
        """
        new, first = (
            [layout for layout in dict.fromkeys(layouts) if layout not in self._seen],
            len(self.layouts),
        )
        self._seen.update(new)
        for rows, solver, bounded in self._bounded(new):
            group = [new[row] for row in rows]
            chosen = np.arange(len(group))
            if wanted:
                chosen = np.flatnonzero(
                    list(map(wanted, group, bounded.least_s.tolist(), bounded.unlimited_s.tolist()))
                )
            if len(chosen):
                self.layouts += [group[row] for row in chosen.tolist()]
                self._add(solver.take(chosen), Bounded(*(column[chosen] for column in bounded)))
        return np.arange(first, len(self.layouts))

    def _add(self, solver: Solver, bounded: Bounded) -> None:
        number, added = self._numbers.setdefault(solver.costs.schedule, len(self._solvers)), len(solver.costs)
        if number == len(self._solvers):
            self._solvers.append(solver)
        else:
            self._solvers[number] = self._solvers[number].joined(solver)
        end = len(self._solvers[number].costs)
        self._groups = np.append(self._groups, np.full(added, number))
        self._rows = np.append(self._rows, np.arange(end - added, end))
        self.least_s, self.least_bytes, self.unlimited_s = map(
            np.append, (self.least_s, self.least_bytes, self.unlimited_s), bounded
        )

    def may_fit(self, layouts: Sequence[Layout]) -> list[bool]:
        """By their bounds. They need not be legal, and are not added."""
        least_s = np.zeros(len(layouts))
        for rows, _, bounded in self._bounded(layouts):
            least_s[rows] = bounded.least_s
        return list((least_s < np.inf).tolist())

    def _bounded(self, layouts: Sequence[Layout]) -> Iterator[tuple[list[int], Solver, Bounded]]:
        """In groups: their indices in `layouts`, a solver, and their bounds."""
        problem, by_pipeline = self._model.problem, defaultdict(list)
        for row, layout in enumerate(layouts):
            by_pipeline[layout.pp, layout.vpp, layout.schedule].append(row)
        rows = [own for _, own in sorted(by_pipeline.items())]
        groups = [[layouts[row] for row in own] for own in rows]
        for own, group, costs in zip(rows, groups, self._model.costs_by_group(groups), strict=True):
            counts = [
                self._count and (0 if recompute_rejection(problem, each) else self._count) for each in group
            ]
            solver = Solver(costs, split_rule(problem, costs.pp, costs.vpp), np.array(counts))
            size = _BOUND_CELLS_AT_ONCE // (self._model.chain.layers + 3 * costs.chunks) + 1
            pieces = [solver] if len(group) <= size else map(solver.take, _slices(len(group), size))
            parts = [piece.least(self.limit_bytes) for piece in pieces]
            yield own, solver, Bounded(*map(np.concatenate, zip(*parts, strict=True)))

    def _batches(self, positions: Ints) -> Iterator[tuple[Ints, Solver]]:
        """Which of `positions` share a group, and a solver for just those."""
        groups = self._groups[positions]
        for group in sorted(set(groups.tolist())):
            which = np.flatnonzero(groups == group)
            yield which, self._solvers[group].take(self._rows[positions[which]])

    def even_peak_bytes(self, positions: Ints) -> Floats:
        """What each needs with an even split and no recompute of whole layers."""
        peaks = np.zeros(len(positions))
        for which, solver in self._batches(positions):
            split = np.array([level_split(self._model.chain.layers, solver.costs.chunks)])
            peaks[which] = rank_load(solver.costs, starts_of(split), split, 0 * split).memory_bytes.max(
                axis=1
            )
        return peaks

    def solve(
        self, positions: Ints, limit_bytes: Floats | float, cutoff_s: float = np.inf, per_stage: bool = False
    ) -> list[Found]:
        """The plans that fit. `per_stage` frees the counts, and settles for a good split."""
        limits = np.broadcast_to(np.asarray(limit_bytes, dtype=np.float64), len(positions))
        found = []
        for which, solver in self._batches(positions):
            if per_stage:
                solver = replace(solver, count=np.where(solver.count == 0, 0, PER_STAGE), quick=True)
            found += _unpack(solver.solve(limits[which], cutoff_s), positions[which])
        return found

    def small_and_inexact(self, positions: Ints) -> Iterator[Found]:
        """An even split, not known to fit, for each of these layouts that a local search can cover well."""
        groups = self._groups[positions]
        wanted = np.array(
            [not solver.exact and solver.costs.chunks <= FEW_CHUNKS for solver in self._solvers], dtype=bool
        )
        for position in positions[wanted[groups]].tolist():
            layout = self.layouts[position]
            split = level_split(self._model.chain.layers, layout.pp * layout.vpp)
            yield Found(np.inf, np.inf, position, split, (max(split),) * layout.pp)

    def polish(self, found: Found, limit_bytes: float) -> Found | None:
        position = np.array([found.position])
        _, solver = next(self._batches(position))
        if solver.exact:
            return found
        plan = Plans._make(
            np.array([field]) for field in (found.split, found.counts, found.step_s, found.peak_bytes)
        )
        solver.polish(0, plan, limit_bytes)
        return next(iter(_unpack(plan, position)), None)

    def price(self, plans: Sequence[Found]) -> list[Candidate]:
        priced: dict[int, Candidate] = {}
        for which, solver in self._batches(np.array([plan.position for plan in plans], dtype=np.int64)):
            chosen = [plans[index] for index in which.tolist()]
            strategies = [Strategy(self.layouts[plan.position], plan.split, plan.counts) for plan in chosen]
            priced.update(zip(which.tolist(), price_all(self._model, solver.costs, strategies), strict=True))
        return [priced[index] for index in range(len(plans))]


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _unpack(plans: Plans, positions: Ints) -> list[Found]:
    fits = np.flatnonzero(np.isfinite(plans.step_s))
    splits, counts, step_s, peak_bytes = plans.take(fits)
    # A count above the largest chunk says no more than that chunk's size.
    counts = np.minimum(counts, splits.max(axis=1, keepdims=True, initial=0))
    columns = (step_s.tolist(), peak_bytes.tolist(), positions[fits].tolist())
    return list(map(Found, *columns, map(tuple, splits.tolist()), map(tuple, counts.tolist())))
