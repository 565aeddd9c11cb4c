"""Strings that remember where in the script each character came from, and which parts are unknown."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

HOLE = "\ufffc"
"""The one character that stands for an unknown in a string."""
_MAX_HOPS = 8
_MAX_PIECES = 2000


class Span(NamedTuple):
    start: int
    end: int


class Unknown(NamedTuple):
    """Something that only running the script would tell."""

    name: str
    """What `--set` would call it; empty for a command's result that no variable holds."""
    line: int
    reason: str
    unset: bool = False
    """A variable that the script never sets: unless it comes from outside, it is empty."""
    expected: bool = False
    """It is likely to come from outside: an argument, or the scheduler's or a sourced file's variable."""
    maybe: str = ""
    """The text that a branch, which may or may not be taken, would put here."""


class Piece(NamedTuple):
    text: str
    start: int | None = None
    """Where the script holds exactly this text."""
    via: tuple[Span, ...] = ()
    """The expansions that carried it, innermost first."""
    unknown: Unknown | None = None
    default_of: str = ""
    """The variable for which it is the default value."""


class Text:
    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.pieces = tuple(pieces)
        self.string = "".join([piece.text for piece in self.pieces])

    @classmethod
    def plain(cls, string: str) -> "Text":
        return cls([Piece(string)])

    @classmethod
    def hole(cls, unknown: Unknown) -> "Text":
        return cls([Piece(HOLE, unknown=unknown)])

    @property
    def unknown(self) -> Unknown | None:
        if HOLE not in self.string:
            return None
        return next((piece.unknown for piece in self.pieces if piece.unknown), None)

    @property
    def is_unset(self) -> bool:
        """It holds nothing but variables that the script never sets."""
        filled = [piece for piece in self.pieces if piece.text]
        return bool(filled) and all(piece.unknown and piece.unknown.unset for piece in filled)

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(len(piece.text) for piece in self.pieces)]

    def cut(self, start: int, end: int) -> list[Piece]:
        cut = []
        index = bisect_right(self._offsets, start) - 1
        while index < len(self.pieces) and self._offsets[index] < end:
            piece, offset = self.pieces[index], self._offsets[index]
            cut.append(part_of(piece, max(start - offset, 0), end - offset))
            index += 1
        return cut

    def span(self, start: int, end: int) -> Span | None:
        """Where the script holds these characters, if it holds them in one place."""
        cut = self.cut(start, end)
        if not cut or cut[0].start is None or cut[-1].start is None or cut[-1].start < cut[0].start:
            return None
        return Span(cut[0].start, cut[-1].start + len(cut[-1].text))

    def compacted(self) -> "Text":
        """A text of very many pieces forgets their origins, which would cost more to carry than the text."""
        if len(self.pieces) <= _MAX_PIECES:
            return self
        pieces: list[Piece] = []
        for is_known, run in groupby(self.pieces, lambda piece: piece.unknown is None):
            text = Text(run)
            pieces += [Piece(text.string)] if is_known else text.pieces
        return Text(pieces)

    def carried(self, span: Span | None) -> "Text":
        """The same text, after the expansion at `span` has passed it on."""
        if span is None:
            return self
        return Text(p if len(p.via) >= _MAX_HOPS else p._replace(via=(*p.via, span)) for p in self.pieces)


def part_of(piece: Piece, start: int, end: int) -> Piece:
    position = None if piece.start is None else piece.start + start
    return Piece(piece.text[start:end], position, piece.via, piece.unknown, piece.default_of)


def join(texts: Iterable[Text], separator: str = " ") -> Text:
    pieces: list[Piece] = []
    for index, text in enumerate(texts):
        pieces += [Piece(separator), *text.pieces] if index else text.pieces
    return Text(pieces)
