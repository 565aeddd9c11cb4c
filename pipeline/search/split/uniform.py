"""The exact 1F1B split of identical layers under one recompute count, for many layouts at once.

With identical layers the table is stages x counts, and every figure rises with the count. A bound on the
slowest stage and one on the heaviest then just cap each stage, so the dynamic program over stages reduces
to selection. Few pairs of bounds can pay, and each is solved exactly.
"""

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.figures import Figure, Total
from pipeline.search.load import rank_load
from pipeline.search.split.task import ROUNDING, Task, cheapest_slots, first_least

_FINITE = np.finfo(np.float64).max


class _Table:
    """[row, stage, layers], with infinite time where the layers do not fit."""

    def __init__(self, task: Task) -> None:
        self.task, self.layers = task, task.costs.chain.layers
        sizes = np.arange(task.width + 1)[None, None]
        load = rank_load(task.costs, sizes, sizes, task.count[:, None, None])
        self.memory = load.memory_bytes
        self.time = np.where(self.memory <= task.limit_bytes[:, None, None], load.time_s, np.inf)
        self.after = load.after_s
        self.forced = sizes <= task.least[:, None]
        self.slots = self.layers + task.costs.pp
        self.forward_s = task.costs.figures[:, 0, Figure.FORWARD_S]

    def level(self, values: Floats) -> Floats:
        """[row]: the least bound on `values` under which the stages hold every layer."""
        optional = np.where(self.forced, -np.inf, values).reshape(len(values), -1)
        floor = values[:, np.arange(len(self.task.least)), self.task.least].max(axis=1)
        return np.asarray(np.maximum(np.partition(optional, self.slots - 1)[:, self.slots - 1], floor))

    def least_after(self, rows: Ints, slowest: Floats) -> Floats:
        return self.level(np.where(self.time[rows] <= slowest[:, None, None], self.after[rows], np.inf))

    def split_within(self, rows: Ints, slowest: Floats, heaviest: Floats) -> tuple[Ints, Floats]:
        """Under both bounds, the split that reruns least, and its rerun time. Less memory breaks a tie."""
        allowed = (self.time[rows] <= slowest[:, None, None]) & (self.after[rows] <= heaviest[:, None, None])
        keys = np.where(self.forced, -np.inf, np.where(allowed, self.memory[rows], np.inf))
        splits = cheapest_slots(keys, self.slots) - 1
        count, caps = self.task.count[rows, None], allowed.sum(axis=2) - 1
        partly = np.flatnonzero((count[:, 0] > 0) & (count[:, 0] < caps.max(axis=1)))
        if len(partly):
            options = np.concatenate([splits[None, partly], self._drained(caps[partly])])
            best = np.minimum(options, count[partly]).sum(axis=2).argmin(axis=0)
            splits[partly] = options[best, np.arange(len(partly))]
        return splits, np.minimum(splits, count).sum(axis=1) * self.forward_s[rows]

    def _drained(self, caps: Ints) -> Ints:
        """[option, row, stage]. Only a stage's first layers are rerun, so it pays to fill the large stages
        and to drain the small ones. An end that may be empty gains one more, so it goes first or last."""
        least, big = self.task.least, self.layers + 1
        shifts = np.zeros((1 if least.min() == least.max() else 4, 1, len(least)), np.int64)
        if len(shifts) > 1:
            shifts[:, 0, 0], shifts[:, 0, -1] = (-big, -big, big, big), (-big, big, -big, big)
            shifts *= least < least.max()
        order = np.argsort(caps + shifts, axis=2, kind="stable")
        room = np.take_along_axis((caps - least)[None], order, axis=2)
        surplus = caps.sum(axis=1, keepdims=True) - self.layers
        taken = np.empty_like(room)
        np.put_along_axis(taken, order, np.clip(surplus - (np.cumsum(room, axis=2) - room), 0, room), axis=2)
        return np.asarray(caps - taken)


def split_uniform(task: Task) -> Ints:
    table, costs = _Table(task), task.costs
    everyone, repeats = np.arange(len(costs)), costs.micro_batches - 1
    slowest = table.level(table.time)
    possible = np.isfinite(slowest)
    # With one micro-batch the slowest stage does not matter, so its bound is simply left open.
    slowest = np.where(possible, np.where(repeats > 0, slowest, _FINITE), 0)
    heaviest = table.least_after(everyone, slowest)
    splits, rerun_s = table.split_within(everyone, slowest, heaviest)

    fixed_s = costs.chain.counts @ costs.totals[..., Total.TIME_S].T + costs.send_s.sum(axis=1)
    best_s = np.where(
        possible, np.minimum(rerun_s + repeats * slowest + heaviest, task.cutoff_s - fixed_s), -np.inf
    )
    best_s -= fixed_s * ROUNDING
    least_rerun_s = table.forward_s * table.layers * np.minimum(task.count / task.width, 1)
    least_after = np.where(possible, table.least_after(everyone, np.full(len(costs), _FINITE)), 0)
    room_s = best_s - least_rerun_s - least_after - repeats * slowest
    rows = np.flatnonzero(room_s > 0)
    if not len(rows):
        return splits

    # Raise each bound in turn while the time saved elsewhere could still pay for it.
    raised = slowest[rows] + np.where(repeats[rows] > 0, room_s[rows] / np.maximum(repeats[rows], 1), 0)
    which, slow = _steps(table.time[rows], slowest[rows], raised)
    rows = rows[which]
    low = table.least_after(rows, slow)
    high = best_s[rows] - least_rerun_s[rows] - repeats[rows] * slow
    varies = (task.count[rows] > 0) & (task.count[rows] < task.width)
    which, heavy = _steps(table.after[rows], low, np.where(varies, high, np.minimum(low, high)))
    rows, slow = rows[which], slow[which]
    if len(rows):
        others, rerun_s = table.split_within(rows, slow, heavy)
        total_s = rerun_s + repeats[rows] * slow + heavy
        winners = first_least(rows, total_s)
        winners = winners[total_s[winners] < best_s[rows[winners]]]
        splits[rows[winners]] = others[winners]
    return splits


def _steps(values: Floats, low: Floats, high: Floats) -> tuple[Ints, Floats]:
    """Each row's distinct values from `low` to `high`, with `low` itself, as (row, value) pairs."""
    ordered = np.sort(np.maximum(np.hstack([low[:, None], values.reshape(len(values), -1)]), low[:, None]))
    wanted = ordered <= high[:, None]
    wanted[:, 1:] &= ordered[:, 1:] > ordered[:, :-1]
    return np.nonzero(wanted)[0], ordered[wanted]
