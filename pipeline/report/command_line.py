"""Writes the command that repeats a result."""

import shlex
from collections.abc import Mapping

from pipeline.spec.option import option_name


def option_words(options: Mapping[str, object]) -> list[str]:
    """None is left out, True is `--name` and False is `--no-name`."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(option_name(name if value else f"no_{name}"))
        elif value is not None:
            words += [
                option_name(name),
                repr(value).removesuffix(".0") if isinstance(value, float) else str(value),
            ]
    return words


def command_line(command: str, options: Mapping[str, object]) -> str:
    return shlex.join(["stagewise", command, *option_words(options)])
