"""The options that `compare` and `report` share."""

from typing import Annotated, Any

import typer


def _axis(name: str) -> Any:
    return typer.Option(metavar="N[,N...]", help=f"Only plans with this {name}.")


Candidate = Annotated[
    str | None,
    typer.Option("--candidate", metavar="SEARCH[:RANK]", help="Hold this stored plan, with its job."),
]
Kind = Annotated[
    str | None,
    typer.Option(
        "--kind", metavar="profiles|searches|runs", help="What the names mean, if that is ambiguous."
    ),
]
Tp = Annotated[str | None, _axis("tensor-parallel size")]
Cp = Annotated[str | None, _axis("context-parallel size")]
Ep = Annotated[str | None, _axis("expert-parallel size")]
Etp = Annotated[str | None, _axis("tensor-parallel size of the experts")]
Pp = Annotated[str | None, _axis("pipeline size")]
Vpp = Annotated[str | None, _axis("number of chunks per pipeline rank")]
Dp = Annotated[str | None, _axis("data-parallel size")]
MicroBatch = Annotated[str | None, _axis("micro-batch size")]
Zero = Annotated[str | None, _axis("ZeRO stage")]
Recompute = Annotated[
    str | None, typer.Option(metavar="MODE", help="As in search; with a split, as in simulate.")
]
LayersPerStage = Annotated[
    str | None, typer.Option(metavar="N,N...", help="Hold exactly this plan, with the defaults of simulate.")
]
