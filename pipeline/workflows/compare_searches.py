"""Compares searches: each brings its own job and plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.history.comparison import Comparison, Kind, Side
from pipeline.history.environment import differences, search_facts
from pipeline.history.profiles import SampleChanges, compare_samples
from pipeline.history.step import Plan, observed_change, priced_change
from pipeline.history.terms import Beside
from pipeline.planning.calibrated import calibrated, calibration_warnings
from pipeline.planning.constants import shipped_constants
from pipeline.planning.problem import framework_for
from pipeline.report.terminal import short_id
from pipeline.search.cost import price
from pipeline.spec.errors import InputError
from pipeline.spec.recipe import Recipe
from pipeline.spec.result import Candidate, Search
from pipeline.store.searches import load_candidate
from pipeline.store.store import Store
from pipeline.workflows.calibrator import calibrator_for


class Chosen(NamedTuple):
    """A search's candidate."""

    search: Search
    side: Side
    plan: Plan
    candidate: Candidate
    notes: list[str]


def _samples(before: Plan, after: Plan) -> SampleChanges:
    old, new = before.problem, after.problem
    return compare_samples((old.profile, old.curves), (new.profile, new.curves))


def compare_searches(store: Store, references: Sequence[str], calibration: str | None) -> list[Comparison]:
    with store.read():
        first, *others = (chosen_candidate(store, reference, calibration) for reference in references)
    return [_two_searches(first, other) for other in others]


def chosen_candidate(
    store: Store, reference: str, calibration_name: str | None, keep_own: bool = False
) -> Chosen:
    """With `keep_own`, a search that has a calibration of its own keeps it, where otherwise it is refused."""
    search, candidate = load_candidate(store, reference, rejections=False)
    problem, notes = search.problem, []
    if calibration_name not in (None, search.calibration) and not (keep_own and search.calibration):
        if search.calibration:
            raise InputError(
                f"Search {reference} was calibrated with {search.calibration}; two do not add up."
            )
        calibrator, info = calibrator_for(store, calibration_name), problem.profile
        assert calibrator
        framework = framework_for(Recipe(target=problem.job.target), info)
        calibration = calibrator(framework)
        notes = calibration_warnings(
            calibration,
            shipped_constants().fingerprint(framework),
            device=info.device,
            cluster=search.cluster,
            framework=info.framework,
            framework_version=info.framework_version,
            profile_id=None if info.source == "estimated" else search.profile_id,
        )
        notes.append(f"The stored plans are priced again with the calibration {calibration.name}.")
        problem = replace(problem, runtime=calibrated(problem.runtime, calibration))
        candidate = replace(price(problem, candidate.strategy), rank=candidate.rank)
    name = (search.name or short_id(search.search_id)) + f":{candidate.rank}"
    side = Side(name, f"{search.search_id}:{candidate.rank}", problem.curves.links, problem).of_profile(
        problem.profile
    )
    return Chosen(search, side, Plan(problem, candidate.strategy), candidate, notes)


def _two_searches(before: Chosen, after: Chosen) -> Comparison:
    samples, notes = _samples(before.plan, after.plan), before.notes + after.notes
    predicted = priced_change(before.plan, after.plan, samples.series)
    step = observed_change(before.candidate.step_time_s, after.candidate.step_time_s, predicted)
    if len(step.changes) > len(predicted.changes):
        notes.append("The cost model has changed since a search was stored: that part is unexplained.")
    environment = differences(search_facts(before.search), search_facts(after.search))
    return Comparison(
        "searches", before.side, after.side, environment, samples.series, step, None, (*notes, *samples.notes)
    )


def against_plan(kind: Kind, measured: Side, beside: Beside, notes: Sequence[str]) -> Comparison:
    """The plan is the first side, so the contributions say where the prediction is off."""
    sides = Side(beside.plan, beside.plan), measured._replace(links=(), problem=None)
    return Comparison(
        kind, *sides, (), step=beside.step, notes=tuple(notes), beside=(beside,), against_plan=True
    )
