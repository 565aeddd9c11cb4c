"""Finds the fastest layouts of a pool by branch and bound, and adds the variants that could join them."""

from collections.abc import Callable, Iterable
from math import inf

import numpy as np
from numpy.typing import NDArray

from pipeline.search.chain import Floats, Ints
from pipeline.search.pool import Found, Pool
from pipeline.search.variants import Variants
from pipeline.spec.strategy import Layout

_NEAR_THE_BEST = 1.04
"""A variant is tried only if its layout, with unlimited memory, might come this close to the best plan."""
_UNLIMITED_BYTES = 1e30
_FIRST_WAVE = 256
_PLAINER_TRIED = 12


class Leaders:
    """The `keep` fastest plans so far, and for each layout of the pool what is known of it."""

    def __init__(self, pool: Pool, limit_bytes: int) -> None:
        self.pool, self._limit_bytes = pool, limit_bytes
        self.least_s, self.least_bytes = pool.bounds(limit_bytes)
        self.slower_than_s = self.least_s.copy()
        """A time that it cannot beat; infinite if it does not fit."""
        self.best: list[Found] = []
        self._keep: int | None = None
        self._near = _NEAR_THE_BEST

    def solve(self, keep: int | None) -> None:
        self._keep = keep
        self._solve(np.arange(len(self.least_s)))

    def _solve(self, positions: Ints, cutoff_s: float = inf) -> None:
        keep, least_s = self._keep, self.least_s
        waiting = positions[np.argsort(least_s[positions], kind="stable")]
        size = len(waiting) if keep is None else keep + keep // 2 + 16
        while True:
            cutoff_s = min(cutoff_s, self.best[-1].step_s if len(self.best) == keep else inf)
            if not len(waiting := waiting[least_s[waiting] < cutoff_s]):
                return
            batch, waiting = waiting[:size], waiting[size:]
            solved = self.pool.solve(batch, self._limit_bytes, cutoff_s)
            self.slower_than_s[batch] = cutoff_s
            self.slower_than_s[[found.position for found in solved]] = [found.step_s for found in solved]
            self.best = sorted(self.best + solved)[:keep]
            size *= 2

    def add_variants(self, variants: Variants, everywhere: bool) -> None:
        """`everywhere` tries them on every layout that memory holds back, however slow."""
        self._near = inf if everywhere else _NEAR_THE_BEST
        unlimited_s = self.pool.bounds(_UNLIMITED_BYTES)[0]
        self._in_waves(variants.offloading, unlimited_s, self.slower_than_s > unlimited_s)
        unlimited_s = np.concatenate([unlimited_s, self.pool.bounds(_UNLIMITED_BYTES, len(unlimited_s))[0]])
        could_fit = self._might_fit(self._limit_bytes)
        self._in_waves(
            variants.recomputing_modules, unlimited_s, could_fit & (self.slower_than_s > unlimited_s)
        )
        leading = [found.position for found in self.best[: None if everywhere else _PLAINER_TRIED]]
        self._add(variants.plainer, leading, inf)

    def add_leaner(self, variants: Variants, needed_bytes: float) -> None:
        """Where nothing fits: the variants that might need less than the nearest miss. None is solved."""
        for vary in (variants.recomputing_modules, variants.plainer):
            self._add(vary, np.flatnonzero(self._might_fit(needed_bytes)).tolist(), cutoff_s=0)
        self.slower_than_s[:] = inf

    def _might_fit(self, limit_bytes: float) -> NDArray[np.bool_]:
        """No set of modules frees more than recomputing whole layers does, where a layout allows that."""
        forbids = np.array([layout.ep_overlap or layout.selective for layout in self.pool.layouts])
        return self.least_bytes <= limit_bytes * np.where(forbids, 2, 1)

    def _threshold_s(self) -> float:
        return self.best[0].step_s * self._near if self.best else inf

    def _in_waves(
        self, vary: Callable[[Layout], Iterable[Layout]], unlimited_s: Floats, wanted: NDArray[np.bool_]
    ) -> None:
        """The most promising layouts first, so that a better plan among them rules the rest out."""
        waiting, size = np.flatnonzero(wanted)[np.argsort(unlimited_s[wanted], kind="stable")], _FIRST_WAVE
        while len(waiting := waiting[unlimited_s[waiting] < self._threshold_s()]):
            self._add(vary, waiting[:size].tolist(), self._threshold_s())
            waiting, size = waiting[size:], 4 * size

    def _add(self, vary: Callable[[Layout], Iterable[Layout]], positions: list[int], cutoff_s: float) -> None:
        first = len(self.pool.layouts)
        if not self.pool.extend(new for position in positions for new in vary(self.pool.layouts[position])):
            return
        least_s, least_bytes = self.pool.bounds(self._limit_bytes, first)
        self.least_s = np.concatenate([self.least_s, least_s])
        self.least_bytes = np.concatenate([self.least_bytes, least_bytes])
        self.slower_than_s = np.concatenate([self.slower_than_s, least_s])
        self._solve(np.arange(first, len(self.least_s)), cutoff_s)
