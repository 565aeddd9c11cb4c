"""What each kind of block costs under each of many layouts. A cost term adds up over a stage's blocks."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Chain, Floats, Ints
from pipeline.search.schedules.base import Schedule


class CostTerm(IntEnum):
    FORWARD_S = 0
    BACKWARD_S = 1
    SELECTIVE_S = 2
    """Recomputed under selective recompute."""
    SYNC_S = 3
    """Gradient and parameter traffic per step that overlap does not hide."""
    OPTIMIZER_S = 4
    WEIGHT_BYTES = 5
    GRADIENT_BYTES = 6
    OPTIMIZER_BYTES = 7
    ACTIVATION_BYTES = 8
    DROPPED_BYTES = 9
    """The activations that recomputing the whole block gives up: all but its input."""
    WORKING_BYTES = 10
    """Rebuilt at once under selective recompute. A stage needs the largest, not the sum."""
    WORKSPACE_BYTES = 11
    """A stage needs the largest, not the sum."""
    WEIGHT_GRADIENT_S = 12
    """The part of BACKWARD_S that a zero-bubble schedule can put off."""


class Total(IntEnum):
    """The sums of cost terms that decide a split."""

    TIME_S = 0
    """Per micro-batch."""
    UPDATE_S = 1
    """The weight update: gradient sync and optimizer, once per step, after the pipeline."""
    STATE_BYTES = 2
    ACTIVATION_BYTES = 3


PARTS = {
    Total.TIME_S: [CostTerm.FORWARD_S, CostTerm.BACKWARD_S, CostTerm.SELECTIVE_S],
    Total.UPDATE_S: [CostTerm.SYNC_S, CostTerm.OPTIMIZER_S],
    Total.STATE_BYTES: [CostTerm.WEIGHT_BYTES, CostTerm.GRADIENT_BYTES, CostTerm.OPTIMIZER_BYTES],
    Total.ACTIVATION_BYTES: [CostTerm.ACTIVATION_BYTES],
}
BYTE_TERMS = [term for term in CostTerm if term.name.endswith("_BYTES")]
_TOTALS = np.array([[term in PARTS[total] for total in Total] for term in CostTerm], dtype=np.float64)


def totals_of(terms: Floats) -> Floats:
    """From [..., CostTerm] to [..., Total]."""
    return (terms.reshape(-1, len(CostTerm)) @ _TOTALS).reshape(*terms.shape[:-1], len(Total))


class Peaks(NamedTuple):
    """[row, chunk]: the cost terms of which a chunk needs the largest among its blocks."""

    working_bytes: Floats
    workspace_bytes: Floats


@dataclass(frozen=True)
class LayoutCosts:
    """Layouts with one schedule, pp and vpp, one per row. Bytes are whole, so their sums are exact."""

    chain: Chain
    schedule: Schedule
    micro_batches: Ints
    terms: Floats
    """[row, kind, CostTerm]"""
    send_s: Floats
    """[row, chunk]: its sends to both neighbours, per micro-batch."""

    def __len__(self) -> int:
        return len(self.micro_batches)

    @property
    def pp(self) -> int:
        return self.schedule.pp

    @property
    def vpp(self) -> int:
        return self.schedule.vpp

    @property
    def chunks(self) -> int:
        return self.pp * self.vpp

    @property
    def plain_1f1b(self) -> bool:
        return self.vpp == 1 and not self.schedule.replayed

    def take(self, rows: Ints | slice) -> "LayoutCosts":
        """What has been worked out for these rows goes with them."""
        taken = LayoutCosts(
            self.chain, self.schedule, self.micro_batches[rows], self.terms[rows], self.send_s[rows]
        )
        for name, known in vars(self).items():
            if name not in vars(taken):
                is_peaks = isinstance(known, Peaks)
                vars(taken)[name] = Peaks(*(each[rows] for each in known)) if is_peaks else known[rows]
        return taken

    def joined(self, other: "LayoutCosts") -> "LayoutCosts":
        rows = [(each.micro_batches, each.terms, each.send_s) for each in (self, other)]
        return LayoutCosts(self.chain, self.schedule, *map(np.concatenate, zip(*rows, strict=True)))

    @cached_property
    def totals(self) -> Floats:
        """[row, kind, Total]"""
        return totals_of(self.terms)

    @cached_property
    def total_s(self) -> Floats:
        """[row]: all stages' time for one micro-batch, without recomputing whole layers."""
        return np.asarray(self.totals[..., Total.TIME_S] @ self.chain.counts + self.send_s.sum(axis=1))

    @cached_property
    def pinned_totals(self) -> Floats:
        """[row, chunk, Total] of a chunk without layers: its pinned blocks and its sends."""
        totals, pinned = np.zeros((len(self), self.chunks, len(Total))), self.chain.pinned(self.chunks)
        for chunk in {0, self.chunks - 1}:
            totals[:, chunk] = pinned[chunk] @ self.totals
        totals[:, :, Total.TIME_S] += self.send_s
        return totals

    @cached_property
    def pinned_peaks(self) -> Peaks:
        """The largest working set and workspace among each chunk's pinned blocks."""
        peaks = np.zeros((2, len(self), self.chunks))
        present = self.chain.pinned(self.chunks) > 0
        for chunk in {0, self.chunks - 1}:
            for peak, term in zip(peaks, (CostTerm.WORKING_BYTES, CostTerm.WORKSPACE_BYTES), strict=True):
                peak[:, chunk] = self.terms[:, present[chunk], term].max(axis=1, initial=0)
        return Peaks(*peaks)

    @cached_property
    def in_flight(self) -> Floats:
        """[row, stage, moment, model chunk]; see `Schedule.in_flight`."""
        return self.schedule.in_flight(self.micro_batches)
