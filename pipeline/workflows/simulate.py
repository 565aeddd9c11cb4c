"""Prices the one strategy that a request spells out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pipeline.analytic.parameters import count_parameters
from pipeline.frameworks.registry import framework_of
from pipeline.planning.options import PlanRequest
from pipeline.planning.strategy import StatedPlan, build_strategy, checked, with_stated_mode
from pipeline.search.advice import assumptions, impossible_mfu
from pipeline.search.cost import price
from pipeline.search.cost_model import CostModel
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.recipe import Assumed
from pipeline.spec.result import Candidate, Rejection
from pipeline.spec.strategy import Layout, Strategy
from pipeline.store.store import Store
from pipeline.workflows.resolve import Resolved, resolve


@dataclass(frozen=True)
class Simulation:
    problem: Problem
    profile_id: str
    candidate: Candidate
    notes: tuple[str, ...]
    refusals: tuple[str, ...]
    """Why the default target would not launch it; empty if it would."""

    @property
    def parameters(self) -> int | None:
        """Of the model that was read; None for a profile that has no shape."""
        shape = self.problem.profile.shape
        return count_parameters(shape).total if shape else None


def run_simulate(
    store: Store, request: PlanRequest, efficiency: Callable[[Efficiency], Efficiency] | None = None
) -> Simulation:
    """A strategy that no framework runs is refused. So is one that the target refuses, if one was named."""
    if request.script is None and request.profile is None:
        # Only this one point is then estimated.
        tp, cp, ep, size = (request.one(axis) or 1 for axis in ("tp", "cp", "ep", "micro_batch"))
        request = replace(request, tp=tp, cp=cp, ep=ep, micro_batch=size)
    resolved = resolve(store, request, efficiency=efficiency, needs_limit=False)
    problem, model, notes = resolved.problem, CostModel(resolved.problem), list(resolved.notes)
    stated = StatedPlan(request.axes(), request.sizes("layers_per_stage"), request.stated_recompute)
    strategy = stated_strategy(resolved, model, stated, notes)
    refusals = checked(model, strategy, strict=request.target is not None)
    strategy = with_stated_mode(model, strategy, stated.recompute)
    candidate = price(problem, strategy)
    notes += [*impossible_mfu(problem, candidate), *assumptions(model, [strategy.layout])]
    notes += [f"Warning: this would not launch as it is: {refusal}." for refusal in refusals]
    return Simulation(problem, resolved.profile_id, candidate, tuple(notes), refusals)


def stated_strategy(resolved: Resolved, model: CostModel, stated: StatedPlan, notes: list[str]) -> Strategy:
    """What is stated, over the script's own plan if there is a script."""
    script, assumed, layers = resolved.script, Assumed(), model.chain.layers
    if script and script.strategy is None:
        raise InputError(script.missing["strategy"])
    base = script.strategy if script else None
    strategy = build_strategy(
        model, stated, framework_of(model.problem.job.target.framework), base=base, assumed=assumed
    )
    if base and not isinstance(model.point(strategy.layout.sharding, strategy.layout.micro_batch), Rejection):
        strategy = _as_far_as_measured(model, strategy, stated, notes)
    if base and (had := sum(base.layers_per_chunk)) != layers:
        notes.append(f"--model has {layers} layers and the script {had}: its split is not kept.")
    if "layers_per_stage" in assumed:
        notes.append(f"{layers} layers do not split evenly; --layers-per-stage chooses another split.")
    return strategy


def _as_far_as_measured(
    model: CostModel, strategy: Strategy, stated: StatedPlan, notes: list[str]
) -> Strategy:
    """A profile may have no figures for a script's dispatcher, expert overlap, modules or offload."""
    layout, plain = strategy.layout, Layout()
    for axis in ("dispatcher", "ep_overlap", "offload", "recompute_modules"):
        without = layout._replace(**{axis: getattr(plain, axis)})
        if axis == "recompute_modules" and layout.recompute_modules:
            without = without._replace(selective="core_attn" in layout.modules)
        if axis not in stated.axes and set(model.lacks(without)) < set(model.lacks(layout)):
            notes.append(
                f"The profile has no figures for the script's {axis.replace('_', ' ')}, which is left out."
            )
            layout = without
    return replace(strategy, layout=layout)
