"""A closer look at one layout whose split was built rather than solved."""

import numpy as np

from pipeline.search.chain import Floats, Ints, starts_of
from pipeline.search.load import PER_STAGE, fitted_load, quick_step_s
from pipeline.search.split import listed
from pipeline.search.split.task import ROUNDING, Plans, Task, evaluate, replayed_step_s

_TRY_ALL_UP_TO = 20_000
"""Splits times recompute counts."""
FEW_CHUNKS = 16
_MOST_CHUNKS = 128
_MOST_ROUNDS = 40
_REPLAYED_CHUNKS = 160
"""Replays are slow, so a round replays only its most promising states: this many chunks in all."""
_OVERFLOW_WEIGHT = 2.0
"""The way to a better plan can lead through one that is just too large, so those only count as slower."""


def polish(task: Task, plan: Plans, counts: Ints) -> None:
    """Improve the one plan in place. `counts` are the recompute counts that it may take."""
    layers = task.costs.chain.layers
    few = listed.count_splits(layers, task.least) * len(counts) <= _TRY_ALL_UP_TO
    if few and not task.costs.schedule.replayed:
        rows = np.zeros(len(counts), np.int64)
        trial = task.take(rows)._replace(recompute=counts)
        splits = listed.split_listed(trial, listed.every_split(layers, tuple(task.least.tolist())))
        plan.improve(rows, evaluate(trial, splits))
    elif task.costs.chunks <= _MOST_CHUNKS:
        _beam_search(task, plan, counts)


def _beam_search(task: Task, plan: Plans, counts: Ints) -> None:
    """A state is a split with its count at the end. The best few that are still unexplored go on."""
    chunks = task.costs.chunks
    # A round's work grows with the cube of the chunks.
    width, patience = (96 // chunks, 5) if chunks <= 8 else (3, 2) if chunks <= FEW_CHUNKS else (1, 1)
    if task.costs.schedule.replayed:
        width, patience = min(width, 2), min(patience, 2)
    count = PER_STAGE if counts[0] == PER_STAGE else np.clip(plan.counts[0, 0], counts[0], counts[-1])
    beam = np.append(plan.splits[0], count)[None]
    explored, idle = {beam[0].tobytes()}, 0
    for _ in range(_MOST_ROUNDS):
        states = np.vstack([_neighbours(task, state, counts) for state in beam])
        step_s, overflow = _score(task, states)
        best = int(np.where(overflow > 0, np.inf, step_s).argmin())
        idle += 1
        if overflow[best] == 0 and step_s[best] < plan.step_s[0] * (1 - ROUNDING):
            trial = task._replace(recompute=states[best, -1:])
            better = evaluate(trial, states[best, None, :-1])
            if task.costs.schedule.replayed:
                better.step_s[0] = step_s[best]
            plan.improve(np.zeros(1, np.int64), better)
            idle = 0
        chosen: list[int] = []
        for index in np.argsort(step_s * (1 + _OVERFLOW_WEIGHT * overflow), kind="stable").tolist():
            if len(chosen) == width:
                break
            if (key := states[index].tobytes()) not in explored:
                explored.add(key)
                chosen.append(index)
        if idle >= patience or not chosen:
            return
        beam = states[chosen]


def _score(task: Task, states: Ints) -> tuple[Floats, Floats]:
    """Each state's step time, and by what share it is over the memory limit."""
    splits, count = states[:, :-1].T[None], states[None, None, :, -1]
    load, counts = fitted_load(task.costs, starts_of(splits), splits, count, task.limit_bytes)
    overflow = np.maximum(load.memory_bytes.max(axis=1) - task.limit_bytes[0], 0) / task.limit_bytes[0]
    step_s = quick_step_s(task.costs, load)[0]
    if task.costs.schedule.replayed:
        order = np.argsort(step_s * (1 + _OVERFLOW_WEIGHT * overflow[0]), kind="stable")
        tried = order[: max(_REPLAYED_CHUNKS // task.costs.chunks, 4)]
        rank_counts = np.broadcast_to(counts, load.update_s.shape)[0].T
        step_s = np.full(len(states), np.inf)
        step_s[tried] = replayed_step_s(task.costs.take(0 * tried), states[tried, :-1], rank_counts[tried])
    return step_s, overflow[0]


def _neighbours(task: Task, state: Ints, counts: Ints) -> Ints:
    """One layer moved, or the count changed by one. Among many chunks, only those that set the time give."""
    costs, split = task.costs, state[None, :-1]
    givers = split[0] > task.least
    if costs.chunks > FEW_CHUNKS:
        load, _ = fitted_load(costs, starts_of(split), split, state[-1:], task.limit_bytes)
        largest = np.arange(costs.chunks) == load.times.chunk_s.argmax()
        givers &= (costs.schedule.ranks == load.times.rank_s.argmax()) | largest
    one = np.eye(costs.chunks + 1, dtype=np.int64)
    moved = (state - one[:-1][givers, None] + one[:-1]).reshape(-1, len(state))
    recounted = [state + step * one[-1] for step in (-1, 0, 1) if state[-1] + step in counts]
    return np.vstack([moved, *recounted])
