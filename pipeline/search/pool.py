"""All legal layouts of a search under one index, solved in batches that share pp, vpp and schedule."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Floats, Ints, level_split
from pipeline.search.cost import price_all
from pipeline.search.cost_model import CostModel
from pipeline.search.legality import recompute_rejection, split_rule
from pipeline.search.load import PER_STAGE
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


class Pool:
    def __init__(self, model: CostModel, legal: Iterable[Layout], recompute: str) -> None:
        self._model, layers = model, model.chain.layers
        named = {"auto": ANY_COUNT, "per-stage": PER_STAGE, "none": 0, "selective": 0, "full": layers}
        self._count = named[recompute] if recompute in named else min(int(recompute), layers)
        self.layouts: list[Layout] = []
        self._solvers: list[Solver] = []
        self._firsts = np.zeros(1, np.int64)
        self.extend(legal)

    def extend(self, layouts: Iterable[Layout]) -> bool:
        """Those that it has already are passed over. Returns whether any was new."""
        problem, known, groups = self._model.problem, set(self.layouts), defaultdict(list)
        for layout in dict.fromkeys(layouts):
            if layout not in known:
                groups[layout.pp, layout.vpp, layout.schedule].append(layout)
        for _, group in sorted(groups.items()):
            counts = np.array(
                [0 if recompute_rejection(problem, layout) else self._count for layout in group]
            )
            rule = split_rule(problem, group[0].pp, group[0].vpp)
            self._solvers.append(Solver(self._model.costs(group), rule, counts))
            self.layouts += group
            self._firsts = np.append(self._firsts, len(self.layouts))
        return bool(groups)

    def _groups_of(self, positions: Ints) -> Ints:
        return np.searchsorted(self._firsts, positions, side="right") - 1

    def _batches(self, positions: Ints) -> Iterator[tuple[Ints, Solver]]:
        """Which of `positions` share a group, and a solver for just those."""
        groups = self._groups_of(positions)
        for group in sorted(set(groups.tolist())):
            which = np.flatnonzero(groups == group)
            yield which, self._solvers[group].take(positions[which] - self._firsts[group])

    def bounds(self, limit_bytes: float, start: int = 0) -> tuple[Floats, Floats]:
        """Per layout, a step time and a peak that no split gets under. The time is infinite if none fits.

        `start` is where an earlier `extend` began, and only the layouts from there on are bounded.
        """
        step_s: list[Floats] = [np.zeros(0)]
        least_bytes: list[Floats] = [np.zeros(0)]
        for whole in self._solvers[np.searchsorted(self._firsts, start) :]:
            rows = _BOUND_CELLS_AT_ONCE // (self._model.chain.layers + 3 * whole.costs.chunks) + 1
            for first in range(0, len(whole.costs), rows):
                solver = whole.take(np.arange(first, min(first + rows, len(whole.costs))))
                step_s.append(solver.least_step_s(np.full(len(solver.costs), limit_bytes)))
                least_bytes.append(solver.least_bytes())
        return np.concatenate(step_s), np.concatenate(least_bytes)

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
        groups = self._groups_of(positions)
        wanted = np.array(
            [not solver.exact and solver.costs.chunks <= FEW_CHUNKS for solver in self._solvers]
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


def _unpack(plans: Plans, positions: Ints) -> list[Found]:
    fits = np.flatnonzero(np.isfinite(plans.step_s))
    splits, counts, step_s, peak_bytes = plans.take(fits)
    # A count above the largest chunk says no more than that chunk's size.
    counts = np.minimum(counts, splits.max(axis=1, keepdims=True, initial=0))
    columns = (step_s.tolist(), peak_bytes.tolist(), positions[fits].tolist())
    return list(map(Found, *columns, map(tuple, splits.tolist()), map(tuple, counts.tolist())))
