"""`stagewise report`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import axis_options, compare_options, options, plan_options


def report(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SEARCH[:RANK] | A B [C...]]", help="Default: the last search."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE.html",
            help="The page. Default: search-ID.html or comparison-IDS.html.",
        ),
    ] = None,
    candidate: compare_options.Candidate = None,
    job: plan_options.JobFile = None,
    script: options.Script = None,
    variables: options.SetVariables = None,
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    global_batch: options.GlobalBatch = None,
    seq_len: options.SeqLen = None,
    memory_limit: options.MemoryLimit = None,
    target: options.Target = None,
    tp: axis_options.Tp = None,
    sp: plan_options.SequenceParallel = None,
    cp: axis_options.Cp = None,
    ep: axis_options.Ep = None,
    etp: axis_options.Etp = None,
    pp: axis_options.Pp = None,
    vpp: axis_options.Vpp = None,
    dp: axis_options.Dp = None,
    micro_batch: axis_options.MicroBatch = None,
    zero: axis_options.Zero = None,
    layers_per_stage: compare_options.LayersPerStage = None,
    recompute: compare_options.Recompute = None,
    overlap: plan_options.Overlap = None,
    imbalance: plan_options.Imbalance = None,
    extrapolate: plan_options.Extrapolate = None,
    calibration: options.Calibration = None,
    kind: compare_options.Kind = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Write one HTML file, which works offline, for a search or a comparison.

    With two names or more it takes the options of compare.

    Example: stagewise report last -o report.html
    """
    request = plan_options.request_of(locals())
    from pipeline.report.terminal import print_json, print_notes, say
    from pipeline.store.store import Store
    from pipeline.workflows import report as workflow
    from pipeline.workflows.files import write_page

    store = Store(home)
    made = workflow.report(store, names or (), request, candidate=candidate, kind=kind)
    path = output or Path(made.file_name)
    write_page(path, made.html, store.home)
    print_notes(made.notes)
    if as_json:
        print_json({"path": str(path.absolute())})
    else:
        say(f"Wrote {path}. It opens in any browser, without a network.")
