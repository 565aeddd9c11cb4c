"""Finds the fastest layouts of a space by branch and bound, and adds the variants that could join them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from math import inf

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.cost_model import grid_of
from pipeline.search.frontier import FEW_PIPELINES, Frontier
from pipeline.search.pool import Found, Pool
from pipeline.search.variants import Variants
from pipeline.spec.strategy import Layout

NEAR_THE_BEST = 1.04
"""A variant is tried only if its layout, with unlimited memory, might come this close to the best plan."""
_ROOMY = 0.9
"""Memory does not hold a layout back if an even split without recompute needs less than this share."""
_FIRST_WAVE = 2048
_SEEDS = 30
_PLAINER_TRIED = 12


class Leaders:
    """The `keep` fastest plans so far, and for each layout of the pool what is known of it."""

    def __init__(self, pool: Pool, frontier: Frontier, everywhere: bool) -> None:
        """`everywhere` tries variants on every layout that memory holds back, however slow."""
        self.pool, self.frontier = pool, frontier
        self.slower_than_s: Floats = np.zeros(0)
        """A time that it cannot beat; infinite if it does not fit."""
        self.best: list[Found] = []
        self._keep: int | None = None
        self._near, self._sure_within = inf if everywhere else NEAR_THE_BEST, inf

    def open_until(self, may_fit: int) -> int:
        """Adds the most promising layouts, until more than this many may fit. Returns how many may."""
        size = FEW_PIPELINES // 2
        while (count := np.count_nonzero(self.pool.least_s < inf)) <= may_fit:
            if (wave := self.frontier.fastest(inf, size)) is None:
                self._extend(self.frontier.rest())
                break
            self._extend(wave)
            size *= 2
        return int(count)

    def solve(self, keep: int | None, variants: Variants | None, sure_within: float = inf) -> None:
        """Once it has `keep` plans, it skips the layouts that cannot be within that factor of the best."""
        self._keep, self._sure_within, size, first = keep, sure_within, 2 * FEW_PIPELINES, 0
        while True:
            self._solve(np.arange(first, len(self.pool.layouts)))
            if variants:
                self._add_variants(variants, first)
            first = len(self.pool.layouts)
            if (wave := self.frontier.fastest(self._cutoff_s(), size)) is None:
                break
            self._extend(wave)
            size *= 4
        if not self.best:
            self._extend(self.frontier.rest())
        elif variants:
            leading = self.best[: None if self._near == inf else _PLAINER_TRIED]
            plainer = _varied(variants.plainer, self._at([found.position for found in leading]))
            self._solve(self._extend(filter(variants.is_legal, plainer)))

    def _extend(
        self, layouts: Iterable[Layout], wanted: Callable[[Layout, float, float], bool] | None = None
    ) -> Ints:
        positions = self.pool.extend(layouts, wanted)
        self.slower_than_s = np.append(self.slower_than_s, self.pool.least_s[positions])
        return positions

    def _cutoff_s(self) -> float:
        if len(self.best) != self._keep:
            return inf
        return min(self.best[-1].step_s, self.best[0].step_s * self._sure_within)

    def _solve(self, positions: Ints, cutoff_s: float = inf) -> None:
        keep, least_s = self._keep, self.pool.least_s
        waiting = positions[np.argsort(least_s[positions], kind="stable")]
        size = len(waiting) if keep is None else (keep + keep // 2 + 16) * (2 if self.best else 1)
        while len(waiting := waiting[least_s[waiting] < (cutoff_s := min(cutoff_s, self._cutoff_s()))]):
            batch, waiting = waiting[:size], waiting[size:]
            solved = self.pool.solve(batch, self.pool.limit_bytes, cutoff_s)
            self.slower_than_s[batch] = cutoff_s
            self.slower_than_s[[found.position for found in solved]] = [found.step_s for found in solved]
            self.best = sorted(self.best + solved)[:keep]
            size *= 4

    def _add_variants(self, variants: Variants, first: int) -> None:
        """To the layouts from `first` on."""
        pool, everywhere = self.pool, self._near == inf

        # An offloading layout that is still too large is kept, since recompute by module may make it fit.
        def quick(layout: Layout, _: float, unlimited_s: float) -> bool:
            return unlimited_s < self._threshold_s() and variants.is_legal(layout)

        def promising(layout: Layout, least_s: float, _: float) -> bool:
            return (everywhere or least_s < self._threshold_s()) and variants.is_legal(layout)

        for wave in self._waves(first):
            passed_over = np.array(
                [not everywhere and variants.shards_first(each) for each in self._at(wave)], bool
            )
            held_back = self._held_back(wave[~passed_over])
            leaner = self._extend(_varied(variants.leaner, self._at(held_back)), quick)
            both = np.append(held_back, self._held_back(leaner))
            varied = list(
                filter(variants.may_recompute_modules, self._at(self._might_fit(both, pool.limit_bytes)))
            )
            # Where even the set of all modules does not fit, no other set does.
            fitting = compress(varied, pool.may_fit(list(map(variants.recomputing_most, varied))))
            by_module = self._extend(_varied(variants.recomputing_modules, fitting), promising)
            self._solve(np.append(leaner, by_module), self._threshold_s())

    def _waves(self, first: int) -> Iterator[Ints]:
        """The layouts from `first` on that could come near the best, the likeliest first.

        A better plan among the early ones rules later ones out. The likeliest share a grid with a leader:
        they are known to be quick and nearly small enough.
        """
        unlimited_s, size = self.pool.unlimited_s, _FIRST_WAVE
        waiting = first + np.argsort(unlimited_s[first:], kind="stable")
        waiting = waiting[unlimited_s[waiting] < self._threshold_s()]
        if len(waiting) > size:
            leading = {
                grid_of(layout) for layout in self._at([found.position for found in self.best[:_SEEDS]])
            }
            likely = np.array([grid_of(layout) in leading for layout in self._at(waiting)])
            yield waiting[likely]
            waiting = waiting[~likely]
        while len(waiting := waiting[unlimited_s[waiting] < self._threshold_s()]):
            yield waiting[:size]
            waiting, size = waiting[size:], 4 * size

    def _held_back(self, positions: Ints) -> Ints:
        """Those that would be quicker with more memory, or have little to spare."""
        pool = self.pool
        tight = pool.least_s[positions] > pool.unlimited_s[positions]
        tight[~tight] = pool.even_peak_bytes(positions[~tight]) > _ROOMY * pool.limit_bytes
        return np.asarray(positions[tight])

    def _at(self, positions: Ints | list[int]) -> list[Layout]:
        return [self.pool.layouts[position] for position in np.asarray(positions).tolist()]

    def add_leaner(self, variants: Variants, needed_bytes: float) -> None:
        """Where nothing fits: the variants that might need less than the nearest miss. None is solved."""
        for vary in (variants.recomputing_modules, variants.plainer):
            wanted = self._might_fit(np.arange(len(self.pool.layouts)), needed_bytes)
            self._extend(filter(variants.is_legal, _varied(vary, self._at(wanted))))
        self.slower_than_s[:] = inf

    def _might_fit(self, positions: Ints, limit_bytes: float) -> Ints:
        """No set of modules frees more than recomputing whole layers does, where a layout allows that."""
        forbids = np.array(
            [layout.ep_overlap or layout.selective for layout in self._at(positions)], dtype=bool
        )
        return np.asarray(
            positions[self.pool.least_bytes[positions] <= limit_bytes * np.where(forbids, 2, 1)]
        )

    def _threshold_s(self) -> float:
        return min(self.best[0].step_s * self._near, self._cutoff_s()) if self.best else inf


def _varied(vary: Callable[[Layout], Iterable[Layout]], layouts: Iterable[Layout]) -> Iterable[Layout]:
    return (new for layout in layouts for new in vary(layout))
