"""The search: list the layouts, bound them, solve the promising ones, and rank the plans."""

from functools import cache
from itertools import islice
from math import inf
from time import perf_counter

import numpy as np

from pipeline.search import advice
from pipeline.search.chain import Floats
from pipeline.search.cost_model import CostModel
from pipeline.search.layouts import Layouts
from pipeline.search.pool import Found, Pool
from pipeline.search.ranking import ranked, with_leaner_splits
from pipeline.spec.problem import NO_LIMIT_BYTES, Problem, Space
from pipeline.spec.result import RejectedLayout, SearchResult
from pipeline.spec.units import GIB

_ALL_UP_TO, _OF_MANY = 500, 100
_POLISHED = 6
"""How many of the leading interleaved plans get a local search."""


def search(problem: Problem, space: Space) -> SearchResult:
    """Raises InputError if no layout is legal. If none fits, the notes say what would."""
    started = perf_counter()
    model = CostModel(problem)
    layouts = Layouts(model, space)
    if not layouts.legal:
        raise advice.nothing_legal(model, layouts.rejections)
    pool, limit_bytes = Pool(model, layouts.legal, space.recompute), problem.job.memory_limit_bytes
    least_s, least_bytes = pool.bounds(limit_bytes)
    keep = _how_many(space, int(np.isfinite(least_s).sum()))
    best, slower_than_s = _best_layouts(pool, least_s, limit_bytes, keep and max(keep, _POLISHED))
    best = _polished(pool, best, least_s, limit_bytes)
    slower_than_s[[found.position for found in best]] = [found.step_s for found in best]
    best = best[:keep]

    plans = with_leaner_splits(pool, best, space.alternatives)
    priced = pool.price([found for found, _ in plans])
    candidates = ranked(priced, [number for _, number in plans], problem.runtime.tie_error)
    if best:
        notes = advice.on_the_best(model, space, pool, best, candidates)
    else:
        notes = advice.nothing_fits(model, space, pool, least_bytes, layouts.rejections)
    losers = _losers(pool, best, slower_than_s + problem.runtime.step_overhead_s, least_bytes, limit_bytes)
    notes += advice.left_out(model, space, layouts.rejections)
    return SearchResult(candidates, (*layouts.rejections, *losers), tuple(notes), perf_counter() - started)


def _how_many(space: Space, may_fit: int) -> int | None:
    if space.keep != "auto":
        return space.keep
    return None if may_fit <= _ALL_UP_TO else _OF_MANY


def _best_layouts(
    pool: Pool, least_s: Floats, limit_bytes: int, keep: int | None
) -> tuple[list[Found], Floats]:
    """The `keep` fastest, and per layout a time that it cannot beat (infinite if it does not fit)."""
    waiting = np.argsort(least_s, kind="stable")[: np.count_nonzero(np.isfinite(least_s))]
    slower_than_s, cutoff_s = least_s.copy(), inf
    best: list[Found] = []
    size = len(waiting) if keep is None else keep + keep // 2 + 16
    while len(waiting):
        batch, waiting = waiting[:size], waiting[size:]
        solved = pool.solve(batch, limit_bytes, cutoff_s)
        slower_than_s[batch] = cutoff_s
        slower_than_s[[found.position for found in solved]] = [found.step_s for found in solved]
        best = sorted(best + solved)[:keep]
        if len(best) == keep:
            cutoff_s = best[-1].step_s
            waiting = waiting[least_s[waiting] < cutoff_s]
        size *= 2
    return best, slower_than_s


def _polished(pool: Pool, best: list[Found], least_s: Floats, limit_bytes: int) -> list[Found]:
    """A closer look at the leaders, and at small layouts whose bound says that they could lead."""
    plans = {found.position: found for found in best}
    could_lead = least_s < (best[0].step_s if best else inf)
    could_lead[[found.position for found in best[:_POLISHED]]] = False
    others = np.flatnonzero(could_lead)[np.argsort(least_s[could_lead], kind="stable")]
    for found in (*best[:_POLISHED], *islice(pool.small_and_inexact(others), _POLISHED)):
        if closer := pool.polish(plans.get(found.position, found), limit_bytes):
            plans[found.position] = closer
    return sorted(plans.values())


def _losers(
    pool: Pool, best: list[Found], slower_than_s: Floats, least_bytes: Floats, limit_bytes: int
) -> list[RejectedLayout]:
    """Alike layouts have alike bounds, so each text is written once."""
    winners, limit = {found.position for found in best}, f"the limit of {limit_bytes / GIB:.1f} GiB"
    outranked = cache(lambda step_s: f"no split that fits is under {step_s:.3g} s a step")
    limit_tenths = round(10 * limit_bytes / GIB)
    too_large = cache(
        lambda tenths: (
            f"needs at least {tenths / 10} GiB, over {limit}"
            if tenths > limit_tenths
            else f"needs more than {limit}"
        )
    )
    needed = np.clip(least_bytes, limit_bytes + 1, NO_LIMIT_BYTES).astype(np.int64)
    unit_s = 10 ** (np.floor(np.log10(np.clip(slower_than_s, 1e-30, 1e30))) - 2)
    rows = zip(
        pool.layouts, (np.floor(slower_than_s / unit_s) * unit_s).tolist(), needed.tolist(), strict=True
    )
    return [
        RejectedLayout(layout, "outranked", outranked(step_s))
        if step_s < inf
        else RejectedLayout(layout, "memory", too_large(10 * size // GIB), size)
        for position, (layout, step_s, size) in enumerate(rows)
        if position not in winners
    ]
