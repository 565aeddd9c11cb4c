"""The parts of a large space that have not been spelled out as layouts yet, each with a quick bound.

A grid is a sharding with a micro-batch size and a pp. Under each schedule and vpp it has several layouts, and
those have dozens of variants. None of them computes faster than the grid's fastest variant, or holds less
training state than its leanest. Most grids are ruled out by those two figures, before a layout is made.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.cost_model import CostModel
from pipeline.search.layout_costs import Total
from pipeline.search.layouts import Layouts
from pipeline.search.schedules.registry import find_schedule
from pipeline.search.split.bounds import SLACK
from pipeline.spec.strategy import Layout

FEW_PIPELINES = 600
"""A space of up to this many is spelled out at once."""


class Frontier:
    """One entry for each pipeline: a grid with a schedule and a vpp."""

    def __init__(self, model: CostModel, layouts: Layouts, lazy: bool) -> None:
        self._model, self._layouts = model, layouts
        pipelines = [layouts.pipelines(grid.pp) for grid in layouts.grids]
        self._pipelines = [each for own in pipelines for each in own]
        self._grids = np.repeat(np.arange(len(pipelines)), [len(own) for own in pipelines])
        self._closed = np.ones(len(self), dtype=bool)
        self.lazy = lazy and len(self) > FEW_PIPELINES
        self._least_s, self._least_bytes = self._bounds() if self.lazy else np.zeros((2, len(self)))

    def __len__(self) -> int:
        return len(self._pipelines)

    def _bounds(self) -> tuple[Floats, Floats]:
        """Work and state shared evenly among the ranks, with no sends, no update and no activations."""
        model, grids, variants = self._model, self._layouts.grids, self._layouts.variants
        deepest = {
            pp: max((vpp for _, vpp in self._layouts.pipelines(pp)), default=1)
            for pp in {g.pp for g in grids}
        }
        pairs = [variants.fastest(grid._replace(vpp=deepest[grid.pp])) for grid in grids]
        block_s = np.minimum(*map(model.totals, zip(*pairs, strict=True)))
        state = model.totals([variants.leanest(grid, self._layouts.highest_zero(grid)) for grid in grids])
        block_s, pp = (
            block_s[self._grids, :, Total.TIME_S],
            np.array([grid.pp for grid in grids])[self._grids],
        )
        total_s, largest_s = block_s @ model.chain.counts, block_s.max(axis=1)
        counts = np.array([model.problem.job.micro_batches(grid) for grid in grids])[self._grids]
        alike = defaultdict(list)
        for index, (ranks, (family, vpp)) in enumerate(zip(pp.tolist(), self._pipelines, strict=True)):
            alike[family, ranks, vpp].append(index)
        least_s = np.zeros(len(self))
        for (family, ranks, vpp), rows in alike.items():
            mean_s = total_s[rows] / ranks
            chunk_s = np.maximum(mean_s / vpp, largest_s[rows])
            least_s[rows] = find_schedule(family, ranks, vpp).least_s(
                counts[rows], total_s[rows], np.maximum(mean_s, chunk_s), chunk_s
            )
        least_bytes = (state[..., Total.STATE_BYTES] @ model.chain.counts)[self._grids] / pp * SLACK
        return np.where(least_bytes > model.problem.job.memory_limit_bytes, inf, least_s * SLACK), least_bytes

    def fastest(self, cutoff_s: float, most: int) -> list[Layout] | None:
        """The layouts of the `most` pipelines with the lowest bounds under the cutoff; None if none is."""
        return self._open(self._least_s, cutoff_s, most)

    def leanest(self, most: int) -> list[Layout] | None:
        """Likewise for those that hold the least state, and might fit."""
        return self._open(np.where(self._least_s < inf, self._least_bytes, inf), inf, most)

    def rest(self) -> list[Layout]:
        return self._open(np.zeros(len(self)), inf, len(self)) or []

    def _open(self, keys: Floats, below: float, most: int) -> list[Layout] | None:
        waiting = np.flatnonzero(self._closed & (keys < below))
        if not len(waiting):
            return None
        chosen: Ints = np.sort(
            waiting[np.argsort(keys[waiting], kind="stable")[: most if self.lazy else None]]
        )
        self._closed[chosen] = False
        wanted = defaultdict(list)
        for index, grid in zip(chosen.tolist(), self._grids[chosen].tolist(), strict=True):
            wanted[grid].append(self._pipelines[index])
        grids = self._layouts.grids
        return [layout for grid, own in wanted.items() for layout in self._layouts.of(grids[grid], own)]

    def ruled_out(self) -> Iterator[tuple[Layout, float, float]]:
        """For each grid, its most promising closed pipeline, with its bounds on time and memory."""
        closed = np.flatnonzero(self._closed)
        closed = closed[np.lexsort((self._least_s[closed], self._grids[closed]))]
        for index in closed[np.unique(self._grids[closed], return_index=True)[1]].tolist():
            schedule, vpp = self._pipelines[index]
            layout = self._layouts.grids[self._grids[index]]._replace(schedule=schedule, vpp=vpp)
            yield layout, float(self._least_s[index]), float(self._least_bytes[index])
