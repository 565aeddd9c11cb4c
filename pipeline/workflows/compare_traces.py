"""Compares traced jobs with each other, a job's late rank with its others, and a job with its plan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.history.comparison import Comparison, Side
from pipeline.history.environment import differences, trace_facts
from pipeline.history.ranks import awaited_rank
from pipeline.history.terms import Beside, trace_terms
from pipeline.history.traces import compare_traces
from pipeline.spec.errors import InputError
from pipeline.spec.trace import TracedJob
from pipeline.store.store import Store
from pipeline.store.traces import find_traces
from pipeline.workflows.compare_searches import against_plan, chosen_candidate


class _Job(NamedTuple):
    job: TracedJob
    side: Side
    beside: tuple[Beside, ...]
    notes: tuple[str, ...]


def compare_traced_jobs(store: Store, references: Sequence[str], calibration: str | None) -> list[Comparison]:
    with store.read():
        first, *others = (_load(store, reference, None, calibration) for reference in references)
    return [_two_jobs(first, other) for other in others]


def trace_alone(store: Store, reference: str, candidate: str | None, calibration: str | None) -> Comparison:
    """Beside its plan if it has one; else its late rank, or its busiest, beside its other ranks."""
    with store.read():
        found = _load(store, reference, candidate, calibration)
    if found.beside:
        return against_plan("traces", found.side, found.beside[0], found.notes)
    traces = found.job.traces
    if len(traces) == 1:
        raise InputError(f"{reference} has one rank and no plan. Name a second trace, or give --candidate.")
    late = awaited_rank(traces)
    rank = late.rank if late else max(traces, key=lambda t: t.steps[-1].totals.compute_s).rank
    step, change = compare_traces(
        [t for t in traces if t.rank != rank], [t for t in traces if t.rank == rank]
    )
    others, own = "the other ranks", f"{found.job.name}:{rank}"
    return Comparison(
        "traces", Side(others, others), Side(own, own), (), step=step, notes=found.notes, traces=change
    )


def _load(store: Store, reference: str, candidate: str | None, calibration: str | None) -> _Job:
    job, notes = find_traces(store, reference)
    name = job.name if reference == "last" or job.trace_ids[0].startswith(reference) else reference
    beside: tuple[Beside, ...] = ()
    if linked := candidate or (job.search_id and f"{job.search_id}:{job.candidate_rank}"):
        chosen = chosen_candidate(store, linked, calibration, keep_own=candidate is None)
        terms = trace_terms(chosen.candidate, chosen.plan.problem.job.global_batch, job.traces)
        beside = (Beside(name, chosen.side.name, terms),)
    side = Side(name, job.trace_ids[0], model=job.traces[0].model, device=job.traces[0].device)
    return _Job(job, side, beside, notes)


def _two_jobs(before: _Job, after: _Job) -> Comparison:
    old, new = before.job.traces, after.job.traces
    if not all(any(step.step_time_s > 0 for trace in side for step in trace.steps) for side in (old, new)):
        raise InputError(f"{before.side.name} or {after.side.name} has only steps that take no time.")
    step, change = compare_traces(old, new)
    notes = [*before.notes, *after.notes]
    if old[0].on_device != new[0].on_device:
        notes.append("Warning: only one of the two has device kernels. The other's times are the host's.")
    if len(old[0].steps) == len(new[0].steps) == 1:
        notes.append("Each trace has one step, so the noise is unknown, and 3% stands in for it.")
    if old[0].world_size != new[0].world_size:
        notes.append("Warning: the jobs differ in size, and a trace does not say how many tokens a step has.")
    environment = differences(trace_facts(before.job), trace_facts(after.job))
    comparison = Comparison("traces", before.side, after.side, environment, step=step, notes=tuple(notes))
    return replace(comparison, traces=change, beside=before.beside + after.beside)
