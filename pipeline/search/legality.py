"""The rules that a plan must keep under any framework, joined with those of its target.

Sources: A is Megatron-LM's training/arguments.py, T its core/transformer/transformer_config.py, P its
core/parallel_state.py and S its core/pipeline_parallel/schedules.py, all at commit d98e8a64dd.
"""

from collections.abc import Iterable, Iterator

from pipeline.frameworks.base import SplitRule
from pipeline.frameworks.registry import launchable
from pipeline.search.schedules.registry import schedule_of
from pipeline.spec.mixer_rules import mixer_fault
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.result import Rejection
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.target import Target

TARGET = "target"
"""The reason for all that another target or version would accept."""


def _of_target(details: Iterable[str]) -> Iterator[Rejection]:
    return (Rejection(TARGET, detail) for detail in details)


def can_interleave(target: Target) -> bool:
    return launchable(target).can_interleave


def sharding_rejections(problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[Rejection]:
    """The rules that need only tp, sp, cp, ep and etp."""
    job, tp, sp, cp, ep = problem.job, sharding.tp, sharding.sp, sharding.cp, sharding.ep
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
    yield from _of_target(launchable(job.target).sharding_rejections(problem, sharding, has_experts))


def _shape_rejections(problem: Problem, sharding: Sharding) -> Iterator[Rejection]:
    shape, tp = problem.profile.shape, sharding.tp
    if shape is None:
        return
    if shape.heads % tp:  # T:1447
        yield Rejection("heads", f"tp {tp} does not divide the {shape.heads} attention heads")
    elif shape.kv_heads % tp and tp % shape.kv_heads:  # T:1465
        yield Rejection("heads", f"neither of tp {tp} and the {shape.kv_heads} KV groups divides the other")
    if fault := mixer_fault(shape, tp, sharding.cp):
        yield Rejection("heads", fault)
    if shape.experts and shape.experts.count % sharding.ep:  # A:1656
        yield Rejection("experts", f"ep {sharding.ep} does not divide the {shape.experts.count} experts")
    if shape.experts and shape.mlp_bias and sharding.etp > 1:  # T:2613
        yield Rejection("experts", f"experts with a bias need etp 1, not {sharding.etp}")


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
    if job.global_batch % (unit := layout.micro_batch * layout.dp):  # core/num_microbatches_calculator.py:381
        what = f"micro-batch {layout.micro_batch} x dp {layout.dp}"
        yield Rejection(
            "batch", f"{what} does not divide the global batch {_nearest(job.global_batch, unit)}"
        )
    yield from _of_target(launchable(job.target).grid_rejections(problem, layout))


def schedules(target: Target) -> tuple[str, ...]:
    """The values of `Layout.schedule` that it runs."""
    return (ONE_F_ONE_B, *launchable(target).schedules)


def schedule_rejections(problem: Problem, layout: Layout) -> Iterator[Rejection]:
    """The rules on the schedule and vpp."""
    target = problem.job.target
    if layout.schedule == ONE_F_ONE_B:
        yield from _interleaving_rejections(problem, layout)
        return
    yield from schedule_of(layout).rejections(problem.job.micro_batches(layout))
    if layout.schedule in schedules(target):
        yield from _of_target(launchable(target).schedule_rejections(problem, layout))
    else:
        yield Rejection(TARGET, f"{target} has no {layout.schedule} schedule")


def _interleaving_rejections(problem: Problem, layout: Layout) -> Iterator[Rejection]:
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


def option_rejections(problem: Problem, layout: Layout, has_experts: bool) -> Iterator[Rejection]:
    """The rules on the dispatcher, expert overlap, recompute by module and offload."""
    shape, modules = problem.profile.shape, layout.modules
    if layout.dp_shard and (layout.dp % layout.dp_shard or layout.zero < 2):
        yield Rejection(
            "devices", f"dp-shard {layout.dp_shard} needs ZeRO 2 or 3, and must divide dp {layout.dp}"
        )
    if layout.dp_shard and not launchable(problem.job.target).has_dp_shard:
        yield Rejection(TARGET, f"no plan with --dp-shard is exported for {problem.job.target}")
    if layout.offload == "parameters" and not problem.runtime.offloads_gradients:
        yield Rejection("offload", "only torchtitan and DeepSpeed offload parameters")
    if layout.dispatcher and not has_experts:
        yield Rejection("experts", f"the dispatcher {layout.dispatcher} needs a model with experts")
    if (
        layout.dispatcher in ("deepep", "hybridep") and layout.ep * layout.etp == 1
    ):  # token_dispatcher.py:1346
        yield Rejection("experts", f"the dispatcher {layout.dispatcher} needs ep or etp above 1")
    if layout.ep_overlap and layout.ep == 1:  # T:3004
        yield Rejection("experts", "ep overlap needs ep above 1")
    if not has_experts and (idle := sorted({"moe", "moe_act", "shared_experts"}.intersection(modules))):
        yield Rejection("recompute", f"recompute of {idle[0]} needs a model with experts")
    if "mla_up_proj" in modules and shape and not shape.mla:  # T:1959
        yield Rejection("recompute", "recompute of mla_up_proj needs latent attention")
    if layout.offloaded_modules and not has_experts:  # T:1887
        yield Rejection("offload", "a model without experts can offload activations only at pp 1")


def layout_rejections(problem: Problem, layout: Layout) -> Iterator[Rejection]:
    """The rules that need the whole layout, for a search that has still to choose its split."""
    yield from _layout_rules(problem, layout)
    if detail := launchable(problem.job.target).unsearchable(problem, layout):
        yield Rejection(TARGET, detail)


def _layout_rules(problem: Problem, layout: Layout) -> Iterator[Rejection]:
    for axis, allowed, cause in problem.job.training.limits or ():
        if axis == "batch_unit":
            unit = layout.micro_batch * layout.dp * (layout.pp if layout.vpp > 1 else 1)
            if unit not in allowed:
                yield Rejection("script", f"{cause} has a batch that is no multiple of {unit} sequences")
        elif axis == "zero" and layout.dp * layout.cp == 1 and layout.zero < 2:
            continue  # With nothing to shard over, the export may switch the distributed optimizer on.
        elif axis == "tp_overlap":
            if layout.overlaps_tp and layout.sp:
                yield Rejection("script", f"{cause} rules out overlapping tp traffic")
        elif axis != "recompute" and (value := getattr(layout, axis)) not in (None, *allowed):
            yield Rejection("script", f"{cause} rules out {axis} {value}")
    yield from _of_target(launchable(problem.job.target).layout_rejections(problem, layout))


def recompute_rejection(problem: Problem, layout: Layout) -> Rejection | None:
    """Why whole layers cannot be recomputed under this layout."""
    if layout.selective:  # T:1903
        return Rejection("recompute", "selective recompute excludes recomputing whole layers")
    for limit in problem.job.training.limits or ():
        if limit.axis == "recompute":
            return Rejection("script", f"{limit.cause} rules out recomputing whole layers")
    detail = launchable(problem.job.target).recompute_rejection(problem, layout)
    return Rejection(TARGET, detail) if detail else None


def zero_rejections(target: Target, pp: int, zero: int, overlap: bool) -> Iterator[Rejection]:
    return _of_target(launchable(target).zero_rejections(pp, zero, overlap))


def _nearest(batch: int, unit: int) -> str:
    nearest = max(1, (batch + unit // 2) // unit) * unit
    return f"{batch} (the nearest global batch that works is {nearest})"


def split_rule(problem: Problem, pp: int, vpp: int) -> SplitRule:
    return launchable(problem.job.target).split_rule(problem, pp, vpp)


def rejections(problem: Problem, strategy: Strategy, has_experts: bool) -> list[Rejection]:
    layout, target = strategy.layout, problem.job.target
    found = [
        *sharding_rejections(problem, layout.sharding, has_experts),
        *grid_rejections(problem, layout, has_experts),
        *schedule_rejections(problem, layout),
        *option_rejections(problem, layout, has_experts),
        *zero_rejections(target, layout.pp, layout.zero, layout.overlap),
        *_layout_rules(problem, layout),
    ]
    if any(strategy.recompute_counts) and (rejection := recompute_rejection(problem, layout)):
        found.append(rejection)
    whole = strategy.recompute in ("none", "selective", "full")
    if not whole and split_rule(problem, layout.pp, layout.vpp).recomputes_all_or_none:
        if not launchable(target).can_recompute(strategy):
            found.append(
                Rejection(TARGET, f"{target} cannot recompute that number of layers, only all or none")
            )
    elif strategy.shared_recompute_count is None and not launchable(target).has_per_stage_launcher:
        found.append(Rejection(TARGET, f"{target} has one recompute count for all stages"))
    if not launchable(target).can_split(problem, strategy):
        split = ",".join(map(str, strategy.layers_per_chunk))
        found.append(Rejection(TARGET, f"{target} has no flags for the split {split}"))
    return found


def check_strategy(problem: Problem, strategy: Strategy) -> list[str]:
    """Why the problem's target would refuse the strategy; empty if it launches."""
    has_experts = any(block.role == "moe_layer" for block in problem.profile.blocks) or any(
        point.cost and point.cost.expert_weight_bytes for point in problem.curves.blocks
    )
    return [rejection.detail for rejection in rejections(problem, strategy, has_experts)]
