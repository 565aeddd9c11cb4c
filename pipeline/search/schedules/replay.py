"""Times a schedule pass by pass: each starts once its rank is free and the pass that feeds it has ended."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, get_args

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.schedules.base import Kind, Pass, Schedule, Times
from pipeline.spec.result import Rejection

MOST_RANKS, MOST_CHUNKS = 128, 512
"""A replay's work grows with the ranks times the chunks."""
REPLAYED_UP_TO, REPLAYED_GROUPS = 64, 4
"""Micro-batches, or groups of them if that is more. The steady state of a longer step is extrapolated."""
KINDS: tuple[Kind, ...] = get_args(Kind)


class Graph(NamedTuple):
    """One step's passes, each after those that it waits for. They count from 1; 0 is the step's start."""

    passes: list[Pass]
    steps: list[tuple[int, int, int]]
    """For each: the pass before it on its rank, the pass that feeds it, and its index in [kind, chunk]."""

    def ends_s(self, lengths_s: Sequence[float]) -> list[float]:
        """When each pass ends, after a leading 0. `lengths_s` is [kind, chunk], flattened."""
        ends = [0.0]
        for before, feeder, length in self.steps:
            free_s, fed_s = ends[before], ends[feeder]
            ends.append((free_s if free_s > fed_s else fed_s) + lengths_s[length])
        return ends


@lru_cache(maxsize=32)
def graph_of(schedule: Schedule, micro_batches: int) -> Graph:
    """A micro-batch goes forward through the chunks and then back, so its passes wait in one chain.

    Weight gradients feed nothing, and follow their input gradient on the same rank.
    """
    ranks = schedule.ranks.tolist()
    chunks, holders = len(ranks), ranks + ranks[::-1]
    offsets = {kind: index * chunks for index, kind in enumerate(KINDS)}
    waiting = [deque(schedule.passes(micro_batches, rank)) for rank in range(schedule.pp)]
    reached, newest = [0] * micro_batches, [0] * micro_batches
    latest, graph, to_try = [0] * schedule.pp, Graph([], []), deque(range(schedule.pp))
    while to_try:
        queue = waiting[rank := to_try.popleft()]
        while queue:
            kind, batch, chunk = queue[0]
            number, feeder = len(graph.steps) + 1, 0
            if kind != "weight":
                link = chunk if kind == "forward" else 2 * chunks - 1 - chunk
                if reached[batch] != link:
                    break
                feeder, newest[batch], reached[batch] = newest[batch], number, link + 1
                to_try.extend(holders[link + 1 : link + 2])
            graph.passes.append(queue.popleft())
            graph.steps.append((latest[rank], feeder, offsets[kind] + chunk))
            latest[rank] = number
    assert not any(waiting), "the schedule deadlocks"
    return graph


@lru_cache(maxsize=1024)
def _span_s(schedule: Schedule, micro_batches: int, lengths_s: tuple[float, ...]) -> float:
    return max(graph_of(schedule, micro_batches).ends_s(lengths_s))


class Replayed(Schedule):
    replayed = True

    def group(self, micro_batches: int) -> int:
        """The steady state repeats itself after this many micro-batches."""
        return self.pp

    def rejections(self, micro_batches: int) -> Iterator[Rejection]:
        if self.pp == 1:
            yield Rejection("schedule", f"{self.family} needs pp above 1")
        if self.pp > MOST_RANKS or self.pp * self.vpp > MOST_CHUNKS:
            limit = f"{MOST_RANKS} stages and {MOST_CHUNKS} chunks"
            yield Rejection("schedule", f"{self.family} is priced up to {limit}")

    def least_s(self, micro_batches: Ints, total_s: Floats, slowest_s: Floats, largest_s: Floats) -> Floats:
        return np.asarray(micro_batches * slowest_s)

    def quick_s(self, micro_batches: Ints, times: Times) -> Floats:
        """A rank does all its work after the first micro-batch has come to it through the ranks before."""
        first_s = times.forward_s[:, : self.pp]
        counts = micro_batches.reshape(-1, *(1,) * (times.rank_s.ndim - 1))
        return np.asarray((np.cumsum(first_s, axis=1) - first_s + counts * times.rank_s).max(axis=1))

    def time_s(self, micro_batches: Ints, times: Times) -> Floats:
        backward_s = times.chunk_s - times.forward_s
        by_kind = {
            "forward": times.forward_s,
            "backward": backward_s,
            "input": backward_s - times.weight_s,
            "weight": times.weight_s,
        }
        lengths_s = map(tuple, np.hstack([by_kind[kind] for kind in KINDS]).tolist())
        spans_s = list(map(self._replay_s, micro_batches.tolist(), lengths_s))
        return np.maximum(spans_s, self.quick_s(micro_batches, times))

    def _replay_s(self, micro_batches: int, lengths_s: tuple[float, ...]) -> float:
        """Each group that is left out adds what the last replayed group added."""
        group = self.group(micro_batches)
        left_out = max(-(-(micro_batches - max(REPLAYED_UP_TO, REPLAYED_GROUPS * group)) // group), 0)
        count = micro_batches - left_out * group
        span_s = _span_s(self, count, lengths_s)
        return span_s + (left_out and left_out * (span_s - _span_s(self, count - group, lengths_s)))

    def critical_passes(self, micro_batches: Ints, times: Times) -> Floats:
        """The slowest rank's work, and the time that it waits shared among all chunks."""
        busy = micro_batches[0] * (self.ranks == times.rank_s[0].argmax())
        idle_s = self.time_s(micro_batches, times)[0] - busy @ times.chunk_s[0]
        return np.asarray(busy + idle_s / max(times.chunk_s.sum(), 1e-30))
