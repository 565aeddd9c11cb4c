"""How a field is offered as an option, so that the command line and the job file derive from it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, get_args

SEARCH, SIMULATE, COMPARE = "search", "simulate", "compare"
PLANNING = (SEARCH, SIMULATE)
EVERYWHERE = (SEARCH, SIMULATE, COMPARE)


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    flag: str | None = None
    """Only where it is not the field's name with hyphens. A switch is `--name/--no-name` by default."""
    commands: tuple[str, ...] = EVERYWHERE
    """`report` takes the options of `compare`."""
    one: str | None = None
    """The help in `simulate`, if that takes one value where a search takes several."""
    choices: tuple[str, ...] = ()
    """The words that it takes, if it takes no others."""
    read: Callable[[str], object] | None = None
    """Turns text into its value, if people write that in more ways than its type does."""


def option_name(name: str) -> str:
    return "--" + name.replace("_", "-")


@cache
def options_of(kind: Any) -> dict[str, tuple[Any, Option]]:
    """By name, the type and the description of each field of a dataclass that is annotated with an Option."""
    parts = {field.name: get_args(field.type) for field in fields(kind)}
    return {
        name: (part[0], part[-1]) for name, part in parts.items() if part and isinstance(part[-1], Option)
    }
