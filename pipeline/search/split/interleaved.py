"""A near-best split where a rank holds several chunks, or the schedule has no formula for its time.

A rank's cost then depends on chunks all along the model, so no small table is exact. Instead:

1. For each number of layers that a rank might hold, spread them so that its chunks take equal time.
2. Price each rank at each of those numbers. The price rises with the number.
3. Hand out the layers one by one, each to the rank where it costs least. With rising prices, that is the
   same as taking the cheapest entries of the table, and it minimises the dearest rank.
"""

import numpy as np

from pipeline.search.chain import Floats, Ints, level_split, starts_of
from pipeline.search.layout_costs import Total
from pipeline.search.load import fitted_load, per_rank
from pipeline.search.split.task import Plans, Task, cheapest_slots, evaluate, no_plans

_NEAR_MISS = 1.25


def split_by_rank(task: Task) -> Plans:
    costs = task.costs
    even = np.array([level_split(costs.chain.layers, costs.chunks)])
    best, last = _shared_out(task, even)
    # What kind of layer a chunk gets depends on the chunks before it, so a near miss takes a second look.
    again = np.flatnonzero(np.isinf(best.step_s) & (last.peak_bytes < _NEAR_MISS * task.limit_bytes))
    if costs.chain.layer_kinds > 1 and len(again):
        best.improve(again, _shared_out(task.take(again), last.splits[again])[0])
    return best


def _shared_out(task: Task, guess: Ints) -> tuple[Plans, Plans]:
    """The best plans, and the last ones tried, if each chunk starts about where it does in `guess`."""
    costs, layers = task.costs, task.costs.chain.layers
    spare = layers - int(task.least.sum())
    filled = _level_chunks(
        task, min(spare, task.width - int(task.least[costs.schedule.chunks].sum(axis=0).min()))
    )
    starts = np.minimum(starts_of(guess)[..., None], np.maximum(layers - filled, 0))
    best = last = no_plans(costs)
    for keys in _slot_costs(task, starts, filled):
        extra = cheapest_slots(keys[..., 1:], spare) if spare else np.zeros(keys.shape[:2], np.int64)
        last = evaluate(
            task, np.take_along_axis(filled, extra[:, costs.schedule.ranks][..., None], axis=2)[..., 0]
        )
        best.improve(np.arange(len(costs)), last)
    return best, last


def _level_chunks(task: Task, most: int) -> Ints:
    """[row, chunk, extra]: a chunk's layers once its rank has `extra` layers more than the fewest."""
    costs, vpp = task.costs, task.costs.vpp
    layer_s = costs.totals[:, : costs.chain.layer_kinds, Total.TIME_S].mean(axis=1, keepdims=True)
    pinned_s = costs.pinned_totals[..., Total.TIME_S] - costs.send_s
    # A chunk's height is its time in layers, and each extra layer goes to the lowest. A later chunk holds
    # fewer micro-batches, so it wins a tie.
    height = pinned_s / np.maximum(layer_s, 1e-30) + task.least - 1e-6 * np.arange(costs.chunks)
    height = costs.schedule.by_rank(height)
    # The k-th layer of a chunk lies at its height plus k, so a rank takes its lowest such places in order.
    places = (height.transpose(0, 2, 1)[..., None] + np.arange(most)).reshape(len(costs), costs.pp, -1)
    chosen = np.argsort(places, axis=2, kind="stable")[..., :most].transpose(2, 0, 1) // max(most, 1)
    added = np.zeros((most + 1, *height.shape), np.int64)
    np.cumsum(chosen[:, :, None] == np.arange(vpp)[:, None], axis=0, out=added[1:])
    added = added.reshape(most + 1, len(costs), -1)[..., np.argsort(costs.schedule.chunks.ravel())]
    return np.asarray(added.transpose(1, 2, 0) + task.least[:, None])


def _slot_costs(task: Task, starts: Ints, filled: Ints) -> list[Floats]:
    """[row, stage, extra]: the step time if this rank decided it, with and without the bubble."""
    costs = task.costs
    load, _ = fitted_load(costs, starts, filled, task.recompute, task.limit_bytes)
    share = load.memory_bytes / task.limit_bytes[:, None, None]
    busy_s = costs.micro_batches[:, None, None] * load.times.rank_s + load.update_s
    busy_s = np.where(share <= 1, busy_s * (1 + 1e-9 * share), np.inf)
    bubble_s = (costs.pp - 1) * per_rank(costs, load.times.chunk_s, np.maximum)
    views = [busy_s + bubble_s] if costs.vpp > 1 else []
    return [np.maximum.accumulate(view, axis=2) for view in (*views, busy_s)]
