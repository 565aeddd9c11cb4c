"""Compares measured runs: by their logs' steps and timers, and by what the cost model makes of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.history.comparison import Comparison, Side
from pipeline.history.environment import differences, profile_facts, run_differences
from pipeline.history.logs import compare_logs
from pipeline.history.profiles import SampleChanges, compare_samples
from pipeline.history.step import Plan, measured_change, priced_change, work_ratio
from pipeline.history.terms import Beside, log_terms, whole_step
from pipeline.report.terminal import short_id
from pipeline.search.cost import price
from pipeline.spec.errors import InputError
from pipeline.spec.result import Candidate
from pipeline.spec.run import MeasuredRun, StoredRun
from pipeline.spec.steps import StepLog
from pipeline.store.calibrations import load_calibration
from pipeline.store.run_steps import load_steps
from pipeline.store.runs import find_run
from pipeline.store.store import Store
from pipeline.workflows.compare_searches import against_plan, chosen_candidate

_FOR_TIMERS = "Train with --timing-log-level 2, and Megatron's timers say where the time goes."
_FROM_SPEC_SHEETS = (
    "A run without a profile is priced from its device's figures, which know nothing of software versions. "
    "To explain those, profile each and ingest its run with --profile."
)


class _Run(NamedTuple):
    stored: StoredRun
    side: Side
    log: StepLog | None
    plan: Plan | None
    """None where the cost model cannot price the run."""
    pricing_notes: list[str]
    beside: tuple[Beside, ...]

    @property
    def timers(self) -> set[str]:
        return set(self.log.timers) if self.log else set()


def compare_runs(store: Store, references: Sequence[str], calibration: str | None) -> list[Comparison]:
    if calibration is not None:
        # An unknown name is an error, where a run that cannot be priced is only a note.
        load_calibration(store, calibration)
    first, *others = (_load(store, reference, calibration) for reference in references)
    return [_two_runs(first, other) for other in others]


def run_against_plan(
    store: Store, reference: str, candidate: str | None, calibration: str | None
) -> Comparison:
    """Beside `candidate`, else the candidate that it is linked to, else an estimate of its own layout."""
    run = _load(store, reference, calibration, candidate)
    if not run.stored.run.measured.step_time_s:
        raise InputError(f"{run.side.name} has no step time to set beside a prediction.")
    notes = (
        []
        if run.timers
        else [f"{run.side.name} has no timers, so only whole steps are compared. {_FOR_TIMERS}"]
    )
    if run.beside:
        return against_plan("runs", run.side, run.beside[0], notes)
    if run.plan is None:
        raise InputError(
            f"{run.pricing_notes[-1]} Name a second run to compare it with, or give --candidate."
        )
    beside = _beside(run.side.name, "an estimate", price(*run.plan), run.plan, run.stored.run, run.log)
    return against_plan(
        "runs", run.side, beside, notes + [note for note in run.pricing_notes if note != _FROM_SPEC_SHEETS]
    )


def _beside(
    name: str, called: str, priced: Candidate, plan: Plan, run: MeasuredRun, log: StepLog | None
) -> Beside:
    if log:
        return Beside(name, called, log_terms(priced, plan.problem.job.global_batch, log))
    return Beside(name, called, whole_step(priced, run.measured.step_time_s or 0.0))


def _load(store: Store, reference: str, calibration: str | None, candidate: str | None = None) -> _Run:
    from pipeline.workflows.accuracy import price_run

    with store.read():
        stored = find_run(store, reference)
        log = load_steps(store, stored.run_id)
    side, notes = Side(stored.run.name or short_id(stored.run_id), stored.run_id), list[str]()
    side = side._replace(model=stored.run.model, device=stored.run.setup.device)
    beside: tuple[Beside, ...] = ()
    linked = candidate or (stored.search_id and f"{stored.search_id}:{stored.rank}")
    if linked and stored.run.measured.step_time_s:
        chosen = chosen_candidate(store, linked, calibration, keep_own=candidate is None)
        beside = (_beside(side.name, chosen.side.name, chosen.candidate, chosen.plan, stored.run, log),)
    try:
        plan = Plan(*price_run(store, stored, calibration, notes))
        price(*plan)
    except InputError as error:
        return _Run(stored, side, log, None, [f"{side.name} cannot be priced: {error}"], beside)
    if stored.profile_id is None:
        notes.append(_FROM_SPEC_SHEETS)
    return _Run(
        stored, side._replace(links=plan.problem.curves.links, problem=plan.problem), log, plan, notes, beside
    )


def _two_runs(before: _Run, after: _Run) -> Comparison:
    old, new = before.stored.run, after.stored.run
    environment, samples, predicted = run_differences(old, new), SampleChanges((), ()), None
    if before.plan and after.plan:
        if before.stored.profile_id and after.stored.profile_id:
            problems = before.plan.problem, after.plan.problem
            samples = compare_samples(*((each.profile, each.curves) for each in problems))  # type: ignore[arg-type]
            stated = (profile_facts(each.profile) for each in problems)
            environment += tuple(each._replace(name=f"profile {each.name}") for each in differences(*stated))
        predicted = priced_change(before.plan, after.plan, samples.series)
    comparison = Comparison(
        "runs",
        before.side,
        after.side,
        environment,
        samples.series,
        measured_change(old, new, predicted),
        notes=(*_notes(before, after), *samples.notes),
        beside=tuple(each for each in before.beside + after.beside if len(each.terms) > 1),
        failure=_failure(new),
    )
    if before.log and after.log:
        step, logs = compare_logs(before.log, after.log, predicted, work_ratio(old, new))
        return replace(comparison, step=step, logs=logs)
    return comparison


def _notes(before: _Run, after: _Run) -> list[str]:
    notes, have_timers = [], bool(before.timers & after.timers)
    for run in (before, after):
        measured, name = run.stored.run.measured, run.side.name
        if not measured.step_time_s:
            notes.append(f"{name} has no step time (status: {measured.status or 'unknown'}).")
        elif measured.steps and not run.log:
            notes.append(
                f"Warning: {name} was stored without its steps, so only medians are compared. "
                "Ingest its log again."
            )
        elif run.log and not run.timers and "megatron" in (run.stored.run.setup.framework or "megatron"):
            notes.append(f"{name} has no timers. {_FOR_TIMERS}")
        notes += [] if have_timers else run.pricing_notes
    if have_timers and (unshared := before.timers ^ after.timers):
        notes.append(
            f"Only one of the logs has these timers, so they are left out: {', '.join(sorted(unshared))}."
        )
    return notes


def _failure(run: MeasuredRun) -> str | None:
    """In the log reader's words, which say at which step and with which error."""
    ending = {"oom": "ran out of memory", "failed": "failed"}.get(run.measured.status or "")
    if ending is None:
        return None
    _, found, rest = (run.note or "").partition(f"It {ending}")
    return ending + rest.partition(". It")[0].rstrip(".") if found else ending
