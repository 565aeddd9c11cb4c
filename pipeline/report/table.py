"""A table that the terminal and HTML both draw, and a change as a cell."""

from typing import NamedTuple

from pipeline.report.terminal import duration


class Table(NamedTuple):
    headers: tuple[str, ...]
    rows: list[tuple[object, ...]]
    left: tuple[int, ...]
    """The columns of text."""


def signed(seconds: float) -> str:
    seconds = round(seconds, 9) + 0.0  # Less is floating point's own noise.
    return ("+" if seconds > 0 else "") + duration(seconds)
