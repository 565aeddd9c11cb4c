"""Refuses runs that cannot support a calibration, of training or of inference."""

from collections.abc import Iterable, Sequence
from statistics import median

from pipeline.spec.errors import InputError

_MOST_RATIO = 100.0
"""Beyond this, seconds and milliseconds were mixed up."""


def check_usable(
    column: str, errors: Iterable[float | None], reasons: Iterable[str | None], notices: Sequence[str]
) -> None:
    """Each run's relative error in `column`, and why it could not be priced. `notices` are the reader's."""
    ratios = [1 / (1 + error) for error in errors if error is not None]
    if not ratios:
        reason = next((f" The first that cannot be priced: {reason}" for reason in reasons if reason), "")
        message = f"No run has both a {column} and a setup that can be priced.{reason}"
        raise InputError(" ".join([message, *notices]))
    ratio = median(ratios)
    if not 1 / _MOST_RATIO < ratio < _MOST_RATIO:
        raise InputError(
            f"The runs took {ratio:,.4g} times as long as predicted, which no calibration can explain, so "
            f"none was stored. Check that {column} is in the unit that its name gives, and check the device."
        )
