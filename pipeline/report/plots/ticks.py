"""Where an axis is labelled."""

import math
from collections.abc import Iterable

_MOST_TICKS = 8


def log_ticks(values: Iterable[float]) -> list[float]:
    """Round numbers over the range of the values, as many as can be read."""
    positive = [value for value in values if value > 0]
    if not positive:
        return []
    low, high = min(positive) / 1.3, max(positive) * 1.3
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for digits in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        rounded = (float(f"{digit}e{decade}") for decade in decades for digit in digits)
        ticks = [tick for tick in rounded if low <= tick <= high]
        if len(ticks) <= _MOST_TICKS:
            return ticks
    return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]


def linear_ticks(start: float, end: float, length: float) -> list[float]:
    """Round numbers from start to end, spaced to suit an axis of this length."""
    decade = 10.0 ** math.floor(math.log10(length / _MOST_TICKS))
    step = next(decade * digit for digit in (1, 2, 5, 10, 20) if decade * digit * 1.5 * _MOST_TICKS >= length)
    return [index * step for index in range(math.ceil(start / step), math.floor(end / step) + 1)]


def tick_text(value: float) -> str:
    return f"{value:,.10g}" if value == 0 or 1e-4 <= value < 1e7 else f"{value:g}"
