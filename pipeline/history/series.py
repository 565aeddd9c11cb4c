"""One quantity of a block or link at many points, before and after, and whether its change is noise."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import log, sqrt
from statistics import fmean, median
from typing import Literal, NamedTuple

Kind = Literal["block", "memory", "link", "kernel"]
Verdict = Literal["higher", "lower", "within_spread", "same"]

ROUNDING = 1e-9
"""Relative differences below this come from floating point."""
LONE_POINT_SPREADS = 3
"""Among many points, some always stray past the spread. One alone must stray this many spreads to count."""
_HIDDEN_BELOW = 0.6
"""A mean under this share of the largest change among its points hides that change."""
_FEWEST_POINTS_FOR_SCATTER = 5
_SIGMAS_PER_MEDIAN_DEVIATION = 1.4826


class Point(NamedTuple):
    where: str
    parts: tuple[str, ...]
    """The sets of points with which it may well change: a sharding, a range of sizes, a group of ranks."""
    before: float
    after: float
    before_spread: float = 0.0
    after_spread: float = 0.0
    on_curve: bool = False
    """Only one side measured this point; the other is read from its curve."""


class Shift(NamedTuple):
    """The mean change over some points, and the most that noise would explain, as shares of `before`."""

    where: str
    change: float
    spread: float

    @property
    def beyond_spread(self) -> bool:
        return abs(self.change) > self.spread + ROUNDING

    @property
    def size(self) -> float:
        """Halving counts as much as doubling."""
        return abs(log(1 + self.change))


@dataclass(frozen=True)
class Series:
    name: str
    """A block, or a link such as 'all_reduce inter-node'."""
    quantity: str
    """forward, backward, optimizer, activations, weights or workspace; for a link, transfer; for a kernel,
    its dtype."""
    kind: Kind
    points: tuple[Point, ...]
    overall: Shift
    local: tuple[Shift, ...]
    """The parts and single points whose own change stands out from the noise."""
    has_repeats: bool
    weight: float | None = None
    """A block time's share of one micro-batch's pass through the whole model."""

    @property
    def real_shifts(self) -> tuple[Shift, ...]:
        return (self.overall,) * self.overall.beyond_spread + self.local

    @property
    def telling(self) -> Shift:
        """The change over the widest scope that does not hide a much larger one."""
        largest = max((shift.size for shift in self.local), default=0.0)
        # `real_shifts` has the wider scopes first.
        return next(
            (shift for shift in self.real_shifts if shift.size >= _HIDDEN_BELOW * largest), self.overall
        )

    @property
    def verdict(self) -> Verdict:
        if self.real_shifts:
            return "higher" if self.telling.change > 0 else "lower"
        same = all(abs(point.after - point.before) <= ROUNDING * point.before for point in self.points)
        return "same" if same else "within_spread"


class _Noise:
    """What noise would explain, for some of the points of a series.

    A few repeats often agree by luck, so no point counts as steadier than the series' mean, and a side
    without repeats is taken to be as noisy as the other. With no repeats at all, the only sign of noise is
    how much the points disagree about the ratio.
    """

    def __init__(self, points: Sequence[Point], exact: bool) -> None:
        before = _mean_share((point.before_spread, point.before) for point in points)
        after = _mean_share((point.after_spread, point.after) for point in points)
        self._before, self._after = before or after, after or before
        self.has_repeats = bool(before or after)
        self._scatter = 0.0 if exact or self.has_repeats else _scatter(points)

    def shift(self, where: str, points: Sequence[Point]) -> Shift:
        # Each point is scaled to its own size, so that large micro-batches do not drown out small ones.
        before = sum(point.before / (point.before + point.after) for point in points)
        spread = sum(self._spread(point) / (point.before + point.after) for point in points) / before
        two_standard_errors = 2 * self._scatter / sqrt(len(points))
        return Shift(where, (len(points) - before) / before - 1, spread + two_standard_errors)

    def _spread(self, point: Point) -> float:
        before = max(point.before_spread, self._before * point.before)
        return before + max(point.after_spread, self._after * point.after)


def _mean_share(spreads: Iterable[tuple[float, float]]) -> float:
    return fmean([spread / value for spread, value in spreads if spread] or [0.0])


def _scatter(points: Sequence[Point]) -> float:
    if len(points) < _FEWEST_POINTS_FOR_SCATTER:
        return 0.0
    ratios = [log(point.after / point.before) for point in points]
    middle = median(ratios)
    return _SIGMAS_PER_MEDIAN_DEVIATION * median(abs(ratio - middle) for ratio in ratios)


def _local_shifts(points: Sequence[Point], noise: _Noise) -> tuple[Shift, ...]:
    parts = defaultdict(list)
    for point in points:
        for part in point.parts:
            parts[part].append(point)
    found = []
    widest_first = sorted(parts.items(), key=lambda part: -len(part[1]))
    for where, some in (*widest_first, *((point.where, [point]) for point in points)):
        shift = noise.shift(where, some)
        shift = shift._replace(spread=shift.spread * max(1.0, LONE_POINT_SPREADS / sqrt(len(some))))
        if shift.beyond_spread and len(some) < len(points):
            found.append(shift)
    return tuple(found)


def compare_points(
    name: str, quantity: str, kind: Kind, points: Iterable[Point], exact: bool = False
) -> Series | None:
    """None if no point has a value on both sides, as for the backward pass of a frozen block.

    `exact` values, such as estimates and sizes, have no noise.
    """
    usable = tuple(point for point in points if point.before > 0 and point.after > 0)
    if not usable:
        return None
    noise = _Noise(usable, exact)
    overall = noise.shift("all points", usable)
    return Series(name, quantity, kind, usable, overall, _local_shifts(usable, noise), noise.has_repeats)
