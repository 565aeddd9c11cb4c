"""A strategy as the flags and environment of its target."""

import shlex
from itertools import groupby

from pipeline.ingest.megatron.arguments import flag_of
from pipeline.ingest.megatron.plan import SHARDING_STAGES
from pipeline.search.legality import leading_dense_layers, split_style
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.target import Target

Settings = dict[str, str | None]
"""Megatron's arguments by name. A switch has the value None."""

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def launch_flags(problem: Problem, strategy: Strategy) -> list[str]:
    """The words that every rank is given. Per-stage recompute is not among them: see `launcher`."""
    settings = launch_settings(problem, strategy)
    return [word for name, value in settings.items() for word in (flag_of(name), value) if word is not None]


def flags_line(problem: Problem, strategy: Strategy) -> str:
    return shlex.join(launch_flags(problem, strategy))


def launch_settings(problem: Problem, strategy: Strategy) -> Settings:
    layout, target = strategy.layout, problem.job.target
    settings: Settings = {
        "tensor_model_parallel_size": str(layout.tp),
        "pipeline_model_parallel_size": str(layout.pp),
    }
    if layout.sp:
        settings["sequence_parallel"] = None
    if layout.cp > 1:
        settings["context_parallel_size"] = str(layout.cp)
    if layout.ep > 1:
        settings["expert_model_parallel_size"] = str(layout.ep)
    # Left out, expert tp becomes tp. Before core 0.10 there is no flag, and it always is.
    if (layout.ep > 1 or layout.etp != layout.tp) and target.core >= (0, 10):
        settings["expert_tensor_parallel_size"] = str(layout.etp)
    settings |= _split(problem, strategy)
    settings |= {
        "micro_batch_size": str(layout.micro_batch),
        "global_batch_size": str(problem.job.global_batch),
    }
    return settings | _sharding(layout) | _recompute(problem, strategy) | _overlap(layout, target)


def launch_environment(target: Target, layout: Layout, generation: str = "") -> dict[str, str | None]:
    """None is a variable that must not be set (Megatron-LM training/arguments.py:1166 and 1477)."""
    if layout.zero > 1:
        return {CONNECTIONS: None}
    needs_one = target.core < (0, 12) or ((layout.tp > 1 or layout.cp > 1) and generation != "blackwell")
    return {CONNECTIONS: "1"} if needs_one else {}


def per_stage_counts(strategy: Strategy) -> str | None:
    """As the per-stage launcher takes them; None where one count serves all ranks."""
    return ",".join(map(str, strategy.recompute_counts)) if strategy.shared_recompute_count is None else None


def _mtp_layers(problem: Problem) -> int:
    return sum(block.count for block in problem.profile.blocks if block.role == "mtp")


def _split(problem: Problem, strategy: Strategy) -> Settings:
    chunks, vpp, target = strategy.layers_per_chunk, strategy.layout.vpp, problem.job.target
    largest = max(chunks)
    interleaving: Settings = {"num_layers_per_virtual_pipeline_stage": str(largest)} if vpp > 1 else {}
    match split_style(target, strategy, leading_dense_layers(problem.profile)):
        case "even":
            return interleaving
        case "layout":
            # The string implies vpp, and a vpp flag beside it is refused.
            return {"pipeline_model_parallel_layout": layout_string(chunks, _mtp_layers(problem))}
        case "layer_list":
            return {"num_layer_list": ",".join(map(str, chunks))}
        case "first_last":
            stages = strategy.layers_per_stage
            # Given both counts and no stage between them, core 0.12 divides by zero.
            names_last = len(stages) > 2
            return {
                "decoder_first_pipeline_num_layers": str(stages[0]),
                **({"decoder_last_pipeline_num_layers": str(stages[-1])} if names_last else {}),
                **({"num_virtual_stages_per_pipeline_rank": str(vpp)} if vpp > 1 else {}),
            }
        case "noop":
            noop = [n * largest + slot for n, layers in enumerate(chunks) for slot in range(layers, largest)]
            padded = {"num_layers": str(largest * len(chunks)), "noop_layers": ",".join(map(str, noop))}
            return {**padded, **interleaving}
    raise InputError(f"{target} has no flags for the split {','.join(map(str, chunks))}.")


def layout_string(chunks: tuple[int, ...], mtp_layers: int) -> str:
    """As 'Et*3|(t*4|)*6t*2mL'."""
    stages = [_repeated("t", layers) for layers in chunks]
    stages[0] = "E" + stages[0]
    stages[-1] += _repeated("m", mtp_layers) + "L"
    runs = [(stage + "|", len(list(run))) for stage, run in groupby(stages[:-1])]
    return "".join(f"({text})*{times}" if times > 3 else text * times for text, times in runs) + stages[-1]


def _repeated(letter: str, times: int) -> str:
    return f"{letter}*{times}" if times > 2 else letter * times


def _sharding(layout: Layout) -> Settings:
    settings: Settings = {"use_distributed_optimizer": None} if layout.zero else {}
    if layout.zero > 1:
        settings |= {
            "use_megatron_fsdp": None,
            "data_parallel_sharding_strategy": list(SHARDING_STAGES)[layout.zero],
            "ckpt_format": "fsdp_dtensor",
        }
    return settings


def _recompute(problem: Problem, strategy: Strategy) -> Settings:
    if strategy.layout.selective:
        return {"recompute_granularity": "selective"}
    count = strategy.shared_recompute_count
    if not count:
        return {}
    # `uniform` would also rerun the MTP layers, which the plan does not pay for.
    is_uniform = strategy.recompute == "full" and not _mtp_layers(problem)
    return {
        "recompute_granularity": "full",
        "recompute_method": "uniform" if is_uniform else "block",
        "recompute_num_layers": "1" if is_uniform else str(count),
    }


def _overlap(layout: Layout, target: Target) -> Settings:
    wanted = {
        "overlap_grad_reduce": True,
        "overlap_param_gather": layout.zero > 0,
        "tp_comm_overlap": layout.sp and target.framework == "megatron",
    }
    return {name: None for name, applies in wanted.items() if layout.overlap and applies}
