"""Turns a Megatron-family training log into a measured run: strategy, model, step time and memory."""

from pathlib import Path

from pipeline.ingest.logs.supplied import completed, logged_run
from pipeline.ingest.logs.timings import Timed
from pipeline.ingest.megatron.arguments import Arguments
from pipeline.ingest.megatron.bridge import as_dump, read_summary
from pipeline.ingest.megatron.dump import dump_arguments
from pipeline.ingest.megatron.log_scan import Launch, scan_log
from pipeline.ingest.megatron.plan import read_model_parallel_size
from pipeline.ingest.megatron.run_setup import read_setup
from pipeline.ingest.text import read_head
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DOCUMENT_BYTES
from pipeline.spec.run import MeasuredRun, RunSetup
from pipeline.spec.steps import PauseKind
from pipeline.spec.units import MIB

_IDENTITY = (
    *("world_size", "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_experts"),
    *("seq_length", "global_batch_size", "micro_batch_size", "params_dtype", "use_flash_attn"),
    *("tensor_model_parallel_size", "sequence_parallel", "context_parallel_size"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size", "pipeline_model_parallel_size"),
    *("virtual_pipeline_model_parallel_size", "pipeline_model_parallel_layout", "num_layer_list"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "checkpoint_activations"),
    *("use_distributed_optimizer", "zero_stage", "overlap_grad_reduce", "tp_comm_overlap"),
)
"""A restart that changes one of these arguments is another run."""


def read_log(path: Path, supplied: RunSetup | None = None) -> tuple[list[MeasuredRun], list[str]]:
    """The log's run (several, if it was restarted with other settings), and notices about the file."""
    launches = scan_log(path, _IDENTITY)
    runs, notices = [], []
    for index, launch in enumerate(launches, 1):
        name = path.stem if len(launches) == 1 else f"{path.stem}-{index}"
        remarks: list[str] = []
        if launch.arguments.keys() - {"padded_vocab_size"}:
            setup = read_setup(dump_arguments(launch.arguments, str(path)), launch.parameters, remarks)
        else:
            setup = _setup_without_dump(path, launch, remarks)
        timed = _measure(setup, launch, remarks)
        if not launch.arguments and timed.measured.status == "unfinished":
            raise InputError(f"{path} has no finished step and no argument dump. Give the whole log.")
        setup = setup._replace(global_batch=timed.global_batch)
        setup = completed(setup, supplied or RunSetup(), remarks)
        run, said = logged_run(path, name, setup, timed, launch.arguments, remarks)
        runs.append(run)
        notices += said
    return runs, notices


def _setup_without_dump(path: Path, launch: Launch, remarks: list[str]) -> RunSetup:
    """Megatron-Bridge's summary has the plan and the widths, but neither the devices nor the embedding."""
    summary = read_summary(read_head(path, MAX_DOCUMENT_BYTES))
    if not summary:
        return RunSetup("megatron-bridge" if len(launch.rank_0_timings) else None)
    launch.arguments |= summary
    vocab = launch.arguments.get("padded_vocab_size")
    args = Arguments(as_dump(launch.arguments), str(path))
    stand_ins = {"world_size": str(read_model_parallel_size(args)), "vocab_size": vocab or "1024"}
    try:
        setup = read_setup(Arguments({**args.values, **stand_ins}, str(path)), {}, remarks)
    except InputError as error:
        remarks.append(f"Its configuration summary is incomplete: {error}")
        return RunSetup("megatron-bridge")
    widths = setup.widths._replace(vocab=int(vocab) if vocab else None, tied_embeddings=None)
    return setup._replace(framework="megatron-bridge", devices=None, dp=None, shape=None, widths=widths)


def _measure(setup: RunSetup, launch: Launch, remarks: list[str]) -> Timed:
    timings = launch.timings if len(launch.timings) >= len(launch.rank_0_timings) else launch.rank_0_timings
    timed = timings.finish(remarks, setup.global_batch, _pause_intervals(launch.arguments))
    if not launch.allocated_mib:
        return timed
    measured = timed.measured._replace(
        peak_memory_bytes=round(launch.allocated_mib * MIB),
        memory_kind="allocated",
        reserved_memory_bytes=round(launch.reserved_mib * MIB) or None,
    )
    return timed._replace(measured=measured)


def _pause_intervals(arguments: dict[str, str]) -> dict[PauseKind, int]:
    """A trimmed log, or one rank's, can lack the lines that announce a checkpoint or an evaluation."""
    stated: dict[PauseKind, str] = {
        "checkpoint": arguments.get("save_interval", "") if arguments.get("save") != "None" else "",
        "evaluation": arguments.get("eval_interval", "") if arguments.get("eval_iters") != "0" else "",
    }
    return {kind: int(text) for kind, text in stated.items() if text.isdecimal() and len(text) < 16}
