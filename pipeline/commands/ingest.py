"""`stagewise ingest`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options


def ingest(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The profile's name. With several profiles, the start of each name.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="MODEL", help="Any name. A preset, config.json or Hub id gives the shape too."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option("--device", metavar="DEVICE", help="A device preset, a TOML file, or any name."),
    ] = None,
    cluster: options.Cluster = None,
    framework: Annotated[
        str | None, typer.Option(metavar="NAME", help="The framework that was measured.")
    ] = None,
    framework_version: Annotated[str | None, typer.Option(metavar="VERSION", help="Its version.")] = None,
    tags: options.Tags = None,
    layers: Annotated[int | None, typer.Option(help="The model's decoder layers.")] = None,
    seq_len: Annotated[
        int | None, typer.Option(help="Tokens per sequence, where the files leave it open.")
    ] = None,
    devices_per_node: Annotated[int | None, typer.Option(help="Devices in one node.")] = None,
    collective: Annotated[
        str | None,
        typer.Option(
            metavar="OP",
            help="For a link benchmark that does not name it: all_reduce, all_gather, reduce_scatter, "
            "all_to_all or send_recv.",
        ),
    ] = None,
    ranks: Annotated[int | None, typer.Option(help="For a link benchmark that lists no ranks.")] = None,
    nodes: Annotated[int | None, typer.Option(help="The nodes that those ranks sat on.")] = None,
    candidate: Annotated[
        str | None, typer.Option(metavar="SEARCH[:RANK]", help="The plan that a measured run carried out.")
    ] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="The stored profile that describes measured runs.")
    ] = None,
    track: Annotated[
        str | None,
        typer.Option(
            metavar="all|none",
            help="By default, measured runs are shown on their candidates in MLflow. "
            "With all, the profiles are logged too (STAGEWISE_TRACK).",
            envvar="STAGEWISE_TRACK",
            show_envvar=False,
        ),
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Store profiles, link benchmarks and measured runs.

    Reads native, Tinker and Aceso profile folders, the output of nccl-tests, rccl-tests and hccl_test,
    Megatron training logs, and CSV files of runs. A folder gives all below it. Either all is stored or
    nothing is, and each thing once: ingesting again only corrects its labels.

    Example: stagewise ingest profiles/llama-70b --cluster east --framework-version 0.16.1
    """
    from pipeline.report.ingest import ingest_json, print_ingested
    from pipeline.report.terminal import notice, print_json
    from pipeline.store.store import Store
    from pipeline.workflows.ingest import IngestOptions, ingest_paths
    from pipeline.workflows.tracking import check_track, track_ingested

    check_track(track)
    store = Store(home)
    given = IngestOptions(
        name=name,
        model=model,
        device=device,
        cluster=cluster,
        framework=framework,
        framework_version=framework_version,
        tags=options.parse_pairs(tags, "--tag"),
        layers=layers,
        seq_len=seq_len,
        devices_per_node=devices_per_node,
        collective=collective,
        ranks=ranks,
        nodes=nodes,
        candidate=candidate,
        profile=profile,
    )
    outcome = ingest_paths(store, paths, given)
    if as_json:
        print_json(ingest_json(outcome.items, outcome.notices))
    else:
        print_ingested(outcome.items)
    for text in outcome.notices:
        notice(text)
    profile_ids = [item.id for item in outcome.items if item.kind == "profile" and item.id]
    track_ingested(store, profile_ids, outcome.search_ids, track)
