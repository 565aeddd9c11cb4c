"""`stagewise flops`. The options with underscores are those of MindSpeed-MM's calculator."""

from typing import Annotated

import typer

from pipeline.commands import image_options, options
from pipeline.spec.errors import InputError


def flops(
    model: Annotated[
        str,
        typer.Option(
            "--model",
            "--hf_ckpt_path",
            metavar="MODEL",
            help="A preset, a config.json or its folder, or a Hub id.",
        ),
    ],
    seq_len: Annotated[
        str,
        typer.Option(
            "--seq-len",
            "--text_seq_length",
            metavar="N[,N...]",
            help="Tokens per sequence, image tokens included. A list gives each sequence's own length.",
        ),
    ],
    global_batch: Annotated[
        int | None,
        typer.Option(
            "--global-batch", "--batch_size", help="Sequences per step. Default: one of each length."
        ),
    ] = None,
    images: Annotated[
        int | None, typer.Option("--images", "--image_num", help="Images in each sequence.")
    ] = None,
    image_size: image_options.ImageSize = None,
    width: Annotated[int | None, typer.Option(help="With --height, the same as --image-size.")] = None,
    height: Annotated[int | None, typer.Option(help="With --width, the same as --image-size.")] = None,
    image_min_pixels: image_options.ImageMinPixels = None,
    image_max_pixels: image_options.ImageMaxPixels = None,
    train_vision: image_options.TrainVision = None,
    mtp: Annotated[bool, typer.Option(help="Whether the model's MTP layers are trained too.")] = True,
    step_time: Annotated[
        float | None, typer.Option("--step-time", "--latency", help="Measured seconds per step.")
    ] = None,
    devices: Annotated[
        int | None, typer.Option("--devices", "--n_npu", help="How many devices ran that step.")
    ] = None,
    device: options.Device = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="bf16|fp16|fp32|fp8", help="Whose peak to use. Default: bf16, else fp16."),
    ] = None,
    recompute: Annotated[
        str, typer.Option(metavar="none|selective|full", help="What the run recomputed; it counts in HFU.")
    ] = "none",
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Count the FLOPs of a training step, part by part.

    With a step time and a device count it gives FLOP/s per device, and with a device, MFU and HFU.

    Example: stagewise flops --model kimi-k2.5 --seq-len 8192 --global-batch 16 --images 10
    """
    given = {**locals(), "image_size": _image_size(image_size, width, height)}
    from pipeline.report.flops import flops_json, print_flops
    from pipeline.report.terminal import print_json, print_notes, print_warnings
    from pipeline.workflows.flops import flops_from_options

    report = flops_from_options(given)
    notes = print_warnings(report.notes)
    if as_json:
        print_json(flops_json(report))
    else:
        print_flops(report)
    print_notes(notes)


def _image_size(image_size: str | None, width: int | None, height: int | None) -> str | None:
    if width is None and height is None:
        return image_size
    if image_size is not None or width is None or height is None:
        raise InputError("Give the images' size once: as --image-size WxH, or as both --width and --height.")
    return f"{width}x{height}"
