"""Compares searches, and measured runs: each brings its own job and plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.history.comparison import Comparison, Side
from pipeline.history.environment import differences, profile_facts, run_differences, search_facts
from pipeline.history.profiles import SampleChanges, compare_samples
from pipeline.history.step import Plan, measured_change, observed_change, priced_change
from pipeline.planning.calibrated import calibrated, calibration_warnings
from pipeline.planning.constants import shipped_constants
from pipeline.planning.problem import framework_for
from pipeline.report.terminal import short_id
from pipeline.search.cost import price
from pipeline.spec.errors import InputError
from pipeline.spec.recipe import Recipe
from pipeline.spec.result import Search
from pipeline.spec.run import StoredRun
from pipeline.store.calibrations import load_calibration
from pipeline.store.runs import find_run
from pipeline.store.searches import load_candidate
from pipeline.store.store import Store
from pipeline.workflows.calibrator import calibrator_for


class _Chosen(NamedTuple):
    """A search's candidate."""

    search: Search
    side: Side
    plan: Plan
    step_time_s: float
    notes: list[str]


class _Priced(NamedTuple):
    """A measured run, with its plan where the cost model can price it."""

    stored: StoredRun
    side: Side
    plan: Plan | None
    notes: list[str]


def _samples(before: Plan, after: Plan) -> SampleChanges:
    old, new = before.problem, after.problem
    return compare_samples((old.profile, old.curves), (new.profile, new.curves))


def compare_searches(store: Store, references: Sequence[str], calibration: str | None) -> list[Comparison]:
    with store.read():
        first, *others = (_chosen(store, reference, calibration) for reference in references)
    return [_two_searches(first, other) for other in others]


def _chosen(store: Store, reference: str, calibration_name: str | None) -> _Chosen:
    search, candidate = load_candidate(store, reference, rejections=False)
    problem, notes = search.problem, []
    if calibration_name is not None and calibration_name != search.calibration:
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
    side = Side(name, f"{search.search_id}:{candidate.rank}", problem.curves.links, problem)
    return _Chosen(search, side, Plan(problem, candidate.strategy), candidate.step_time_s, notes)


def _two_searches(before: _Chosen, after: _Chosen) -> Comparison:
    samples, notes = _samples(before.plan, after.plan), before.notes + after.notes
    predicted = priced_change(before.plan, after.plan, samples.series)
    step = observed_change(before.step_time_s, after.step_time_s, predicted)
    if len(step.changes) > len(predicted.changes):
        notes.append("The cost model has changed since a search was stored: that part is unexplained.")
    environment = differences(search_facts(before.search), search_facts(after.search))
    return Comparison(
        "searches", before.side, after.side, environment, samples.series, step, None, (*notes, *samples.notes)
    )


def compare_runs(store: Store, references: Sequence[str], calibration: str | None) -> list[Comparison]:
    if calibration is not None:
        # An unknown name is an error, where a run that cannot be priced is only a note.
        load_calibration(store, calibration)
    first, *others = (_priced(store, reference, calibration) for reference in references)
    return [_two_runs(first, other) for other in others]


def _priced(store: Store, reference: str, calibration: str | None) -> _Priced:
    from pipeline.workflows.accuracy import price_run

    stored = find_run(store, reference)
    side, measured = Side(stored.run.name or short_id(stored.run_id), stored.run_id), stored.run.measured
    notes = (
        []
        if measured.step_time_s
        else [f"{side.name} has no step time (status: {measured.status or 'unknown'})."]
    )
    try:
        plan = Plan(*price_run(store, stored, calibration, notes))
        price(*plan)
    except InputError as error:
        return _Priced(
            stored, side, None, [*notes, f"{side.name} cannot be priced, so nothing is explained. {error}"]
        )
    if stored.profile_id is None:
        notes.append(
            "A run without a profile is priced from spec sheets, which know nothing of software versions. "
            "To explain those, profile each and ingest its run with --profile."
        )
    return _Priced(stored, side._replace(links=plan.problem.curves.links, problem=plan.problem), plan, notes)


def _two_runs(before: _Priced, after: _Priced) -> Comparison:
    old, new = before.stored.run, after.stored.run
    environment, samples, predicted = run_differences(old, new), SampleChanges((), ()), None
    if before.plan and after.plan:
        if before.stored.profile_id and after.stored.profile_id:
            samples = _samples(before.plan, after.plan)
            stated = (profile_facts(plan.problem.profile) for plan in (before.plan, after.plan))
            environment += tuple(each._replace(name=f"profile {each.name}") for each in differences(*stated))
        predicted = priced_change(before.plan, after.plan, samples.series)
    step = measured_change(old, new, predicted)
    notes = (*before.notes, *after.notes, *samples.notes)
    return Comparison("runs", before.side, after.side, environment, samples.series, step, None, notes)
