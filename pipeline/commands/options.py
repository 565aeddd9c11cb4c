"""Options that several commands share, so that each is spelled and explained once."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.spec.errors import InputError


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
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A tag; may be repeated.")]
Track = Annotated[
    str | None,
    typer.Option(
        metavar="all|N|none",
        help="Log to MLflow: all (and wait), the best N, or none. "
        "By default 100 at once and the rest in the background (STAGEWISE_TRACK).",
        envvar="STAGEWISE_TRACK",
        show_envvar=False,
    ),
]

Profile = Annotated[
    str | None, typer.Option("--profile", metavar="NAME", help="A stored profile: name, NAME@VERSION or id.")
]
Model = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="A preset, a config.json or its folder, or a Hub id."),
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="A device preset, or a TOML file.")
]
SeqLen = Annotated[int | None, typer.Option("--seq-len", help="Tokens per sequence.")]
Dtype = Annotated[str | None, typer.Option("--dtype", metavar="bf16|fp16|fp32", help="The weights' type.")]
Attention = Annotated[
    str | None, typer.Option("--attention", metavar="flash|unfused", help="The attention kernel.")
]
Cluster = Annotated[str | None, typer.Option("--cluster", metavar="NAME", help="The cluster's name.")]
Nodes = Annotated[int | None, typer.Option("--nodes", help="Number of nodes.")]
DevicesPerNode = Annotated[
    int | None,
    typer.Option(
        "--devices-per-node", help="Devices in one node. Default: the profile's or the device's, else 8."
    ),
]
GlobalBatch = Annotated[int | None, typer.Option("--global-batch", help="Sequences per step.")]
MemoryLimit = Annotated[
    str | None,
    typer.Option(
        "--memory-limit", metavar="SIZE", help="Per device, as 57000MiB. Default: its memory less a reserve."
    ),
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target",
        metavar="NAME[@VERSION]",
        help="megatron or mindspeed. Default: the profile's framework, else current Megatron.",
    ),
]
Calibration = Annotated[
    str | None, typer.Option("--calibration", metavar="NAME", help="Apply a stored calibration.")
]
Script = Annotated[
    Path | None, typer.Option("--script", metavar="FILE", help="A launch script. It is read, never run.")
]
SetVariables = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A value that the script takes from outside."),
]


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, str]:
    """Read a repeated KEY=VALUE option."""
    parsed = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} {pair!r} is not a pair. Write it as {option} KEY=VALUE.")
        parsed[key.strip()] = value
    return parsed
