"""The unit at the end of a column's name, and that column's names in other units."""

from fractions import Fraction
from typing import NamedTuple

_DECIMAL_SIZES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
# Each unit in the smallest of its kind. `min` is left out, since it more often means a minimum.
_KINDS: tuple[dict[str, int], ...] = (
    {"gbit_per_s": 125, "gbps": 125, "mb_per_s": 1, "gb_per_s": 10**3, "tb_per_s": 10**6},
    {"ns": 1}
    | dict.fromkeys(("us", "usec", "microseconds"), 10**3)
    | dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 10**6)
    | dict.fromkeys(("s", "sec", "secs", "seconds"), 10**9)
    | {"minutes": 60 * 10**9},
    {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40} | _DECIMAL_SIZES,
)


class Measure(NamedTuple):
    quantity: str
    unit: str
    kind: dict[str, int]


def _measure(column: str) -> Measure | None:
    for kind in _KINDS:
        for unit in kind:
            quantity = column.removesuffix(f"_{unit}")
            # tokens_per_s is a rate, not a time.
            if quantity != column and not quantity.endswith("_per"):
                return Measure(quantity, unit, kind)
    return None


def unit_of(column: str) -> str | None:
    return measure.unit if (measure := _measure(column)) else None


def in_other_units(column: str) -> dict[str, Fraction]:
    """Each other name, with the factor that takes this column's values there."""
    if (measure := _measure(column)) is None:
        return {}
    quantity, unit, kind = measure
    # A format that asks for `mb` may mean MiB, so nothing is converted into those.
    others = (other for other in kind if other != unit and other not in _DECIMAL_SIZES)
    return {f"{quantity}_{other}": Fraction(kind[unit], kind[other]) for other in others}


def doubt_about(column: str) -> str | None:
    """Many tools write GB for GiB, which is 7% more."""
    unit = unit_of(column)
    if unit not in _DECIMAL_SIZES:
        return None
    return (
        f"the column {column} is read in units of {_DECIMAL_SIZES[unit]:,} bytes. "
        f"If it counts in powers of 1,024, name it {column[:-1]}ib."
    )
