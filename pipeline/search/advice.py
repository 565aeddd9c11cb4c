"""What a search says beside its ranking: what it assumed, what it left out, and what would help."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from pipeline.analytic.parameters import count_parameters
from pipeline.curves.blocks import text_lengths
from pipeline.curves.links import ASSUMED_LINK_NOTES
from pipeline.frameworks.registry import launchable
from pipeline.search import legality
from pipeline.search.cost import price_all
from pipeline.search.cost_model import CostModel
from pipeline.search.legality import TARGET
from pipeline.search.placement import leaves_its_node
from pipeline.search.pool import Found, Pool
from pipeline.search.sensitivity import sensitivities
from pipeline.search.split.solver import MOST_MIXED_LAYERS
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem, Space
from pipeline.spec.profile import WEIGHT_GRADIENT_SHARE
from pipeline.spec.result import Candidate, RejectedLayout
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.strategy import Layout
from pipeline.spec.units import GIB, MIB

_WORTH_SAYING = 0.001
_LEADERS = 10
_PER_STAGE_TRIED = 40
_USUAL_DEVICES_PER_NODE = 8
_MOST_RULES = 4
_GAPS = ("unmeasured", "profile_oom")


def counts_by_reason(rejections: Sequence[RejectedLayout]) -> str:
    counts = Counter(rejection.reason for rejection in rejections)
    return ", ".join(f"{reason} {count:,}" for reason, count in counts.most_common())


def nothing_legal(model: CostModel, rejections: Sequence[RejectedLayout]) -> InputError:
    job = model.problem.job
    lines = [f"No layout is possible ({job.devices} devices, global batch {job.global_batch}, {job.target})."]
    if not rejections:
        return InputError(
            f"{lines[0]} No pp gives the dp that was asked for: dp is devices / (tp x cp x pp)."
        )
    lines.append(f"Rejected: {counts_by_reason(rejections)}. For example:")
    # The layout with the fewest replicas asks the least of the batch, so it comes nearest to working.
    examples: dict[str, RejectedLayout] = {}
    priced = {rejection.layout.sharding for rejection in rejections if rejection.reason not in _GAPS}
    for rejection in sorted(rejections, key=lambda found: found.layout.dp * found.layout.micro_batch):
        # A missing point is not the cause where another micro-batch size got further.
        if rejection.reason not in _GAPS or rejection.layout.sharding not in priced:
            examples.setdefault(rejection.reason, rejection)
    # A target's rules have little in common: the first that fails need not be the one that a pin hits.
    by_rule = {re.sub(r"\d+", "", one.detail): one for one in rejections if one.reason in (TARGET, "script")}
    shown = {re.sub(r"\d+", "", example.detail) for example in examples.values()}
    examples |= {rule: one for rule, one in list(by_rule.items())[:_MOST_RULES] if rule not in shown}
    lines += [f"- {example.detail}" for example in examples.values()]
    if "unmeasured" in examples:
        lines.append(model.coverage())
    if legality.TARGET in examples:
        lines.append("Another --target may accept more.")
    return InputError("\n".join(lines))


def assumptions(model: CostModel, layouts: Sequence[Layout], chosen: Layout | None = None) -> list[str]:
    """What the figures of these layouts rest on, beyond the profile's samples."""
    problem = model.problem
    notes = [note for layout in layouts for note in model.evidence(layout).notes]
    if problem.profile.source == "estimated" and problem.profile.notes:
        # An estimate's own notes say this already, with the figures.
        notes = [note for note in notes if note not in ASSUMED_LINK_NOTES.values()]
    costs = [point.cost for point in problem.curves.blocks if point.cost]
    if all(cost.optimizer_us is None for cost in costs):
        notes.append("The profile did not time the optimizer step, so that is estimated from the parameters.")
    if model.has_experts and all(cost.expert_weight_bytes is None for cost in costs):
        notes.append(
            "The profile does not single out expert weights, so all of an MoE layer counts as experts."
        )
    notes += [*_on_host_memory(problem, chosen or layouts[0]), *_on_schedules(problem, layouts)]
    notes += [*_on_routing(model, layouts), *_on_lengths(model), *_on_placement(problem, layouts)]
    return list(dict.fromkeys(notes))


def impossible_mfu(problem: Problem, candidate: Candidate) -> list[str]:
    """MFU is against the 16-bit peak, which low-precision products can pass."""
    most = {None: 1, "nvfp4": 6}.get(problem.profile.precision, 2)
    if candidate.mfu is None or candidate.mfu <= most:
        return []
    return [
        f"Warning: an MFU of {candidate.mfu:.0%} is impossible. The profile is of a smaller model or a "
        "faster device than the one named, or its times are in another unit."
    ]


def _on_host_memory(problem: Problem, layout: Layout) -> Iterator[str]:
    runtime, shape = problem.runtime, problem.profile.shape
    if layout.offload not in ("optimizer", "parameters") or shape is None:
        return
    # The fp32 weights, gradients and moments of what learns, and the shards of the weights besides.
    trained = 1 if runtime.adapter_share is None else max(runtime.adapter_share, runtime.expert_adapter_share)
    weights = 4 * (1 - trained) if runtime.fsdp2 else 2
    each_bytes = 16 * trained + weights * (layout.offload == "parameters")
    copies = layout.dp // (layout.dp_shard or layout.dp) if layout.zero else layout.dp * layout.cp
    node_bytes = count_parameters(shape).total * each_bytes * copies / problem.job.nodes
    yield f"--offload {layout.offload} keeps about {node_bytes / GIB:,.0f} GiB in each node's host memory."


def _on_schedules(problem: Problem, layouts: Sequence[Layout]) -> Iterator[str]:
    if all(layout.schedule == ONE_F_ONE_B for layout in layouts):
        return
    target = problem.job.target
    if not launchable(target).defers_weight_gradients:
        yield f"{target} is taken to run each backward pass whole, without putting off weight gradients."
        return
    if all(point.cost.weight_gradient_us is None for point in problem.curves.blocks if point.cost):
        yield (
            "The profile does not time weight gradients apart, so they are taken as "
            f"{WEIGHT_GRADIENT_SHARE:.0%} of the backward pass."
        )
    yield "Any recompute is priced once, but torch may repeat it in both parts of a split backward pass."


def _on_placement(problem: Problem, layouts: Sequence[Layout]) -> Iterator[str]:
    job, profiled = problem.job, problem.profile.devices_per_node or _USUAL_DEVICES_PER_NODE
    widths = {width for layout in layouts for width in (layout.tp * layout.cp, layout.etp * layout.ep)}
    if moved := [
        w for w in sorted(widths) if leaves_its_node(w, profiled, job.devices, job.devices_per_node)
    ]:
        yield (
            f"Warning: a tp, cp or ep group of {moved[0]} spans nodes here. If it was profiled inside one, "
            "its traffic is priced too low."
        )


def _on_routing(model: CostModel, layouts: Sequence[Layout]) -> Iterator[str]:
    problem = model.problem
    if problem.job.imbalance == 1:
        if any(layout.ep > 1 for layout in layouts):
            yield "Routing is taken as even. --imbalance gives the busiest rank's tokens over the mean."
    elif all(layout.ep == 1 for layout in layouts):
        yield "--imbalance changes nothing at ep 1, where every rank keeps its own tokens."
    else:
        imbalance = problem.job.imbalance
        yield f"The busiest expert rank is taken to get {imbalance:g} times the mean of the tokens."
        if any(1 < layout.ep < imbalance for layout in layouts):
            yield "Warning: --imbalance counts as ep where it is above it. For 30% more, write 1.3."
        if all(point.cost.expert_us is None for point in problem.curves.blocks if point.cost):
            yield "The profile does not time the experts apart, so --imbalance scales whole MoE layers."


def _on_lengths(model: CostModel) -> Iterator[str]:
    problem = model.problem
    seq_len, lengths = problem.job.seq_len, text_lengths(problem.profile.blocks, problem.curves.blocks)
    if len(lengths) == 1 and seq_len not in lengths:
        yield (
            f"The profile has sequence length {lengths[0]} only, so attention's growth is a guess. "
            f"Measure --seq-len {seq_len} before relying on this."
        )
    if own := [f"{name} at {at}" for name, at in sorted(model.curves.own_lengths.items()) if at != seq_len]:
        yield f"Vision blocks do not follow the text's length: they are read as sampled, {', '.join(own)}."


def on_the_best(
    model: CostModel, space: Space, pool: Pool, best: Sequence[Found], candidates: Sequence[Candidate]
) -> list[str]:
    chosen = next(each for each in candidates if each.recommended)
    leaders = [candidate.strategy.layout for candidate in candidates[:_LEADERS]]
    notes = assumptions(model, leaders, chosen.strategy.layout)
    first, problem = candidates[0], model.problem
    notes = [
        *impossible_mfu(problem, first),
        *notes,
        *sensitivities(problem, chosen),
    ]
    if space.recompute == "auto" and launchable(problem.job.target).has_per_stage_launcher:
        notes.append(_per_stage_gain(problem, pool, best, first))
    plain = next((c for c in candidates if c.strategy.layout.zero < 2), None)
    if problem.profile.source != "estimated" and first.strategy.layout.overlap:
        notes.append("What overlap hides is estimated, not measured. --no-overlap searches without it.")
    if model.has_experts and launchable(problem.job.target).fused_kernels:
        notes += _seldom_checked(space, chosen.strategy.layout)
    zero = chosen.strategy.layout.zero
    if (
        min(zero, first.strategy.layout.zero) > 1
        and not space.zero
        and launchable(problem.job.target).zero < 2
    ):
        notes.append(_without_fsdp(zero, first, plain))
    if space.overlap is False and not any(legality.zero_rejections(problem.job.target, 1, 0, True)):
        notes += _overlap_gain(model, [first, plain] if plain and plain is not first else [first])
    return notes


def _seldom_checked(space: Space, layout: Layout) -> Iterator[str]:
    """With these, the search claims the most over published recipes (docs/search.md)."""
    chosen = {
        ("expert overlap", "--no-ep-overlap"): layout.ep_overlap and not space.ep_overlap,
        ("offload", "--offload none"): layout.offload != "none" and not space.offload,
        ("FSDP", "--zero 1"): layout.zero > 1 and not space.zero,
    }
    if used := [pair for pair, is_used in chosen.items() if is_used]:
        names, options = zip(*used, strict=True)
        yield (
            f"Few public MoE runs check {' or '.join(names)}. Before a long run, time a few steps of this "
            f"plan and of the one from {' '.join(options)}."
        )


def _without_fsdp(zero: int, first: Candidate, plain: Candidate | None) -> str:
    """Moving to FSDP is more than a change of flags, so the user should know what it buys."""
    needs = (
        f"ZeRO {zero} needs Megatron FSDP, which has its own checkpoint format and "
        "always overlaps its traffic."
    )
    if plain is None:
        return f"{needs} --zero 0,1 searches without it."
    slower = plain.step_time_s / max(first.step_time_s, 1e-12) - 1
    which = f"rank {plain.rank}, {plain.strategy.describe()}"
    return f"{needs} The best plan without it is {which}: {slower:.1%} slower."


def _overlap_gain(model: CostModel, leaders: Sequence[Candidate]) -> Iterator[str]:
    """FSDP overlaps anyway, so a plan that lost to it may win once it does too."""

    def overlapped_s(candidate: Candidate) -> float:
        layout = candidate.strategy.layout._replace(overlap=True)
        strategy = replace(candidate.strategy, layout=layout)
        return price_all(model, model.costs([layout]), [strategy])[0].step_time_s

    step_s, rank = min((overlapped_s(candidate), candidate.rank) for candidate in leaders)
    gain = 1 - step_s / leaders[0].step_time_s if leaders[0].step_time_s else 0
    if gain > _WORTH_SAYING:
        which = "the best plan" if rank == 1 else f"the step, with the plan of rank {rank}"
        yield f"--overlap would hide traffic behind compute and take {gain:.1%} off {which}."


def _per_stage_gain(problem: Problem, pool: Pool, best: Sequence[Found], first: Candidate) -> str:
    """Only layouts that memory holds back can gain, and those rank well already."""
    overhead_s, limit_bytes = problem.runtime.step_overhead_s, problem.job.memory_limit_bytes
    tried = [found.position for found in best if any(found.counts) or found.peak_bytes > 0.8 * limit_bytes]
    cutoff_s = (first.step_time_s - overhead_s) * (1 - _WORTH_SAYING)
    positions = np.array(tried[:_PER_STAGE_TRIED], dtype=np.int64)
    freed = pool.solve(
        positions[pool.unlimited_s[positions] < cutoff_s], limit_bytes, cutoff_s, per_stage=True
    )
    if not freed:
        return "--recompute per-stage would gain nothing for the leading layouts."
    step_s = min(freed).step_s + overhead_s
    gain = 1 - step_s / first.step_time_s
    if gain < problem.runtime.tie_error:
        return f"--recompute per-stage would gain about {gain:.1%}, to {step_s:.4g} s. That is a tie."
    return f"--recompute per-stage would take at least {gain:.1%} off the step, to {step_s:.4g} s."


def nothing_fits(model: CostModel, nearest: Candidate) -> list[str]:
    limit_bytes, needed_bytes = model.problem.job.memory_limit_bytes, nearest.peak_memory_bytes
    notes = [
        f"Nothing fits in {limit_bytes / GIB:.1f} GiB. The nearest miss is {nearest.strategy.describe()}: it "
        f"needs {needed_bytes / GIB:.1f} GiB, {(needed_bytes - limit_bytes) / GIB:.2f} GiB too much."
    ]
    device_bytes = model.problem.profile.device_memory_bytes
    if device_bytes and needed_bytes <= model.problem.runtime.allocatable_bytes(device_bytes):
        notes.append(
            f"--memory-limit {ceil(needed_bytes / MIB)}MiB would fit it, and the device has that much."
        )
    return notes


def left_out(model: CostModel, space: Space, rejections: Sequence[RejectedLayout]) -> list[str]:
    """The axes that the profile or the target closes, and how to open them."""
    problem, notes = model.problem, []
    job, points = problem.job, [point for point in problem.curves.blocks if point.cost]
    if problem.profile.source != "estimated" and points:
        most_tp, most_ep = (max(getattr(point.sharding, axis) for point in points) for axis in ("tp", "ep"))
        lacks = {
            f"tp above {most_tp} (--tp {2 * most_tp})": 2 * most_tp <= job.devices_per_node and not space.tp,
            "cp (--cp 2)": all(point.sharding.cp == 1 for point in points)
            and job.devices > 1
            and not space.cp,
            f"ep above {most_ep} (--ep {2 * most_ep})": model.has_experts
            and 2 * most_ep <= job.devices
            and not space.ep,
            "selective recompute (selective_us and selective_bytes)": space.recompute in ("auto", "per-stage")
            and all(point.cost and point.cost.selective_us is None for point in points),
        }
        if missing := [what for what, lacking in lacks.items() if lacking]:
            notes.append(f"Left out, until `stagewise profile` measures them: {', '.join(missing)}.")
    shardings = model.layer_shardings() if model.has_experts else []
    if without_sp := {s.tp for s in shardings if s.tp > 1} - {s.tp for s in shardings if s.sp}:
        notes.append(
            f"Left out: tp {','.join(map(str, sorted(without_sp)))}, since experts with tp need sequence "
            "parallelism, and the profile's samples have sp 0."
        )
    pinned = {axis: getattr(space, axis) for axis in ("tp", "cp", "ep", "micro_batch")}
    for rejection in rejections:
        asked = any(getattr(rejection.layout, axis) in values for axis, values in pinned.items())
        if asked and rejection.reason == "unmeasured":
            notes.append(f"Left out: {rejection.detail}.")
            break
    if model.chain.layers > MOST_MIXED_LAYERS and (
        model.chain.layer_kinds > 1 or space.recompute == "per-stage"
    ):
        notes.append(
            f"Above {MOST_MIXED_LAYERS} layers, these splits are near the best, not proven to be it."
        )
    if not legality.can_interleave(job.target) and launchable(job.target).has_per_stage_launcher:
        notes.append(
            f"Interleaving, cp, overlap and ZeRO 2 and 3 are not known to work on {job.target}; see --target."
        )
    return notes
