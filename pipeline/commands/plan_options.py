"""The options of `search` and `simulate` that other commands do not share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.commands.options import parse_pairs

if TYPE_CHECKING:
    from pipeline.workflows.request import PlanRequest

JobFile = Annotated[
    Path | None,
    typer.Option("--job", metavar="FILE.toml", help="These options in a file. Those given here win."),
]
FusedLoss = Annotated[
    bool | None,
    typer.Option(
        "--fused-cross-entropy/--no-fused-cross-entropy", help="Estimate the loss as fused. Default: not."
    ),
]
Imbalance = Annotated[
    float | None, typer.Option(help="The busiest expert rank's tokens over the mean, as 1.3. Default: 1.")
]
Extrapolate = Annotated[
    bool | None, typer.Option("--extrapolate", help="Also use sizes and lengths outside the measured range.")
]
Overlap = Annotated[
    bool | None,
    typer.Option(
        "--overlap/--no-overlap", help="Run traffic beside compute. Default: as the script, else off."
    ),
]
SequenceParallel = Annotated[bool | None, typer.Option("--sp/--no-sp", help="Sequence parallelism.")]


def request_of(arguments: Mapping[str, Any]) -> "PlanRequest":
    """From a command's own arguments, which are named as the request's fields are."""
    from dataclasses import fields

    from pipeline.workflows.request import PlanRequest, request_from

    given = {field.name: arguments.get(field.name) for field in fields(PlanRequest)}
    given["variables"] = parse_pairs(arguments.get("variables"), "--set")
    given["tags"] = parse_pairs(arguments.get("tags"), "--tag")
    return request_from(given, arguments["job"])
