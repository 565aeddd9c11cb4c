"""Lower bounds on a layout's step time and peak memory, over all its splits.

The search skips a layout whose bound is above the plans that it already has, so a bound that is too high
loses a plan in silence. Each step below therefore only makes the problem easier:

1. Memory gives each rank a cap on its layers (`_caps`).
2. Filling the ranks evenly under those caps gives the layers that the fullest rank must hold (`bounds`).
3. That rank, and the mean of all ranks, bound each term of the step time (`_step_s`).
"""

from copy import copy
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.search.chain import Floats, Ints
from pipeline.search.layout_costs import CostTerm, LayoutCosts, Total
from pipeline.search.load import per_rank
from pipeline.search.schedules.base import Schedule

SLACK = 1 - 1e-9
"""Keeps a bound below the exact figure despite rounding."""
_LEVEL_ABOVE_CHUNKS = 8
"""With fewer, a local search often finds a better split whose chunks are far from level."""


class Bounds(NamedTuple):
    """All are [layout, recompute count]."""

    step_s: Floats
    level: Ints
    """Some rank must hold at least this many layers."""
    most: Ints
    """No rank can hold more."""


@lru_cache(maxsize=1024)
def _least_held(schedule: Schedule, micro_batches: int) -> Floats:
    """[stage]: micro-batches in flight for each layer of a rank, whichever of its chunks holds the layer.

    The peak is at least the memory at any one moment, and at least the mean over the moments.
    """
    moments = schedule.in_flight(np.array([micro_batches]))[0]
    return np.asarray(np.maximum(moments.min(axis=2).max(axis=1), moments.mean(axis=1).min(axis=1)))


@lru_cache(maxsize=1024)
def _level_held(schedule: Schedule, micro_batches: int) -> Floats:
    """[stage, n]: what each chunk holds, at a moment that is high for any rank whose chunks are level."""
    moments = schedule.in_flight(np.array([micro_batches]))[0]
    best = (2 * moments.sum(axis=2) - _uneven_saving(moments)).argmax(axis=1)
    return np.asarray(moments[np.arange(schedule.pp), best])


def _uneven_saving(held: Floats) -> Floats:
    """The most that a rank's spare layers save, against the mean, by lying in the chunks that hold least."""
    return np.asarray(np.maximum(held.mean(axis=-1, keepdims=True) - held, 0).sum(axis=-1))


class Relaxed:
    """Each layout made easier, with one kind of layer.

    Light kinds (a few dense layers among MoE layers) are left out, since one of them would set every minimum.
    The kinds that stay are those whose count times their least state is largest, and each costs their least.
    """

    def __init__(self, costs: LayoutCosts, level_chunks: bool) -> None:
        """`level_chunks` promises that a rank's chunks are about equal, so each recomputes the count."""
        self._level_chunks = level_chunks
        self.costs, chain = costs, costs.chain
        terms, totals = costs.terms[:, : chain.layer_kinds], costs.totals[:, : chain.layer_kinds]
        bulk = totals[0, :, Total.STATE_BYTES]
        order = np.argsort(-bulk)
        kinds = order[: (np.cumsum(chain.counts[order]) * bulk[order]).argmax() + 1]
        self.layers = int(chain.counts[kinds].sum())
        self.layer = totals[:, kinds].min(axis=1)
        self.any_layer = totals.min(axis=1)
        kept = terms[..., CostTerm.ACTIVATION_BYTES] - terms[..., CostTerm.DROPPED_BYTES]
        self.kept_bytes = kept[:, kinds].min(axis=1)
        self.forward_s = terms[..., CostTerm.FORWARD_S].min(axis=1)
        self.rebuilt_bytes = terms[..., CostTerm.DROPPED_BYTES].min(axis=1)
        distinct, which = np.unique(costs.micro_batches, return_inverse=True)
        self.held = np.array([_least_held(costs.schedule, count) for count in distinct.tolist()])[which]
        self.pinned = per_rank(costs, costs.pinned_totals)
        self._least_pinned = self.pinned.min(axis=1)
        workspace = per_rank(costs, costs.pinned_peaks.workspace_bytes, np.maximum)
        self.bare_bytes = (
            self.pinned[..., Total.STATE_BYTES] + self.held * self.pinned[..., Total.ACTIVATION_BYTES]
        )
        transient = np.maximum(workspace, terms[:, kinds, CostTerm.WORKSPACE_BYTES].min(axis=1)[:, None])
        self.occupied_bytes = self.bare_bytes + transient
        self.bare_bytes = self.bare_bytes + workspace
        self._level: list[Floats] = []
        if level_chunks and costs.vpp > 1 and costs.chunks > _LEVEL_ABOVE_CHUNKS:
            held = np.array([_level_held(costs.schedule, count) for count in distinct.tolist()])
            self._assume_level(held[which], _uneven_saving(held)[which], transient)

    def _assume_level(self, held: Floats, saving: Floats, transient: Floats) -> None:
        """`_least_held` puts all of a rank's layers in its cheapest chunk. Level chunks hold the mean.

        Three things take layers' worth of activations off that: the spare layers, pinned blocks that push
        layers out of a chunk that holds more than the mean, and light layers that lie in the fullest chunk.
        """
        costs, mean = self.costs, held.mean(axis=2)
        layer, saved = self.any_layer.T[..., None], self.layer[:, Total.ACTIVATION_BYTES, None]
        lighter = 1 - layer[Total.ACTIVATION_BYTES] / np.maximum(saved, 1)
        saving = saving + (costs.chain.layers - self.layers) * np.maximum(
            held.max(axis=2) * lighter - mean, 0
        )
        occupied = self.pinned[..., Total.STATE_BYTES] + transient
        for chunk, own in ((0, 0), (costs.chunks - 1, costs.vpp - 1)):
            rank, pinned = costs.schedule.ranks[chunk], costs.pinned_totals[:, chunk]
            pushed = (pinned[:, Total.TIME_S] - costs.send_s[:, chunk]) / np.maximum(
                layer[Total.TIME_S, :, 0], 1e-30
            )
            saving[:, rank] += pushed * np.maximum(held[:, rank, own] - mean[:, rank], 0)
            occupied[:, rank] += held[:, rank, own] * pinned[:, Total.ACTIVATION_BYTES]
        self._level = [mean, occupied - saving * saved, occupied - saving * self.kept_bytes[:, None]]

    def take(self, rows: Ints | slice, costs: LayoutCosts) -> "Relaxed":
        """For these rows, whose costs are given. Every array here has a row for each layout."""
        taken = copy(self)
        vars(taken).update(
            {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        )
        taken.costs, taken._level = costs, [value[rows] for value in self._level]
        return taken

    def bounds(self, limit_bytes: Floats, most_recomputed: Ints, least_recomputed: Ints) -> Bounds:
        """For recompute counts between `least_recomputed` and `most_recomputed`, both [layout, column]."""
        # If the k smallest caps are reached, the other pp - k ranks share the remaining layers, so one of
        # them holds at least the mean of those. The largest such mean over k is the bound.
        caps = np.sort(self._caps(limit_bytes, most_recomputed, least_recomputed > 0), axis=2)
        below = np.cumsum(caps, axis=2) - caps
        level = np.ceil((self.layers - below) / np.arange(self.costs.pp, 0, -1)).max(axis=2)
        fits = (caps.sum(axis=2) >= self.layers) & (self.bare_bytes.max(axis=1) <= limit_bytes)[:, None]
        most = caps[..., -1] + (self.costs.chain.layers - self.layers)
        step_s = np.where(fits, self._step_s(level, most, least_recomputed) * SLACK, np.inf)
        return Bounds(step_s, level.astype(np.int64), most.astype(np.int64))

    def unlimited_s(self, count: Ints) -> Floats:
        """[layout]: the bound on the step time if no rank had a cap."""
        level = np.full((len(count), 1), -(-self.layers // self.costs.pp), dtype=np.float64)
        return self._step_s(level, np.full_like(level, self.costs.chain.layers), count[:, None])[:, 0] * SLACK

    def _caps(self, limit_bytes: Floats, count: Ints, recomputes: NDArray[np.bool_]) -> Floats:
        """[layout, column, stage]: the most layers that fit.

        With n layers, r of them recomputed, a rank needs n * (state + held * saved) less r * held * (saved -
        kept). As r is at most n, and at most count * vpp, there are two caps on n, and the lower one holds.
        """
        state, saved = (self.layer[:, total, None] for total in (Total.STATE_BYTES, Total.ACTIVATION_BYTES))
        kept, room = self.kept_bytes[:, None], limit_bytes[:, None] - recomputes * self.rebuilt_bytes[:, None]

        def most(held: Floats, some_bytes: Floats, all_bytes: Floats) -> Floats:
            relief = (count * self.costs.vpp)[..., None] * (held * (saved - kept))[:, None]
            some = (room[..., None] - some_bytes[:, None] + relief) / np.maximum(state + held * saved, 1e-9)[
                :, None
            ]
            every = (room[..., None] - all_bytes[:, None]) / np.maximum(state + held * kept, 1e-9)[:, None]
            return np.asarray(np.minimum(some, every))

        caps = most(self.held, self.occupied_bytes, self.occupied_bytes)
        caps = np.minimum(caps, most(*self._level)) if self._level else caps
        return np.asarray(np.floor(caps + 1e-6).clip(0, self.layers))

    def _step_s(self, level: Floats, most: Floats, count: Ints) -> Floats:
        """`Schedule.least_s` plus the weight update, with a lower bound for each maximum in it.

        A maximum over ranks is at least the rank that holds `level` layers, and at least the mean.
        """
        costs, total_s = self.costs, self.costs.total_s[:, None]
        update_s = (costs.totals[..., Total.UPDATE_S] @ costs.chain.counts)[:, None]
        pp, vpp, micro_batches = costs.pp, costs.vpp, costs.micro_batches[:, None]
        low, slowest_s = self._least_pinned.T[..., None], self._whole_layers_s[:, None]
        layer, forward_s = self.layer.T[..., None], self.forward_s[:, None]
        # The fullest rank recomputes its count, and every chunk between the ends at least one layer.
        recomputed = count + max(vpp - 2, 0) * (count > 0)
        recomputed = np.maximum(recomputed, vpp * count - 1) if self._level_chunks else recomputed
        recompute_s = np.minimum(level, recomputed) * forward_s
        # A chunk of n layers recomputes min(n, count) of them, which is at least n * count / most.
        everywhere = costs.chain.layers * np.minimum(count / np.maximum(most, 1), 1)
        everywhere = np.maximum(everywhere, (count > 0) * max(costs.chunks - 2, 0))
        total_s = total_s + np.maximum(recompute_s, everywhere * forward_s)
        slowest = np.maximum(level * layer[Total.TIME_S] + recompute_s + low[Total.TIME_S], total_s / pp)
        slowest = np.maximum(slowest, slowest_s)
        heaviest = np.maximum(level * layer[Total.UPDATE_S] + low[Total.UPDATE_S], update_s / pp)
        bare_s = costs.pinned_totals[..., Total.TIME_S]
        chunk_s = np.ceil(level / vpp) * layer[Total.TIME_S] + bare_s.min(axis=1, keepdims=True)
        chunk_s = np.maximum(np.maximum(chunk_s, bare_s.max(axis=1, keepdims=True)), slowest / vpp)
        return np.asarray(costs.schedule.least_s(micro_batches, total_s, slowest, chunk_s) + heaviest)

    @cached_property
    def _whole_layers_s(self) -> Floats:
        """[layout]: the slowest rank's time, since ranks take whole layers on top of their pinned blocks.

        In units of a layer's time, a rank whose pinned time is p holds floor(t - p) layers by time t. The
        whole parts of p use up places as layers do. The places left over at the lowest whole t excuse that
        many ranks, those with the largest fractions, and the next largest fraction adds to t.
        """
        layer_s, pp = np.maximum(self.layer[:, Total.TIME_S, None], 1e-30), self.costs.pp
        pinned = self.pinned[..., Total.TIME_S]
        whole, fractions = np.divmod(np.minimum(pinned / layer_s, 2.0**40), 1)
        used = self.layers + whole.sum(axis=1).astype(np.int64)
        fraction = np.sort(fractions, axis=1)[np.arange(len(used)), (used - 1) % pp]
        return np.asarray(np.maximum((-(-used // pp) + fraction) * layer_s[:, 0], pinned.max(axis=1)))

    def widest(self, step_s: Floats) -> Floats:
        """[layout]: a rank with more layers than this makes the step slower than `step_s`."""
        costs = self.costs
        # Under plain 1F1B one micro-batch's time is the sum over all stages, whatever the split.
        repeats = costs.micro_batches - costs.plain_1f1b
        spare_s = step_s - costs.total_s * costs.plain_1f1b

        def most(layer: Floats) -> Floats:
            each_s = repeats * layer[:, Total.TIME_S] + layer[:, Total.UPDATE_S]
            return np.asarray(np.floor(spare_s / np.maximum(each_s, 1e-30) + 1e-6))

        return np.asarray(
            np.minimum(most(self.any_layer), most(self.layer) + costs.chain.layers - self.layers)
        )

    def least_bytes(self, may_recomputed: Floats) -> Floats:
        """[layout]: no split has a lower peak.

        Under a peak P, a rank has room for (P - bare) / each layers, if fractions of a layer are allowed.
        These must add up to all layers, so P is at least (layers + sum(bare / each)) / sum(1 / each).
        """
        saved = np.where(may_recomputed, self.kept_bytes, self.layer[:, Total.ACTIVATION_BYTES])
        each = np.maximum(self.layer[:, Total.STATE_BYTES, None] + self.held * saved[:, None], 1e-9)
        peak = (self.layers + (self.bare_bytes / each).sum(axis=1)) / (1 / each).sum(axis=1)
        return np.asarray(np.maximum(peak, self.bare_bytes.max(axis=1)) * SLACK)
