"""The keys of a framework's config file, read by their dotted names, with a record of those left unread."""

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pipeline.spec.errors import InputError

MAX_KEYS = 10_000
_MAX_DEPTH = 8
_MAX_COUNT = 10**12
_MOST_NAMED = 8


class ConfigKeys:
    """A key that is null, or "auto" for Trainer to fill in, counts as not stated."""

    def __init__(self, path: Path, document: Mapping[str, Any]) -> None:
        self.path = path
        stated = dict(_flattened(document))
        self._values = {key: value for key, value in stated.items() if value not in (None, "auto")}
        self._auto = {key for key, value in stated.items() if value == "auto"}
        self._read: set[str] = set()
        if len(stated) > MAX_KEYS:
            raise InputError(f"{path} has more than {MAX_KEYS:,} keys, which no training config has.")

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def is_auto(self, key: str) -> bool:
        return key in self._auto

    def error(self, key: str, fix: str) -> InputError:
        return InputError(f"{self.path}: {key} is {repr(self._values.get(key))[:60]}. {fix}")

    def count(self, key: str, least: int = 1) -> int | None:
        value = self.get(key)
        if value is None:
            return None
        # 5e8 is how DeepSpeed's own examples write a count.
        if type(value) not in (int, float) or not least <= value <= _MAX_COUNT or value % 1:
            raise self.error(key, f"Give a whole number from {least} up, without quotes.")
        return int(value)

    def count_or_rest(self, key: str) -> int | None:
        """None also for -1, with which torchtitan works the number out from the cluster's size."""
        return None if self.get(key) == -1 else self.count(key)

    def switch(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "Give true or false, without quotes.")
        return value

    def text(self, key: str, default: str) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.error(key, "Give text, in quotes.")
        return value

    def choice(self, key: str, choices: Collection[str]) -> str:
        """The first choice is the default."""
        value = self.text(key, next(iter(choices)))
        if value not in choices:
            raise self.error(key, f"These are modelled: {', '.join(choices)}.")
        return value

    def names(self, key: str, default: tuple[str, ...] = ()) -> tuple[str, ...]:
        value = self.get(key, default)
        value = value.split(",") if isinstance(value, str) else value
        if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
            raise self.error(key, "Give a list of names, in quotes.")
        return tuple(filter(None, value))

    def unread_warnings(self, harmless: Collection[str]) -> list[str]:
        """For the keys that were not read. `harmless` are patterns of those that change no cost."""
        left = [
            key
            for key, value in self._values.items()
            if key not in self._read
            and value not in (False, "", [])
            and not any(fnmatchcase(key, pattern) for pattern in harmless)
        ]
        named = ", ".join(key[:80] if key.isprintable() else ascii(key[:80]) for key in left[:_MOST_NAMED])
        more = f" and {len(left) - _MOST_NAMED} more" * (len(left) > _MOST_NAMED)
        return [
            f"Warning: {self.path.name} is priced without what is unknown or not modelled: {named}{more}."
        ] * bool(left)


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_DEPTH:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
