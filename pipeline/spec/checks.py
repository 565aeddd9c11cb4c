"""Checks on sizes and switches, whichever file or option they came from."""

import re
from dataclasses import fields
from functools import lru_cache
from math import isqrt
from typing import Any, Literal, get_args, get_origin

from pipeline.spec.errors import InputError

MAX_SIZE = 2**40
"""Far above any real width, count or length; it keeps every product of sizes a finite float."""


def check_size(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if value > MAX_SIZE:
        raise InputError(f"{name} is {value:,}; the limit is {MAX_SIZE:,}.")


def unquoted(value: object) -> object:
    """A plain number that a file wrote in quotes, as that number. Anything else stays as it is."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]+)?", value.strip()):
        return float(value) if "." in value else int(value)
    return value


@lru_cache(maxsize=256)
def divisors(number: int) -> tuple[int, ...]:
    low = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return tuple(sorted({*low, *(number // factor for factor in low)}))


def check_fields(part: Any, prefix: str = "") -> None:
    """Check a dataclass by its annotations. A size may be 0 only where 0 is its default."""
    for field in fields(part):
        name, value = prefix + field.name, getattr(part, field.name)
        if field.type is int or (field.type == int | None and value is not None):
            check_size(name, value, least=0 if field.default == 0 else 1)
        elif field.type in (bool, str) and not isinstance(value, field.type):
            wanted = "true or false" if field.type is bool else "text"
            raise InputError(f"{name} must be {wanted}, not {value!r}.")
        elif field.type == tuple[int, ...]:
            if not isinstance(value, tuple):
                raise InputError(f"{name} must be a list of layer numbers, not {value!r}.")
            for index in value:
                check_size(f"Each of {name}", index, least=0)
        elif get_origin(field.type) is Literal and value not in get_args(field.type):
            raise InputError(f"{name} must be one of {', '.join(get_args(field.type))}, not {value!r}.")


def parse_sizes(text: str | None, option: str, least: int = 1) -> tuple[int, ...]:
    """Read an option's list of whole numbers, as '2,4,8'. None gives an empty one."""
    if text is None:
        return ()
    words = text.replace(",", " ").split()
    if option.endswith("-len"):
        words = list(map(_in_tokens, words))
    if not words or not all(re.fullmatch(r"[-+]?[0-9]{1,18}", word) for word in words):
        raise InputError(f"{option} {text!r} is not a whole number, or a list of them such as 2,4,8.")
    if any(re.fullmatch(r"0[0-9]+", word) for word in words):
        raise InputError(f"{option} {text!r}: a comma separates values here. Write 8000, not 8,000.")
    for word in words:
        check_size(option, int(word), least)
    return tuple(map(int, words))


def _in_tokens(word: str) -> str:
    """Lengths are spoken of in powers of two: 128k is 131,072, and 1M is 1,048,576."""
    match = re.fullmatch(r"([0-9]{1,9})([km])", word.lower())
    return str(int(match[1]) * 1024 ** (1 + (match[2] == "m"))) if match else word


def parse_length(text: object) -> int:
    """One number of tokens, as 8192 or 8k."""
    word = _in_tokens(str(text).strip())
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", word):
        raise InputError(f"The length {str(text)[:40]!r} is not a number of tokens. Write it as 8192 or 8k.")
    return int(word)
