"""`compare`: finds what the user named, and compares each of the others with the first."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import exists
from typing import get_args

from pipeline.history.comparison import Comparison, Kind
from pipeline.planning.options import PlanRequest
from pipeline.spec.errors import InputError
from pipeline.spec.option import option_name
from pipeline.store.names import UnknownName
from pipeline.store.profiles import find_profile
from pipeline.store.runs import match_run
from pipeline.store.searches import find_candidate
from pipeline.store.store import Store
from pipeline.store.traces import match_traces
from pipeline.workflows.compare_clusters import compare_clusters, match_cluster

_FINDERS: dict[Kind, Callable[[Store, str], tuple[str, ...]]] = {
    "profiles": lambda store, reference: find_profile(store, reference).notices,
    "searches": lambda store, reference: find_candidate(store, reference)[0].notices,
    "runs": lambda store, reference: match_run(store, reference).notices,
    "traces": lambda store, reference: match_traces(store, reference).notices,
    "clusters": match_cluster,
}
"""Each returns what the user should know about how the name was resolved. The first kind is tried first."""


def compare(
    store: Store,
    references: Sequence[str],
    request: PlanRequest | None = None,
    *,
    candidate: str | None = None,
    kind: str | None = None,
) -> list[Comparison]:
    """`references` name profiles, searches (as SEARCH[:RANK]), runs, traces or clusters. Nothing is stored.

    For profiles, `request` gives a job, or `candidate` a stored plan, to price under each. One run or trace
    alone is set beside its plan, or beside `candidate`.
    """
    request = request or PlanRequest()
    with store.read():
        alone = len(references) == 1 and kind is None and measured_kind(store, references[0])
        if len(references) < 2 and not alone and (not references or kind not in ("runs", "traces")):
            raise InputError("Name at least two profiles, searches or runs, as stagewise compare OLD NEW.")
        found_kind, notices = _kind_of(store, references, alone or kind)
    if found_kind == "profiles":
        from pipeline.workflows.compare_profiles import compare_profiles

        comparisons = compare_profiles(store, references, request, candidate)
    else:
        unused = [option_name(name) for name in request.given() if name != "calibration"]
        if unused := unused + ["--candidate"] * (bool(candidate) and len(references) > 1):
            why = "" if found_kind == "clusters" else f" Stored {found_kind} have their own jobs."
            raise InputError(f"{', '.join(unused)}: only for profiles.{why}")
        comparisons = _compare_stored(store, found_kind, references, candidate, request.calibration)
    return [_with_notices(each, notices) for each in comparisons]


def measured_kind(store: Store, reference: str) -> Kind | None:
    """Whether a name is that of a run or of a trace."""
    kinds: tuple[Kind, ...] = ("runs", "traces")
    for kind in kinds:
        with suppress(UnknownName):
            _FINDERS[kind](store, reference)
            return kind
    return None


def _compare_stored(
    store: Store, kind: Kind, references: Sequence[str], candidate: str | None, calibration: str | None
) -> list[Comparison]:
    if kind == "clusters":
        return compare_clusters(store, references)
    if kind == "searches":
        from pipeline.workflows.compare_searches import compare_searches

        return compare_searches(store, references, calibration)
    if kind == "runs":
        from pipeline.workflows.compare_runs import compare_runs, run_against_plan

        if len(references) == 1:
            return [run_against_plan(store, references[0], candidate, calibration)]
        return compare_runs(store, references, calibration)
    from pipeline.workflows.compare_traces import compare_traced_jobs, trace_alone

    if len(references) == 1:
        return [trace_alone(store, references[0], candidate, calibration)]
    return compare_traced_jobs(store, references, calibration)


def _with_notices(comparison: Comparison, notices: Sequence[str]) -> Comparison:
    same = comparison.before.id == comparison.after.id
    itself = [f"Both names mean {comparison.before.id}: it is compared with itself."] * same
    return replace(comparison, notes=tuple(dict.fromkeys((*notices, *itself, *comparison.notes))))


def _kind_of(store: Store, references: Sequence[str], asked: str | None) -> tuple[Kind, list[str]]:
    if asked is not None and asked.lower() not in _FINDERS:
        raise InputError(f"Unknown --kind {asked!r}. Use {', '.join(get_args(Kind))}.")
    found: dict[Kind, dict[str, tuple[str, ...]]] = {}
    errors: dict[Kind, UnknownName] = {}
    for kind, find in _FINDERS.items():
        if asked is None or asked.lower() == kind:
            found[kind] = {}
            for reference in references:
                try:
                    found[kind][reference] = find(store, reference)
                except UnknownName as error:
                    errors.setdefault(kind, error)
    whole = [kind for kind in found if kind not in errors]
    if not whole:
        raise _not_of_one_kind(references, {kind: set(names) for kind, names in found.items()}, errors)
    notices = [notice for notices in found[whole[0]].values() for notice in notices]
    notices += [
        f"These are names of {other} too. To compare those, add --kind {other}." for other in whole[1:]
    ]
    return whole[0], notices


def _not_of_one_kind(
    references: Sequence[str], known: dict[Kind, set[str]], errors: dict[Kind, UnknownName]
) -> InputError:
    if all(any(reference in names for names in known.values()) for reference in references):
        kinds = [f"{', '.join(sorted(names))} among the {kind}" for kind, names in known.items() if names]
        return InputError(f"Only things of one kind can be compared. Found {'; '.join(kinds)}.")
    error = errors[max(known, key=lambda kind: len(known[kind]))]
    if any(map(exists, references)):
        return InputError(f"{error} Files are compared once stored: run stagewise ingest PATH --name NAME.")
    return error
