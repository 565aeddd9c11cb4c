"""Chooses the method for a group of layouts, and the recompute counts and table sizes worth trying."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipeline.frameworks.base import SplitRule
from pipeline.search.chain import Floats, Ints
from pipeline.search.layout_costs import LayoutCosts, Total
from pipeline.search.load import PER_STAGE
from pipeline.search.split import listed
from pipeline.search.split.bounds import Bounds, Relaxed
from pipeline.search.split.interleaved import split_by_rank
from pipeline.search.split.mixed import split_mixed
from pipeline.search.split.polish import polish
from pipeline.search.split.task import Plans, Task, evaluate, no_plans, replayed_step_s
from pipeline.search.split.uniform import split_uniform

ANY_COUNT = -2
"""In place of a recompute count: the best single count for all stages."""
MOST_MIXED_LAYERS = 160
"""The exact search over mixed layers, or per-stage counts, grows with the cube of the layers."""
_COUNTS_AT_ONCE = 6
_PARTS = 3
_MANY_ROWS = 200
_CELLS_AT_ONCE = 400_000
"""Keeps each table to a few megabytes, whatever the model."""
_FEW_CELLS = 50_000
"""A table this small stays in the cache, and costs little more than NumPy's calls do."""


def _priced(split: Callable[[Task], Ints]) -> Callable[[Task], Plans]:
    return lambda task: evaluate(task, split(task))


@dataclass(frozen=True)
class Solver:
    """Layouts of one schedule, pp and vpp."""

    costs: LayoutCosts
    rule: SplitRule
    count: Ints
    """Per layout: a recompute count, ANY_COUNT or PER_STAGE."""
    quick: bool = False
    """Settle for a good split where the exact one is slow to find."""

    def take(self, rows: Ints | slice) -> "Solver":
        taken = Solver(self.costs.take(rows), self.rule, self.count[rows], self.quick)
        if "_relaxed" in vars(self):
            vars(taken)["_relaxed"] = self._relaxed.take(rows, taken.costs)
        return taken

    def joined(self, other: "Solver") -> "Solver":
        return Solver(
            self.costs.joined(other.costs), self.rule, np.append(self.count, other.count), self.quick
        )

    @cached_property
    def _least(self) -> Ints:
        return np.array(self.rule.least_layers(self.costs.chunks))

    @cached_property
    def _relaxed(self) -> Relaxed:
        return Relaxed(self.costs, level_chunks=not self.exact)

    @cached_property
    def _few_splits(self) -> bool:
        return (
            self.costs.chunks <= listed.FEW
            and not self.costs.schedule.replayed
            and listed.count_splits(self.costs.chain.layers, self._least) <= listed.FEW
        )

    @property
    def _uniform(self) -> bool:
        return self.costs.plain_1f1b and self.costs.chain.layer_kinds == 1 and PER_STAGE not in self.count

    @property
    def _tabulated(self) -> bool:
        return self.costs.plain_1f1b and self.costs.chain.layers <= MOST_MIXED_LAYERS and not self.quick

    @cached_property
    def exact(self) -> bool:
        return self.rule.form != "any" or self._uniform or self._tabulated or self._few_splits

    def least(self, limit_bytes: float) -> tuple[Floats, Floats, Floats]:
        """Bounds on the time (infinite if nothing fits), the peak, and the time with unlimited memory."""
        least_bytes = self._relaxed.least_bytes((self.count != 0).astype(np.float64))
        least_s, rows = np.full(len(least_bytes), np.inf), np.flatnonzero(least_bytes <= limit_bytes)
        # A table of all counts is the dear part, so it is made only for the layouts that need it.
        pinned = self.count[rows] != ANY_COUNT
        for own in (rows[pinned], rows[~pinned]) if len(rows) > _MANY_ROWS else (rows,):
            if len(own):
                bounds = self.take(own)._bounds(np.full(len(own), float(limit_bytes)))[0]
                least_s[own] = bounds.step_s.min(axis=1)
        return least_s, least_bytes, self._relaxed.unlimited_s(np.maximum(self.count, 0))

    def _bounds(self, limit_bytes: Floats) -> tuple[Bounds, Ints]:
        """A column per recompute count; the last stands for that count and all above it."""
        layers, count = self.costs.chain.layers, self.count[:, None]
        free = bool((count == ANY_COUNT).any())
        columns = np.arange(min(-(-layers // self.costs.chunks) + 2, layers) + 1 if free else 1)
        counts = np.where(count == ANY_COUNT, columns, count)
        open_ended = (counts == PER_STAGE) | ((count == ANY_COUNT) & (columns == columns[-1]))
        return self._relaxed.bounds(
            limit_bytes, np.where(open_ended, layers, counts), np.maximum(counts, 0)
        ), counts

    def solve(self, limit_bytes: Floats, cutoff_s: float = np.inf) -> Plans:
        """Each layout's fastest plan that fits, if that is under `cutoff_s`."""
        if self.rule.recomputes_all_or_none and (free := self.count < 0).any():
            none, every = (
                replace(self, count=np.where(free, count, self.count)).solve(limit_bytes, cutoff_s)
                for count in (0, self.costs.chain.layers)
            )
            none.improve(np.arange(len(self.costs)), every)
            return none
        costs, best = self.costs, no_plans(self.costs)
        bounds, counts = self._bounds(limit_bytes)
        everyone, column = np.arange(len(costs)), bounds.step_s.argmin(axis=1)
        most = np.minimum(bounds.most, costs.chain.layers - np.sort(self._least)[: -costs.vpp].sum())

        # First the most promising count in a narrow table. Its time rules out most counts and wide tables.
        layer_s = np.maximum(self._relaxed.layer[:, Total.TIME_S], 1e-30)
        pinned = self._relaxed.pinned[..., Total.TIME_S].sum(axis=1) / layer_s
        narrow = (
            bounds.level[everyone, column]
            + np.ceil((pinned + costs.chain.layers - self._relaxed.layers) / costs.pp)
            + 1
        )
        narrow = np.minimum(narrow, most[everyone, column]).astype(np.int64)
        if not len(rows := np.flatnonzero(bounds.step_s[everyone, column] < cutoff_s)):
            return best
        tried = np.zeros(len(costs), np.int64)
        tried[rows] = self._try(best, rows, counts[rows, column[rows]], narrow[rows], limit_bytes, cutoff_s)

        target_s = np.minimum(best.step_s, cutoff_s)
        widths = np.minimum(most, np.maximum(self._relaxed.widest(target_s), 0)[:, None]).astype(np.int64)
        rows, wanted, widths = self._remaining(bounds.step_s < target_s[:, None], counts, widths)
        if not self.exact:
            widths = np.minimum(widths, narrow[rows] + narrow[rows] // 4)
        new = (wanted != counts[rows, column[rows]]) | (widths > tried[rows])
        try_all = self._try if self.exact else self._try_coarse_to_fine
        rows, wanted, widths = rows[new], wanted[new], widths[new]
        if self._uniform and self.rule.form == "any" and costs.pp > 1:
            rows, wanted, widths = self._narrowed(best, rows, wanted, widths, limit_bytes, cutoff_s)
        try_all(best, rows, wanted, widths, limit_bytes, cutoff_s)
        if costs.schedule.replayed and len(rows := np.flatnonzero(best.step_s < cutoff_s)):
            best.step_s[rows] = replayed_step_s(costs.take(rows), best.splits[rows], best.counts[rows])
        best.step_s[best.step_s >= cutoff_s] = np.inf
        return best

    def _remaining(self, promising: NDArray[np.bool_], counts: Ints, widths: Ints) -> tuple[Ints, Ints, Ints]:
        """(layout, count, width) for each column still in the running, the open-ended one spelled out."""
        promising = promising & ((self.count == ANY_COUNT)[:, None] | (np.arange(counts.shape[1]) == 0))
        rows, columns = np.nonzero(promising)
        wanted, width = counts[rows, columns], widths[rows, columns]
        open_ended = (self.count[rows] == ANY_COUNT) & (columns == counts.shape[1] - 1)
        copies = np.where(open_ended, np.maximum(width - wanted, 0) + 1, 1)
        above = np.arange(copies.sum()) - np.repeat(np.cumsum(copies) - copies, copies)
        return np.repeat(rows, copies), np.repeat(wanted, copies) + above, np.repeat(width, copies)

    def _batches(self, widths: Ints) -> Iterator[tuple[Ints, int]]:
        """Which of these rows to solve together, being of like width, and the width of their table."""
        widths = np.maximum(widths, max(-(-self.costs.chain.layers // self.costs.pp), int(self._least.max())))
        order = np.argsort(-widths, kind="stable")
        most_cells = _FEW_CELLS if self._uniform else _CELLS_AT_ONCE
        while len(order):
            width = int(widths[order[0]])
            cells, size = self._method(width)[1], len(order)
            if cells * size >= _FEW_CELLS:
                size = min(int(np.count_nonzero(2 * widths[order] >= width)), most_cells // cells + 1)
            yield np.sort(order[:size]), width
            order = order[size:]

    def _task(
        self, best: Plans, rows: Ints, counts: Ints, width: int, limits: Floats, cutoff_s: float
    ) -> Task:
        target_s = np.minimum(best.step_s[rows], cutoff_s)
        return Task(self.costs.take(rows), counts, limits[rows], target_s, self._least, width)

    def _try(
        self, best: Plans, rows: Ints, counts: Ints, widths: Ints, limit_bytes: Floats, cutoff_s: float
    ) -> Ints:
        """Solve these rows into `best`. Returns the widths really used."""
        used = widths.copy()
        for batch, width in self._batches(widths):
            task = self._task(best, rows[batch], counts[batch], width, limit_bytes, cutoff_s)
            best.improve(rows[batch], self._method(width)[0](task))
            used[batch] = width
        return used

    def _narrowed(
        self, best: Plans, rows: Ints, counts: Ints, widths: Ints, limit_bytes: Floats, cutoff_s: float
    ) -> tuple[Ints, Ints, Ints]:
        """Rules out whole ranges of counts, since a deep model has too many to try each. They come sorted.

        A higher count takes more time and less memory. So no count in a range beats the best split that has
        the time of the range's lowest count and the memory of its highest. Ranges that survive are cut again.
        """
        ranges = rows
        while True:
            first, end = np.searchsorted(ranges, ranges), np.searchsorted(ranges, ranges, side="right")
            wide = end - first > _COUNTS_AT_ONCE
            if not wide.any() or self.costs.pp * widths[wide].sum() < _FEW_CELLS:
                return rows, counts, widths
            part = wide * (np.arange(len(rows)) - first) * _PARTS // (end - first)
            _, lows, ranges = np.unique(first * _PARTS + part, return_index=True, return_inverse=True)
            highs, survives = np.append(lows[1:], len(rows)) - 1, ~wide[lows]
            tried = np.flatnonzero(wide[lows])
            for batch, width in self._batches(np.maximum.reduceat(widths, lows)[tried]):
                low, high = lows[tried[batch]], highs[tried[batch]]
                task = self._task(best, rows[low], counts[low], width, limit_bytes, cutoff_s)
                splits = split_uniform(task, memory_count=counts[high])
                real = evaluate(task._replace(recompute=counts[high]), splits)
                best.improve(rows[low], real)
                least_s = evaluate(task._replace(limit_bytes=np.full(len(low), np.inf)), splits).step_s
                target_s = np.minimum(best.step_s[rows[low]], cutoff_s)
                survives[tried[batch]] = np.isfinite(real.step_s) & (least_s < target_s)
            kept = survives[ranges]
            rows, counts, widths, ranges = rows[kept], counts[kept], widths[kept], ranges[kept]

    def _try_coarse_to_fine(
        self, best: Plans, rows: Ints, counts: Ints, widths: Ints, limit_bytes: Floats, cutoff_s: float
    ) -> None:
        """A few of each layout's counts at a time, closing in on the best. Rows and counts come sorted."""
        while len(rows):
            first, end = np.searchsorted(rows, rows), np.searchsorted(rows, rows, side="right")
            stride = -((first - end) // _COUNTS_AT_ONCE)
            now = (end - 1 - np.arange(len(rows))) % stride == 0
            self._try(best, rows[now], counts[now], widths[now], limit_bytes, cutoff_s)
            later = ~now & np.isfinite(best.step_s[rows]) & (np.abs(counts - best.counts[rows, 0]) < stride)
            rows, counts, widths = rows[later], counts[later], widths[later]

    def _method(self, width: int) -> tuple[Callable[[Task], Plans], int]:
        """The method, and the table cells that it needs for a row."""
        costs, layers = self.costs, self.costs.chain.layers
        if self.rule.form == "even" or costs.chunks == 1:
            splits = listed.even_splits(layers, costs.chunks)
        elif self.rule.form == "first_last":
            splits = listed.first_last_splits(layers, costs.pp, costs.vpp, width)
        elif self._uniform:
            return _priced(split_uniform), costs.pp * (width + 1)
        elif self._tabulated:
            starts = len(costs.chain.windows(width)[0])
            return _priced(split_mixed), (costs.pp * starts + layers) * (width + 1)
        elif self._few_splits:
            splits = listed.every_split(layers, tuple(self._least.tolist()))
        else:
            return split_by_rank, 2 * costs.chunks * width
        return _priced(lambda task: listed.split_listed(task, splits)), costs.chunks * max(len(splits), 1)

    def polish(self, row: int, plan: Plans, limit_bytes: float) -> None:
        """Spend more on one inexact plan, in place."""
        count, layers = self.count[row : row + 1], self.costs.chain.layers
        if self.rule.recomputes_all_or_none:
            count = np.array([layers * plan.counts.any()])
        task = Task(
            self.costs.take(slice(row, row + 1)),
            count,
            np.array([limit_bytes]),
            plan.step_s,
            self._least,
            layers,
        )
        polish(task, plan, np.arange(layers - self._least.sum() + 2) if count[0] == ANY_COUNT else count)
