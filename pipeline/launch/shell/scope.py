"""A shell's variables, and the limits on reading one script."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pipeline.launch.shell.text import HOLE, Piece, Span, Text, Unknown, join
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_EXPANDED_SCRIPT_BYTES, MAX_SCRIPT_BYTES
from pipeline.spec.units import MIB

Value = Mapping[str, Text]
"""Elements by index; a plain variable is element '0'. A value is replaced, never changed."""

SPARE_STEPS = 50_000
"""The work allowed beyond one pass over the script, so that no loop or recursion can hang the reader."""
_MOST_NAMES = 5
_FROM_OUTSIDE = re.compile(r"\d+|(SLURM|PBS|LSB|OMPI|PMIX?|PET|COBALT|KUBERNETES)_.*|(\w+_)?RANK|WORLD_SIZE")


class Sourced(NamedTuple):
    """A file that the script sources."""

    written: str
    line: int
    path: Path | None = None
    """None if it was not read."""
    span: Span | None = None
    """Where the script itself names it."""
    problem: str = "is not beside the script"


class Reading:
    """What all the shells of one script share."""

    def __init__(self, origin: str, code: str, given: Mapping[str, str]) -> None:
        self.origin = origin
        self.given = given
        self.used: set[str] = set()
        self.line = 1
        self.sourced: list[Sourced] = []
        self.looked_at: list[str] = []
        """The variables that were read, in order."""
        self.rests_on: dict[str, tuple[str, ...]] = {}
        """For each variable that the script set, the variables from outside that its value came from."""
        self.steps_left = SPARE_STEPS
        self._line_ends = [match.end() for match in re.finditer("\n", code)]

    def line_at(self, position: int | None) -> int:
        return self.line if position is None else bisect_right(self._line_ends, position) + 1

    def refusal(self, problem: str, line: int | None = None) -> InputError:
        return InputError(f"{self.origin}, line {line or self.line}: {problem}")

    def allow(self, characters: int) -> None:
        """Before a statement of that length. What it leaves unused is not saved up for a later loop."""
        self.steps_left = min(self.steps_left, SPARE_STEPS) + characters // 2

    def from_outside(self, names: Sequence[str]) -> tuple[str, ...]:
        sources = (source for name in dict.fromkeys(names) for source in self.rests_on.get(name, (name,)))
        return tuple(dict.fromkeys(sources))[:_MOST_NAMES]

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise self.refusal(
                f"the script loops, branches or expands past the limit of {SPARE_STEPS:,} repeated steps. "
                "Put its launch command in a simpler script."
            )

    def check_size(self, characters: int) -> None:
        if characters > MAX_EXPANDED_SCRIPT_BYTES:
            raise self.refusal(
                "with its variables expanded, the script is past the limit of "
                f"{MAX_EXPANDED_SCRIPT_BYTES // MIB} MiB ({MAX_SCRIPT_BYTES // MIB} MiB as a file)."
            )

    def unset(self, name: str) -> Unknown:
        if name.isdigit():
            return Unknown(name, self.line, "is an argument of the script", unset=True, expected=True)
        if _FROM_OUTSIDE.fullmatch(name):
            return Unknown(name, self.line, "comes from the scheduler", unset=True, expected=True)
        if unread := next((file for file in reversed(self.sourced[-20:]) if not file.path), None):
            reason = f"is never set, unless by {unread.written} (sourced on line {unread.line})"
            return Unknown(name, self.line, reason, unset=True, expected=True)
        return Unknown(name, self.line, "is never set", unset=True)


@dataclass
class Scope:
    reading: Reading
    variables: dict[str, Value] = field(default_factory=dict)
    """'@' holds the positional arguments, from index 1."""
    exported: set[str] = field(default_factory=set)
    size: int = 0

    def copy(self) -> "Scope":
        self.reading.spend(len(self.variables) // 50)
        return replace(self, variables=dict(self.variables), exported=set(self.exported))

    def environment(self) -> "Scope":
        """What a child shell starts with."""
        child = self.copy()
        child.variables = {name: value for name, value in self.variables.items() if name in self.exported}
        return child

    def get(self, name: str) -> Value | None:
        """`--set` is the environment, and also replaces what is unknown or only a default."""
        if name.isdigit():
            argument = self.variables.get("@", {}).get(name)
            return None if argument is None else {"0": argument}
        value = self.variables.get(name)
        if name in self.reading.given and (value is None or _is_open(value)):
            self.reading.used.add(name)
            return {"0": Text.plain(self.reading.given[name])}
        return value

    def set(self, name: str, value: Value | None) -> None:
        self.size += _size(value) - _size(self.variables.pop(name, None))
        self.reading.check_size(self.size)
        if value is not None:
            self.reading.spend(len(value) // 50)
            self.variables[name] = value

    def merged(self, other: "Scope", cause: Unknown) -> "Scope":
        """After two branches of which either may have run: where they differ, the value is unknown."""
        merged = self.copy()
        merged.exported |= other.exported
        for name in dict.fromkeys([*self.variables, *other.variables]):
            first, second = self.variables.get(name, {}), other.variables.get(name, {})
            if first is second:
                continue
            texts = [*first.values(), *second.values()]
            self.reading.spend(sum(len(text.pieces) for text in texts) // 8)
            if _strings(first) != _strings(second):
                reason = f"is set under a condition (line {cause.line}) that only running would settle"
                unknown = cause if cause.name else Unknown(name, cause.line, reason)
                merged.set(name, _either(first, second, unknown._replace(unset=False)))
        return merged


def _is_open(value: Value) -> bool:
    return any(piece.unknown or piece.default_of for text in value.values() for piece in text.pieces)


def _size(value: Value | None) -> int:
    return sum(len(text.string) + 1 for text in value.values()) if value else 0


def _strings(value: Value) -> list[str]:
    return [_spelled_out(text.pieces) for text in value.values()]


def _spelled_out(pieces: Sequence[Piece]) -> str:
    return "".join(f" {p.unknown.maybe} " if p.unknown and p.unknown.maybe else p.text for p in pieces)


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, two) in pairs if one != two), min(len(first), len(second)))


def _either(first: Value, second: Value, unknown: Unknown) -> Value:
    """What both values start with, and then a hole: branches mostly append to a list of flags."""
    if max(len(first), len(second)) > 1:
        shared = _shared_length(_strings(first), _strings(second))
        rest = join([*list(first.values())[shared:], *list(second.values())[shared:]])
        kept = [*list(first.values())[:shared], Text.hole(unknown._replace(maybe=_spelled_out(rest.pieces)))]
        return {str(index): text for index, text in enumerate(kept)}
    one, two = join(first.values()), join(second.values())
    shared = _shared_length(*([(piece.text, piece.unknown) for piece in text.pieces] for text in (one, two)))
    rests = [_spelled_out(text.pieces[shared:]) for text in (one, two)]
    hole = Piece(HOLE, unknown=unknown._replace(maybe=" ".join(rests)[:MAX_SCRIPT_BYTES]))
    space = [Piece(" ")] if any("--" in rest for rest in rests) else []
    return {"0": Text([*one.pieces[:shared], *space, hole, *space])}
