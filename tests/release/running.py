"""Runs command lines in this process, with or without pytest."""

import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from pipeline.commands.app import build_app, main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
INPUTS = HERE / "inputs"
"""Made-up files of the kinds that users bring."""


def run(line):
    """The stdout of a command that must succeed. `line` is what follows `stagewise`: text, or its words."""
    words = shlex.split(line) if isinstance(line, str) else line
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            main(words)
        except SystemExit as stop:
            code = stop.code
    assert not code, f"stagewise {shlex.join(words)} exits with {code}:\n{out.getvalue()}{err.getvalue()}"
    return out.getvalue()


def all_commands():
    """Every command by its full name, as `bundle export`; the root's name is empty."""
    from typer.main import get_command

    def walk(name, command):
        yield name, command
        for word, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}".strip(), inner)

    return dict(walk("", get_command(build_app())))
