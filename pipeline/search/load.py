"""The time and memory of pipeline ranks under a split, and the step time that follows.

Arrays are [layout, chunk or stage, ...] and broadcast, so the same code prices one plan and fills the
search's tables.
"""

from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.layout_costs import CostTerm, LayoutCosts, Total

PER_STAGE = -1
"""In place of a recompute count: every rank takes the least count with which it fits."""
ABSORBED = 1.25
"""Replays show that a rank's lead over the next absorbs a chunk of up to this many times the mean."""


class Load(NamedTuple):
    chunk_s: Floats
    """Per chunk and micro-batch; all other fields are per rank."""
    time_s: Floats
    recompute_s: Floats
    update_s: Floats
    activation_bytes: Floats
    working_bytes: Floats
    workspace_bytes: Floats
    memory_bytes: Floats


def rank_load(costs: LayoutCosts, start: Ints, layers: Ints, count: Ints) -> Load:
    """Each chunk holds `layers` layers from `start` on, and recomputes the first `count` of them."""
    tail = (None,) * (layers.ndim - 2)
    recomputed = np.minimum(count, layers)
    time_s = update_s = state = saved = recompute_s = working = workspace = np.zeros(())
    for kind in range(costs.chain.layer_kinds):
        term = costs.terms[:, kind].T[(..., None, *tail)]
        total = costs.totals[:, kind].T[(..., None, *tail)]
        held, dropped = costs.chain.among(kind, start, layers), costs.chain.among(kind, start, recomputed)
        time_s = time_s + held * total[Total.TIME_S]
        update_s = update_s + held * total[Total.UPDATE_S]
        state = state + held * total[Total.STATE_BYTES]
        saved = saved + held * total[Total.ACTIVATION_BYTES] - dropped * term[CostTerm.DROPPED_BYTES]
        recompute_s = recompute_s + dropped * term[CostTerm.FORWARD_S]
        rebuilt = (held > 0) * term[CostTerm.WORKING_BYTES] + (dropped > 0) * term[CostTerm.DROPPED_BYTES]
        working = np.maximum(working, rebuilt)
        workspace = np.maximum(workspace, (held > 0) * term[CostTerm.WORKSPACE_BYTES])
    pinned = costs.pinned_totals.transpose(2, 0, 1)[(..., *tail)]
    peaks = costs.pinned_peaks
    chunk_s = time_s + recompute_s + pinned[Total.TIME_S]
    activations = _activations_held(costs, saved + pinned[Total.ACTIVATION_BYTES])
    working = per_rank(costs, np.maximum(working, peaks.working_bytes[(..., *tail)]), np.maximum)
    workspace = per_rank(costs, np.maximum(workspace, peaks.workspace_bytes[(..., *tail)]), np.maximum)
    memory = per_rank(costs, state + pinned[Total.STATE_BYTES]) + activations + working + workspace
    update_s = per_rank(costs, update_s + pinned[Total.UPDATE_S])
    recompute_s = per_rank(costs, np.broadcast_to(recompute_s, chunk_s.shape))
    return Load(
        chunk_s, per_rank(costs, chunk_s), recompute_s, update_s, activations, working, workspace, memory
    )


def per_rank(costs: LayoutCosts, values: Floats, combine: np.ufunc = np.add) -> Floats:
    """From [layout, chunk, ...] to [layout, stage, ...]."""
    if costs.vpp == 1:
        return values
    return np.asarray(
        combine.reduce(values.reshape(len(values), costs.vpp, costs.pp, *values.shape[2:]), axis=1)
    )


def _activations_held(costs: LayoutCosts, saved: Floats) -> Floats:
    if costs.vpp == 1:
        return np.asarray(saved * costs.in_flight.reshape(len(costs), costs.pp, *(1,) * (saved.ndim - 2)))
    by_chunk = saved.reshape(len(costs), costs.vpp, costs.pp, -1).transpose(0, 2, 1, 3)
    return np.asarray(
        (costs.in_flight @ by_chunk).max(axis=2).reshape(len(costs), costs.pp, *saved.shape[2:])
    )


def fitted_load(
    costs: LayoutCosts, start: Ints, layers: Ints, count: Ints, limit_bytes: Floats
) -> tuple[Load, Ints]:
    """As `rank_load`, with one count and one limit per layout. Also gives the count of each rank."""
    shape = (-1, *(1,) * (layers.ndim - 1))
    counts, limit_bytes = count.reshape(shape) if count.ndim == 1 else count, limit_bytes.reshape(shape)
    if (count != PER_STAGE).all():
        return rank_load(costs, start, layers, counts), counts

    def load_at(rank_counts: Ints) -> Load:
        repeats = (1, costs.vpp if rank_counts.shape[1] > 1 else 1, *(1,) * (layers.ndim - 2))
        return rank_load(costs, start, layers, np.tile(rank_counts, repeats))

    # Memory never rises with the count, so bisect; a rank that cannot fit ends at the most.
    low, high = np.maximum(counts, 0), np.where(counts == PER_STAGE, layers.max(), counts)
    for _ in range(int(layers.max()).bit_length()):
        middle = (low + high) // 2
        fits = load_at(middle).memory_bytes <= limit_bytes
        low, high = np.where(fits, low, np.minimum(middle + 1, high)), np.where(fits, middle, high)
    return load_at(high), high


def pipeline_s(costs: LayoutCosts, load: Load) -> Floats:
    """The slowest rank works through every micro-batch, and waits for the pipeline to fill and drain."""
    slowest = load.time_s.max(axis=1)
    micro_batches = costs.micro_batches.reshape(-1, *(1,) * (slowest.ndim - 1))
    if costs.vpp == 1:
        return np.asarray(load.time_s.sum(axis=1) + (micro_batches - 1) * slowest)
    largest = load.chunk_s.max(axis=1)
    pace = np.maximum(slowest, stalled_s(load.time_s.sum(axis=1), largest, costs.pp, costs.vpp))
    return np.asarray(micro_batches * pace + (costs.pp - 1) * largest)


def stalled_s(all_chunks_s: Floats, largest_s: Floats, pp: int, vpp: int) -> Floats:
    """Interleaved ranks run in step, so a chunk far above the mean holds up even balanced ranks."""
    return np.asarray(all_chunks_s * (1 - ABSORBED / vpp) / pp + largest_s)


def step_s_if_fits(costs: LayoutCosts, load: Load, limit_bytes: Floats) -> Floats:
    """The step time less its fixed overhead; infinite where a rank is over the limit."""
    peak = load.memory_bytes.max(axis=1)
    fits = peak <= limit_bytes.reshape(-1, *(1,) * (peak.ndim - 1))
    return np.where(fits, pipeline_s(costs, load) + load.update_s.max(axis=1), np.inf)
