"""The search: list the layouts, bound them, solve the promising ones, and rank the plans."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import islice
from math import inf
from time import perf_counter

import numpy as np

from pipeline.search import advice
from pipeline.search.chain import Floats, Ints
from pipeline.search.cost_model import CostModel
from pipeline.search.frontier import Frontier
from pipeline.search.layouts import ADVISED_AGAINST, Layouts
from pipeline.search.nearest import leanest
from pipeline.search.pool import Found, Pool
from pipeline.search.ranking import ranked, with_leaner_splits
from pipeline.search.rounds import NEAR_THE_BEST, Leaders
from pipeline.spec.problem import NO_LIMIT_BYTES, Problem, Space
from pipeline.spec.result import RejectedLayout, SearchResult
from pipeline.spec.units import GIB

_ALL_UP_TO, _OF_MANY = 500, 100
_MOST_VARIANTS = 4
_MANY_PIPELINES = 1500
"""In a space with more, a default search makes sure only of the plans that are near the best."""
_POLISHED = 6
"""How many of the leading interleaved plans get a local search."""


def search(problem: Problem, space: Space) -> SearchResult:
    """Raises InputError if no layout is legal. If none fits, the notes name the nearest miss."""
    started, model = perf_counter(), CostModel(problem)
    layouts, leaders, keep, notes = _lead(model, space)
    pool, slower_than_s, least_bytes = leaders.pool, leaders.slower_than_s, leaders.pool.least_bytes
    if not pool.layouts:
        raise advice.nothing_legal(model, layouts.rejections)
    best = _polished(pool, leaders.best)
    slower_than_s[[found.position for found in best]] = [found.step_s for found in best]
    best = (
        _few_of_each(pool, best) if space.keep == "auto" and keep and space.overlap is not False else best
    )[:keep]

    plans = with_leaner_splits(pool, best, space.alternatives)
    priced = pool.price([found for found, _ in plans])
    candidates = ranked(priced, [number for _, number in plans], problem)
    if best:
        notes += advice.on_the_best(model, space, pool, best, candidates)
    else:
        nearest = leanest(pool)
        if space.overlap is not False:
            leaders.add_leaner(layouts.variants, nearest.peak_bytes)
            least_bytes, slower_than_s = pool.least_bytes, leaders.slower_than_s
            nearest = leanest(pool)
        least_bytes = np.maximum(least_bytes, nearest.peak_bytes + 1)
        least_bytes[nearest.position] = nearest.peak_bytes
        notes = advice.nothing_fits(model, pool.price([nearest])[0])
    losers = _losers(leaders, best, slower_than_s, least_bytes, problem.runtime.step_overhead_s)
    notes += advice.left_out(model, space, layouts.rejections)
    return SearchResult(candidates, (*layouts.rejections, *losers), tuple(notes), perf_counter() - started)


def anything_fits(problem: Problem, space: Space) -> bool:
    model, space = CostModel(problem), replace(space, advised=False)
    layouts, pool, size = Layouts(model, space), Pool(model, space.recompute), _OF_MANY
    frontier, variants = Frontier(model, layouts, lazy=True), layouts.variants

    def fits(positions: Ints) -> bool:
        positions = positions[pool.least_s[positions] < inf]
        leanest_first = positions[np.argsort(pool.least_bytes[positions])]
        return any(pool.solve(some, pool.limit_bytes) for some in np.split(leanest_first, [_POLISHED]))

    while (wave := frontier.leanest(size)) is not None:
        leaner = (new for old in wave for new in variants.leaner(old) if variants.is_legal(new))
        if fits(pool.extend(wave)) or (space.overlap is not False and fits(pool.extend(leaner))):
            return True
        size *= 4
    return False


def _lead(model: CostModel, space: Space) -> tuple[Layouts, Leaders, int | None, list[str]]:
    """The layouts, their leaders, how many to keep, and notes."""
    layouts = Layouts(model, space)
    frontier = Frontier(model, layouts, lazy=space.keep is not None)
    leaders = Leaders(Pool(model, space.recompute), frontier, everywhere=space.keep is None)
    keep = _how_many(space, leaders.open_until(_ALL_UP_TO))
    # Some of the variants will be dropped, so a few more are found than are kept.
    spare = _OF_MANY // 2 * (space.keep == "auto" and space.overlap is not False)
    is_large = space.keep == "auto" and len(frontier) > _MANY_PIPELINES
    variants = None if space.overlap is False else layouts.variants
    leaders.solve(keep and max(keep + spare, _POLISHED), variants, NEAR_THE_BEST if is_large else inf)
    against = next((each.detail for each in layouts.rejections if each.reason == ADVISED_AGAINST), None)
    if against and not leaders.best:
        layouts, leaders, keep, _ = _lead(model, replace(space, advised=False))
        return layouts, leaders, keep, [f"Warning: {against}. Nothing else fits, so such plans are ranked."]
    return layouts, leaders, keep, []


def _few_of_each(pool: Pool, best: list[Found]) -> list[Found]:
    """So that one layout's variants do not crowd the other layouts out."""
    seen: Counter[object] = Counter()
    kept = []
    for found in best:
        layout = pool.layouts[found.position]
        seen[
            key := (layout.sharding, layout.pp, layout.vpp, layout.schedule, layout.micro_batch, layout.zero)
        ] += 1
        kept += [found] * (seen[key] <= _MOST_VARIANTS)
    return kept


def _how_many(space: Space, may_fit: int) -> int | None:
    if space.keep != "auto":
        return space.keep
    return None if may_fit <= _ALL_UP_TO else _OF_MANY


def _polished(pool: Pool, best: list[Found]) -> list[Found]:
    """A closer look at the leaders, and at small layouts whose bound says that they could lead."""
    plans, least_s = {found.position: found for found in best}, pool.least_s
    could_lead = least_s < (best[0].step_s if best else inf)
    could_lead[[found.position for found in best[:_POLISHED]]] = False
    others = np.flatnonzero(could_lead)[np.argsort(least_s[could_lead], kind="stable")]
    for found in (*best[:_POLISHED], *islice(pool.small_and_inexact(others), _POLISHED)):
        if closer := pool.polish(plans.get(found.position, found), pool.limit_bytes):
            plans[found.position] = closer
    return sorted(plans.values())


def _losers(
    leaders: Leaders, best: list[Found], slower_than_s: Floats, least_bytes: Floats, overhead_s: float
) -> list[RejectedLayout]:
    """Alike layouts have alike bounds, so each text is written once."""
    layouts, limit_bytes = leaders.pool.layouts, leaders.pool.limit_bytes
    if closed := list(leaders.frontier.ruled_out()):
        more, more_s, more_bytes = zip(*closed, strict=True)
        layouts = [*layouts, *more]
        slower_than_s, least_bytes = np.append(slower_than_s, more_s), np.append(least_bytes, more_bytes)
    slower_than_s = slower_than_s + overhead_s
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
    rows = zip(layouts, (np.floor(slower_than_s / unit_s) * unit_s).tolist(), needed.tolist(), strict=True)
    return [
        RejectedLayout(layout, "outranked", outranked(step_s))
        if step_s < inf
        else RejectedLayout(layout, "memory", too_large(10 * size // GIB), size)
        for position, (layout, step_s, size) in enumerate(rows)
        if position not in winners
    ]
