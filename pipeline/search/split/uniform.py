"""The exact 1F1B split of identical layers under one recompute count, for many layouts at once.

The step time is a constant, plus the recompute of all stages, plus (micro-batches - 1) times the slowest
stage, plus the longest weight update. With identical layers, a stage's time, update and memory depend only
on how many layers it holds, and rise with that number. So a limit on the slowest stage and a limit on the
longest update together give each stage a cap, and within caps the least recompute is found by sorting.

The lowest pair of limits that holds all layers is optimal unless a higher one saves recompute or update
time. The most that could be saved bounds how far each limit may rise, and every pair in that range is tried.
"""

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.layout_costs import CostTerm, LayoutCosts, Total
from pipeline.search.load import rank_load
from pipeline.search.split.task import ROUNDING, Task, cheapest_slots, first_least

_FINITE = np.finfo(np.float64).max


class _Lines:
    """A stage's time, update and memory as functions of its layers, for tables of [row, stage, layers].

    Each is linear in the layers and in the recomputed layers, but for steps in memory at the first of either.
    So five points of `rank_load` give them all, at a fraction of its cost for a wide table.
    """

    _LAYERS, _RECOMPUTED = np.array([[[0, 1, 2, 2, 2]]]), np.array([[[0, 0, 0, 1, 2]]])

    def __init__(self, costs: LayoutCosts) -> None:
        load = rank_load(costs, self._LAYERS, self._LAYERS, self._RECOMPUTED)
        self._empty, self._one, two, self._mixed, both = load.memory_bytes.transpose(2, 0, 1)[..., None]
        self._layer_bytes, self._dropped_bytes = two - self._one, self._mixed - both
        self._pinned = costs.pinned_totals.transpose(2, 0, 1)[..., None]
        self._layer = costs.totals[:, 0].T[..., None, None]
        self._forward_s = costs.terms[:, 0, CostTerm.FORWARD_S, None, None]

    def time_s(self, sizes: Ints, count: Ints) -> Floats:
        layers_s = sizes * self._layer[Total.TIME_S] + np.minimum(sizes, count) * self._forward_s
        return np.asarray(layers_s + self._pinned[Total.TIME_S])

    def update_s(self, sizes: Ints) -> Floats:
        return np.asarray(sizes * self._layer[Total.UPDATE_S] + self._pinned[Total.UPDATE_S])

    def memory_bytes(self, sizes: Ints, count: Ints) -> Floats:
        first = np.where(count > 0, self._mixed - self._layer_bytes + self._dropped_bytes, self._one)
        memory = (sizes - 1.0) * self._layer_bytes
        memory -= np.minimum(sizes, count).astype(np.float64) * self._dropped_bytes
        memory += first
        memory[..., :1] = self._empty
        return np.asarray(memory)


class _Table:
    """[row, stage, layers], with infinite time where the layers do not fit."""

    def __init__(self, task: Task, memory_count: Ints | None) -> None:
        self.task, self.layers = task, task.costs.chain.layers
        sizes = np.arange(task.width + 1)[None, None]
        lines, count = _Lines(task.costs), task.recompute[:, None, None]
        self.memory = lines.memory_bytes(
            sizes, count if memory_count is None else memory_count[:, None, None]
        )
        self.time = lines.time_s(sizes, count)
        self.time[self.memory > task.limit_bytes[:, None, None]] = np.inf
        self.update = lines.update_s(sizes)
        self.forced = sizes <= task.least[:, None]
        self.slots = self.layers + task.costs.pp
        self.forward_s = task.costs.terms[:, 0, CostTerm.FORWARD_S]

    def level(self, values: Floats) -> Floats:
        """[row]: the least limit on `values` under which the stages hold every layer.

        A stage that holds n layers uses its n + 1 lowest entries, so a split uses layers + pp entries, and
        the limit is the (layers + pp)-th smallest. Entries that a stage must use count as the smallest.
        """
        optional = np.where(self.forced, -np.inf, values).reshape(len(values), -1)
        floor = values[:, np.arange(len(self.task.least)), self.task.least].max(axis=1)
        return np.asarray(np.maximum(np.partition(optional, self.slots - 1)[:, self.slots - 1], floor))

    def least_update(self, rows: Ints, slowest: Floats) -> Floats:
        return self.level(np.where(self.time[rows] <= slowest[:, None, None], self.update[rows], np.inf))

    def recompute_s(self, rows: Ints, caps: Ints) -> Floats:
        """The least time that a split within these caps spends on recompute."""
        count = self.task.recompute[rows]
        recomputed, partly = np.where(count > 0, self.layers, 0), self.partly(rows, caps)
        if len(partly):
            recomputed[partly] = (
                np.minimum(self._drained(caps[partly]), count[partly, None]).sum(axis=2).min(axis=0)
            )
        return np.asarray(recomputed * self.forward_s[rows])

    def split(self, caps: Ints) -> Ints:
        """For every row, the split within its caps that recomputes least. Less memory breaks a tie."""
        allowed = np.arange(self.task.width + 1) <= caps[..., None]
        keys = np.where(self.forced, -np.inf, np.where(allowed, self.memory, np.inf))
        splits, partly = cheapest_slots(keys, self.slots) - 1, self.partly(np.arange(len(caps)), caps)
        if len(partly):
            options = np.concatenate([splits[None, partly], self._drained(caps[partly])])
            best = np.minimum(options, self.task.recompute[partly, None]).sum(axis=2).argmin(axis=0)
            splits[partly] = options[best, np.arange(len(partly))]
        return splits

    def partly(self, rows: Ints, caps: Ints) -> Ints:
        """Where some layers are recomputed and some not. Elsewhere all splits recompute as much."""
        count = self.task.recompute[rows]
        return np.flatnonzero((count > 0) & (count < caps.max(axis=1)))

    def _drained(self, caps: Ints) -> Ints:
        """[option, row, stage]: splits within the caps, among which is the one that recomputes least.

        A stage recomputes min(layers, count), which is concave, so the sum is least at an extreme: start
        from the caps, and take the surplus layers from the smallest stages first. An end stage that may be
        empty can give one layer more than the others, so each is tried both first and last in that order.
        """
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


def split_uniform(task: Task, memory_count: Ints | None = None) -> Ints:
    """With `memory_count`, memory is as under that recompute count, while time stays as under the task's."""
    table, costs = _Table(task, memory_count), task.costs
    everyone, repeats = np.arange(len(costs)), costs.micro_batches - 1
    slowest = table.level(table.time)
    possible = np.isfinite(slowest)
    # With one micro-batch the slowest stage does not matter, so its bound is simply left open.
    slowest = np.where(possible, np.where(repeats > 0, slowest, _FINITE), 0)
    heaviest, time_caps = table.least_update(everyone, slowest), _caps(table.time, slowest)
    caps = np.minimum(time_caps, _caps(table.update, heaviest))

    # The time of the lowest pair, less the least that any pair spends, is all that a higher limit can win.
    best_s = table.recompute_s(everyone, caps) + repeats * slowest + heaviest
    best_s = np.minimum(best_s, task.cutoff_s - costs.total_s) - costs.total_s * ROUNDING
    spare_s = np.where(possible, best_s, 0) - repeats * slowest
    spare_s -= np.where(possible, table.least_update(everyone, np.full(len(costs), _FINITE)), np.inf)
    room_s = spare_s - table.forward_s * table.layers * np.minimum(task.recompute / task.width, 1)
    if (rows := np.flatnonzero(room_s > 0)).size:
        rise_s = np.where(repeats[rows] > 0, room_s[rows] / np.maximum(repeats[rows], 1), 0)
        # Also, a limit that is higher by a layer's time moves at most pp layers, and each saves at most its
        # forward pass. With enough micro-batches that costs more than it saves, which ends the range early.
        saving_s = costs.pp * table.forward_s[rows]
        net = repeats[rows] - saving_s / np.maximum(costs.totals[rows, 0, Total.TIME_S], 1e-30)
        gain_s = spare_s[rows] - table.recompute_s(rows, time_caps[rows]) + saving_s
        raised = slowest[rows] + np.minimum(
            rise_s, np.where(net > 0, gain_s.clip(0) / np.maximum(net, 1e-9), np.inf)
        )
        which, slow = _steps(table.time[rows], slowest[rows], raised)
        # Under the lowest limit, a longer update can pay only by saving recompute.
        may_save = np.zeros(len(costs), dtype=bool)
        may_save[table.partly(everyone, time_caps)] = True
        rows = rows[which]
        if (tried := np.flatnonzero((slow > slowest[rows]) | may_save[rows])).size:
            better, better_caps = _best_pairs(table, rows[tried], slow[tried], best_s[rows[tried]])
            caps[better] = better_caps
    return table.split(caps)


def _best_pairs(table: _Table, rows: Ints, slowest: Floats, best_s: Floats) -> tuple[Ints, Ints]:
    """Under each bound on the slowest stage, try those on the heaviest that less recompute could pay for.

    Returns the rows for which some pair beats `best_s`, and the caps of that pair.
    """
    caps, steady_s = _caps(table.time[rows], slowest), (table.task.costs.micro_batches[rows] - 1) * slowest
    most_update = best_s - steady_s - table.recompute_s(rows, caps)
    which, heaviest = _steps(table.update[rows], table.least_update(rows, slowest), most_update)
    rows = rows[which]
    caps = np.minimum(caps[which], _caps(table.update[rows], heaviest))
    total_s = table.recompute_s(rows, caps) + steady_s[which] + heaviest
    winners = first_least(rows, total_s)
    winners = winners[total_s[winners] < best_s[which[winners]]]
    return rows[winners], caps[winners]


def _caps(values: Floats, bound: Floats) -> Ints:
    """[row, stage]: the most layers whose value is within the row's bound."""
    return np.asarray(np.count_nonzero(values <= bound[:, None, None], axis=2) - 1)


def _steps(values: Floats, low: Floats, high: Floats) -> tuple[Ints, Floats]:
    """Each row's distinct values from `low` to `high`, with `low` itself, as (row, value) pairs."""
    ordered = np.sort(
        np.maximum(np.hstack([low[:, None], values.reshape(len(low), values[:1].size)]), low[:, None])
    )
    wanted = ordered <= high[:, None]
    wanted[:, 1:] &= ordered[:, 1:] > ordered[:, :-1]
    return np.nonzero(wanted)[0], ordered[wanted]
