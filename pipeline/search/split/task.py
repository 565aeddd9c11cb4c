"""What a splitting method is asked, and what it answers."""

from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Floats, Ints, starts_of
from pipeline.search.layout_costs import LayoutCosts
from pipeline.search.load import fitted_load, rank_load, step_s_if_fits


class Task(NamedTuple):
    """One row per layout and recompute count. A method finds one split per row, fitting or not."""

    costs: LayoutCosts
    recompute: Ints
    limit_bytes: Floats
    cutoff_s: Floats
    """A split that is no faster than this is of no interest."""
    least: Ints
    """The fewest layers of each chunk."""
    width: int
    """No rank needs to be tried with more layers than this."""

    def take(self, rows: Ints | slice) -> "Task":
        return Task(
            self.costs.take(rows),
            self.recompute[rows],
            self.limit_bytes[rows],
            self.cutoff_s[rows],
            self.least,
            self.width,
        )


class Plans(NamedTuple):
    splits: Ints
    counts: Ints
    """[row, stage]"""
    step_s: Floats
    """Infinite where nothing fits."""
    peak_bytes: Floats

    def take(self, rows: Ints) -> "Plans":
        return Plans._make(field[rows] for field in self)

    def improve(self, rows: Ints, others: "Plans") -> None:
        """For each of `rows`, which may repeat, keep the fastest plan; the earliest wins a tie."""
        winners = first_least(rows, others.step_s)
        winners = winners[others.step_s[winners] < self.step_s[rows[winners]] * (1 - ROUNDING)]
        for mine, theirs in zip(self[:], others[:], strict=True):
            mine[rows[winners]] = theirs[winners]


ROUNDING = 1e-12
"""Times that differ by less than this share are the same sum in another order."""


def no_plans(costs: LayoutCosts) -> Plans:
    rows = len(costs)
    splits, counts = np.zeros((rows, costs.chunks), np.int64), np.zeros((rows, costs.pp), np.int64)
    return Plans(splits, counts, np.full(rows, np.inf), np.full(rows, np.inf))


def evaluate(task: Task, splits: Ints) -> Plans:
    load, counts = fitted_load(task.costs, starts_of(splits), splits, task.recompute, task.limit_bytes)
    step_s = step_s_if_fits(task.costs, load, task.limit_bytes)
    valid = (splits.sum(axis=1) == task.costs.chain.layers) & (splits >= task.least).all(axis=1)
    counts = np.broadcast_to(counts, load.update_s.shape).copy()
    return Plans(splits, counts, np.where(valid, step_s, np.inf), load.memory_bytes.max(axis=1))


def replayed_step_s(costs: LayoutCosts, splits: Ints, counts: Ints) -> Floats:
    """The true step time of one plan a row, where `evaluate` gives only a bound. `counts` is [row, stage]."""
    load = rank_load(costs, starts_of(splits), splits, counts[:, costs.schedule.ranks])
    return np.asarray(costs.schedule.time_s(costs.micro_batches, load.times) + load.update_s.max(axis=1))


def first_least(groups: Ints, values: Floats) -> Ints:
    """The index of the least value in each group, in the groups' order."""
    order = np.lexsort((values, groups))
    ordered = groups[order]
    return order[np.concatenate(([True], ordered[1:] != ordered[:-1]))[: len(order)]]


def cheapest_slots(keys: Floats, number: int) -> Ints:
    """From [row, stage, slot], how many of the `number` smallest keys each stage has."""
    rows, stages, slots = keys.shape
    chosen = np.argsort(keys.reshape(rows, -1), axis=1, kind="stable")[:, :number] // slots
    chosen += stages * np.arange(rows)[:, None]
    return np.bincount(chosen.ravel(), minlength=rows * stages).reshape(rows, stages)
