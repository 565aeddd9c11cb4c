"""A near-best split where a rank holds several chunks. The ranks are coupled, so no small exact table exists."""

import numpy as np

from pipeline.search.chain import Floats, Ints, starts_of
from pipeline.search.figures import Total
from pipeline.search.load import PER_STAGE, fitted_load, over_laps
from pipeline.search.split.task import Plans, Task, cheapest_slots, evaluate, no_plans

_MOST_MOVES = 30
_ALL_MOVES_UP_TO_CHUNKS = 16


def split_by_rank(task: Task) -> Ints:
    """Each rank keeps its chunks level, and the ranks then share the layers out by what each would cost."""
    costs = task.costs
    layers, everyone = costs.chain.layers, np.arange(len(costs))
    spare = layers - int(task.least.sum())
    filled = _level_chunks(task, min(spare, task.width))
    guess = np.diff(np.arange(costs.chunks + 1) * layers // costs.chunks)[None]
    best = no_plans(costs)
    # What kind of layer a chunk gets depends on the chunks before it, so mixed kinds take a second look.
    for _ in range(1 if costs.chain.layer_kinds == 1 else 2):
        starts = np.minimum(starts_of(guess)[..., None], np.maximum(layers - filled, 0))
        for keys in _slot_costs(task, starts, filled):
            extra = cheapest_slots(keys[..., 1:], spare) if spare else np.zeros(keys.shape[:2], np.int64)
            guess = np.take_along_axis(filled, np.tile(extra, costs.vpp)[..., None], axis=2)[..., 0]
            best.improve(everyone, evaluate(task, guess))
    return best.splits


def _level_chunks(task: Task, most: int) -> Ints:
    """[row, chunk, extra]: a chunk's layers once its rank has `extra` layers more than the fewest."""
    costs, laps = task.costs, task.costs.vpp
    layer_s = costs.totals[:, : costs.chain.layer_kinds, Total.TIME_S].mean(axis=1, keepdims=True)
    pinned_s = costs.pinned_totals[..., Total.TIME_S] - costs.send_s
    # A later chunk holds fewer micro-batches, so it wins a tie.
    height = pinned_s / np.maximum(layer_s, 1e-30) + task.least - 1e-6 * np.arange(costs.chunks)
    height = height.reshape(len(costs), laps, costs.pp)
    added = np.zeros((most + 1, *height.shape), np.int64)
    for extra in range(most):
        lowest = (height + added[extra]).argmin(axis=1)
        added[extra + 1] = added[extra] + (lowest[:, None] == np.arange(laps)[:, None])
    return np.asarray(added.reshape(most + 1, len(costs), -1).transpose(1, 2, 0) + task.least[:, None])


def _slot_costs(task: Task, starts: Ints, filled: Ints) -> list[Floats]:
    """[row, stage, extra], in two views: the step time if this rank decided it, with and without the bubble."""
    costs = task.costs
    load, _ = fitted_load(costs, starts, filled, task.count, task.limit_bytes)
    share = load.memory_bytes / task.limit_bytes[:, None, None]
    busy_s = costs.micro_batches[:, None, None] * load.time_s + load.after_s
    busy_s = np.where(share <= 1, busy_s * (1 + 1e-9 * share), np.inf)
    bubble_s = (costs.pp - 1) * over_laps(costs, load.chunk_s, np.maximum)
    views = [busy_s + bubble_s] if costs.vpp > 1 else []
    return [np.maximum.accumulate(view, axis=2) for view in (*views, busy_s)]


def polish(task: Task, plan: Plans, counts: Ints) -> None:
    """Improve one layout's plan in place, moving a layer at a time, with any count near its own."""
    for _ in range(_MOST_MOVES):
        moved, before_s = _moves(task, plan), plan.step_s[0]
        near = counts if PER_STAGE in counts else counts[np.abs(counts - plan.counts[0, 0]) <= 1]
        if not len(near):
            near = counts[-1:]
        rows = np.zeros(len(moved) * len(near), np.int64)
        trial = task.take(rows)._replace(count=np.repeat(near, len(moved)))
        plan.improve(rows, evaluate(trial, np.tile(moved, (len(near), 1))))
        if plan.step_s[0] == before_s:
            return


def _moves(task: Task, plan: Plans) -> Ints:
    """The splits that are one layer away. Among many chunks, only the ranks that set the time give one."""
    costs, split = task.costs, plan.splits[:1]
    givers = split[0] > task.least
    if costs.chunks > _ALL_MOVES_UP_TO_CHUNKS:
        load, _ = fitted_load(costs, starts_of(split), split, plan.counts[:1, 0], task.limit_bytes)
        critical = [load.time_s.argmax(), load.after_s.argmax(), load.chunk_s.argmax() % costs.pp]
        givers &= np.isin(np.arange(costs.chunks) % costs.pp, critical)
    one = np.eye(costs.chunks, dtype=np.int64)
    return np.vstack([split, (split - one[givers, None] + one).reshape(-1, costs.chunks)])
