"""The options that choose among stored profiles and searches."""

from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.commands.options import parse_pairs

if TYPE_CHECKING:
    from pipeline.store.filters import Filters

ModelFilter = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="NAME",
        help="Only this model, by name or model_id. In names, * stands for any text.",
    ),
]
ClusterFilter = Annotated[str | None, typer.Option("--cluster", metavar="NAME", help="Only this cluster.")]
DeviceFilter = Annotated[str | None, typer.Option("--device", metavar="NAME", help="Only this device.")]
VersionFilter = Annotated[
    str | None, typer.Option("--framework-version", metavar="VERSION", help="Only this framework version.")
]
Since = Annotated[
    str | None,
    typer.Option("--since", metavar="DATE", help="From this date or time on, as 2026-03-01 (UTC)."),
]
Until = Annotated[str | None, typer.Option("--until", metavar="DATE", help="Up to and including this date.")]
TagFilter = Annotated[
    list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="Only with this tag; may be repeated.")
]


def build_filters(
    model: str | None,
    cluster: str | None,
    device: str | None,
    framework_version: str | None,
    since: str | None,
    until: str | None,
    tags: list[str] | None,
) -> "Filters":
    from pipeline.store.filters import Filters

    return Filters(model, cluster, device, framework_version, since, until, parse_pairs(tags, "--tag"))
