"""Cost curves, held as the points that they pass through."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.spec.profile import BlockCost, Label, LinkOp, Sharding


class BlockPoint(NamedTuple):
    """The median of one point's repeats."""

    block: str
    sharding: Sharding
    micro_batch: int
    seq_len: int
    cost: BlockCost | None
    """None where every repeat ran out of memory."""
    repeats: int
    forward_spread_us: float
    """How far the repeats lie from their median (see docs/cost-model.md); 0 for a single repeat."""
    backward_spread_us: float
    label: Label


class LinkPoint(NamedTuple):
    op: LinkOp
    ranks: int
    nodes: int
    bytes: int
    time_us: float
    repeats: int
    spread_us: float
    label: Label
    """Measured, or estimated where the samples were assumed."""


@dataclass(frozen=True)
class Curves:
    blocks: tuple[BlockPoint, ...]
    links: tuple[LinkPoint, ...]
