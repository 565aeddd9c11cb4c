"""The search: list the layouts, bound them, solve the promising ones, and rank the plans."""

from math import inf, isfinite
from time import perf_counter

import numpy as np

from pipeline.search import advice
from pipeline.search.chain import Floats
from pipeline.search.cost_model import CostModel
from pipeline.search.layouts import Layouts
from pipeline.search.pool import Found, Pool
from pipeline.search.ranking import ranked, with_leaner_splits
from pipeline.spec.problem import Problem, Space
from pipeline.spec.result import Rejection, SearchResult
from pipeline.spec.units import GIB

_POLISHED = 4
"""How many of the leading interleaved plans get a local search."""


def search(problem: Problem, space: Space) -> SearchResult:
    """Raises InputError if no layout is legal. If none fits, the notes say what would."""
    started = perf_counter()
    model = CostModel(problem)
    layouts = Layouts(model, space)
    if not layouts.legal:
        raise advice.nothing_legal(problem, layouts.rejections)
    pool, limit_bytes = Pool(model, layouts.legal, space.recompute), problem.job.memory_limit_bytes
    least_s, least_bytes = pool.bounds(limit_bytes)
    best, slower_than_s = _best_layouts(pool, least_s, limit_bytes, space.keep)
    best[:_POLISHED] = sorted(pool.polish(found, limit_bytes) for found in best[:_POLISHED])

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


def _best_layouts(
    pool: Pool, least_s: Floats, limit_bytes: int, keep: int | None
) -> tuple[list[Found], Floats]:
    """The `keep` fastest, and for each other layout a time that it cannot beat (infinite if it does not fit)."""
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
        size *= 3
    return best, slower_than_s


def _losers(
    pool: Pool, best: list[Found], slower_than_s: Floats, least_bytes: Floats, limit_bytes: int
) -> list[Rejection]:
    winners = {found.position for found in best}
    rejections = []
    rows = zip(pool.layouts, slower_than_s.tolist(), least_bytes.tolist(), strict=True)
    for position, (layout, step_s, needed) in enumerate(rows):
        if position in winners:
            continue
        if isfinite(step_s):
            rejections.append(
                Rejection(layout, "outranked", f"no split that fits is under {step_s:.4g} s a step")
            )
        else:
            needed = max(round(needed), limit_bytes + 1)
            detail = f"needs at least {needed / GIB:.1f} GiB, over the limit of {limit_bytes / GIB:.1f} GiB"
            rejections.append(Rejection(layout, "memory", detail, min(needed, 2**62)))
    return rejections
