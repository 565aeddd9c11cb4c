"""What each version of Megatron core refuses, beyond sizes that do not divide.

The rules come from `validate_args` and the checks of `TransformerConfig` and `OptimizerConfig` in core 0.14
to 0.21, and from Transformer Engine 2.12. tests/launch/test_real_parser.py holds them to 0.17 and 0.21.
"""

from collections.abc import Iterator

from pipeline.frameworks.megatron_family import cp_by_heads, mtp_layers
from pipeline.spec.model import Model
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.strategy import Layout

Core = tuple[int, int]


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
    shape = problem.profile.shape
    if shape and shape.one_part_layers and layout.vpp > 1 and core < (0, 17):
        yield _needs("interleaving a hybrid model", (0, 17))
    if problem.job.training.transformer_engine is False:
        yield from _local_layer_rules(problem, layout)


def _local_layer_rules(problem: Problem, layout: Layout) -> Iterator[str]:
    if layout.overlap and layout.sp:
        yield "--transformer-impl local cannot overlap tp traffic"
    if layout.zero == 3 and _built_bytes(problem, layout) > problem.job.memory_limit_bytes:
        yield "--transformer-impl local builds a whole tp shard before FSDP shards it, which does not fit"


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
    return None
