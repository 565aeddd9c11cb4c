"""Compares profiles, and prices one plan under each if there is a job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.history.comparison import Comparison, Rematch, Side, rematch
from pipeline.history.environment import differences, profile_facts
from pipeline.history.kernels import kernel_series
from pipeline.history.profiles import compare_samples
from pipeline.history.step import Plan, priced_change
from pipeline.planning.links import with_cluster
from pipeline.planning.options import PlanRequest
from pipeline.search.advice import assumptions
from pipeline.search.cost import price
from pipeline.search.cost_model import CostModel
from pipeline.search.search import search
from pipeline.spec.curves import Curves
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.spec.option import option_name
from pipeline.spec.problem import NO_LIMIT_BYTES, Problem, Space
from pipeline.spec.result import Candidate, Search
from pipeline.spec.strategy import Strategy
from pipeline.store.profiles import StoredProfile, find_profile, load_curves, load_profile
from pipeline.store.searches import load_candidate
from pipeline.store.store import Store
from pipeline.workflows.network import cluster_links
from pipeline.workflows.resolve import Resolved, resolve
from pipeline.workflows.simulate import run_simulate

_WITH_A_CANDIDATE = ("memory_limit", "target", "calibration", "extrapolate")
"""The options that a stored candidate leaves open."""
_CARRIED_OVER = ("memory_limit", "target", "train_vision")
"""A search's options that describe its job. Its cluster and device would hide the profiles' own."""
_FALLBACK_PLANS = 40
"""How far down the first profile's ranking to look for a plan that every profile can price."""


class _Held(NamedTuple):
    """The plan that is priced under every profile, and where its rivals may come from."""

    strategy: Strategy
    space: Space
    notes: tuple[str, ...] = ()


def compare_profiles(
    store: Store, references: Sequence[str], request: PlanRequest, candidate: str | None
) -> list[Comparison]:
    with store.read():
        profiles = [find_profile(store, reference) for reference in references]
        if not all(profile.info.blocks for profile in profiles):
            return _compare_kernels(store, profiles, request, candidate)
        curves, link_notes = zip(*(_curves(store, profile) for profile in profiles), strict=True)
    comparisons = [
        _sample_by_sample(
            profiles[0],
            curves[0],
            profiles[n],
            curves[n],
            bool(request.extrapolate),
            link_notes[0] + link_notes[n],
        )
        for n in range(1, len(profiles))
    ]
    if candidate is None and set(request.given()) <= {"extrapolate"}:
        return comparisons
    _check_depth(profiles)
    if candidate is None:
        sides = _resolve_all(store, profiles, request)
        held = _choose_plan(store, request, sides)
    else:
        found, stored = load_candidate(store, candidate, rejections=False)
        sides = _like_search(store, profiles, request, found)
        held = _Held(stored.strategy, found.space)
    return [_priced(each, sides[0], side, held) for each, side in zip(comparisons, sides[1:], strict=True)]


def _compare_kernels(
    store: Store, profiles: Sequence[StoredProfile], request: PlanRequest, candidate: str | None
) -> list[Comparison]:
    """With a job, its plan is also estimated from each profile's rates."""
    if with_blocks := [profile.info.name for profile in profiles if profile.info.blocks]:
        raise InputError(
            f"{with_blocks[0]} measures a model's blocks, and cannot be compared with a profile of kernels. "
            "Compare two of one kind, or a search on each."
        )
    if candidate is not None:
        raise InputError(
            "Profiles of kernels describe no model. Give the job with --script, not --candidate."
        )
    first, *others = (load_profile(store, profile.profile_id) for profile in profiles)
    comparisons = []
    for stored, other in zip(profiles[1:], others, strict=True):
        notes: list[str] = []
        series = tuple(kernel_series(first.kernels, other.kernels, notes))
        sides = Side(first.info.name, profiles[0].profile_id), Side(other.info.name, stored.profile_id)
        environment = differences(profile_facts(first.info), profile_facts(other.info))
        comparisons.append(Comparison("profiles", *sides, environment, series, notes=tuple(notes)))
    if not request.given():
        return comparisons
    resolved = _resolve_all(store, profiles, request)
    held = _choose_plan(store, replace(request, profile=profiles[0].profile_id), resolved)
    return [
        _priced(each, resolved[0], side, held) for each, side in zip(comparisons, resolved[1:], strict=True)
    ]


def _curves(store: Store, profile: StoredProfile) -> tuple[Curves, tuple[str, ...]]:
    """With its cluster's measured links, as a search would have them."""
    curves = load_curves(store, profile.profile_id)
    measured = cluster_links(store, profile.info.cluster, asked=False)
    links = with_cluster(curves.links, measured, elsewhere=False)
    return replace(curves, links=links.points), links.notes


def _sample_by_sample(
    before: StoredProfile,
    old: Curves,
    after: StoredProfile,
    new: Curves,
    extrapolate: bool,
    notes: tuple[str, ...],
) -> Comparison:
    changes = compare_samples((before.info, old), (after.info, new), extrapolate)
    names = [before.info.name, after.info.name]
    if names[0] == names[1] and before.info.framework_version != after.info.framework_version:
        names = [f"{each.info.name}@{each.info.framework_version or '?'}" for each in (before, after)]
    return Comparison(
        "profiles",
        Side(names[0], before.profile_id, old.links).of_profile(before.info),
        Side(names[1], after.profile_id, new.links).of_profile(after.info),
        differences(profile_facts(before.info), profile_facts(after.info)),
        changes.series,
        notes=(*notes, *changes.notes),
    )


def _check_depth(profiles: Sequence[StoredProfile]) -> None:
    first = profiles[0].info
    for info in (profile.info for profile in profiles):
        if info.layers != first.layers:
            raise InputError(
                f"One plan cannot serve both: {first.name} has {first.layers} layers and {info.name} has "
                f"{info.layers}. Leave out the job to compare their blocks, or compare a search on each."
            )


def _resolve_all(store: Store, profiles: Sequence[StoredProfile], request: PlanRequest) -> list[Resolved]:
    """The first profile's defaults settle the job for all."""
    first = resolve(store, replace(request, profile=profiles[0].profile_id), needs_limit=False)
    job = first.problem.job
    request = replace(request, devices_per_node=job.devices_per_node, seq_len=job.seq_len)
    others = (replace(request, profile=profile.profile_id) for profile in profiles[1:])
    return [first, *(resolve(store, other, needs_limit=False) for other in others)]


def _like_search(
    store: Store, profiles: Sequence[StoredProfile], request: PlanRequest, found: Search
) -> list[Resolved]:
    given, job, layers = request.given(), found.problem.job, found.problem.profile.layers
    if extra := [option_name(name) for name in given if name not in _WITH_A_CANDIDATE]:
        raise InputError(f"--candidate gives the job and the plan, so leave out {', '.join(extra)}.")
    if layers != (first := profiles[0].info).layers:
        raise InputError(f"That candidate splits {layers} layers, but {first.name} has {first.layers}.")
    stored = PlanRequest(
        nodes=job.nodes,
        devices_per_node=job.devices_per_node,
        global_batch=job.global_batch,
        seq_len=job.seq_len,
        imbalance=job.imbalance,
        extrapolate=job.extrapolate,
        calibration=found.calibration,
        **{name: found.options.get(name) for name in _CARRIED_OVER},
    )
    request = replace(stored, **given)
    sides = _resolve_all(store, profiles, request)
    if any(side.problem.job.memory_limit_bytes == NO_LIMIT_BYTES for side in sides):
        sides = _resolve_all(store, profiles, replace(request, memory_limit=f"{job.memory_limit_bytes}B"))
    return sides


def _choose_plan(store: Store, request: PlanRequest, sides: Sequence[Resolved]) -> _Held:
    """The plan that a split or a script spells out; otherwise the best under the first profile."""
    first = sides[0]
    if request.layers_per_stage is not None or request.script is not None:
        spelled = run_simulate(
            store, replace(request, profile=request.profile or first.profile_id)
        ).candidate.strategy
        recompute = "per-stage" if spelled.shared_recompute_count is None else "auto"
        return _Held(spelled, Space(recompute=recompute, overlap=spelled.layout.overlap))
    space, name = request.space(), first.problem.profile.name
    result = search(first.problem, replace(space, keep=_FALLBACK_PLANS, alternatives=0))
    if not result.candidates:
        raise StagewiseError(f"No plan fits under {name}, so there is none to hold. {' '.join(result.notes)}")
    refusals: list[str] = []
    for plan in result.candidates:
        try:
            for side in sides[1:]:
                _price(side.problem, plan.strategy)
        except InputError as error:
            refusals.append(str(error))
        else:
            notes = [f"Rank {plan.rank} under {name} is held, not its best. {why}" for why in refusals[:1]]
            return _Held(plan.strategy, space, tuple(notes))
    raise InputError(f"The profiles share no point at which one plan can be priced. {refusals[0]}")


def _price(problem: Problem, strategy: Strategy) -> Candidate:
    """Refuses a plan for which the profile lacks figures, rather than taking them as zero."""
    try:
        if strategy.layout.selective and not CostModel(problem).point_of(strategy.layout).has_selective:
            raise InputError(f"Cannot price {strategy.describe()}: selective recompute was not measured.")
        return price(problem, strategy)
    except InputError as error:
        raise InputError(f"Profile {problem.profile.name}: {error}") from None


def _priced(comparison: Comparison, before: Resolved, after: Resolved, held: _Held) -> Comparison:
    old, new = before.problem, after.problem
    _price(old, held.strategy)
    under_new, notes = _price(new, held.strategy), [*comparison.notes, *held.notes]
    said = [
        [*side.notes, *assumptions(CostModel(side.problem), [held.strategy.layout])]
        for side in (before, after)
    ]
    for name, own, other in ((comparison.before.name, *said), (comparison.after.name, *said[::-1])):
        notes += [note if note in other or note.startswith(f"{name} ") else f"{name}: {note}" for note in own]
    return replace(
        comparison,
        before=comparison.before._replace(problem=old),
        after=comparison.after._replace(problem=new),
        step=priced_change(Plan(old, held.strategy), Plan(new, held.strategy), comparison.series),
        rematch=_rematch(old, new, under_new, held.space, notes),
        notes=tuple(notes),
    )


def _rematch(old: Problem, new: Problem, held: Candidate, space: Space, notes: list[str]) -> Rematch | None:
    try:
        candidates = search(new, replace(space, keep=_FALLBACK_PLANS, alternatives=0)).candidates
    except InputError as error:
        notes.append(f"No other plan was tried under {new.profile.name}. {error}")
        return None
    best = next(iter(candidates), None)
    try:
        best_before = _price(old, best.strategy) if best else None
    except InputError:
        best_before = None
    return rematch(held, best, best_before, new.runtime.tie_error)
