"""The time and memory of pipeline ranks under a split, and the step time that follows.

Arrays are [layout, chunk or stage, ...] and broadcast, so the same code prices one plan and fills the
search's tables.
"""

from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.layout_costs import CostTerm, LayoutCosts, Total
from pipeline.search.schedules.base import Times

PER_STAGE = -1
"""In place of a recompute count: every rank takes the least count with which it fits."""


class Load(NamedTuple):
    times: Times
    """Per micro-batch. All other fields are per rank."""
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
        _times(costs, start, layers, chunk_s), recompute_s, update_s, activations, working, workspace, memory
    )


def _times(costs: LayoutCosts, start: Ints, layers: Ints, chunk_s: Floats) -> Times:
    """A chunk's sends fall half to its forward pass. Recompute goes with the input's gradient."""
    forward_s = weight_s = np.zeros(())
    if costs.schedule.replayed:
        forward_s, weight_s = (
            chunk_sums(costs, start, layers, term)
            for term in (CostTerm.FORWARD_S, CostTerm.WEIGHT_GRADIENT_S)
        )
        forward_s = forward_s + costs.send_s[(..., *(None,) * (layers.ndim - 2))] / 2
    return Times(per_rank(costs, chunk_s), chunk_s, forward_s, weight_s)


def chunk_sums(costs: LayoutCosts, start: Ints, layers: Ints, term: CostTerm) -> Floats:
    """[layout, chunk, ...]: one cost term, summed over each chunk's blocks."""
    tail, values = (None,) * (layers.ndim - 2), costs.terms[..., term]
    total = (values @ costs.chain.pinned(costs.chunks).T)[(..., *tail)]
    for kind in range(costs.chain.layer_kinds):
        total = total + costs.chain.among(kind, start, layers) * values[(slice(None), kind, None, *tail)]
    return np.asarray(total)


def per_rank(costs: LayoutCosts, values: Floats, combine: np.ufunc = np.add) -> Floats:
    """From [layout, chunk, ...] to [layout, stage, ...]."""
    if costs.vpp == 1:
        return values
    return np.asarray(combine.reduce(costs.schedule.by_rank(values), axis=1))


def _activations_held(costs: LayoutCosts, saved: Floats) -> Floats:
    if costs.vpp == 1:
        held = costs.in_flight[:, :, 0, 0]
        return np.asarray(saved * held.reshape(len(costs), costs.pp, *(1,) * (saved.ndim - 2)))
    by_chunk = (
        costs.schedule.by_rank(saved).reshape(len(costs), costs.vpp, costs.pp, -1).transpose(0, 2, 1, 3)
    )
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
        per_chunk = rank_counts[:, costs.schedule.ranks] if rank_counts.shape[1] > 1 else rank_counts
        return rank_load(costs, start, layers, per_chunk)

    # Memory never rises with the count, so bisect; a rank that cannot fit ends at the most.
    low, high = np.maximum(counts, 0), np.where(counts == PER_STAGE, layers.max(), counts)
    for _ in range(int(layers.max()).bit_length()):
        middle = (low + high) // 2
        fits = load_at(middle).memory_bytes <= limit_bytes
        low, high = np.where(fits, low, np.minimum(middle + 1, high)), np.where(fits, middle, high)
    return load_at(high), high


def quick_step_s(costs: LayoutCosts, load: Load) -> Floats:
    """The step time less its fixed overhead. For a schedule that is replayed, a lower bound on it."""
    return np.asarray(costs.schedule.quick_s(costs.micro_batches, load.times) + load.update_s.max(axis=1))


def step_s_if_fits(costs: LayoutCosts, load: Load, limit_bytes: Floats) -> Floats:
    """As `quick_step_s`, but infinite where a rank is over the limit."""
    peak = load.memory_bytes.max(axis=1)
    fits = peak <= limit_bytes.reshape(-1, *(1,) * (peak.ndim - 1))
    return np.where(fits, quick_step_s(costs, load), np.inf)
