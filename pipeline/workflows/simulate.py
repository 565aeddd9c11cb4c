"""Prices the one strategy that a request spells out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pipeline.search import legality
from pipeline.search.advice import assumptions
from pipeline.search.chain import level_split
from pipeline.search.cost import price, with_least_recompute
from pipeline.search.cost_model import CostModel
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.result import Candidate, Rejection
from pipeline.spec.strategy import Layout, Strategy
from pipeline.store.store import Store
from pipeline.workflows.request import PlanRequest
from pipeline.workflows.resolve import resolve


@dataclass(frozen=True)
class Simulation:
    problem: Problem
    profile_id: str
    candidate: Candidate
    notes: tuple[str, ...]
    refusals: tuple[str, ...]
    """Why the default target would not launch it; empty if it would."""


def run_simulate(
    store: Store, request: PlanRequest, efficiency: Callable[[Efficiency], Efficiency] | None = None
) -> Simulation:
    """A strategy that no framework runs is refused. So is one that the target refuses, if one was named."""
    if request.script is None and request.profile is None:
        # Only this one point is then estimated.
        tp, cp, ep, size = (request.size(axis) or 1 for axis in ("tp", "cp", "ep", "micro_batch"))
        request = replace(request, tp=tp, cp=cp, ep=ep, micro_batch=size)
    resolved = resolve(store, request, efficiency=efficiency, needs_limit=False)
    problem, script = resolved.problem, resolved.script
    if script and script.strategy is None:
        raise InputError(script.missing["strategy"])
    model, notes = CostModel(problem), list(resolved.notes)
    strategy = spelled_strategy(model, request, script.strategy if script else None, notes)
    refusals = checked(model, strategy, strict=request.target is not None)
    if request.recompute_mode in ("auto", "per-stage"):
        strategy = with_least_recompute(problem, strategy)
    if request.recompute_mode == "auto":
        strategy = replace(strategy, recompute_counts=(max(strategy.recompute_counts),) * strategy.layout.pp)
    notes += assumptions(model, [strategy.layout])
    notes += [f"Warning: this would not launch as it is: {refusal}." for refusal in refusals]
    return Simulation(problem, resolved.profile_id, price(problem, strategy), tuple(notes), refusals)


def checked(model: CostModel, strategy: Strategy, strict: bool) -> tuple[str, ...]:
    """Raises for a strategy that cannot be priced; returns what only the target holds against it."""
    refusals = legality.rejections(model.problem, strategy, model.has_experts)
    for refusal in refusals:
        if strict or refusal.reason != legality.TARGET:
            raise InputError(
                f"This strategy cannot run: {refusal.detail}.{_etp_hint(model, strategy.layout)}"
            )
    if strategy.layout.selective and not model.point_of(strategy.layout).has_selective:
        raise InputError(
            "The profile has no selective_us and selective_bytes for its layers, so selective recompute "
            "cannot be priced. Measure them with stagewise profile."
        )
    return tuple(refusal.detail for refusal in refusals)


def _etp_hint(model: CostModel, layout: Layout) -> str:
    devices, experts = model.problem.job.devices, layout.ep * layout.pp
    helps = model.has_experts and devices % (layout.etp * experts) and not devices % experts
    return " As in Megatron, etp is tp unless given: --etp 1 would divide them." if helps else ""


def spelled_strategy(
    model: CostModel, request: PlanRequest, base: Strategy | None, notes: list[str]
) -> Strategy:
    """The request's options, over `base` (a script's plan) or over the least sizes that the profile has."""
    old, devices = base.layout if base else Layout(), model.problem.job.devices
    split = request.sizes("layers_per_stage")
    least = min(model.layer_micro_batches(), default=1)
    micro_batch = request.size("micro_batch") or (old.micro_batch if base else least)
    sharding = _sharding(model, request, base.layout if base else None, micro_batch)
    stages = request.size("pp") or old.pp
    keeps_chunks = stages > 1 and len(split) in (0, stages * old.vpp)
    vpp = request.size("vpp") or (old.vpp if keeps_chunks else 1)
    pp = request.size("pp") or (max(len(split) // vpp, 1) if split else old.pp)
    dp = max(devices // (sharding.tp * sharding.cp * pp), 1)
    if request.size("dp") not in (None, dp):
        raise InputError(
            f"--dp {request.dp} does not add up: {devices} devices over tp x cp x pp give dp {dp}."
        )
    zero = request.size("zero")
    layout = Layout(
        *sharding,
        pp=pp,
        vpp=vpp,
        dp=dp,
        micro_batch=micro_batch,
        zero=old.zero if zero is None else zero,
        selective=old.selective if request.recompute is None else request.recompute_mode == "selective",
        overlap=old.overlap if request.overlap is None else request.overlap,
    )
    if base and (had := sum(base.layers_per_chunk)) != model.chain.layers:
        notes.append(f"--model has {model.chain.layers} layers and the script {had}: its split is not kept.")
    elif not split and base and len(base.layers_per_chunk) == pp * vpp:
        split = base.layers_per_chunk
    split = _split(split, layout, model.chain.layers, notes)
    return Strategy(layout, split, _counts(request, Strategy(layout, split, ()), base))


def _sharding(model: CostModel, request: PlanRequest, old: Layout | None, micro_batch: int) -> Sharding:
    """sp and etp follow Megatron's defaults, unless only the other is possible."""
    given = {axis: size for axis in ("tp", "cp", "ep") if (size := request.size(axis))}
    sampled = (s for s in model.layer_shardings() if given.items() <= s._asdict().items())
    start = old or next(sampled, Sharding())
    tp, cp, ep = (given.get(axis) or getattr(start, axis) for axis in ("tp", "cp", "ep"))
    wanted = request.sp if request.sp is not None else (old.sp if old and old.tp > 1 else None)
    sp_choices = [False] if tp == 1 else [wanted] if wanted is not None else [False, True]
    etp = (request.size("etp") or (old.etp if old and old.tp == tp else None)) if model.has_experts else tp
    choices = [Sharding(tp, sp, cp, ep, size) for size in ([etp] if etp else [tp, 1]) for sp in sp_choices]
    possible = (
        sharding
        for sharding in choices
        if not isinstance(model.point(sharding, micro_batch), Rejection)
        and all(
            r.reason == legality.TARGET
            for r in legality.sharding_rejections(model.problem, sharding, model.has_experts)
        )
    )
    return next(possible, choices[len(sp_choices) - 1 if model.has_experts else 0])


def _split(given: Sequence[int], layout: Layout, layers: int, notes: list[str]) -> tuple[int, ...]:
    chunks = layout.pp * layout.vpp
    if not given:
        if chunks > layers + 2:
            raise InputError(f"{layers} layers cannot fill pp {layout.pp} x vpp {layout.vpp} chunks.")
        if layers % chunks:
            notes.append(f"{layers} layers do not split evenly; --layers-per-stage chooses another split.")
        return level_split(layers, chunks)
    if len(given) != chunks:
        raise InputError(
            f"--layers-per-stage has {len(given)} entries, but pp {layout.pp} x vpp "
            f"{layout.vpp} needs {chunks}: "
            "one per chunk, in model order."
        )
    if sum(given) != layers:
        raise InputError(f"--layers-per-stage adds up to {sum(given)}, but the model has {layers} layers.")
    return tuple(given)


def _counts(request: PlanRequest, plan: Strategy, base: Strategy | None) -> tuple[int, ...]:
    pp, most = plan.layout.pp, max(plan.layers_per_chunk)
    if request.recompute is None and base:
        if base.recompute == "full" or (base.shared_recompute_count is None and base.layout.pp != pp):
            return (most,) * pp
        return base.recompute_counts if base.layout.pp == pp else (base.shared_recompute_count or 0,) * pp
    if request.recompute is None or request.recompute_mode:
        return (most if request.recompute_mode == "full" else 0,) * pp
    given = request.sizes("recompute")
    if len(given) == 1:
        return (min(given[0], most),) * pp
    if len(given) == pp:
        return tuple(_count_for(stage, rerun, plan.chunks_of(stage)) for stage, rerun in enumerate(given))
    if len(given) != len(plan.layers_per_chunk):
        raise InputError(
            f"--recompute has {len(given)} entries. Give one count, or one for each of the {pp} stages."
        )
    counts = tuple(min(max(given[stage::pp]), most) for stage in range(pp))
    for chunk, layers in enumerate(plan.layers_per_chunk):
        if min(given[chunk], layers) != min(counts[chunk % pp], layers):
            raise InputError(
                f"--recompute differs between the chunks of stage {chunk % pp}: a rank has one count."
            )
    return counts


def _count_for(stage: int, rerun: int, chunks: Sequence[int]) -> int:
    """The count with which a rank reruns that many layers over all its chunks."""
    totals = [sum(min(count, layers) for layers in chunks) for count in range(max(chunks) + 1)]
    if rerun not in totals and rerun < totals[-1]:
        raise InputError(
            f"--recompute: stage {stage} cannot rerun {rerun} layers. One count applies to "
            "each of its chunks, "
            f"so it can rerun {', '.join(map(str, totals))}."
        )
    return totals.index(min(rerun, totals[-1]))
