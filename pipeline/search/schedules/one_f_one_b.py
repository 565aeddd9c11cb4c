"""Plain and interleaved 1F1B (Narayanan et al. 2021), in Megatron's order, and their times as formulas."""

from functools import lru_cache

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.schedules.base import Pass, Schedule, Times
from pipeline.spec.schedule import ONE_F_ONE_B

ABSORBED = 1.25
"""Replays show that a rank's lead over the next absorbs a chunk of up to this many times the mean."""


class OneFOneB(Schedule):
    family = ONE_F_ONE_B

    def _warm_up(self, rank: int) -> int:
        """Forward passes before the rank starts to alternate (schedules.py, get_pp_rank_microbatches)."""
        return self.pp - rank - 1

    def passes(self, micro_batches: int, rank: int) -> list[Pass]:
        pp, vpp = self.pp, self.vpp

        def nth(index: int, forward: bool) -> Pass:
            group, within = divmod(index, pp * vpp)
            own = within // pp if forward else vpp - 1 - within // pp
            return Pass("forward" if forward else "backward", group * pp + within % pp, own * pp + rank)

        total = micro_batches * vpp
        ahead = min(self._warm_up(rank), total)
        order = [nth(index, True) for index in range(ahead)]
        for index in range(total):
            if index + ahead < total:
                order.append(nth(index + ahead, True))
            order.append(nth(index, False))
        return order

    def in_flight(self, micro_batches: Ints) -> Floats:
        ahead = np.arange(self.pp, 0, -1.0)[:, None, None]
        return np.asarray(np.minimum(ahead, micro_batches[:, None, None, None]))

    def least_s(self, micro_batches: Ints, total_s: Floats, slowest_s: Floats, largest_s: Floats) -> Floats:
        """One micro-batch passes through every stage, and the slowest stage sets the pace of the others."""
        return np.asarray(total_s + (micro_batches - 1) * slowest_s)

    def critical_passes(self, micro_batches: Ints, times: Times) -> Floats:
        return np.where(self.ranks == times.rank_s[0].argmax(), float(micro_batches[0]), 1.0)


class Interleaved(OneFOneB):
    """It needs pp to divide the micro-batches."""

    def _warm_up(self, rank: int) -> int:
        return 2 * (self.pp - rank - 1) + (self.vpp - 1) * self.pp

    def in_flight(self, micro_batches: Ints) -> Floats:
        leads = tuple(self._warm_up(rank) + 1 for rank in range(self.pp))
        # By three groups of micro-batches every rank has shown its whole pattern.
        distinct, which = np.unique(np.minimum(micro_batches, 3 * self.pp), return_inverse=True)
        return np.stack([held_in_groups(leads, self.vpp, self.pp, count) for count in distinct.tolist()])[
            which
        ]

    def least_s(self, micro_batches: Ints, total_s: Floats, slowest_s: Floats, largest_s: Floats) -> Floats:
        """The slowest rank works through every micro-batch, and waits for the pipeline to fill and drain."""
        pace_s = np.maximum(slowest_s, self._stalled_s(total_s, largest_s))
        return np.asarray(micro_batches * pace_s + (self.pp - 1) * largest_s)

    def _stalled_s(self, total_s: Floats, largest_s: Floats) -> Floats:
        """Interleaved ranks run in step, so a chunk far above the mean holds up even balanced ranks."""
        return np.asarray(total_s * (1 - ABSORBED / self.vpp) / self.pp + largest_s)

    def critical_passes(self, micro_batches: Ints, times: Times) -> Floats:
        chunk_s = times.chunk_s[0]
        slowest = (self.ranks == times.rank_s[0].argmax()).astype(np.float64)
        # The stall is linear in the chunks' times, so one chunk at a time gives its weights.
        largest = (np.arange(len(chunk_s)) == chunk_s.argmax()).astype(np.float64)
        stalled = self._stalled_s(np.ones(len(chunk_s)), largest)
        pace = max(slowest, stalled, key=lambda counts: float(counts @ chunk_s))
        return np.asarray(micro_batches[0] * pace + (self.pp - 1) * largest)


@lru_cache(maxsize=512)
def held_in_groups(leads: tuple[int, ...], vpp: int, group: int, micro_batches: int) -> Floats:
    """[rank, moment, n], where a rank takes `group` micro-batches through each of its chunks in turn.

    A rank's forward passes run `leads[rank]` ahead of the passes that free their activations. The counts
    change linearly until either of the two turns to another chunk, and repeat after group * vpp passes. So
    the peak lies at one of those turns.
    """
    total = micro_batches * vpp
    lead = np.minimum(leads, total)[:, None]
    turns = np.arange(vpp + 1) * group
    moments = np.hstack([np.broadcast_to(turns, (len(leads), vpp + 1)), turns[:-1] + (-lead) % group])
    freed = np.minimum(moments, total - lead)

    def done(count: Ints) -> Ints:
        groups, rest = np.divmod(count[:, :, None], group * vpp)
        return np.asarray(groups * group + np.clip(rest - turns[:-1], 0, group))

    return (done(freed + lead) - done(freed)[:, :, ::-1]).astype(np.float64)
