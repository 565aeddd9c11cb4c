"""`build_strategy`: from a plan as options, a script or a measured run state it, to a whole strategy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import launchable
from pipeline.search import legality
from pipeline.search.chain import level_split
from pipeline.search.cost import with_least_recompute
from pipeline.search.cost_model import CostModel
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.option import option_name
from pipeline.spec.profile import Sharding
from pipeline.spec.recipe import Assumed
from pipeline.spec.result import Rejection
from pipeline.spec.schedule import INTERLEAVED, ONE_F_ONE_B, family_of, usual_vpp
from pipeline.spec.strategy import Layout, Recompute, Strategy


@dataclass(frozen=True)
class StatedPlan:
    """A strategy, as far as it is stated."""

    axes: Mapping[str, Any]
    """The fields of Layout that are stated, by name."""
    layers_per_stage: tuple[int, ...] = ()
    """One entry for each chunk in model order."""
    recompute: Recompute | None = None
    spell: Callable[[str], str] = option_name
    """Names a field in a message: as an option, or with `str` as a column."""


def build_strategy(
    model: CostModel,
    stated: StatedPlan,
    framework: type[Framework] = Framework,
    base: Strategy | None = None,
    assumed: Assumed | None = None,
) -> Strategy:
    """What is stated, over `base` (a script's plan), over the defaults. `assumed` gains a guessed split."""
    assumed, layers = Assumed() if assumed is None else assumed, model.chain.layers
    layout = _layout(model, stated, base.layout if base else None, framework)
    if (
        layout.ep > 1
        and layout.dispatcher is None
        and not base
        and model.problem.profile.source == "estimated"
    ):
        layout = layout._replace(dispatcher=_usual_dispatcher(model, layout, framework))
        assumed["dispatcher"] = str(layout.dispatcher)
    split = stated.layers_per_stage
    if not split and base and (sum(kept := base.layers_per_chunk), len(kept)) == (layers, layout.chunks):
        split = kept
    if split:
        split = _stated_split(split, layout, layers, stated.spell)
    else:
        split = _default_split(layout, layers, framework, model.problem.profile.shape, assumed)
    strategy = Strategy(layout, split, ())
    return replace(strategy, recompute_counts=_recompute_counts(stated, strategy, base))


def _usual_dispatcher(model: CostModel, layout: Layout, framework: type[Framework]) -> str:
    """Published Megatron recipes leave the all-to-all once experts span hosts."""
    job, width = model.problem.job, layout.ep * layout.etp
    name = "alltoall" if width <= job.devices_per_node else "hybridep" if width <= job.domain else "deepep"
    chosen = layout._replace(dispatcher=name)
    if not framework.fused_kernels or any(model.lacks(chosen)):
        return "alltoall"
    return name


def with_stated_mode(model: CostModel, strategy: Strategy, recompute: Recompute | None) -> Strategy:
    """`auto` and `per-stage` ask for the least recompute that fits."""
    if recompute in ("auto", "per-stage"):
        strategy = with_least_recompute(model.problem, strategy)
    if recompute == "auto":
        strategy = replace(strategy, recompute_counts=(max(strategy.recompute_counts),) * strategy.layout.pp)
    return strategy


def checked(model: CostModel, strategy: Strategy, strict: bool) -> tuple[str, ...]:
    """Raises for a strategy that cannot be priced; returns what only the target holds against it."""
    rejections = legality.rejections(model.problem, strategy, model.has_experts)
    for rejection in rejections:
        if strict or rejection.reason != legality.TARGET:
            raise InputError(
                f"This strategy cannot run: {rejection.detail}.{_etp_hint(model, strategy.layout)}"
            )
    if strategy.layout.selective and not model.point_of(strategy.layout).has_selective:
        raise InputError(
            "The profile has no selective_us and selective_bytes for its layers, so selective recompute "
            "cannot be priced. Measure them with stagewise profile."
        )
    for lack in model.lacks(strategy.layout):
        raise InputError(f"Cannot price {strategy.layout.describe()}: {lack.detail}.")
    return tuple(rejection.detail for rejection in rejections)


def _etp_hint(model: CostModel, layout: Layout) -> str:
    devices, experts = model.problem.job.devices, layout.ep * layout.pp
    helps = model.has_experts and devices % (layout.etp * experts) and not devices % experts
    return " As in Megatron, etp is tp unless given: --etp 1 would divide them." if helps else ""


def _layout(model: CostModel, stated: StatedPlan, base: Layout | None, framework: type[Framework]) -> Layout:
    given, split, old = (
        stated.axes,
        stated.layers_per_stage,
        base or Layout(zero=framework.zero, overlap=framework.overlap),
    )
    least = old.micro_batch if base else min(model.layer_micro_batches(), default=1)
    micro_batch = given.get("micro_batch", least)
    sharding = _sharding(model, given, base, micro_batch, framework)
    stages = given.get("pp", old.pp)
    keeps_chunks = stages > 1 and len(split) in (0, stages * old.vpp)
    vpp = given.get("vpp", old.vpp if keeps_chunks else 1)
    schedule = given.get("schedule", old.schedule if stages > 1 and vpp == old.vpp else ONE_F_ONE_B)
    if "schedule" in given and "vpp" not in given and not (vpp > 1 and schedule in (INTERLEAVED, "zb-1p")):
        vpp = usual_vpp(schedule)
    if schedule == INTERLEAVED and vpp == 1:
        raise InputError(f"{stated.spell('schedule')} {INTERLEAVED} needs {stated.spell('vpp')} above 1.")
    pp = given.get("pp", max(len(split) // vpp, 1) if split else old.pp)
    devices = model.problem.job.devices
    dp = max(devices // (sharding.tp * sharding.cp * pp), 1)
    if given.get("dp", dp) != dp:
        raise InputError(
            f"{stated.spell('dp')} {given['dp']} does not add up: "
            f"{devices} devices over tp x cp x pp give dp {dp}."
        )
    selective = old.selective if stated.recompute is None else stated.recompute == "selective"
    # Any other axis is as stated, else as in the script, else off.
    layout = old._replace(**given)._replace(**sharding._asdict())
    layout = layout._replace(recompute_modules=layout.recompute_modules if selective else "")
    if base and "overlap" in given and "tp_overlap" not in given:
        layout = layout._replace(tp_overlap=None)
    if (
        layout.tp > 1
        and layout.tp_overlap is None
        and not launchable(model.problem.job.target).can_overlap_tp(model.problem)
    ):
        layout = layout._replace(tp_overlap=False)
    if base and sharding.ep == 1 and "ep_overlap" not in given:
        layout = layout._replace(ep_overlap=False)
    layout = layout._replace(schedule=family_of(schedule))
    layout = layout._replace(dp_shard=None if layout.dp_shard == dp else layout.dp_shard)
    return layout._replace(pp=pp, vpp=vpp, dp=dp, micro_batch=micro_batch, selective=selective)


def _sharding(
    model: CostModel,
    axes: Mapping[str, Any],
    old: Layout | None,
    micro_batch: int,
    framework: type[Framework],
) -> Sharding:
    """Sizes that are not stated are the least that the profile has."""
    given = {axis: axes[axis] for axis in ("tp", "cp", "ep") if axis in axes}
    sampled = (s for s in model.layer_shardings() if given.items() <= s._asdict().items())
    start = old or next(sampled, Sharding())
    tp, cp, ep = (given.get(axis, getattr(start, axis)) for axis in ("tp", "cp", "ep"))
    sp = axes.get("sp", old.sp if old and old.tp > 1 else None)
    etp = axes.get("etp", old.etp if old and old.tp == tp else None)
    choices = list(shardings_in_order(tp, sp, cp, ep, etp, model.has_experts, framework))
    possible = (
        sharding
        for sharding in choices
        if not isinstance(model.point(sharding, micro_batch), Rejection)
        and all(
            rejection.reason == legality.TARGET
            for rejection in legality.sharding_rejections(model.problem, sharding, model.has_experts)
        )
    )
    return choices[0] if len(choices) == 1 else next(possible, choices[0])


def shardings_in_order(
    tp: int, sp: bool | None, cp: int, ep: int, etp: int | None, has_experts: bool, framework: type[Framework]
) -> Iterator[Sharding]:
    """The framework's defaults for sp and etp come first. A profile may have only one of the others."""
    # Experts under tp need sequence parallelism.
    usual_sp = has_experts or framework.sp
    sp_choices = [False] if tp == 1 else [sp] if sp is not None else [usual_sp, not usual_sp]
    etp_choices = [1, tp] if framework.whole_experts and ep > 1 else [tp, 1]
    for size in dict.fromkeys([tp] if not has_experts else [etp] if etp else etp_choices):
        yield from (Sharding(tp, choice, cp, ep, size) for choice in sp_choices)


def _default_split(
    layout: Layout, layers: int, framework: type[Framework], shape: Model | None, assumed: Assumed
) -> tuple[int, ...]:
    if framework.balances == "flops" and shape and layout.chunks == layout.pp > 1:
        assumed["layers_per_stage"] = "even by FLOPs"
        return _by_flops(shape, layout.pp)
    if layout.chunks > layers + 2:
        raise InputError(f"{layers} layers cannot fill pp {layout.pp} x vpp {layout.vpp} chunks.")
    if layers % layout.chunks:
        assumed["layers_per_stage"] = "even, with the end stages shorter"
    if shape and shape.mtp_layers and layout.chunks > 1:
        # An MTP layer and its own pass through the head weigh about two layers.
        *before, last = level_split(layers + 2 * shape.mtp_layers, layout.chunks)
        kept = max(last - 2 * shape.mtp_layers, 0)
        if layers - kept >= len(before):
            assumed["layers_per_stage"] = "even, with room for MTP in the last stage"
            return (*level_split(layers - kept, len(before)), kept)
    return level_split(layers, layout.chunks)


def _by_flops(shape: Model, pp: int) -> tuple[int, ...]:
    """A stage ends with the layer that takes the running cost to its share of the whole."""
    # As nanotron weighs the head against a layer: it counts four attention matrices at full width.
    head_in_layers = shape.vocab / (4 * shape.heads * shape.head_dim + 3 * shape.ffn_hidden)
    ends = [0]
    for stage in range(1, pp):
        share = (shape.layers + head_in_layers) * stage / pp
        ends.append(min(max(-int(-share // 1), ends[-1] + 1), shape.layers))
    return tuple(end - start for start, end in zip(ends, [*ends[1:], shape.layers], strict=True))


def _stated_split(
    given: Sequence[int], layout: Layout, layers: int, spell: Callable[[str], str]
) -> tuple[int, ...]:
    name = spell("layers_per_stage")
    if len(given) != layout.chunks:
        raise InputError(
            f"{name} has {len(given)} entries, but pp {layout.pp} x vpp {layout.vpp} needs {layout.chunks}: "
            "one per chunk, in model order."
        )
    if sum(given) != layers:
        raise InputError(f"{name} adds up to {sum(given)}, but the model has {layers} layers.")
    return tuple(given)


def _recompute_counts(stated: StatedPlan, plan: Strategy, base: Strategy | None) -> tuple[int, ...]:
    given, name, pp, most = (
        stated.recompute,
        stated.spell("recompute"),
        plan.layout.pp,
        max(plan.layers_per_chunk),
    )
    if given is None and base:
        if base.recompute == "full" or (base.shared_recompute_count is None and base.layout.pp != pp):
            return (most,) * pp
        return base.recompute_counts if base.layout.pp == pp else (base.shared_recompute_count or 0,) * pp
    if not isinstance(given, tuple):
        return (most if given == "full" else 0,) * pp
    if len(given) == 1:
        return (min(given[0], most),) * pp
    if len(given) == pp:
        return tuple(
            _count_for(layers, plan.chunks_of(n), f"{name}: stage {n}") for n, layers in enumerate(given)
        )
    if len(given) != len(plan.layers_per_chunk):
        raise InputError(
            f"{name} has {len(given)} entries. Give one count, or one for each of the {pp} stages."
        )
    by_chunk = replace(plan, layers_per_chunk=given)
    counts = tuple(min(max(by_chunk.chunks_of(stage)), most) for stage in range(pp))
    for count, layers, stage in zip(given, plan.layers_per_chunk, plan.layout.chunk_ranks, strict=True):
        if min(count, layers) != min(counts[stage], layers):
            raise InputError(f"{name} differs between the chunks of stage {stage}: a rank has one count.")
    return counts


def _count_for(recomputed: int, chunks: Sequence[int], place: str) -> int:
    """The count with which a rank recomputes that many layers over all its chunks."""
    totals = [sum(min(count, layers) for layers in chunks) for count in range(max(chunks) + 1)]
    if recomputed not in totals and recomputed < totals[-1]:
        raise InputError(
            f"{place} cannot recompute {recomputed} layers. One count applies to each of its chunks, "
            f"so it can recompute {', '.join(map(str, totals))}."
        )
    return totals.index(min(recomputed, totals[-1]))
