"""Runs a search and stores it: for one cluster size, for several, or again from the store."""

from dataclasses import dataclass, replace
from itertools import product
from math import isclose
from pathlib import Path

from pipeline.frameworks.registry import launchable
from pipeline.planning.options import PlanRequest
from pipeline.planning.strategy import StatedPlan, checked
from pipeline.report.plan_sweep import Outcomes, Size
from pipeline.search import cost_model
from pipeline.search.cost import price
from pipeline.search.legality import split_rule
from pipeline.search.search import search
from pipeline.spec.errors import InputError
from pipeline.spec.result import Candidate, Search
from pipeline.spec.target import Target
from pipeline.store.profiles import save_profile
from pipeline.store.rows import utc_now
from pipeline.store.searches import check_search_name, load_search, new_search_id, save_search
from pipeline.store.store import Store
from pipeline.workflows.author import current_author
from pipeline.workflows.catalog import find_device
from pipeline.workflows.remedies import compile_gain, fp8_gain, what_would_fit
from pipeline.workflows.resolve import Resolved, resolve
from pipeline.workflows.simulate import stated_strategy


@dataclass(frozen=True)
class Planned:
    search: Search
    today: Candidate | None = None
    """The plan that the script launches now, priced for the same job."""


def run_search(store: Store, request: PlanRequest) -> Search:
    return plan(store, request).search


def plan(store: Store, request: PlanRequest, remedies: bool = True) -> Planned:
    """A search in which nothing fits is stored too, with its reasons. Bad input stores nothing."""
    check_search_name(request.name)
    space, resolved = request.space(), resolve(store, request)
    problem, notes = resolved.problem, list(resolved.notes)
    if problem.job.generation.startswith("ascend") and not request.target and problem.job.target == Target():
        notes.append(
            "An Ascend device runs MindSpeed, and these are Megatron's plans: add --target mindspeed."
        )
    rule, counted = split_rule(problem, 1, 1), space.recompute.isdigit() and space.recompute != "0"
    if (counted and rule.recomputes_all_or_none) or (
        space.recompute == "per-stage" and not launchable(problem.job.target).has_per_stage_launcher
    ):
        raise InputError(
            f"{problem.job.target} cannot launch --recompute {space.recompute}. Use auto, none or full."
        )
    today = _today(resolved, notes)
    result = search(problem, space)
    if result.recommended:
        notes += compile_gain(store, request, resolved, result.recommended)
        notes += fp8_gain(store, request, resolved, result.recommended)
    elif remedies:
        notes += what_would_fit(store, request, problem, space)
    found = Search(
        search_id=new_search_id(),
        created_at=utc_now().isoformat(),
        author=current_author(),
        profile_id=resolved.profile_id,
        problem=problem,
        space=space,
        result=replace(result, notes=_without_repeats([*notes, *result.notes])),
        cost_model_version=cost_model.VERSION,
        budget=request.budget,
        options=request.given(),
        cluster=resolved.cluster,
        calibration=request.calibration,
        name=request.name,
        tags=dict(request.tags or {}),
        input_notes=_without_repeats(notes),
    )
    with store.write():
        if resolved.estimate:
            save_profile(store, *resolved.estimate)
        save_search(store, found)
    return Planned(found, today)


def plan_sizes(store: Store, request: PlanRequest) -> Outcomes:
    """One search for each device and size. One that the batch cannot fill does not stop the others."""
    devices = request.priced_devices
    sizes: list[int | None] = [*sorted(set(request.sizes("nodes")))] or [None]
    if len(devices) > 1 and request.profile:
        raise InputError(
            "A profile has the times of one device. Give --model to compare several by estimates."
        )
    for named in filter(None, dict(devices)):
        find_device(named, store.home)
    outcomes: dict[Size, Search | str] = {}
    for (device, price_per_hour), nodes in product(devices, sizes):
        parts = (
            request.name,
            Path(device).stem if device and len(devices) > 1 else None,
            nodes and f"{nodes}n",
        )
        name = request.name and "-".join(map(str, filter(None, parts)))
        one = replace(request, device=device, price=price_per_hour, nodes=nodes, name=name)
        try:
            found = plan(store, one, remedies=nodes == sizes[-1]).search
            outcomes[Size(device, found.problem.job.nodes)] = found
        except InputError as error:
            outcomes[Size(device, nodes or 0)] = str(error)
    if all(isinstance(outcome, str) for outcome in outcomes.values()):
        raise InputError(next(iter(outcomes.values())))
    return outcomes


def rerun_search(store: Store, reference: str) -> tuple[Search, Search]:
    """The stored search, and a new one from the very curves, links and constants that it recorded."""
    old = load_search(store, reference, rejections=False)
    result = search(old.problem, old.space)
    notes = _without_repeats([*old.input_notes, *result.notes])
    new = replace(
        old,
        search_id=new_search_id(),
        created_at=utc_now().isoformat(),
        author=current_author(),
        result=replace(result, notes=notes),
        cost_model_version=cost_model.VERSION,
        name=None,
        tags={**(old.tags or {}), "rerun_of": old.search_id},
    )
    save_search(store, new)
    return old, new


def same_result(old: Search, new: Search) -> bool:
    """The same plans at the same times, but for the rounding that another machine may bring."""
    before, after = ({c.strategy: c.step_time_s for c in found.result.candidates} for found in (old, new))
    return before.keys() == after.keys() and all(isclose(before[plan], after[plan]) for plan in before)


def _today(resolved: Resolved, notes: list[str]) -> Candidate | None:
    if resolved.script is None:
        return None
    try:
        model = cost_model.CostModel(resolved.problem)
        strategy = stated_strategy(resolved, model, StatedPlan({}), notes)
        checked(model, strategy, strict=False)
        return price(resolved.problem, strategy)
    except InputError as error:
        notes.append(f"The script's own plan is not compared. {error}")
        return None


def _without_repeats(notes: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(notes))
