"""What each target can launch. Every rule names its source.

Sources: A is Megatron-LM's training/arguments.py, T its core/transformer/transformer_config.py, P its
core/parallel_state.py and S its core/pipeline_parallel/schedules.py, all at commit d98e8a64dd; LLM is
MindSpeed-LLM's features_manager at c77308a1.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pipeline.spec.problem import Problem
from pipeline.spec.profile import LAYER_ROLES, ProfileInfo, Sharding
from pipeline.spec.result import Rejection
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.target import Target

SplitStyle = Literal["even", "layout", "first_last", "layer_list", "noop"]


TARGET = "target"
"""The reason for all that another target or version would accept."""


class SplitRule(NamedTuple):
    """The splits that a target can be told."""

    form: Literal["any", "first_last", "even"]
    least_first: int = 1
    least_last: int = 1

    def least_layers(self, chunks: int) -> list[int]:
        """Per chunk. The search leaves no chunk empty but the two that hold the embedding and the head."""
        return [1] if chunks == 1 else [self.least_first, *[1] * (chunks - 2), self.least_last]


def _plain_flags_only(target: Target) -> bool:
    """Before MindSpeed-LLM 2.3.0, only the flags that Tinker's own scripts use are known to work."""
    return target.framework == "mindspeed" and target.core < (0, 12)


def can_interleave(target: Target) -> bool:
    return not _plain_flags_only(target)


def sharding_rejections(problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[Rejection]:
    """The rules that need only tp, sp, cp, ep and etp."""
    job, (tp, sp, cp, ep, etp) = problem.job, sharding
    if job.devices % (tp * cp):  # A:424
        yield Rejection("devices", f"tp {tp} x cp {cp} does not divide {job.devices} devices")
    if sp and tp == 1:  # core/model_parallel_config.py:504
        yield Rejection("sequence", "sequence parallelism needs tp above 1")
    if cp > 1 and job.seq_len % (2 * cp):  # A:1336
        yield Rejection("sequence", f"2 x cp {cp} does not divide the sequence length {job.seq_len}")
    if sp and job.seq_len % (tp * cp):  # core/tensor_parallel/mappings.py:74
        yield Rejection("sequence", f"with sp, tp {tp} must divide the {job.seq_len // cp} tokens of a rank")
    if ep > 1 and not has_experts:  # A:1656
        yield Rejection("experts", f"ep {ep} needs a model with experts")
    if has_experts and tp > 1 and not sp:  # core/transformer/moe/moe_layer.py:636
        yield Rejection("experts", f"experts with tp {tp} need sequence parallelism (--sp)")
    yield from _shape_rejections(problem, sharding)
    if has_experts and etp != tp and job.target.core < (0, 10):  # the flag first ships in core 0.10
        yield Rejection(TARGET, f"{job.target} has no expert tp of its own")
    if cp > 1 and (_plain_flags_only(job.target) or job.target.core < (0, 5)):
        yield Rejection(TARGET, f"context parallelism is not known to work on {job.target}")


def _shape_rejections(problem: Problem, sharding: Sharding) -> Iterator[Rejection]:
    shape, job, tp = problem.profile.shape, problem.job, sharding.tp
    if shape is None:
        return
    if shape.heads % tp:  # T:1447
        yield Rejection("heads", f"tp {tp} does not divide the {shape.heads} attention heads")
    elif shape.kv_heads % tp and tp % shape.kv_heads:  # T:1465
        yield Rejection("heads", f"neither of tp {tp} and the {shape.kv_heads} KV groups divides the other")
    elif shape.kv_heads % tp and job.target.core < (0, 16):  # T:1465, relaxed in core 0.16.0
        yield Rejection(TARGET, f"tp {tp} above {shape.kv_heads} KV groups needs core 0.16, not {job.target}")
    if shape.experts and shape.experts.count % sharding.ep:  # A:1656
        yield Rejection("experts", f"ep {sharding.ep} does not divide the {shape.experts.count} experts")
    if shape.experts and shape.mlp_bias and sharding.etp > 1:  # T:2613
        yield Rejection("experts", f"experts with a bias need etp 1, not {sharding.etp}")
    narrow = shape.position == "alibi" or (shape.window is not None and shape.window.size < job.seq_len)
    if sharding.cp > 1 and narrow and job.target.framework == "mindspeed":  # LLM context_parallel
        yield Rejection(TARGET, f"{job.target} refuses cp with ALiBi or a sliding window")


def grid_rejections(problem: Problem, layout: Layout, has_experts: bool) -> Iterator[Rejection]:
    """The rules on pp, dp and the micro-batch."""
    job, pp = problem.job, layout.pp
    if layout.devices != job.devices:  # A:424; ep is not a factor
        yield Rejection(
            "devices", f"tp {layout.tp} x cp {layout.cp} x pp {pp} does not divide {job.devices} devices"
        )
        return
    if has_experts and job.devices % (layout.etp * layout.ep * pp):  # P:882
        yield Rejection(
            "devices", f"etp {layout.etp} x ep {layout.ep} x pp {pp} does not divide {job.devices} devices"
        )
    elif layout.dp % layout.ep and job.target.core < (0, 10):  # experts got their own grid in core 0.10
        yield Rejection(TARGET, f"on {job.target}, ep {layout.ep} must divide dp {layout.dp}")
    if job.global_batch % (unit := layout.micro_batch * layout.dp):  # core/num_microbatches_calculator.py:381
        what = f"micro-batch {layout.micro_batch} x dp {layout.dp}"
        yield Rejection(
            "batch", f"{what} does not divide the global batch {_nearest(job.global_batch, unit)}"
        )
    dense = leading_dense_layers(problem.profile)
    if job.target.framework == "mindspeed" and pp > 1 and dense:  # LLM transformer/transformer_block.py:19
        layers = problem.profile.layers
        per_stage = layers // pp if _plain_flags_only(job.target) else -(-layers // pp)
        if dense >= per_stage:
            yield Rejection(TARGET, f"{job.target} needs more layers per stage than the {dense} dense ones")


def interleaving_rejections(problem: Problem, layout: Layout) -> Iterator[Rejection]:
    job, pp = problem.job, layout.pp
    if layout.vpp == 1:
        return
    if pp == 1:  # A:1002. At pp 2 it also needs p2p overlap, which is on unless a script turns it off.
        yield Rejection("interleaving", f"vpp {layout.vpp} needs pp above 1")
    if job.global_batch % (unit := layout.micro_batch * layout.dp * pp):  # S:1168
        count = job.micro_batches(layout)
        what = f"interleaving needs a multiple of pp {pp} micro-batches, not the {count} of global batch"
        yield Rejection("interleaving", f"{what} {_nearest(job.global_batch, unit)}")
    if not can_interleave(job.target):
        yield Rejection(TARGET, f"interleaving is not known to work on {job.target}")


def zero_rejections(target: Target, pp: int, zero: int, overlap: bool) -> Iterator[Rejection]:
    if zero > 1 and (target.framework != "megatron" or target.core < (0, 14)):  # --use-megatron-fsdp
        yield Rejection(TARGET, f"ZeRO {zero} needs Megatron FSDP (core 0.14 or later), not {target}")
    if zero > 1 and pp > 1:  # A:1032 for torch's FSDP2; Megatron FSDP is not known to work in a pipeline
        yield Rejection(TARGET, f"ZeRO {zero} needs pp 1")
    if overlap and _plain_flags_only(target):
        yield Rejection(TARGET, f"overlap is not known to work on {target}")


def _nearest(batch: int, unit: int) -> str:
    nearest = max(1, (batch + unit // 2) // unit) * unit
    return f"{batch} (the nearest global batch that works is {nearest})"


def leading_dense_layers(profile: ProfileInfo) -> int:
    """What MindSpeed calls first-k-dense-replace; 0 for a model without experts."""
    dense = 0
    for block in profile.blocks:
        if block.role == "moe_layer":
            return dense
        dense += block.count * (block.role in LAYER_ROLES)
    return 0


def split_rule(problem: Problem, pp: int, vpp: int) -> SplitRule:
    target, dense = problem.job.target, leading_dense_layers(problem.profile)
    if target.framework == "mindspeed":
        padded = vpp > 1 or dense >= problem.profile.layers // pp
        # No-op layers take layer numbers, so none may come before the last dense layer.
        return SplitRule("any", max(1, dense) if padded else 1)
    if target.core >= (0, 13):  # --pipeline-model-parallel-layout
        return SplitRule("any", 0, 0)
    return SplitRule("first_last" if _has_first_last(target, vpp) else "even")


def _has_first_last(target: Target, vpp: int) -> bool:
    return target.core >= ((0, 12) if vpp > 1 else (0, 10))


def split_style(target: Target, strategy: Strategy, leading_dense_layers: int = 0) -> SplitStyle | None:
    """The flags that tell the target this split; None if it has none that can."""
    split, (pp, vpp) = strategy.layers_per_chunk, (strategy.layout.pp, strategy.layout.vpp)
    if target.framework == "mindspeed":
        return _mindspeed_style(target, strategy, leading_dense_layers)
    if len(set(split)) == 1:
        return "even"
    if target.core >= (0, 13):
        return "layout"
    # T:2304: a rank's chunks are equal, and so are the ranks between the first and the last.
    regular = split == split[:pp] * vpp and len(set(split[1 : pp - 1])) <= 1 and min(split) > 0
    return "first_last" if regular and _has_first_last(target, vpp) else None


def _mindspeed_style(target: Target, strategy: Strategy, dense: int) -> SplitStyle | None:
    split, (pp, vpp) = strategy.layers_per_chunk, (strategy.layout.pp, strategy.layout.vpp)
    dense_fit = pp == 1 or not dense or dense < sum(split) // pp
    if dense_fit and len(set(split)) == 1:
        return "even"
    if dense_fit and vpp == 1 and min(split) > 0:  # LLM pipeline_parallel/num_layer_list.py
        return "layer_list"
    can_pad = not _plain_flags_only(target) and split[0] >= dense and dense < max(split) * vpp
    return "noop" if can_pad else None


def rejections(problem: Problem, strategy: Strategy, has_experts: bool) -> list[Rejection]:
    layout, target = strategy.layout, problem.job.target
    found = [
        *sharding_rejections(problem, layout.sharding, has_experts),
        *grid_rejections(problem, layout, has_experts),
        *interleaving_rejections(problem, layout),
        *zero_rejections(target, layout.pp, layout.zero, layout.overlap),
    ]
    if layout.selective and any(strategy.recompute_counts):  # T:1903
        found.append(Rejection("recompute", "selective recompute excludes recomputing whole layers"))
    if split_style(target, strategy, leading_dense_layers(problem.profile)) is None:
        split = ",".join(map(str, strategy.layers_per_chunk))
        found.append(Rejection(TARGET, f"{target} has no flags for the split {split}"))
    return found


def check_strategy(problem: Problem, strategy: Strategy) -> list[str]:
    """Why the problem's target would refuse the strategy; empty if it launches."""
    has_experts = any(block.role == "moe_layer" for block in problem.profile.blocks) or any(
        point.cost and point.cost.expert_weight_bytes for point in problem.curves.blocks
    )
    return [rejection.detail for rejection in rejections(problem, strategy, has_experts)]
