"""Megatron's pipeline schedules: the order of passes on a rank, and the activations that it holds."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Pass(NamedTuple):
    forward: bool
    micro_batch: int
    chunk: int
    """In model order: a rank's n-th model chunk is n * pp + rank."""


def warm_up_passes(pp: int, vpp: int, micro_batches: int, stage: int) -> int:
    """Forward passes before the rank starts to alternate (schedules.py, get_pp_rank_microbatches)."""
    ahead = pp - stage - 1 if vpp == 1 else 2 * (pp - stage - 1) + (vpp - 1) * pp
    return min(ahead, micro_batches * vpp)


def passes(pp: int, vpp: int, micro_batches: int, stage: int) -> list[Pass]:
    """One step's passes on a rank, in order. Interleaving needs pp to divide the micro-batches."""

    def nth(index: int, forward: bool) -> Pass:
        group, within = divmod(index, pp * vpp)
        own = within // pp if forward else vpp - 1 - within // pp
        return Pass(forward, group * pp + within % pp, own * pp + stage)

    total, ahead = micro_batches * vpp, warm_up_passes(pp, vpp, micro_batches, stage)
    order = [nth(index, True) for index in range(ahead)]
    for index in range(total):
        if index + ahead < total:
            order.append(nth(index + ahead, True))
        order.append(nth(index, False))
    return order


@lru_cache(maxsize=256)
def in_flight(pp: int, vpp: int, micro_batches: int) -> NDArray[np.float64]:
    """[stage, moment, model chunk]: micro-batches held, at every moment that can be the rank's peak.

    Once a rank alternates, the counts change linearly until the forward or the backward pass moves on to
    another chunk, and they repeat after pp * vpp passes. So the peak lies at one of those turns.
    """
    total = micro_batches * vpp
    lead = np.array([min(warm_up_passes(pp, vpp, micro_batches, s) + 1, total) for s in range(pp)])[:, None]
    if vpp == 1:
        return lead[:, :, None].astype(np.float64)
    turns = np.arange(vpp + 1) * pp
    moments = np.hstack([np.broadcast_to(turns, (pp, vpp + 1)), turns[:-1] + (-lead) % pp])
    backward = np.minimum(moments, total - lead)

    def done(count: NDArray[np.int64]) -> NDArray[np.int64]:
        groups, rest = np.divmod(count[:, :, None], pp * vpp)
        return np.asarray(groups * pp + np.clip(rest - turns[:-1], 0, pp))

    return (done(backward + lead) - done(backward)[:, :, ::-1]).astype(np.float64)
