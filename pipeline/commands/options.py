"""Options that several commands share, so that each is spelled and explained once."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.planning.options import PlanRequest
from pipeline.spec.errors import InputError
from pipeline.spec.option import option_name, options_of


def declared(name: str, single: bool = False) -> Any:
    """An option as `planning/options.py` declares it. `single` is for a command that prices one strategy."""
    kind, option = options_of(PlanRequest)[name]
    flag = option_name(name) + (f"/{option_name(f'no_{name}')}" if kind == bool | None else "")
    metavar = option.metavar or "|".join(option.choices) or None
    if single and option.one:
        return typer.Option(
            option.flag or flag, metavar="N" if metavar == "N[,N...]" else metavar, help=option.one
        )
    return typer.Option(option.flag or flag, metavar=metavar, help=option.help)


def sizes_option(meaning: str) -> Any:
    """An option that takes one whole number or a list of them."""
    return typer.Option(metavar="N[,N...]", help=meaning)


Home = Annotated[
    Path | None,
    typer.Option(
        "--home", metavar="FOLDER", help="Folder of the store and of MLflow's files (STAGEWISE_HOME)."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


def _track_option(metavar: str, meaning: str) -> Any:
    def at_a_terminal(mode: str | None) -> str | None:
        return "background" if not mode and sys.stdout.isatty() else mode

    return typer.Option(
        metavar=metavar,
        help=f"{meaning} (STAGEWISE_TRACK).",
        envvar="STAGEWISE_TRACK",
        show_envvar=False,
        callback=at_a_terminal,
    )


Track = Annotated[
    str | None,
    _track_option(
        "all|N|background|none",
        "Log to MLflow: all or the best N (and wait), in the background, or not at all. "
        "Default: background at a terminal, else 100 at once and the rest in the background",
    ),
]
TrackChanges = Annotated[
    str | None,
    _track_option(
        "all|background|none",
        "Bring MLflow up to date: at once, in the background (the default at a terminal), or not at all. "
        "With all, new profiles are logged too",
    ),
]

Tags = Annotated[list[str] | None, declared("tags")]
Profile = Annotated[str | None, declared("profile")]
Model = Annotated[str | None, declared("model")]
Device = Annotated[str | None, declared("device", single=True)]
Dtype = Annotated[str | None, declared("dtype")]
Attention = Annotated[str | None, declared("attention")]
Cluster = Annotated[str | None, declared("cluster")]
DevicesPerNode = Annotated[int | None, declared("devices_per_node")]
MemoryLimit = Annotated[str | None, declared("memory_limit")]
Calibration = Annotated[str | None, declared("calibration")]
Script = Annotated[Path | None, declared("script")]
SetVariables = Annotated[list[str] | None, declared("variables")]


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, str]:
    """Read a repeated KEY=VALUE option."""
    parsed = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} {pair!r} is not a pair. Write it as {option} KEY=VALUE.")
        parsed[key.strip()] = value
    return parsed
