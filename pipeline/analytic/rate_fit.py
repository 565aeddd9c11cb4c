"""Fits compact rates to raw kernel timings."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pipeline.spec.rates import (
    COMPUTE_KERNELS,
    MEMORY_KERNELS,
    KernelSample,
    Rate,
    joined_us,
    product_bytes,
)

_NOISE = 0.05
"""Errors beyond this share count as outliers: libraries pick a poor kernel for the odd shape."""
_PULL = 0.02
"""How hard a figure is held to its first guess. It decides only what the samples leave open."""
_LONGEST_RAMP_US = 50
"""Without a limit, a long ramp can stand in for a bandwidth that the link does not have."""


def fit_rates(samples: Iterable[KernelSample], memory_bytes_per_s: float | None = None) -> tuple[Rate, ...]:
    """One rate for each kernel, dtype and size that was timed. A single sample is enough for one.

    Products need the memory's speed. It is that of the copies or casts among the samples, else the one given.
    """
    groups: dict[tuple[str, str, int], list[KernelSample]] = {}
    for sample in samples:
        groups.setdefault((sample.kernel, sample.dtype, _size(sample)), []).append(sample)
    rates = [_fit_transfer(group) for key, group in groups.items() if key[0] not in COMPUTE_KERNELS]
    streams = [rate.per_s for rate in rates if rate.kernel in MEMORY_KERNELS]
    memory = max(streams, default=memory_bytes_per_s or np.inf)
    for key in sorted(
        (key for key in groups if key[0] in COMPUTE_KERNELS), key=lambda key: key[0] != "matmul"
    ):
        # Experts are never quicker than one large product, though timings of small ones may point that way.
        single = [rate.per_s for rate in rates if key[0] == "grouped" and rate[:2] == ("matmul", key[1])]
        rates.append(_fit_compute(groups[key], memory, min(single, default=np.inf)))
    return tuple(sorted(rates))


def _size(sample: KernelSample) -> int:
    if sample.kernel in COMPUTE_KERNELS:
        return sample.k if sample.kernel.startswith("attention") else 0
    return 0 if sample.kernel in (*MEMORY_KERNELS, "deepep", "hybridep") else sample.count


def _columns(samples: Sequence[KernelSample]) -> Any:
    return np.array([(one.count, one.m, one.k, one.n, one.time_us) for one in samples], dtype=float).T


def _solve(
    time_us: Any, predict: Callable[..., Any], guesses: Sequence[float], most: Sequence[float]
) -> list[float]:
    from scipy.optimize import least_squares

    start = np.minimum(np.log(guesses), np.log(most) - 0.01)

    def errors(logs: Any) -> Any:
        return np.concatenate([np.log(predict(*np.exp(logs)) / time_us), _PULL * (logs - start)])

    bounds = start - 8, np.minimum(start + 8, np.log(most))
    found = least_squares(errors, start, loss="soft_l1", f_scale=_NOISE, bounds=bounds)
    return [float(f"{value:.4g}") for value in np.exp(found.x)]


def _fit_transfer(samples: Sequence[KernelSample]) -> Rate:
    moved, time_us = np.array([(one.work, one.time_us) for one in samples]).T
    kernel, dtype, size = samples[0].kernel, samples[0].dtype, _size(samples[0])

    def rate(per_s: float, start_us: float, ramp_us: float) -> Rate:
        return Rate(kernel, dtype, size, per_s, start_us, ramp_us=ramp_us)

    guesses = (moved / time_us).max() * 1e6, *((10, 10) if size else (2, 1))
    most = np.inf, np.inf, _LONGEST_RAMP_US
    return rate(*_solve(time_us, lambda *figures: rate(*figures).transfer_us(moved), guesses, most))


def _fit_compute(samples: Sequence[KernelSample], memory_bytes_per_s: float, most_per_s: float) -> Rate:
    count, m, k, n, time_us = _columns(samples)
    kernel, dtype, size = samples[0].kernel, samples[0].dtype, _size(samples[0])
    flops: Any = np.array([one.work for one in samples], dtype=float)
    if size:
        depth, outputs, memory_us, small = m, count * m, 0.0, (500, 5e3)
    else:
        depth, outputs, small = k, count * m * n, (100, 2e5)
        memory_us = product_bytes(dtype, count, m, k, n) / memory_bytes_per_s * 1e6
    # The cast's own speed is fitted too, and then dropped: what ships is the product alone.
    cast_us = np.array([one.includes_cast for one in samples]) * count * m * k * 3 / memory_bytes_per_s * 1e6

    def predict(per_s: float, start_us: float, half_depth: float, half_outputs: float, casts: float) -> Any:
        rate = Rate(kernel, dtype, size, per_s, start_us, half_depth, half_outputs)
        return start_us + joined_us(rate.compute_us(flops, depth, outputs), memory_us) + casts * cast_us

    guesses = (flops / time_us).max() * 1e6, 4, *small, 1
    return Rate(kernel, dtype, size, *_solve(time_us, predict, guesses, (most_per_s, *[np.inf] * 4))[:4])
