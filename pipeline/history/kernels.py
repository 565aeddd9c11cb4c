"""Two sets of kernel timings, kernel by kernel."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from statistics import median, quantiles

from pipeline.history.series import Point, Series, compare_points
from pipeline.spec.rates import KernelSample, median_samples

_FIT_ERROR = 0.05
"""About how far a fitted rate is off on a shape that it was not fitted to."""
_BySize = dict[tuple[int, ...], list[float]]
_Times = dict[tuple[str, str], _BySize]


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


def _mostly_shared(first: _BySize, second: _BySize) -> bool:
    """Whether the sizes that both timed hold most of one side's work."""
    shared = sum(map(prod, first.keys() & second.keys()))
    return 2 * shared >= min(sum(map(prod, first)), sum(map(prod, second)))


def _by_fitted_rates(
    before: Sequence[KernelSample], after: Sequence[KernelSample], dtype: str
) -> list[Series]:
    """Traces of two jobs seldom share a shape, so each side's timings are set against the other's fit."""
    from pipeline.analytic.rate_fit import fit_rates

    sides = [median_samples(s for s in side if s[:2] == ("matmul", dtype)) for side in (before, after)]
    points = []
    for own in (0, 1):
        [rate] = fit_rates(sides[1 - own])
        for one in sides[own]:
            fitted_us = rate.start_us + rate.compute_us(one.work, one.k, one.count * one.m * one.n)
            old_us, new_us = (fitted_us, one.time_us) if own else (one.time_us, fitted_us)
            where = " x ".join(map(str, one[2:6]))
            points.append(Point(where, (), old_us, new_us, _FIT_ERROR / 2 * old_us, on_curve=True))
    series = compare_points("matmul", dtype, "kernel", points)
    # A single shape says more about the fit than about the device.
    return [replace(series, local=())] if series else []


def kernel_series(
    before: Sequence[KernelSample], after: Sequence[KernelSample], notes: list[str]
) -> list[Series]:
    """Over the sizes that both sides timed, else through their fitted rates. The largest change is first."""
    old, new = _times(before), _times(after)
    found, unmatched = [], []
    for kernel, dtype in sorted(old.keys() | new.keys()):
        first, second = old[kernel, dtype], new[kernel, dtype]
        points = (
            _point(sizes, first[sizes], second[sizes]) for sizes in sorted(first.keys() & second.keys())
        )
        if kernel == "matmul" and first and second and not _mostly_shared(first, second):
            found += _by_fitted_rates(before, after, dtype)
            notes.append(f"The sides timed other sizes of matmul in {dtype}, so fitted rates are compared.")
        elif series := compare_points(kernel, dtype, "kernel", points):
            found.append(series)
        else:
            unmatched.append(f"{kernel} in {dtype}")
    if unmatched:
        notes.append(f"The two sides timed no common size of {', '.join(unmatched)}.")
    return sorted(found, key=lambda series: (not series.real_shifts, -series.telling.size))
