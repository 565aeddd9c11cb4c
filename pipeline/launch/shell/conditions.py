"""Settles [ ], [[ ]] and case patterns, where the values are known."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from pipeline.launch.shell.text import HOLE, Text, Unknown


class Verdict(NamedTuple):
    holds: bool | None
    """None where only running the script would tell."""
    cause: Unknown | None = None
    """What is unknown. With `holds` set, it is a variable that was taken to be unset."""

    def negated(self) -> "Verdict":
        return Verdict(None if self.holds is None else not self.holds, self.cause)

    def both(self, other: "Verdict") -> "Verdict":
        if self.holds is False or other.holds is False:
            return self if self.holds is False else other
        if self.holds is None or other.holds is None:
            return self if self.holds is None else other
        return Verdict(True, self.cause or other.cause)

    def either(self, other: "Verdict") -> "Verdict":
        return self.negated().both(other.negated()).negated()


TRUE, FALSE = Verdict(True), Verdict(False)

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = {"=", "==", "!=", "=~", "<", ">", *_NUMERIC}
_PLAIN_REGEX = re.compile(r"\^?(?:[\w.|()-]*|\w*\[[\w-]+\][+*]?\w*)\$?")
"""Expressions too simple to backtrack without end."""


def compare(left: Text, sign: str, right: Text, line: int, patterns: bool = False) -> Verdict:
    cause = left.unknown or right.unknown
    for text in (left, right):
        if text.unknown and (text.unknown.expected or not text.is_unset):
            return Verdict(None, text.unknown)
    first, second = left.string.replace(HOLE, ""), right.string.replace(HOLE, "")
    if sign in _NUMERIC:
        if not all(re.fullmatch(r"\s*-?\d{1,18}\s*", number) for number in (first, second)):
            return Verdict(None if cause else False, cause)
        return Verdict(_NUMERIC[sign](int(first), int(second)))
    if sign == "=~":
        return _regex_match(first, second, cause, line)
    if sign in "<>":
        return Verdict(first < second if sign == "<" else first > second, cause)
    equal = first == second or (patterns and len(second) < 500 and fnmatchcase(first, second))
    return Verdict(equal == (sign != "!="), cause)


def _regex_match(text: str, pattern: str, cause: Unknown | None, line: int) -> Verdict:
    try:
        if len(pattern) < 60 and len(text) < 1000 and _PLAIN_REGEX.fullmatch(pattern):
            return Verdict(re.search(pattern, text) is not None, cause)
    except re.error:
        pass
    return Verdict(None, Unknown("", line, "is a regular expression, which is not read"))


class Test:
    """The words between the brackets. `extended` is for [[ ]], whose right sides are patterns."""

    def __init__(self, words: list[Text], line: int, extended: bool) -> None:
        self._words, self._line, self._extended = words[::-1], line, extended
        self._cause = next((word.unknown for word in words if word.unknown), None)

    def verdict(self) -> Verdict:
        # In [ ], an unquoted variable that is unset leaves no word: [ -z $X ] and [ -n $X ] both hold.
        if len(self._words) == 2 and self._peek() == "-n" and not self._extended:
            word = self._words[0]
            if word.is_unset and all(piece.text for piece in word.pieces):
                return Verdict(True, word.unknown)
        verdict = self._any()
        return self._unsettled() if self._words else verdict

    def _unsettled(self) -> Verdict:
        return Verdict(None, self._cause or Unknown("", self._line, "is a test that is not read"))

    def _peek(self, ahead: int = 0) -> str | None:
        return self._words[-1 - ahead].string if ahead < len(self._words) else None

    def _any(self) -> Verdict:
        verdict = self._all()
        while self._peek() in ("-o", "||"):
            self._words.pop()
            verdict = verdict.either(self._all())
        return verdict

    def _all(self) -> Verdict:
        verdict = self._one()
        while self._peek() in ("-a", "&&"):
            self._words.pop()
            verdict = verdict.both(self._one())
        return verdict

    def _one(self) -> Verdict:
        if not self._words:
            return FALSE
        word = self._words.pop()
        if self._peek() in _BINARY and len(self._words) > 1:
            return compare(word, self._words.pop().string, self._words.pop(), self._line, self._extended)
        if word.string == "!":
            return self._one().negated()
        if word.string == "(":
            verdict = self._any()
            return verdict if self._words and self._words.pop().string == ")" else self._unsettled()
        if not re.fullmatch(r"-[a-zA-Z]", word.string) or not self._words:
            return _is_filled(word)
        operand = self._words.pop()
        if word.string in ("-z", "-n"):
            return _is_filled(operand) if word.string == "-n" else _is_filled(operand).negated()
        return Verdict(None, Unknown("", self._line, "tests a file"))


def _is_filled(text: Text) -> Verdict:
    if text.string.replace(HOLE, "") or not text.unknown:
        return Verdict(bool(text.string))
    return Verdict(False if text.is_unset else None, text.unknown)
