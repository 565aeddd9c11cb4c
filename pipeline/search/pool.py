"""All legal layouts of a search under one index, solved in batches that share pp, vpp and schedule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Floats, Ints, level_split
from pipeline.search.cost import price_all
from pipeline.search.cost_model import CostModel
from pipeline.search.legality import split_rule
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
    def __init__(
        self, model: CostModel, legal: Mapping[tuple[int, int, str], Sequence[Layout]], recompute: str
    ) -> None:
        self._model = model
        groups = [layouts for _, layouts in sorted(legal.items())]
        self.layouts = [layout for layouts in groups for layout in layouts]
        self._firsts = np.cumsum([0, *map(len, groups)])
        named = {
            "auto": ANY_COUNT,
            "per-stage": PER_STAGE,
            "none": 0,
            "selective": 0,
            "full": model.chain.layers,
        }
        count = named[recompute] if recompute in named else min(int(recompute), model.chain.layers)
        self._solvers = [
            Solver(
                model.costs(layouts),
                split_rule(model.problem, layouts[0].pp, layouts[0].vpp),
                np.array([0 if layout.selective else count for layout in layouts]),
            )
            for layouts in groups
        ]

    def _groups_of(self, positions: Ints) -> Ints:
        return np.searchsorted(self._firsts, positions, side="right") - 1

    def _batches(self, positions: Ints) -> Iterator[tuple[Ints, Solver]]:
        """Which of `positions` share a group, and a solver for just those."""
        groups = self._groups_of(positions)
        for group in sorted(set(groups.tolist())):
            which = np.flatnonzero(groups == group)
            yield which, self._solvers[group].take(positions[which] - self._firsts[group])

    def bounds(self, limit_bytes: float) -> tuple[Floats, Floats]:
        """Per layout, a step time and a peak that no split gets under. The time is infinite if none fits."""
        step_s, least_bytes = [], []
        for whole in self._solvers:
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
