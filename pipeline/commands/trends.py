"""`stagewise trends`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import filters, options
from pipeline.spec.checks import parse_length


def trends(
    model: filters.ModelFilter = None,
    cluster: filters.ClusterFilter = None,
    device: filters.DeviceFilter = None,
    framework_version: filters.VersionFilter = None,
    since: filters.Since = None,
    until: filters.Until = None,
    tags: filters.TagFilter = None,
    tp: Annotated[
        int | None, typer.Option("--tp", help="Read block costs at this tensor-parallel size.")
    ] = None,
    micro_batch: Annotated[
        int | None, typer.Option("--micro-batch", help="At this micro-batch size.")
    ] = None,
    seq_len: Annotated[
        int | None,
        typer.Option("--seq-len", parser=parse_length, metavar="N", help="At this sequence length."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", help="Also write an HTML page of charts."),
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Follow one model's block costs and best throughput across clusters, devices, versions and dates.

    Block costs are read where most of the profiles have a sample, unless you choose the point.

    Example: stagewise trends --model llama3-8b --since 2026-03-01
    """
    from pipeline.report.terminal import notice, print_json
    from pipeline.report.trends import print_trends, trends_html, trends_json
    from pipeline.store.store import Store
    from pipeline.workflows import trends as workflow
    from pipeline.workflows.files import write_page

    chosen = filters.build_filters(model, cluster, device, framework_version, since, until, tags)
    store = Store(home)
    found = workflow.trends(store, chosen, tp, micro_batch, seq_len)
    if output:
        write_page(output, trends_html(found), store.home)
        notice(f"Wrote {output}.")
    if as_json:
        print_json(trends_json(found))
    else:
        print_trends(found)
