"""The links that a layout's sends and gradient traffic use, and how fast they are."""

from functools import cache, lru_cache
from math import log2
from typing import NamedTuple

import numpy as np

from pipeline.curves.links import LinkCurves, LinkReading
from pipeline.search.chain import Floats
from pipeline.search.placement import crossings, replica_nodes
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Label, LinkOp, weakest
from pipeline.spec.strategy import Layout

_COLLECTIVES: tuple[LinkOp, ...] = ("all_reduce", "reduce_scatter", "all_gather")
# Validation prices thousands of runs over the same links.
_link_curves = lru_cache(maxsize=32)(LinkCurves)


class Group(NamedTuple):
    ranks: int
    nodes: int
    message_bytes: int


class Traffic:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._read = cache(_link_curves(problem.curves.links).at)
        self._largest_bytes = max((point.bytes for point in problem.curves.links), default=2**30)
        shape = problem.profile.shape
        self._tied = bool(shape and shape.tied_embeddings)
        self.rates, self.group = cache(self._rates), cache(self._group)

    def _group(self, ranks: int, pp: int, gradient_bytes: float) -> Group:
        """Gradients move in a few large buffers, so one bandwidth serves however the layers are split."""
        job = self.problem.job
        size = min(2 ** round(log2(max(gradient_bytes / pp, 1))), self._largest_bytes)
        return Group(ranks, replica_nodes(ranks, pp, job.devices, job.domain), size)

    def _rates(self, group: Group, copies: int = 1) -> tuple[float, ...]:
        """The fields of `Replicas`. With HSDP the group holds several `copies` of the sharded state."""
        if copies > 1 and group.ranks >= copies:
            ranks = group.ranks // copies
            own = self._rates(Group(ranks, -(-group.nodes // copies), group.message_bytes))
            size, hops, all_reduce, reduce_scatter, all_gather = own
            # Each rank then sums its shard of the gradients with its like in the other copies.
            _, _, between, _, _ = self._rates(Group(copies, min(copies, group.nodes), group.message_bytes))
            return size, hops, all_reduce + between / ranks, reduce_scatter + between / ranks, all_gather
        times_us = (self._read(op, *group).time_us for op in _COLLECTIVES)
        ring_hops = (group.ranks - 1) * (group.nodes > 1)
        return (group.ranks, ring_hops, *(time_us * 1e-6 / group.message_bytes for time_us in times_us))

    def _tied_reading(self, pp: int) -> list[LinkReading]:
        nodes = min(2, self.problem.job.domains)
        return [self._read("all_reduce", 2, nodes, self._largest_bytes)] if self._tied and pp > 1 else []

    def tied_s_per_byte(self, pp: int) -> float:
        return sum(reading.time_us for reading in self._tied_reading(pp)) * 1e-6 / self._largest_bytes

    def crossings(self, pp: int, vpp: int) -> tuple[bool, ...]:
        return crossings(pp, vpp, self.problem.job.devices, self.problem.job.domain)

    def hop_s(self, pp: int, vpp: int, size_bytes: Floats, overlap: Floats) -> Floats:
        """[layout, chunk boundary]: one send over it. Only interleaved schedules can hide their sends."""
        runtime = self.problem.runtime
        sizes, which = np.unique(size_bytes, return_inverse=True)
        times_us = [
            [self._read("send_recv", 2, nodes, size).time_us for nodes in (1, 2)] for size in sizes.tolist()
        ]
        exposed = runtime.send_scale * (1 - runtime.hidden_share * overlap * (vpp > 1))
        links = np.array(self.crossings(pp, vpp), dtype=np.int64)
        return np.asarray(
            np.array(times_us)[which.ravel()][:, links] * 1e-6 * exposed + runtime.chunk_overhead_s
        )

    def evidence(
        self, layout: Layout, groups: tuple[Group, ...], send_bytes: float
    ) -> tuple[Label | None, list[str]]:
        """The weakest label among the links that a layout uses, if any, and what was assumed for them."""
        ops = _COLLECTIVES[1:] if layout.zero else _COLLECTIVES[:1]
        readings = [
            self._read(op, *group) for group in groups if group.ranks > 1 for op in ops
        ] + self._tied_reading(layout.pp)
        for crosses in sorted(set(self.crossings(layout.pp, layout.vpp))):
            readings.append(self._read("send_recv", 2, 1 + crosses, send_bytes))
        label = weakest(*{reading.label for reading in readings}) if readings else None
        return label, [reading.note for reading in readings if reading.note]
