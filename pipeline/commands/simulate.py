"""`stagewise simulate`."""

from typing import Annotated

import typer

from pipeline.commands import image_options, options, plan_options


def simulate(
    profile: options.Profile = None,
    model: options.Model = None,
    device: options.Device = None,
    seq_len: options.SeqLen = None,
    script: options.Script = None,
    variables: options.SetVariables = None,
    job: plan_options.JobFile = None,
    nodes: options.Nodes = None,
    devices_per_node: options.DevicesPerNode = None,
    global_batch: options.GlobalBatch = None,
    memory_limit: options.MemoryLimit = None,
    target: options.Target = None,
    tp: Annotated[int | None, typer.Option(help="Tensor-parallel size. Default: 1.")] = None,
    sp: plan_options.SequenceParallel = None,
    cp: Annotated[int | None, typer.Option(help="Context-parallel size. Default: 1.")] = None,
    ep: Annotated[int | None, typer.Option(help="Expert-parallel size. Default: 1.")] = None,
    etp: Annotated[int | None, typer.Option(help="Tensor-parallel size of the experts. Default: tp.")] = None,
    pp: Annotated[int | None, typer.Option(help="Pipeline size. Default: 1.")] = None,
    vpp: Annotated[int | None, typer.Option(help="Chunks per pipeline rank. Default: 1.")] = None,
    dp: Annotated[int | None, typer.Option(help="It follows from the rest; if given, it is checked.")] = None,
    micro_batch: Annotated[int | None, typer.Option(help="Sequences per micro-batch. Default: 1.")] = None,
    zero: Annotated[int | None, typer.Option(help="ZeRO stage, 0 to 3. Default: 0.")] = None,
    layers_per_stage: Annotated[
        str | None,
        typer.Option(metavar="N,N...", help="With vpp, one entry per chunk, in model order. Default: even."),
    ] = None,
    recompute: Annotated[
        str | None,
        typer.Option(
            metavar="MODE",
            help="none (the default), selective, full, K (the first K layers of each chunk), "
            "K,K,K (the layers "
            "rerun on each stage), or the least that fits: auto for one count, per-stage for one each.",
        ),
    ] = None,
    overlap: plan_options.Overlap = None,
    imbalance: plan_options.Imbalance = None,
    extrapolate: plan_options.Extrapolate = None,
    dtype: options.Dtype = None,
    attention: options.Attention = None,
    fused_cross_entropy: plan_options.FusedLoss = None,
    images: image_options.ImageCount = None,
    image_size: image_options.ImageSize = None,
    image_min_pixels: image_options.ImageMinPixels = None,
    image_max_pixels: image_options.ImageMaxPixels = None,
    train_vision: image_options.TrainVision = None,
    cluster: options.Cluster = None,
    calibration: options.Calibration = None,
    track: Annotated[
        str | None, typer.Option(hidden=True, help="Accepted as in search; nothing is logged.")
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Price one strategy, term by term and stage by stage.

    It exits with 0 whether or not the strategy fits, and stores nothing.

    Example: stagewise simulate --model llama3-70b --device h100-sxm-80gb --seq-len 8192 --nodes 8
    --global-batch 512 --tp 8 --sp --pp 4 --zero 1
    """
    request = plan_options.request_of(locals())
    from pipeline.report.plan import print_candidate
    from pipeline.report.terminal import print_json, print_notes
    from pipeline.store.store import Store
    from pipeline.workflows.plan_documents import simulation_json
    from pipeline.workflows.simulate import run_simulate

    priced = run_simulate(Store(home), request)
    if as_json:
        print_json(simulation_json(priced))
    else:
        print_candidate(priced.problem, priced.candidate)
    print_notes(priced.notes)
