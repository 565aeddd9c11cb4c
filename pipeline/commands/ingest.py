"""`stagewise ingest`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.commands import options
from pipeline.spec.checks import parse_length


def _of_a_log(help_: str, *flag: str, metavar: str | None = None) -> Any:
    return typer.Option(*flag, metavar=metavar, help=help_, rich_help_panel="The job, where a log lacks it")


def ingest(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files or folders.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The name of the profile, run or trace. With several, the start of each name.",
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
        int | None,
        typer.Option(
            parser=parse_length, metavar="N", help="Tokens per sequence, where the files leave it open."
        ),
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
    ranks: Annotated[
        int | None, typer.Option(help="The ranks of a link benchmark or a log that does not list them.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="The nodes that those ranks sat on.")] = None,
    candidate: Annotated[
        str | None, typer.Option(metavar="SEARCH[:RANK]", help="The plan that a run or a trace carried out.")
    ] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="The stored profile that describes measured runs.")
    ] = None,
    script: Annotated[
        Path | None, _of_a_log("Its launch script. It is read, never run.", metavar="FILE")
    ] = None,
    variables: Annotated[
        list[str] | None,
        _of_a_log("A value that the script takes from outside.", "--set", metavar="NAME=VALUE"),
    ] = None,
    global_batch: Annotated[int | None, _of_a_log("Sequences per step.")] = None,
    micro_batch: Annotated[int | None, _of_a_log("Sequences per micro-batch.")] = None,
    tp: Annotated[int | None, _of_a_log("Tensor-parallel size.")] = None,
    sp: Annotated[bool | None, _of_a_log("Sequence parallelism.", "--sp/--no-sp")] = None,
    cp: Annotated[int | None, _of_a_log("Context-parallel size.")] = None,
    ep: Annotated[int | None, _of_a_log("Expert-parallel size.")] = None,
    pp: Annotated[int | None, _of_a_log("Pipeline size.")] = None,
    vpp: Annotated[int | None, _of_a_log("Chunks per pipeline rank.")] = None,
    dp: Annotated[int | None, _of_a_log("Data-parallel size.")] = None,
    zero: Annotated[int | None, _of_a_log("ZeRO stage, 0 to 3.")] = None,
    recompute: Annotated[str | None, _of_a_log("none, selective, full, or a count.", metavar="MODE")] = None,
    dtype: Annotated[str | None, _of_a_log("The weights' type.", metavar="bf16|fp16|fp32")] = None,
    precision: Annotated[
        str | None, _of_a_log("That of the matrix products, as in simulate.", metavar="NAME")
    ] = None,
    track: options.TrackChanges = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Store profiles, link benchmarks, measured runs and traces.

    Reads native, Tinker and Aceso profile folders, the output of nccl-tests, rccl-tests and hccl_test,
    training logs (Megatron, Megatron-Bridge, NeMo, torchtitan, trainer_state.json), PyTorch profiler
    traces, and CSV files of runs. A folder gives all below it. Either all is stored or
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
        script=script,
        global_batch=global_batch,
        micro_batch=micro_batch,
        tp=tp,
        sp=sp,
        cp=cp,
        ep=ep,
        pp=pp,
        vpp=vpp,
        dp=dp,
        zero=zero,
        recompute=recompute,
        dtype=dtype,
        precision=precision,
        variables=options.parse_pairs(variables, "--set"),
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
