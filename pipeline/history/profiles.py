"""Two profiles, block by block and link by link."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pipeline.curves.blocks import BlockCurves, Reading, describe_sharding
from pipeline.curves.links import Group, LinkCurves, scope
from pipeline.history.blocks import renamed_like
from pipeline.history.series import Kind, Point, Series, compare_points
from pipeline.spec.curves import Curves, LinkPoint
from pipeline.spec.profile import ProfileInfo, Sharding
from pipeline.spec.units import MIB, describe_size

NEGLIGIBLE_WEIGHT = 0.001
"""A pass this small a share of the model lasts microseconds, where a timer's jitter looks like a doubling."""

_QUANTITIES: tuple[tuple[str, str, Kind], ...] = (
    ("forward", "forward_us", "block"),
    ("backward", "backward_us", "block"),
    ("optimizer", "optimizer_us", "block"),
    ("activations", "activation_bytes", "memory"),
    ("weights", "weight_bytes", "memory"),
    ("workspace", "workspace_bytes", "memory"),
)
_Place = tuple[Sharding, int, int]
"""A sharding, a micro-batch size and a sequence length."""


@dataclass(frozen=True)
class SampleChanges:
    series: tuple[Series, ...]
    """Real changes of time first, the largest leading."""
    notes: tuple[str, ...]


def is_negligible(series: Series) -> bool:
    return series.weight is not None and series.weight < NEGLIGIBLE_WEIGHT


def compare_samples(
    before: tuple[ProfileInfo, Curves], after: tuple[ProfileInfo, Curves], extrapolate: bool = False
) -> SampleChanges:
    after = renamed_like(before[0], *after)
    notes: list[str] = []
    blocks = _weighed(list(_block_series(before, after, extrapolate, notes)), before[0])
    series = blocks + list(link_series(before[1].links, after[1].links, notes))
    times = [each for each in series if each.kind != "memory"]
    if on_curve := sum(point.on_curve for each in times for point in each.points):
        total = sum(len(each.points) for each in times)
        notes.append(
            f"The measured points differ: {on_curve:,} of the {total:,} times compared are read from one "
            "side's curves."
        )
    differ = any(each.verdict != "same" for each in times)
    if differ and not _has_estimate(before[0], after[0]) and not any(each.has_repeats for each in times):
        notes.append("Neither side has repeats, so only the scatter between points tells noise from change.")
    return SampleChanges(tuple(sorted(series, key=prominence)), tuple(notes))


def _has_estimate(before: ProfileInfo, after: ProfileInfo) -> bool:
    """Where an estimate disagrees with the other side from point to point, that is not noise."""
    return "estimated" in (before.source, after.source)


def prominence(series: Series) -> tuple[bool, bool, bool, float, float]:
    size = round(series.telling.size, 6)
    return (
        not series.real_shifts,
        series.kind == "memory",
        is_negligible(series),
        -size,
        -(series.weight or 0),
    )


def _places(curves: Curves) -> dict[str, set[_Place]]:
    places = defaultdict(set)
    for point in curves.blocks:
        if point.cost:
            places[point.block].add((point.sharding, point.micro_batch, point.seq_len))
    return places


def _block_series(
    before: tuple[ProfileInfo, Curves], after: tuple[ProfileInfo, Curves], extrapolate: bool, notes: list[str]
) -> Iterator[Series]:
    curves = BlockCurves(before[1].blocks), BlockCurves(after[1].blocks)
    places = _places(before[1]), _places(after[1])
    exact = _has_estimate(before[0], after[0])
    unmatched = 0
    for name in dict.fromkeys(block.name for block in (*before[0].blocks, *after[0].blocks)):
        own, other = places[0][name], places[1][name]
        if not (own and other):
            notes.append(f"Only {(before if own else after)[0].name} has samples of the block {name}.")
            continue
        pairs = []
        for place in sorted(own | other):
            first, second = (side.at(name, *place, extrapolate) for side in curves)
            if isinstance(first, Reading) and isinstance(second, Reading):
                pairs.append((place, first, second, not (place in own and place in other)))
        unmatched += len(own | other) - len(pairs)
        for quantity, field, kind in _QUANTITIES:
            points = (_block_point(field, *pair) for pair in pairs)
            if series := compare_points(name, quantity, kind, points, exact or kind == "memory"):
                yield series
    if unmatched:
        notes.append(
            f"{unmatched:,} block points are left out: the other side has no sample at their sharding, "
            "ran out of memory there, or needs --extrapolate to reach them."
        )


def _block_point(field: str, place: _Place, before: Reading, after: Reading, on_curve: bool) -> Point:
    def value(reading: Reading) -> float:
        return getattr(reading.cost, field) or 0.0

    def spread(reading: Reading) -> float:
        if field == "forward_us":
            return reading.forward_spread_us
        # The curves keep no spread of the optimizer step; it was timed by the same clock as the backward.
        backward_us = reading.cost.backward_us
        is_time = field.endswith("_us") and backward_us > 0
        return value(reading) * reading.backward_spread_us / backward_us if is_time else 0.0

    sharding = describe_sharding(place[0])
    where = f"{sharding}, micro-batch {place[1]}, sequence {place[2]}"
    return Point(where, (sharding,), value(before), value(after), spread(before), spread(after), on_curve)


def _weighed(series: Sequence[Series], info: ProfileInfo) -> list[Series]:
    counts: Counter[str] = Counter()
    for block in info.blocks:
        counts[block.name] += block.count

    def time_us(each: Series) -> float:
        slower_sides = [max(point.before, point.after) for point in each.points]
        return counts[each.name] * sum(slower_sides) / len(slower_sides)

    total_us = sum(time_us(each) for each in series if each.kind == "block")
    return [
        replace(each, weight=time_us(each) / total_us) if each.kind == "block" else each for each in series
    ]


def link_name(link: Group | LinkPoint) -> str:
    return f"{link.op} {scope(link.nodes)}"


def _sizes(links: Sequence[LinkPoint]) -> dict[Group, set[int]]:
    sizes = defaultdict(set)
    for point in links:
        if point.ranks > 1:
            sizes[Group(point.op, point.ranks, point.nodes)].add(point.bytes)
    return sizes


def link_series(
    before: Sequence[LinkPoint], after: Sequence[LinkPoint], notes: list[str]
) -> Iterator[Series]:
    curves, sizes = (LinkCurves(before), LinkCurves(after)), (_sizes(before), _sizes(after))
    names = {link_name(group) for group in sizes[0]}, {link_name(group) for group in sizes[1]}
    for side, only in (("first", names[0] - names[1]), ("second", names[1] - names[0])):
        if only:
            notes.append(f"Only the {side} side has these links: {', '.join(sorted(only))}.")
    exact = all(point.label == "estimated" for point in (*before, *after))
    for name in sorted(names[0] & names[1]):
        groups = sorted(group for group in {*sizes[0], *sizes[1]} if link_name(group) == name)
        points = []
        for group in groups:
            own, other = sizes[0].get(group, set()), sizes[1].get(group, set())
            whose = f"{_ranks(group)}, " if len(groups) > 1 else ""
            for size in _sizes_to_compare(own, other):
                first, second = (side.at(*group, size) for side in curves)
                parts = "sizes up to 1 MiB" if size <= MIB else "sizes over 1 MiB", _ranks(group)
                figures = first.time_us, second.time_us, first.spread_us, second.spread_us
                points.append(
                    Point(whose + describe_size(size), parts, *figures, not (size in own and size in other))
                )
        if series := compare_points(name, "transfer", "link", points, exact):
            yield series


def _ranks(group: Group) -> str:
    return f"{group.ranks} ranks" + (f" on {group.nodes} nodes" if group.nodes > 1 else "")


def _sizes_to_compare(own: set[int], other: set[int]) -> list[int]:
    """Those within both sides' range; all of them where the ranges do not meet."""
    every = sorted(own | other)
    if not (own and other):
        return every
    low, high = max(min(own), min(other)), min(max(own), max(other))
    return [size for size in every if low <= size <= high] or every
