"""`stagewise profile`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import image_options, options
from pipeline.commands.options import sizes_option


def profile(
    model: options.Model = None,
    script: options.Script = None,
    variables: options.SetVariables = None,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Time one device's kernels, for estimates of any model.")
    ] = False,
    vocab_size: Annotated[
        int | None, typer.Option(min=1, help="The vocabulary's size, where a script does not state it.")
    ] = None,
    seq_len: Annotated[str | None, sizes_option("Tokens per sequence.")] = None,
    framework: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="torch, megatron, mindspeed or a plug-in. Default: the script's, else torch."
        ),
    ] = None,
    framework_version: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Which MindSpeed (ML_VERSION, else 1.1). For others, a label."),
    ] = None,
    framework_path: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The MindSpeed-LLM checkout (ML_PATH).")
    ] = None,
    full_tune: Annotated[
        bool, typer.Option("--full-tune", help="MindSpeed's full fine-tuning (IS_TUNE).")
    ] = False,
    tp: Annotated[
        str | None, sizes_option("Tensor-parallel sizes. Default: all that are legal here.")
    ] = None,
    sp: Annotated[
        bool | None, typer.Option("--sp/--no-sp", help="Sequence parallelism. Default: both.")
    ] = None,
    cp: Annotated[
        str | None, sizes_option("Context-parallel sizes. Default: all that leave 2,048 tokens a rank.")
    ] = None,
    ep: Annotated[
        str | None, sizes_option("Expert-parallel sizes. Default: all that are legal here.")
    ] = None,
    etp: Annotated[
        str | None, sizes_option("Tensor-parallel sizes of the experts. Default: 1 and tp.")
    ] = None,
    micro_batch: Annotated[
        str | None, sizes_option("Micro-batch sizes. Default: 1,2,4, or 1 for a trace.")
    ] = None,
    dtype: options.Dtype = None,
    precision: Annotated[
        str | None,
        typer.Option(metavar="RECIPE", help="As for search. Default: the script's, else bf16."),
    ] = None,
    attention: options.Attention = None,
    images: image_options.ImageCount = None,
    image_size: image_options.ImageSize = None,
    image_min_pixels: image_options.ImageMinPixels = None,
    image_max_pixels: image_options.ImageMaxPixels = None,
    train_vision: image_options.TrainVision = None,
    devices: Annotated[
        int | None,
        typer.Option(help="How many to use. Default: all accelerators or 2 CPU ranks; 1 for --kernels."),
    ] = None,
    repeats: Annotated[int, typer.Option(help="Timed runs of each point.")] = 10,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", help="After this, a point counts as hung.")
    ] = 600,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Per device; a point that needs more is out of memory.")
    ] = None,
    links: Annotated[
        bool, typer.Option("--links/--no-links", help="Measure sends and collectives too.")
    ] = True,
    trace_only: Annotated[
        bool,
        typer.Option("--trace-only", help="Trace memory and FLOPs with fake tensors; estimate the times."),
    ] = False,
    write_worker: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure nothing: write one file to run on a cluster.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="Keep the profile's files and logs here."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The profile's name. Default: MODEL-FRAMEWORK."),
    ] = None,
    device: options.Device = None,
    cluster: options.Cluster = None,
    tags: options.Tags = None,
    track: options.Track = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Measure a model's blocks and the links with torch, and store the profile.

    One block of each kind is built with random weights, never the whole model. An interrupted sweep goes on
    where it stopped when the command is run again. --kernels needs no model, and takes about a minute.

    Example: stagewise profile --model llama3-8b --seq-len 4096 --framework megatron --tp 1,2,4
    """
    from pipeline.report import profile as report
    from pipeline.report.terminal import print_json, say
    from pipeline.spec.checks import parse_sizes
    from pipeline.store.store import Store
    from pipeline.workflows import profile as workflow
    from pipeline.workflows.tracking import check_track, track_profile

    check_track(track)
    request = workflow.ProfileRequest(
        kernels=kernels,
        model=model,
        script=script,
        variables=options.parse_pairs(variables, "--set"),
        vocab_size=vocab_size,
        seq_lens=parse_sizes(seq_len, "--seq-len"),
        framework=framework,
        framework_version=framework_version,
        framework_path=framework_path,
        full_tune=full_tune,
        tp=parse_sizes(tp, "--tp"),
        sp=() if sp is None else (sp,),
        cp=parse_sizes(cp, "--cp"),
        ep=parse_sizes(ep, "--ep"),
        etp=parse_sizes(etp, "--etp"),
        micro_batches=parse_sizes(micro_batch, "--micro-batch"),
        dtype=dtype,
        precision=precision,
        attention=attention,
        images=images,
        image_size=image_size,
        image_min_pixels=image_min_pixels,
        image_max_pixels=image_max_pixels,
        train_vision=train_vision,
        devices=devices,
        repeats=repeats,
        timeout=timeout,
        memory_limit=memory_limit,
        links=links,
        trace_only=trace_only,
        name=name,
        device=device,
        cluster=cluster,
        tags=options.parse_pairs(tags, "--tag"),
        output=output,
    )
    store = Store(home)
    if write_worker:
        workflow.write_worker(request, write_worker, store.home)
        if as_json:
            print_json({"worker": write_worker})
        else:
            say(f"Wrote {write_worker}. Its first lines say how to run it with torchrun or Slurm.")
        return
    outcome = workflow.run_profile(store, request, report.progress_printer())
    if as_json:
        print_json(report.outcome_json(outcome))
    else:
        report.print_outcome(outcome)
    track_profile(store, outcome.profile_id, track)
