"""`stagewise estimate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.commands import options, plan_options
from pipeline.commands.options import sizes_option
from pipeline.planning.options import IMAGE_OPTIONS
from pipeline.spec.option import options_of
from pipeline.spec.recipe import LORA_OPTIONS, Training


@plan_options.takes(
    *(name for name in options_of(Training) if name not in LORA_OPTIONS),
    *IMAGE_OPTIONS,
    "devices_per_node",
    "cluster",
    "tags",
)
def estimate(
    model: options.Model,
    device: options.Device,
    seq_len: Annotated[str, sizes_option("Tokens per sequence.")],
    tp: Annotated[
        str | None, sizes_option("Tensor-parallel sizes. Default: those that divide a node.")
    ] = None,
    sp: Annotated[
        bool | None, typer.Option("--sp/--no-sp", help="Sequence parallelism. Default: both.")
    ] = None,
    cp: Annotated[
        str | None, sizes_option("Context-parallel sizes. Default: down to 2048 tokens a rank.")
    ] = None,
    ep: Annotated[
        str | None, sizes_option("Expert-parallel sizes. Default: all that divide the experts.")
    ] = None,
    etp: Annotated[
        str | None, sizes_option("Tensor-parallel sizes of the experts. Default: 1 and tp.")
    ] = None,
    micro_batch: Annotated[str | None, sizes_option("Micro-batch sizes. Default: 1,2,4,8.")] = None,
    *,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The profile's name. Default: MODEL-DEVICE-sLENGTH."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Also write the profile to this folder."),
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
    **given: Any,
) -> None:
    """Estimate a profile from a device's spec sheet, and store it.

    It needs no device. `search` and `simulate` can also estimate one on the spot.

    Example: stagewise estimate --model llama3-70b --device h100-sxm-80gb --seq-len 8192
    """
    axes = {"tp": tp, "sp": sp, "cp": cp, "ep": ep, "etp": etp, "micro_batch": micro_batch}
    own = {"model": model, "device": device, "seq_len": seq_len, "name": name, "output": output}
    given = plan_options.read_pairs(given) | axes | own
    from pipeline.report.estimate import estimate_json, print_estimate
    from pipeline.report.terminal import print_json, print_notes
    from pipeline.store.store import Store
    from pipeline.workflows.estimate import estimate_from_options

    saved, profile = estimate_from_options(Store(home), given)
    if as_json:
        print_json(estimate_json(saved.profile_id, saved.outcome.status, profile))
    else:
        print_estimate(saved.profile_id, str(saved.outcome), profile)
    print_notes(profile.info.notes)
