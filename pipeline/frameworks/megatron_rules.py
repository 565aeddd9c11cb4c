"""What each version of Megatron core refuses, beyond sizes that do not divide.

The rules come from `validate_args` and the checks of `TransformerConfig` and `OptimizerConfig` in core 0.14
to 0.21, and from Transformer Engine 2.12. tests/launch/test_real_parser.py holds them to 0.17 and 0.21.
"""

from collections.abc import Iterator

from pipeline.frameworks.megatron_family import Core, cp_by_heads, mtp_layers
from pipeline.frameworks.megatron_options import (
    FLEX_DISPATCHERS,
    MOMENT_DTYPES,
    graph_scopes,
    has_distributed_optimizer,
)
from pipeline.spec.model import Model
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.strategy import Layout

_FIRST_WITH: dict[str, Core] = {
    "fp8-delayed": (0, 5),
    "fp8-current": (0, 12),
    "mxfp8": (0, 12),
    "fp8-block": (0, 13),
    "nvfp4": (0, 15),
    "adam-bf16": (0, 10),
    "adam-8bit": (0, 10),
    "muon": (0, 16),
    "deepep": (0, 12),
    "hybridep": (0, 16),
}


def _needs(what: str, core: Core) -> str:
    return f"{what} needs Megatron core {core[0]}.{core[1]} or later"


def cp_type(problem: Problem, sharding: Sharding) -> str:
    """As --cp-comm-type names it."""
    shape = problem.profile.shape
    if shape and shape.indexer:
        return "allgather"
    return "a2a" if cp_by_heads(problem, sharding) else "p2p"


def model_rules(core: Core, problem: Problem, sharding: Sharding) -> Iterator[str]:
    """Those that need only the model, and tp, sp and cp."""
    shape, tp, cp = problem.profile.shape, sharding.tp, sharding.cp
    if cp > 1 and mtp_layers(problem) and core < (0, 14):
        yield _needs("MTP beside cp", (0, 14))
    if problem.job.training.transformer_engine is False:
        if cp > 1:
            yield "--transformer-impl local has no context parallelism"
        if sharding.sp and core < (0, 21) and shape and shape.norm == "rmsnorm":  # torch_norm.py:32
            yield _needs("sequence parallelism with --transformer-impl local and RMSNorm", (0, 21))
    if shape is None:
        return
    yield from (_needs(what, since) for what, since in _features(shape, cp) if core < since)
    if shape.compression and (tp > 1 or cp > 1):
        yield "Megatron runs compressed attention at tp 1, and is not known to run it with cp"
    elif cp > 1 and shape.ring_fails(problem.job.seq_len) and not shape.splits_heads(tp * cp):
        yield (
            f"with a sliding window or attention sinks, cp shares out the heads, so tp {tp} x cp {cp} must "
            f"divide the {shape.kv_heads} KV heads"
        )


def _features(shape: Model, cp: int) -> Iterator[tuple[str, Core]]:
    """Each with the first version that has it."""
    if shape.delta_net:
        yield ("linear attention beside cp", (0, 18)) if cp > 1 else ("linear attention", (0, 16))
    if shape.compression or shape.residual_streams > 1:
        yield "compressed attention or hyper-connections", (0, 20)
    elif shape.indexer:
        yield ("sparse attention beside cp", (0, 19)) if cp > 1 else ("sparse attention", (0, 16))
    if shape.experts and shape.experts.latent:
        yield "latent experts", (0, 16)


def layout_rules(core: Core, problem: Problem, layout: Layout) -> Iterator[str]:
    training = problem.job.training
    for choice in (training.precision, training.optimizer, layout.dispatcher):
        if choice and core < _FIRST_WITH.get(choice, core):
            yield _needs(choice, _FIRST_WITH[choice])
    if core < (0, 18):
        yield from (_needs(what, since) for what, since in _options(problem, layout) if core < since)
    if training.optimizer not in (None, "adam") or layout.offload == "optimizer":
        yield from _optimizer_rules(core, problem, layout)
    if layout.dp_shard and layout.ep > 1:
        yield "--dp-shard beside ep is not known to work on Megatron FSDP"
    if layout.ep_overlap:
        yield from _ep_overlap_rules(core, problem, layout)
    if layout.selective or layout.offload != "none":
        yield from _memory_rules(problem, layout)
    if training.cuda_graphs not in (None, "none"):
        yield from _graph_rules(problem, layout)
    if training.transformer_engine is False:
        yield from _local_layer_rules(problem, layout)


def _options(problem: Problem, layout: Layout) -> Iterator[tuple[str, Core]]:
    shape = problem.profile.shape
    used = (
        ("interleaving a hybrid model", (0, 17), shape and shape.one_part_layers and layout.vpp > 1),
        ("recompute by module", (0, 12), layout.recompute_modules),
        ("recomputing the shared experts", (0, 14), "shared_experts" in layout.modules),
        ("overlap of expert traffic", (0, 14), layout.ep_overlap),
        ("offload", (0, 12), layout.offload != "none"),
        ("offloading the experts' activations", (0, 16), layout.offloaded_modules),
        ("--cuda-graphs", (0, 16), problem.job.training.cuda_graphs not in (None, "none")),
    )
    return ((what, since) for what, since, is_used in used if is_used)


def _optimizer_rules(core: Core, problem: Problem, layout: Layout) -> Iterator[str]:
    training, is_sharded = problem.job.training, has_distributed_optimizer(problem, layout)
    if training.optimizer in MOMENT_DTYPES and not is_sharded:
        yield f"{training.optimizer} needs the distributed optimizer (ZeRO 1 or above)"
    if training.optimizer == "muon":
        if layout.zero > 1 or layout.offload == "optimizer":
            yield "Muon runs neither under FSDP nor on the host"
        if layout.overlap and (core < (0, 17) or (core < (0, 18) and not layout.zero)):
            yield _needs("overlap beside Muon", (0, 17) if layout.zero else (0, 18))
    if layout.offload == "optimizer":
        if layout.zero > 1 or not is_sharded:
            yield "offloading the optimizer needs ZeRO 1"
        if training.fp8_param_gather and training.precision != "fp8-delayed":
            yield f"an optimizer on the host cannot gather weights in {training.precision}"


def _ep_overlap_rules(core: Core, problem: Problem, layout: Layout) -> Iterator[str]:
    shape, mtp = problem.profile.shape, mtp_layers(problem)
    whole_graph = problem.job.training.cuda_graphs == "full"
    faults = {
        "needs interleaving in a pipeline": layout.pp > 1 and layout.vpp == 1,
        "needs another dispatcher than allgather": layout.dispatcher == "allgather",
        "excludes recomputing the moe module": "moe" in layout.modules,
        "needs 16-bit weights": problem.profile.dtype == "fp32",
        "is not known to work under FSDP": layout.zero > 1,
        "has no schedule for a hybrid model": shape and shape.one_part_layers,
        "excludes a graph of the whole step before core 0.18": whole_graph and core < (0, 18),
        "excludes hyper-connections": shape and shape.residual_streams > 1,
        "takes at most one MTP layer before core 0.21": mtp > 1 and core < (0, 21),
        "needs a pipeline beside MTP before core 0.21": mtp and layout.pp == 1 and core < (0, 21),
    }
    return (f"overlap of expert traffic {fault}" for fault, holds in faults.items() if holds)


def _memory_rules(problem: Problem, layout: Layout) -> Iterator[str]:
    if problem.job.training.precision == "fp8-delayed" and {"moe_act", "layernorm"} & set(layout.modules):
        yield "delayed scaling excludes recomputing moe_act or layernorm"
    if layout.offloaded_modules and "moe" in layout.modules:
        yield "what the moe module recomputes cannot be offloaded too"
    if layers := layout.offloaded_layers(problem.profile.layers):
        if layout.pp > 1 or layout.selective:
            yield "offloading whole layers needs pp 1 and no recompute"
        if layers >= problem.profile.layers:
            yield "at least one layer must stay on the device"


def _graph_rules(problem: Problem, layout: Layout) -> Iterator[str]:
    shape, scopes, modules = problem.profile.shape, graph_scopes(problem, layout), layout.modules
    is_full = problem.job.training.cuda_graphs == "full"
    if layout.offloaded_layers(problem.profile.layers) or (
        layout.offloaded_modules and (is_full or "moe" in scopes)
    ):
        yield "these CUDA graphs cannot hold that offload"
    if "moe" in modules and "moe_router" in scopes:
        yield "a CUDA graph of the router excludes recomputing the moe module"
    captured = {module for module in modules if is_full or module.removeprefix("core_") in scopes}
    drops = shape and (
        (shape.attention_dropout and "core_attn" in captured)
        or (shape.hidden_dropout and {"mlp", "moe"} & captured)
    )
    if drops:
        yield "a CUDA graph cannot recompute a module with dropout"
    if shape and shape.residual_streams > 1 and layout.offload != "none":
        yield "CUDA graphs beside hyper-connections exclude offload"


def _local_layer_rules(problem: Problem, layout: Layout) -> Iterator[str]:
    faults = {
        "overlap tp traffic": layout.overlaps_tp and layout.sp,
        "train in low precision": problem.job.training.precision not in (None, "bf16"),
        "offload activations": layout.offload.startswith("activations"),
        "recompute moe_act or layernorm": {"moe_act", "layernorm"} & set(layout.modules),
        "overlap expert traffic, or take a flex dispatcher": layout.ep_overlap
        or layout.dispatcher in FLEX_DISPATCHERS,
        "build on the meta device, and the whole tp shard does not fit before FSDP shards it": (
            layout.zero == 3 and _built_bytes(problem, layout) > problem.job.memory_limit_bytes
        ),
    }
    return (f"--transformer-impl local cannot {fault}" for fault, holds in faults.items() if holds)


def _built_bytes(problem: Problem, layout: Layout) -> float:
    """The weights of one rank before FSDP has sharded them."""
    weights = {
        point.block: point.cost.weight_bytes
        for point in problem.curves.blocks
        if point.cost and point.sharding in (layout.sharding, layout.sharding.dense)
    }
    return sum(block.count * weights.get(block.name, 0) for block in problem.profile.blocks)


def recompute_rule(core: Core, problem: Problem, layout: Layout) -> str | None:
    """Why whole layers cannot be recomputed."""
    shape = problem.profile.shape
    if shape and shape.one_part_layers and core < (0, 18):
        return _needs("recomputing a hybrid model's layers", (0, 18))
    if layout.ep_overlap:
        return "overlap of expert traffic excludes recomputing whole layers"
    if layout.offloaded_layers(problem.profile.layers):
        return "offloading whole layers excludes recompute"
    if graph_scopes(problem, layout):
        return "partial CUDA graphs exclude recomputing whole layers"
    return None
