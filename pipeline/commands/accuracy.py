"""`validate` and `calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.spec.errors import InputError

Runs = Annotated[
    Path | None,
    typer.Argument(
        metavar="[RUNS]", help="A CSV of measured runs, or a training log. Default: the stored runs."
    ),
]
Source = Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs of this source.")]
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="Only stored runs with this tag.")
]
Inference = Annotated[bool, typer.Option("--inference", help="Take the stored inference runs.")]


def validate(
    runs: Runs = None,
    profile: options.Profile = None,
    calibration: options.Calibration = None,
    model: options.Model = None,
    device: options.Device = None,
    devices_per_node: options.DevicesPerNode = None,
    cluster: options.Cluster = None,
    source: Source = None,
    tags: Tags = None,
    memory_limit: options.MemoryLimit = None,
    inference: Inference = False,
    plot: Annotated[
        Path | None,
        typer.Option("--plot", "-o", metavar="FILE.html", help="Write the predicted-against-measured plot."),
    ] = None,
    home: options.Home = None,
    as_json: options.Json = False,
) -> None:
    """Predict measured runs, and report the errors in time, memory and ranking.

    Each run is priced from --profile, else from the profile that it is linked to, else from an estimate.

    Example: stagewise validate runs.csv --plot accuracy.html
    """
    from pipeline.report import accuracy, inference_accuracy
    from pipeline.report.html.accuracy import inference_validation_html, validation_html
    from pipeline.report.terminal import notice, print_json, print_notes
    from pipeline.store.store import Store
    from pipeline.workflows.accuracy import RunsRequest, is_inference, validate_runs
    from pipeline.workflows.files import write_page

    store, wanted = Store(home), options.parse_pairs(tags, "--tag")
    request = RunsRequest(
        runs, profile, model, device, devices_per_node, cluster, source, wanted, memory_limit
    )
    if plot and plot.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--plot writes a web page, so {plot} must end in .html.")
    if is_inference(store, request, inference):
        from pipeline.workflows.inference.runs import validate_inference

        document = validate_inference(store, runs, calibration)
        if plot:
            write_page(plot, inference_validation_html(document), store.home)
        (print_json if as_json else inference_accuracy.print_validation)(document)
        priced = document["summary"]["priced"] > 0
    else:
        validation = validate_runs(store, request, calibration)
        priced = any(one.prediction for one in validation.scored)
        if plot:
            write_page(plot, validation_html(validation), store.home)
        if as_json:
            print_json(accuracy.validation_json(validation))
            print_notes(validation.notices)
        else:
            accuracy.print_validation(validation)
    if plot:
        notice(f"Wrote {plot}.")
    if not priced:
        raise typer.Exit(1)


def calibrate(
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The name that --calibration takes.")],
    runs: Runs = None,
    profile: options.Profile = None,
    model: options.Model = None,
    device: options.Device = None,
    devices_per_node: options.DevicesPerNode = None,
    cluster: options.Cluster = None,
    source: Source = None,
    tags: Tags = None,
    inference: Inference = False,
    home: options.Home = None,
    as_json: options.Json = False,
) -> None:
    """Fit a few corrections to your measured runs, and store them under a name.

    Three runs already help, and one outlier does no harm.

    Example: stagewise calibrate runs.csv --name ours --cluster east
    """
    from pipeline.report import accuracy, inference_accuracy
    from pipeline.report.terminal import print_json, print_notes
    from pipeline.store.store import Store
    from pipeline.workflows.accuracy import RunsRequest, calibrate_runs, is_inference

    store, wanted = Store(home), options.parse_pairs(tags, "--tag")
    request = RunsRequest(runs, profile, model, device, devices_per_node, cluster, source, wanted)
    if is_inference(store, request, inference):
        from pipeline.workflows.inference.runs import calibrate_inference

        (print_json if as_json else inference_accuracy.print_calibration)(
            calibrate_inference(store, runs, name)
        )
        return
    result = calibrate_runs(store, request, name)
    if as_json:
        document = accuracy.calibration_json(result)
        print_json(document)
        print_notes(document["notes"])
    else:
        accuracy.print_calibration(result)
