"""The time of a transfer over any group of ranks, from the nearest link curve."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import log
from typing import NamedTuple

from pipeline.spec.curves import LinkPoint
from pipeline.spec.profile import Label, LinkOp, weakest

ASSUMED_GBIT_PER_S = 100
"""Per device, where nothing at all is known about a link."""
_RINGS = ("all_reduce", "all_gather", "reduce_scatter")


class Group(NamedTuple):
    op: LinkOp
    ranks: int
    nodes: int

    @property
    def volume(self) -> float:
        """Bytes over a rank's slowest link, per byte of the buffer."""
        if self.op == "send_recv":
            return 1.0
        if self.op == "all_to_all" and self.nodes > 1:
            return 1 - 1 / self.nodes
        return (2 if self.op == "all_reduce" else 1) * (self.ranks - 1) / self.ranks

    @property
    def lanes(self) -> float:
        """A ring between nodes spreads over the network links of all its ranks on a node."""
        return self.ranks / self.nodes if self.nodes > 1 and self.op in _RINGS else 1.0


class LinkReading(NamedTuple):
    time_us: float
    label: Label
    spread_us: float = 0.0
    note: str | None = None
    """What was derived or assumed to get it."""


def scope(nodes: int) -> str:
    return "inter-node" if nodes > 1 else "intra-node"


ASSUMED_LINK_NOTES = {where: f"The {where} link is assumed, not measured." for where in map(scope, (1, 2))}


class LinkCurves:
    def __init__(self, points: Iterable[LinkPoint]) -> None:
        self._curves: dict[Group, list[LinkPoint]] = defaultdict(list)
        for point in sorted(points):
            if point.ranks > 1:
                self._curves[Group(point.op, point.ranks, point.nodes)].append(point)
        self._nearest: dict[Group, Group | None] = {}

    def at(self, op: LinkOp, ranks: int, nodes: int, size_bytes: float) -> LinkReading:
        if ranks < 2 or size_bytes <= 0:
            return LinkReading(0.0, "measured")
        wanted = Group(op, ranks, nodes)
        if wanted not in self._nearest:
            self._nearest[wanted] = self._find(wanted)
        source = self._nearest[wanted]
        if source is None:
            time_us = wanted.volume * size_bytes * 8 / (ASSUMED_GBIT_PER_S * 1e3)
            note = f"No {scope(nodes)} link is known: {ASSUMED_GBIT_PER_S} Gbit/s per device is assumed."
            return LinkReading(time_us, "estimated", note=note)
        time_us, spread_us, label = _read(self._curves[source], size_bytes)
        # Fewer ranks on a node get less of its network; more are not credited, as they may share one card.
        scale = wanted.volume / source.volume * max(1.0, source.lanes / wanted.lanes)
        derivation = _derivation(wanted, source, label)
        return LinkReading(
            time_us * scale, "estimated" if derivation else label, spread_us * scale, derivation
        )

    def _find(self, wanted: Group) -> Group | None:
        def distance(group: Group) -> tuple[bool, bool, bool, bool, float, float]:
            return (
                (group.nodes > 1) != (wanted.nodes > 1),
                self._curves[group][0].label == "estimated",
                group.op != wanted.op and not (group.op in _RINGS and wanted.op in _RINGS),
                group.op != wanted.op,
                abs(log(group.ranks * wanted.nodes / (group.nodes * wanted.ranks))),
                abs(log(group.nodes / wanted.nodes)),
            )

        # A link inside a node never stands in for the network.
        usable = [group for group in self._curves if group.nodes > 1 or wanted.nodes == 1]
        return min(usable, key=distance, default=None)


def _derivation(wanted: Group, source: Group, label: Label) -> str | None:
    where = scope(wanted.nodes)
    if scope(source.nodes) != where:
        return "No intra-node link is known: the inter-node curve stands in for it."
    if label == "estimated":
        return ASSUMED_LINK_NOTES[where]
    if source.op == "send_recv" != wanted.op:
        return f"The {where} collectives are derived from the send/receive curve, as rings."
    if source.op != wanted.op:
        return f"The {where} {wanted.op} is derived from the measured {source.op}."
    if source != wanted and wanted.op != "send_recv":
        return f"The {where} collectives are scaled, as rings, from the nearest group size that was measured."
    return None


def _read(curve: Sequence[LinkPoint], size_bytes: float) -> tuple[float, float, Label]:
    index = bisect_left(curve, size_bytes, key=lambda point: point.bytes)
    high = curve[min(index, len(curve) - 1)]
    if high.bytes == size_bytes:
        return high.time_us, high.spread_us, high.label
    ratio = size_bytes / high.bytes
    if index == len(curve) or len(curve) == 1:
        # Past the largest size the bandwidth has settled.
        return high.time_us * ratio, high.spread_us * ratio, weakest(high.label, "extrapolated")
    low, high = curve[max(index - 1, 0) : max(index, 1) + 1]
    share = (size_bytes - low.bytes) / (high.bytes - low.bytes)
    time_us = low.time_us + share * (high.time_us - low.time_us)
    if index == 0:
        time_us = min(low.time_us, max(time_us, low.time_us * ratio))
        return time_us, low.spread_us, weakest(low.label, "extrapolated")
    return (
        time_us,
        low.spread_us + share * (high.spread_us - low.spread_us),
        weakest(low.label, "interpolated"),
    )
