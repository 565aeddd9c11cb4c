"""Ways to change, delete or add one flag in a script's text, the most natural first.

Quoting differs between a command, a string, an array and code for eval. Rather than tell them apart,
each function offers an edit for each; `rewrite` keeps the first after which the script reads right.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.launch.command import Option
from pipeline.launch.shell.text import Piece, Span, Text

_QUOTES = ("", "'", '"', '\\"')
_BESIDE = re.compile(r"[\s\\]*[^\n;]*")
"""What may lie between the two ends of one flag or value: no other statement."""


class Edit(NamedTuple):
    start: int
    end: int
    text: str

    def apply(self, code: str) -> str:
        return code[: self.start] + self.text + code[self.end :]


def newline_of(code: str) -> str:
    return "\r\n" if code.count("\r\n") * 2 > code.count("\n") else "\n"


def replacements(code: str, value: Text, new: str) -> Iterator[Edit]:
    """Where the value is written, then each expansion on its way to the command."""
    for span in _places(code, value):
        for form in _forms(new):
            yield Edit(*span, form)


def deletions(code: str, option: Option, takes_values: int) -> Iterator[Edit]:
    values = option.values[:takes_values]
    for flag in _places(code, option.flag):
        ends = [place.end for place in _places(code, values[-1], last=True)] if values else []
        beside = [end for end in ends if end >= flag.end and _BESIDE.fullmatch(code, flag.end, end)]
        for end in [*sorted(beside), flag.end]:
            for span in _with_quotes(code, Span(flag.start, end)):
                yield from _cuts(code, span)


def insertions(code: str, anchors: Sequence[Option], flag: str, value: str | None) -> Iterator[Edit]:
    """Beside a flag that is known to reach the command: on a line of its own if that one has one."""
    texts = [flag] if value is None else [f"{flag} {form}" for form in _forms(value)]
    for anchor in anchors:
        start = next((place.start for place in _places(code, anchor.flag)), 0)
        line = _line(code, start)
        indent, written = code[line.start : start], code[line.start : line.end].rstrip()
        if indent.strip() in ("", '"', "'"):
            indent = indent.rstrip("\"'")
            continued = written.endswith("\\") or code[: line.start].endswith(("\\\n", "\\\r\n"))
            ending = (" \\" if continued else "") + newline_of(code)
            for position in (line.end, line.start):
                yield from (Edit(position, position, indent + text + ending) for text in texts)
        for position in (start - 1, start) if code[start - 1 : start] in ("'", '"') else (start,):
            if position == start or code[position - 1] != "=":
                yield from (Edit(position, position, text + " ") for text in texts)


def insertions_before(code: str, word: Text, texts: Sequence[str]) -> Iterator[Edit]:
    """In front of a word, as near to the command as can be: its variable may have other readers."""
    pieces = _filled(word)
    for span in reversed(_spans(pieces[0]) if pieces else []):
        for position in (span.start - 1, span.start) if code[span.start - 1] in "\"'" else (span.start,):
            yield from (Edit(position, position, text + " ") for text in texts)


def _forms(value: str) -> list[str]:
    return [value] if re.fullmatch(r"[\w,.]+", value) else [quote + value + quote for quote in _QUOTES]


def _filled(text: Text) -> list[Piece]:
    return [piece for piece in text.pieces if piece.text]


def _spans(piece: Piece) -> list[Span]:
    written = [] if piece.start is None else [Span(piece.start, piece.start + len(piece.text))]
    return [*written, *piece.via]


def _places(code: str, text: Text, last: bool = False) -> list[Span]:
    """The stretches of the script that each yield the whole text; with `last`, its end."""
    pieces = _filled(text)
    if not pieces:
        return []
    if last or len(pieces) == 1:
        return _spans(pieces[-1])
    pairs = [Span(first.start, final.end) for first in _spans(pieces[0]) for final in _spans(pieces[-1])]
    return sorted(
        {span for span in pairs if span.start < span.end and _BESIDE.fullmatch(code, *span)},
        key=lambda s: s.end - s.start,
    )


def _line(code: str, position: int) -> Span:
    """With its newline."""
    return Span(code.rfind("\n", 0, position) + 1, code.find("\n", position) + 1 or len(code))


def _with_quotes(code: str, span: Span) -> Iterator[Span]:
    """Quotes that hold only the flag go with it, unless they are all that is left of an assignment."""
    opens = code[span.start - 1 : span.start] in ("'", '"') and code[span.start - 2 : span.start - 1] != "="
    closes = [len(quote) for quote in _QUOTES if code.startswith(quote, span.end)]
    if opens and len(closes) > 1:
        yield Span(span.start - 1, span.end + 1)
    yield from (Span(span.start, span.end + width) for width in closes)


def _cuts(code: str, span: Span) -> Iterator[Edit]:
    first, last = _line(code, span.start), _line(code, max(span.end - 1, span.start))
    before, after = code[first.start : span.start], code[span.end : last.end]
    previous = code[: first.start].rstrip("\r\n")
    if not before.strip():
        ends_command = previous.endswith("\\") and not after.rstrip().endswith("\\")
        if ends_command and previous.count("\\", -2) == 1 and not after.strip().startswith("--"):
            # The line above must not go on into whatever follows.
            yield Edit(len(previous[:-1].rstrip(" \t")), span.end, "")
        if after.strip() in ("", "\\"):
            yield Edit(first.start, last.end, "")
        yield Edit(span.start, span.end + len(after) - len(after.lstrip(" \t")), "")
    elif before != before.rstrip(" \t"):
        yield Edit(span.start - 1, span.end, "")
    yield Edit(*span, "")
