"""The exact 1F1B split of any layers, with one recompute count or one per stage.

The step time is the sum of the stage times, plus a multiple of the largest, plus the longest weight
update. A dynamic program over (stage, first layer) finds the least that each of the three can be
for the rest of the model. Together they bound every partial split from below, and a best-first walk
under that bound reaches an optimal split, mostly without turning back.
"""

from heapq import heappop, heappush
from math import inf

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.load import fitted_load
from pipeline.search.split.task import Task

_RECOMPUTE, _TIME, _UPDATE, _MEMORY = range(4)


def split_mixed(task: Task) -> Ints:
    costs = task.costs
    # A stage costs the same wherever the same kinds of layer follow, so few starts serve for all.
    starts, alike = costs.chain.windows(task.width)
    stages = _tabulate(task, starts)
    rest = _least_remaining(stages, alike)
    splits = np.zeros((len(costs), costs.pp), np.int64)
    for row in np.flatnonzero(np.isfinite(rest[0, 0, _TIME])).tolist():
        walk = _walk(
            stages[..., row],
            alike,
            rest[..., row],
            int(costs.micro_batches[row]) - 1,
            task.cutoff_s[row] - costs.total_s[row],
        )
        splits[row] = walk or 0
    return splits


def _tabulate(task: Task, starts: Ints) -> Floats:
    """[stage, first layer, layers, measure, row]; infinite where that stage cannot be."""
    sizes = np.arange(task.width + 1)[None, None, None]
    load, _ = fitted_load(task.costs, starts[None, None, :, None], sizes, task.recompute, task.limit_bytes)
    allowed = (load.memory_bytes <= task.limit_bytes[:, None, None, None]) & (
        sizes >= task.least[:, None, None]
    )
    barrier = np.where(allowed, 0, np.inf)
    stages = np.empty((*barrier.shape[1:], 4, len(barrier)))
    for measure, values in enumerate((load.recompute_s, load.times.rank_s, load.update_s, load.memory_bytes)):
        np.add(values, barrier, out=stages[..., measure, :].transpose(3, 0, 1, 2))
    return stages


def _least_remaining(stages: Floats, alike: Ints) -> Floats:
    """[stage, first layer, measure, row]: the least sum of recompute; of the rest, the least maximum."""
    (pp, _, sizes), layers = stages.shape[:3], len(alike) - 1
    rest = np.full((pp + 1, layers + sizes, *stages.shape[3:]), np.inf)
    rest[pp, layers] = 0
    for stage in reversed(range(pp)):
        # Only these starts can be reached from the front and still lead to the end.
        low, high = max(0, layers - (pp - stage) * (sizes - 1)), min(layers, stage * (sizes - 1)) + 1
        here = stages[stage, alike[low:high]]
        later = rest[stage + 1, np.arange(low, high)[:, None] + np.arange(sizes)]
        recomputed = here[:, :, _RECOMPUTE] + later[:, :, _RECOMPUTE]
        np.maximum(here, later, out=later)
        later[:, :, _RECOMPUTE] = recomputed
        rest[stage, low:high] = later.min(axis=1)
    return rest


def _walk(stages: Floats, alike: Ints, rest: Floats, repeats: int, cutoff_s: float) -> tuple[int, ...] | None:
    """A* over partial splits; among equal bounds, the deepest and then the leanest goes first.

    A partial split's bound joins what its stages have spent with the least of each term for the rest. At the
    last stage the bound is the true time, so the first whole split to leave the queue is optimal. Of two
    partial splits that end at one layer with the same maxima, only the one with less recompute goes on.
    """
    pp, _, sizes = stages.shape[:3]
    least_recomputed, slowest, heaviest, peak = rest[0, 0].tolist()
    first_s = least_recomputed + repeats * slowest + heaviest
    # Rounding must not hide that two bounds are equal, or the walk would widen instead of going deep.
    tick_s = max(first_s, 1e-30) * 1e-12
    queue: list[tuple[int, int, float, int, float, float, float, tuple[int, ...]]]
    queue = [(0, 0, peak, 0, 0.0, slowest, heaviest, ())] if first_s < cutoff_s else []
    seen: dict[tuple[int, int, float, float], float] = {}
    while queue:
        _, depth, peak, start, recomputed, slowest, heaviest, split = heappop(queue)
        stage = -depth
        if stage == pp:
            return split
        options = zip(
            stages[stage, alike[start]].tolist(),
            rest[stage + 1, start : start + sizes].tolist(),
            strict=True,
        )
        for size, (here, later) in enumerate(options):
            if here[_TIME] == inf or later[_TIME] == inf:
                continue
            slow = max(slowest, here[_TIME], later[_TIME]) if repeats else 0.0
            heavy, so_far = max(heaviest, here[_UPDATE], later[_UPDATE]), recomputed + here[_RECOMPUTE]
            bound_s = so_far + later[_RECOMPUTE] + repeats * slow + heavy
            state = (stage, start + size, slow, heavy)
            if bound_s < cutoff_s and so_far < seen.get(state, inf) - tick_s:
                seen[state] = so_far
                memory = max(peak, here[_MEMORY], later[_MEMORY])
                ticks = round((bound_s - first_s) / tick_s)
                heappush(queue, (ticks, depth - 1, memory, start + size, so_far, slow, heavy, (*split, size)))
    return None
