"""`stagewise estimate`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import image_options, options
from pipeline.commands.options import sizes_option


def estimate(
    model: options.Model,
    device: options.Device,
    seq_len: Annotated[str, sizes_option("Tokens per sequence.")],
    dtype: options.Dtype = None,
    attention: options.Attention = None,
    fused_cross_entropy: Annotated[
        bool, typer.Option("--fused-cross-entropy", help="The loss works in place on the logits.")
    ] = False,
    devices_per_node: options.DevicesPerNode = None,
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
    images: image_options.ImageCount = None,
    image_size: image_options.ImageSize = None,
    image_min_pixels: image_options.ImageMinPixels = None,
    image_max_pixels: image_options.ImageMaxPixels = None,
    train_vision: image_options.TrainVision = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The profile's name. Default: MODEL-DEVICE-sLENGTH."),
    ] = None,
    cluster: options.Cluster = None,
    tags: options.Tags = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Also write the profile to this folder."),
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Estimate a profile from a device's spec sheet, and store it.

    It needs no device. `search` and `simulate` can also estimate one on the spot.

    Example: stagewise estimate --model llama3-70b --device h100-sxm-80gb --seq-len 8192
    """
    given = {**locals(), "tags": options.parse_pairs(tags, "--tag")}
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
