"""Two sets of kernel timings, kernel by kernel."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median, quantiles

from pipeline.history.series import Point, Series, compare_points
from pipeline.spec.rates import KernelSample

_Times = dict[tuple[str, str], dict[tuple[int, ...], list[float]]]


def _times(samples: Iterable[KernelSample]) -> _Times:
    times: _Times = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        times[sample.kernel, sample.dtype][sample.count, sample.m, sample.k, sample.n].append(sample.time_us)
    return times


def _spread(times: list[float]) -> float:
    """As for blocks: half the distance from the 10th to the 90th percentile."""
    if len(times) < 2:
        return 0.0
    deciles = quantiles(times, n=10, method="inclusive")
    return (deciles[-1] - deciles[0]) / 2


def _point(sizes: tuple[int, ...], before: list[float], after: list[float]) -> Point:
    where = " x ".join(map(str, sizes))
    return Point(where, (), median(before), median(after), _spread(before), _spread(after))


def kernel_series(
    before: Iterable[KernelSample], after: Iterable[KernelSample], notes: list[str]
) -> list[Series]:
    """Over the sizes that both sides timed. The largest real change comes first."""
    old, new = _times(before), _times(after)
    found, unmatched = [], []
    for kernel, dtype in sorted(old.keys() | new.keys()):
        first, second = old[kernel, dtype], new[kernel, dtype]
        points = (
            _point(sizes, first[sizes], second[sizes]) for sizes in sorted(first.keys() & second.keys())
        )
        if series := compare_points(kernel, dtype, "kernel", points):
            found.append(series)
        else:
            unmatched.append(f"{kernel} in {dtype}")
    if unmatched:
        notes.append(f"The two sides timed no common size of {', '.join(unmatched)}.")
    return sorted(found, key=lambda series: (not series.real_shifts, -series.telling.size))
