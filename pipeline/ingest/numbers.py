"""Numbers as spreadsheets write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5."""

import re
import unicodedata
from typing import Literal

Mark = Literal[".", ","]

_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_BY_SPACES = re.compile(r"[+-]?\d{1,3}(?:[ '’]\d{3})+(?:[.,]\d*)?")
_WRITTEN_WITH: dict[Mark, re.Pattern[str]] = {
    ".": re.compile(r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?(?:[eE][+-]?\d+)?"),
}


def is_ambiguous(text: str) -> bool:
    """Whether the one mark in `text` could be decimal or could group thousands, as in 1,234."""
    return _AMBIGUOUS.fullmatch(_plain(text)) is not None


def decimal_mark(text: str) -> Mark | None:
    """The decimal mark that this number proves its writer to use, if it proves one."""
    text = _plain(text)
    marks = [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(text)]
    return marks[0] if len(marks) == 1 else None


def parse_number(text: str, mark: Mark = ".") -> float | None:
    """The number, or None if it is none. `mark` is the decimal mark where the text leaves that open."""
    text = _plain(text)
    mark = decimal_mark(text) or mark
    if not _WRITTEN_WITH[mark].fullmatch(text):
        return None
    return float(text.replace(",", "") if mark == "." else text.replace(".", "").replace(",", "."))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    return re.sub("[ '’]", "", text) if _GROUPED_BY_SPACES.fullmatch(text) else text
