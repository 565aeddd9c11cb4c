"""The options that `compare` and `report` share."""

from typing import Annotated

import typer

Candidate = Annotated[
    str | None,
    typer.Option("--candidate", metavar="SEARCH[:RANK]", help="Hold this stored plan, with its job."),
]
Kind = Annotated[
    str | None,
    typer.Option(
        "--kind",
        metavar="KIND",
        help="What ambiguous names mean: profiles, searches, runs, traces or clusters.",
    ),
]
