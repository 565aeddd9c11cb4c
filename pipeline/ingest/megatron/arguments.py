"""Megatron's arguments by name, whether they came from a launch script or from a log's dump."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS


class UnknownValueError(InputError):
    """An argument's value depends on something outside the script."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Arguments:
    """Each getter takes the names that dialects give to one setting, and reads the first that is set."""

    values: Mapping[str, str]
    """As a dump prints them: 'True', 'None', '32', '[1]'."""
    origin: str
    places: Mapping[str, str] = field(default_factory=dict)
    """Where a value stands, if that is known better than `origin`."""
    unknown: Mapping[str, str] = field(default_factory=dict)
    """Arguments whose value, or whose presence, cannot be told, and the message that says why."""
    lists: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """All the words after each of a script's flags."""

    def has(self, *names: str) -> bool:
        return self._first(names) is not None

    def text(self, *names: str) -> str | None:
        name = self._first(names)
        if name is None:
            return None
        if name in self.unknown:
            raise UnknownValueError(self.unknown[name])
        return self.values[name].strip()

    def words(self, *names: str) -> tuple[str, ...]:
        """Of a flag that takes several. A dump prints them as ['a', 'b'], or as [<Scope.a: 1>]."""
        name, text = self._first(names), self.text(*names)
        if name and name in self.lists:
            return self.lists[name]
        return tuple(re.findall(r"[\w.+-]+", re.sub(r"<\w+\.(\w+): [^>]*>", r"\1", text or "")))

    def is_on(self, *names: str, default: bool = False) -> bool:
        # A switch that is passed is on, whatever word may follow it.
        texts = [self.values.get(name) or self.text(name) or "True" for name in names if self.has(name)]
        return any(text.lower() not in ("false", "0") for text in texts) if texts else default

    def number(self, *names: str, least: int = 1) -> int | None:
        text = self.text(*names)
        if text is None:
            return None
        match = re.fullmatch(r"\[?(-?\d(?:_?\d){0,17})\]?", text)
        if not match or int(match[1]) < least:
            raise self.error(names, f"is {text[:40]!r}, but must be a whole number of at least {least}.")
        return int(match[1])

    def need(self, *names: str) -> int:
        number = self.number(*names)
        if number is None:
            raise InputError(f"{self.origin}: {flag_of(names[0])} is not given.")
        return number

    def numbers(self, name: str) -> list[int] | None:
        """A list, written as 7,8,8 or as Megatron's ([0]*3+[1]*58). Nested lists are read row by row."""
        text = self.text(name)
        if text is None:
            return None
        try:
            parsed = _list_value(ast.parse(text[: 8 * MAX_BLOCKS].strip("'\""), mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self.error(
                (name,), f"is {text[:40]!r}, but must list at most {MAX_BLOCKS:,} whole numbers."
            ) from None
        return [parsed] if isinstance(parsed, int) else parsed

    def error(self, names: tuple[str, ...], problem: str) -> InputError:
        name = self._first(names) or names[0]
        return InputError(f"{self.places.get(name, self.origin)}: {flag_of(name)} {problem}")

    def _first(self, names: tuple[str, ...]) -> str | None:
        return next((n for n in names if n in self.unknown or self.values.get(n, "None") != "None"), None)


def _list_value(node: ast.expr) -> int | list[int]:
    """Megatron hands such text to eval(); this reads only numbers, lists, + and *."""
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.List(items) | ast.Tuple(items):
            parts = [_list_value(item) for item in items]
            value = [n for part in parts for n in (part if isinstance(part, list) else [part])]
        case ast.BinOp(left, operator, right):
            match _list_value(left), operator, _list_value(right):
                case int(minuend), ast.Sub(), int(subtrahend):
                    return minuend - subtrahend
                case list(first), ast.Add(), list(second):
                    value = first + second
                case (list(first), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(first)):
                    value = first * min(times, MAX_BLOCKS // max(len(first), 1) + 1)
                case _:
                    raise ValueError
        case _:
            raise ValueError
    if len(value) > MAX_BLOCKS:
        raise ValueError
    return value
