"""What the cost model and the search ask of a pipeline schedule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.spec.result import Rejection
from pipeline.spec.schedule import chunks_by_rank, ranks_by_chunk

Kind = Literal["forward", "backward", "input", "weight"]
"""A backward pass runs whole, or as its two parts: the input's gradient, and later the weights' gradients."""


class Pass(NamedTuple):
    kind: Kind
    micro_batch: int
    chunk: int
    """In model order."""


class Times(NamedTuple):
    """Seconds for one micro-batch, with recompute and sends. All are [layout, chunk or rank, ...]."""

    rank_s: Floats
    chunk_s: Floats
    forward_s: Floats
    weight_s: Floats
    """These two parts of `chunk_s` are filled in only for a schedule that is replayed."""


class Schedule(ABC):
    """One schedule on a pipeline of `pp` ranks with `vpp` chunks each."""

    family: ClassVar[str]
    replayed: ClassVar[bool] = False
    """Its time has no formula, so `quick_s` is only a lower bound."""

    def __init__(self, pp: int, vpp: int) -> None:
        self.pp, self.vpp = pp, vpp
        self.ranks: Ints = np.array(ranks_by_chunk(self.family, pp, vpp))
        """[chunk]: the rank that holds it."""
        self.chunks: Ints = np.array(chunks_by_rank(self.family, pp, vpp)).T
        """[n, rank]: the rank's n-th chunk."""

    def by_rank(self, values: Floats) -> Floats:
        """From [layout, chunk, ...] to [layout, n, rank, ...]."""
        return values.reshape(len(values), self.vpp, self.pp, *values.shape[2:])

    def hops(self, round_robin: Floats) -> Floats:
        """[layout, chunk boundary]: its sends, from those of chunks that go round the ranks in turn."""
        return round_robin

    def rejections(self, micro_batches: int) -> Iterator[Rejection]:
        """Why no framework could run it."""
        return iter(())

    @abstractmethod
    def passes(self, micro_batches: int, rank: int) -> list[Pass]:
        """One step's passes on a rank, in order."""

    @abstractmethod
    def in_flight(self, micro_batches: Ints) -> Floats:
        """[layout, rank, moment, n]: micro-batches that the rank's n-th chunk holds.

        Each moment is a real one, and whatever the chunks' sizes, the rank's peak is among them.
        """

    @abstractmethod
    def least_s(self, micro_batches: Ints, total_s: Floats, slowest_s: Floats, largest_s: Floats) -> Floats:
        """No split is faster whose sum of chunks, slowest rank and largest chunk take at least this long."""

    def quick_s(self, micro_batches: Ints, times: Times) -> Floats:
        """[layout, ...]: the time by which the solvers compare splits. It is never above `time_s`."""
        slowest_s = times.rank_s.max(axis=1)
        largest_s = slowest_s if self.vpp == 1 else times.chunk_s.max(axis=1)
        counts = micro_batches.reshape(-1, *(1,) * (slowest_s.ndim - 1))
        return self.least_s(counts, times.rank_s.sum(axis=1), slowest_s, largest_s)

    def time_s(self, micro_batches: Ints, times: Times) -> Floats:
        """[layout]: from the first pass to the last, for one split of each layout."""
        return self.quick_s(micro_batches, times)

    @abstractmethod
    def critical_passes(self, micro_batches: Ints, times: Times) -> Floats:
        """[chunk]: how many times each chunk's time counts in `time_s`, for a single layout."""
