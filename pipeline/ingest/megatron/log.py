"""Turns a Megatron-family training log into a measured run: strategy, model, step time and memory."""

from pathlib import Path

import numpy as np

from pipeline.ingest.megatron.dump import dump_arguments
from pipeline.ingest.megatron.log_scan import WARM_UP_STEPS, Launch, scan_log
from pipeline.ingest.megatron.run_setup import read_setup
from pipeline.spec.errors import InputError
from pipeline.spec.run import MeasuredRun, Measurement, RunSetup, RunStatus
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


def read_log(path: Path) -> tuple[list[MeasuredRun], list[str]]:
    """The log's run (several, if it was restarted with other settings), and notices about the file."""
    launches = scan_log(path, _IDENTITY)
    if not launches[0].arguments:
        launch = launches[0]
        ending = " It ran out of memory." if launch.out_of_memory else ""
        ending += " It has no finished step either." if launch.warm_up_ms is None else ""
        raise InputError(
            f"{path} has no argument dump, so its strategy is unknown.{ending} "
            "Give the log from its start, with the output of rank 0."
        )
    runs, notices = [], []
    for index, launch in enumerate(launches, 1):
        name = path.stem if len(launches) == 1 else f"{path.stem}-{index}"
        remarks: list[str] = []
        setup = read_setup(dump_arguments(launch.arguments, str(path)), launch.parameters, remarks)
        setup, measured = _measure(setup, launch, remarks)
        note = " ".join(remarks) or None
        runs.append(
            MeasuredRun(setup, measured, name, note=note, origin=path.name, arguments=launch.arguments)
        )
        notices += [f"{name}: {remark}" for remark in remarks]
    return runs, notices


def _measure(setup: RunSetup, launch: Launch, remarks: list[str]) -> tuple[RunSetup, Measurement]:
    steady = launch.steady_ms
    times_ms = np.array([] if launch.warm_up_ms is None else [launch.warm_up_ms])
    if steady:
        batch = setup.global_batch if setup.global_batch in steady else list(steady)[-1]
        times_ms = np.frombuffer(steady[batch])
        if batch and batch != setup.global_batch:
            remarks.append(f"Its steps at its last global batch, {batch}, are the ones timed.")
            setup = setup._replace(global_batch=batch)
    elif times_ms.size:
        remarks.append(f"It has no timing past the first {WARM_UP_STEPS}, so its time may include warm-up.")
    status: RunStatus = "oom" if launch.out_of_memory else "ok" if times_ms.size else "unfinished"
    if status == "oom":
        remarks.append(f"It ran out of memory{'' if times_ms.size else ', with no finished step'}.")
    elif status == "unfinished":
        remarks.append("It has no finished step.")
    measured = Measurement(status)
    if launch.allocated_mib:
        measured = measured._replace(
            peak_memory_bytes=round(launch.allocated_mib * MIB),
            memory_kind="allocated",
            reserved_memory_bytes=round(launch.reserved_mib * MIB) or None,
        )
    if times_ms.size and (median_ms := float(np.median(times_ms))) > 0:
        spread_ms = float(np.median(np.abs(times_ms - median_ms), overwrite_input=True))
        measured = measured._replace(
            step_time_s=round(median_ms / 1e3, 9),
            steps=times_ms.size,
            step_spread_s=round(spread_ms / 1e3, 9),
        )
    return setup, measured
