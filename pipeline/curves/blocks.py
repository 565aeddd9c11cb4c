"""A block's cost at any micro-batch size and sequence length, from its measured points."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from pipeline.spec.curves import BlockPoint
from pipeline.spec.profile import IMAGE_ROLES, Block, BlockCost, Label, Sharding, weakest
from pipeline.spec.result import Rejection

_FIXED = ("weight_bytes", "optimizer_us", "expert_weight_bytes")
"""These do not depend on the tokens."""
_QUADRATIC = (
    "forward_us",
    "backward_us",
    "activation_bytes",
    "selective_us",
    "selective_bytes",
    "ep_overlap_us",
    "allgather_us",
    "deepep_us",
    "hybridep_us",
)
"""These hold attention, which grows with the square of the sequence length."""


class Reading(NamedTuple):
    cost: BlockCost
    label: Label
    forward_spread_us: float = 0.0
    backward_spread_us: float = 0.0


Knots = Sequence[tuple[int, Reading]]


def text_lengths(blocks: Iterable[Block], points: Iterable[BlockPoint]) -> list[int]:
    """The sequence lengths that a profile was made at. Those of a vision tower may count patches instead."""
    names = {block.name for block in blocks if block.role not in IMAGE_ROLES}
    return sorted({point.seq_len for point in points if point.block in names})


def image_lengths(blocks: Sequence[Block], points: Sequence[BlockPoint]) -> dict[str, int]:
    """The one length to read each vision block at, where its samples do not follow the text's lengths."""
    found = {}
    for name in {block.name for block in blocks if block.role in IMAGE_ROLES}:
        own = {point.seq_len for point in points if point.block == name and point.cost}
        if len(own) == 1 or (own and own.isdisjoint(text_lengths(blocks, points))):
            found[name] = max(own)
    return found


class BlockCurves:
    """`expert_blocks` names blocks known to hold experts; others are recognised by their weights.

    A block in `own_lengths` is read at that length, whatever the job's.
    """

    def __init__(
        self,
        points: Iterable[BlockPoint],
        expert_blocks: Collection[str] = (),
        own_lengths: Mapping[str, int] | None = None,
    ) -> None:
        self.own_lengths = own_lengths or {}
        self._points: dict[tuple[str, Sharding], list[BlockPoint]] = defaultdict(list)
        self.expert_blocks = set(expert_blocks)
        for point in points:
            self._points[point.block, point.sharding].append(point)
        self._any_ep: dict[tuple[str, Sharding], list[BlockPoint]] = {}
        weights: dict[tuple[str, Sharding], float] = {}
        for (block, sharding), curve in sorted(self._points.items()):
            key = (block, sharding.dense)
            self._any_ep.setdefault(key, curve)
            cost = next((point.cost for point in curve if point.cost), None)
            if cost and (
                cost.expert_weight_bytes
                or weights.setdefault(key, cost.weight_bytes) > 1.01 * cost.weight_bytes
            ):
                self.expert_blocks.add(block)

    def shardings(self, blocks: Collection[str]) -> list[Sharding]:
        return sorted({sharding for block, sharding in self._points if block in blocks})

    def at(
        self, block: str, sharding: Sharding, micro_batch: int, seq_len: int, extrapolate: bool = False
    ) -> Reading | Rejection:
        curve, seq_len = self._points.get((block, sharding)), self.own_lengths.get(block, seq_len)
        if curve is None and block not in self.expert_blocks:
            curve = self._any_ep.get((block, sharding.dense))
        if curve is None:
            return Rejection(
                "unmeasured", f"the profile has no sample of {block} at {describe_sharding(sharding)}"
            )
        for point in curve:
            if point.cost and point.micro_batch == micro_batch and point.seq_len == seq_len:
                return _reading(point)
        where = f"{block} at {describe_sharding(sharding)}, micro-batch {micro_batch}, sequence {seq_len}"
        if _out_of_memory(curve, micro_batch, seq_len):
            return Rejection("profile_oom", f"{where} failed when profiled, or a smaller point did")
        reading = _between(curve, micro_batch, seq_len, False)
        if reading is None and extrapolate:
            reading = _between(curve, micro_batch, seq_len, True)
        return reading or Rejection(
            "unmeasured", f"{where} is outside the measured range (see --extrapolate)"
        )


def describe_sharding(sharding: Sharding) -> str:
    extras = [
        " with sp" * sharding.sp,
        f", cp {sharding.cp}" * (sharding.cp > 1),
        f", ep {sharding.ep}" * (sharding.ep > 1),
        f", etp {sharding.etp}" * (sharding.etp != sharding.tp),
    ]
    return f"tp {sharding.tp}" + "".join(extras)


def _reading(point: BlockPoint) -> Reading:
    assert point.cost is not None
    return Reading(point.cost, point.label, point.forward_spread_us, point.backward_spread_us)


def _out_of_memory(curve: Sequence[BlockPoint], micro_batch: int, seq_len: int) -> bool:
    """A failure rules out all that is larger, unless something larger still ran: then it was a crash."""
    failed = [(p.micro_batch, p.seq_len) for p in curve if not p.cost]
    ran_larger = any(p.cost and p.micro_batch >= micro_batch and p.seq_len >= seq_len for p in curve)
    return (micro_batch, seq_len) in failed or (
        not ran_larger and any(size <= micro_batch and length <= seq_len for size, length in failed)
    )


def _between(curve: Sequence[BlockPoint], micro_batch: int, seq_len: int, outside: bool) -> Reading | None:
    """Along micro-batch size at each measured length, then along the lengths."""
    by_length: dict[int, list[tuple[int, Reading]]] = defaultdict(list)
    for point in sorted(curve, key=lambda point: (point.seq_len, point.micro_batch)):
        if point.cost:
            by_length[point.seq_len].append((point.micro_batch, _reading(point)))
    readings = ((length, _along(knots, micro_batch, outside, False)) for length, knots in by_length.items())
    return _along([(length, found) for length, found in readings if found], seq_len, outside, True)


def _along(knots: Knots, x: int, outside: bool, by_length: bool) -> Reading | None:
    if x in (known := dict(knots)):
        return known[x]
    inside = bool(knots) and knots[0][0] < x < knots[-1][0]
    if not knots or not (inside or outside):
        return None
    first = max(0, min(sum(at < x for at, _ in knots) - 1, len(knots) - 2))
    near = list(knots[first : first + 2])
    if by_length and inside and len(knots) > 2:
        near.append(knots[first + 2] if first + 2 < len(knots) else knots[first - 1])
    xs = [at for at, _ in near]

    def blend(name: str) -> float | None:
        ys = [getattr(reading.cost, name) for _, reading in near]
        if None in ys:
            return None
        if name in _FIXED:
            return cast(float, ys[x > xs[-1] and len(ys) > 1])
        if by_length and name in _QUADRATIC:
            return _quadratic(xs, ys, x) if len(xs) > 1 else _from_one_length(near[0], name, x)
        return _linear(xs, ys, x)

    def spread(of: Callable[[Reading], float]) -> float:
        return max(of(reading) * x / at for at, reading in near)

    return Reading(
        BlockCost._make(map(blend, BlockCost._fields)),
        weakest("interpolated" if inside else "extrapolated", *(reading.label for _, reading in near)),
        spread(lambda reading: reading.forward_spread_us),
        spread(lambda reading: reading.backward_spread_us),
    )


def _linear(xs: Sequence[int], ys: Sequence[float], x: int) -> float:
    if len(xs) == 1:
        return ys[0] * x / xs[0]
    value = ys[0] + (ys[1] - ys[0]) * (x - xs[0]) / (xs[1] - xs[0])
    # Noise can tilt the line; outside the points, more tokens never cost less, nor fewer less than
    # their share.
    if x > xs[1]:
        return max(value, ys[1])
    return max(value, ys[0] * x / xs[0]) if x < xs[0] else value


def _quadratic(xs: Sequence[int], ys: Sequence[float], x: int) -> float:
    """The parabola through three points, or through two and the origin; a line where that bends down."""
    third_x, third_y = (xs[2], ys[2]) if len(xs) > 2 else (0, 0.0)
    slope = (ys[1] - ys[0]) / (xs[1] - xs[0])
    bend = ((third_y - ys[1]) / (third_x - xs[1]) - slope) / (third_x - xs[0])
    if bend <= 0:
        return _linear(xs, ys, x)
    value = ys[0] + (x - xs[0]) * (slope + bend * (x - xs[1]))
    return max(value, min(ys[:2])) if x > xs[0] else value


def _from_one_length(knot: tuple[int, Reading], name: str, x: int) -> float:
    """One length cannot show the bend, but what selective recompute recomputes is the attention core."""
    cost, ratio = knot[1].cost, x / knot[0]
    is_time = name.endswith("_us") and cost.forward_us > 0
    share = (cost.selective_us or 0.0) / cost.forward_us if is_time else 0.0
    share = 1.0 if name == "selective_us" else share
    return float(getattr(cost, name)) * ratio * (1 - share + share * ratio)
