"""`stagewise infer`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.spec.checks import parse_length


def _share(of: str) -> object:
    return typer.Option(metavar="SHARE", help=f"The share of {of} that is reached. Default: fitted.")


def _target(of: str) -> object:
    return typer.Option(metavar="MS", help=f"A target: the most that {of} may take.")


def infer(
    model: options.Model = "llama2-70b",
    device: options.Device = "a100-sxm-80gb",
    mode: Annotated[
        str,
        typer.Option(metavar="inference|training", help="Training prices one step of batch x dp sequences."),
    ] = "inference",
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[@VERSION]",
            help="vllm, sglang, tensorrt-llm or fastertransformer. Default: vllm; for a static "
            "batch, generic.",
        ),
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(
            metavar="N|max",
            help="Price continuous batching with N requests in flight over all replicas. max is "
            "as many as the "
            "cache and the targets allow.",
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(help="The static batch of each replica. Default: 2.")] = None,
    seq_len: Annotated[
        int, typer.Option("--seq-len", "--input-len", parser=parse_length, metavar="N", help="Prompt tokens.")
    ] = 300,
    generate_len: Annotated[int, typer.Option("--generate-len", "--output-len", help="New tokens.")] = 40,
    tp: Annotated[
        int | None,
        typer.Option(help="Tensor-parallel size. Default: 4; with --concurrency, the least that holds them."),
    ] = None,
    pp: Annotated[int | None, typer.Option(help="Pipeline stages. Default: 1.")] = None,
    dp: Annotated[int | None, typer.Option(help="Replicas. Default: 1.")] = None,
    ep: Annotated[
        int | None,
        typer.Option(help="Expert-parallel size. Default: 1; with attention dp, tp x attention dp."),
    ] = None,
    attention_dp: Annotated[
        int | None,
        typer.Option(help="Groups of tp devices that attend apart and share the experts. Default: ep / tp."),
    ] = None,
    weight_dtype: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="bf16, fp16, fp8, mxfp8, int8, mxfp4, nvfp4 or int4 (awq, gptq). Default: the checkpoint's.",
        ),
    ] = None,
    kv_dtype: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="bf16, fp16, fp8, int8 or nvfp4. Default: the checkpoint's."),
    ] = None,
    max_batched_tokens: Annotated[
        int | None, typer.Option(help="With --concurrency, the most tokens in one step. Default: 8,192.")
    ] = None,
    sp: Annotated[int, typer.Option(help="Sequence-parallel size: 1 (off), or the same as tp.")] = 1,
    zero: Annotated[
        int, typer.Option(help="ZeRO stage. 3 shards the weights over dp; 1 and 2 matter only in training.")
    ] = 0,
    kv_cache: Annotated[bool, typer.Option(help="Without it, each step reruns the whole prefix.")] = True,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="bf16|fp16|fp32|fp8|int8", help="What matrices are multiplied in. Default: 16 bits."
        ),
    ] = None,
    bytes_per_param: Annotated[
        float | None,
        typer.Option(metavar="BYTES", help="One width for all weights, as 0.5. Default: the checkpoint's."),
    ] = None,
    norm_bytes: Annotated[
        float, typer.Option(metavar="BYTES", help="The width of the norms' activations.")
    ] = 2,
    kv_bytes: Annotated[
        float | None, typer.Option(metavar="BYTES", help="The KV cache's width. Default: the checkpoint's.")
    ] = None,
    flops_efficiency: Annotated[float | None, _share("peak FLOP/s")] = None,
    memory_efficiency: Annotated[float | None, _share("the memory's bandwidth")] = None,
    intra_node_efficiency: Annotated[float | None, _share("the link inside a node")] = None,
    inter_node_efficiency: Annotated[float | None, _share("the link between nodes")] = None,
    calibration: options.Calibration = None,
    devices_per_node: Annotated[
        int | None, typer.Option(help="Devices in one node. Default: the device's.")
    ] = None,
    memory_limit: options.MemoryLimit = None,
    price: Annotated[
        float | None, typer.Option(help="Of one device for an hour. Default: 2, assumed.")
    ] = None,
    devices: Annotated[
        int | None, typer.Option(help="A budget. It ranks the layouts within it; what you give stays fixed.")
    ] = None,
    max_ttft_ms: Annotated[float | None, _target("the first token")] = None,
    max_tpot_ms: Annotated[float | None, _target("each later token")] = None,
    max_total_ms: Annotated[float | None, _target("the whole batch")] = None,
    rank_by: Annotated[
        str | None,
        typer.Option(
            metavar="throughput|cost",
            help="The ranking's order. Default: throughput; with --concurrency, cost.",
        ),
    ] = None,
    top: Annotated[int, typer.Option(help="How many layouts the ranking keeps.")] = 10,
    detail: Annotated[bool, typer.Option(help="Print the detailed analysis.")] = True,
    plot: Annotated[
        Path | None,
        typer.Option("--plot", "-o", metavar="FILE.html", help="Write the plots as one page."),
    ] = None,
    tags: options.Tags = None,
    track: options.Track = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Estimate the latency, memory and cost of serving a model, or rank deployments.

    With --concurrency it prices continuous batching and prints the engine's command; without, a static batch.
    It says whether the model fits and what would, and exits 0 either way. With --devices it ranks the layouts
    within that budget that meet the latency targets.

    Example: stagewise infer --model llama3-70b --device h100-sxm-80gb --tp 4 --concurrency 64
    """
    given = dict(locals())
    from dataclasses import fields

    from pipeline.report.inference import print_inference
    from pipeline.report.terminal import notice, print_json, print_notes
    from pipeline.store.store import Store
    from pipeline.workflows.infer import record_inference, run_infer, write_plots
    from pipeline.workflows.inference.request import InferRequest
    from pipeline.workflows.tracking import check_track, track_inference

    check_track(track)
    store, labels = Store(home), options.parse_pairs(tags, "--tag")
    inference = run_infer(
        store, InferRequest(**{field.name: given[field.name] for field in fields(InferRequest)})
    )
    if plot:
        write_plots(inference, plot, store.home)
    inference_id = record_inference(store, inference, labels)
    warnings = [note for note in inference.result["notes"] if note.startswith("Warning")]
    print_notes(warnings)
    if as_json:
        print_json({"inference_id": inference_id, **inference.result})
    else:
        print_inference(inference.result, detail)
    print_notes(note for note in inference.result["notes"] if note not in warnings)
    notice(
        f"Stored as {inference_id} in the view inferences." + (f" The plots are in {plot}." if plot else "")
    )
    track_inference(store, inference_id, track)
