"""`compare`: finds what the user named, and compares each of the others with the first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os.path import exists
from typing import get_args

from pipeline.history.comparison import Comparison, Kind
from pipeline.planning.options import PlanRequest
from pipeline.spec.errors import InputError
from pipeline.spec.option import option_name
from pipeline.store.links import clusters_with_links
from pipeline.store.names import UnknownName
from pipeline.store.profiles import find_profile
from pipeline.store.runs import match_run
from pipeline.store.searches import find_candidate
from pipeline.store.store import Store

_FINDERS: dict[Kind, Callable[[Store, str], tuple[str, ...]]] = {
    "profiles": lambda store, reference: find_profile(store, reference).notices,
    "searches": lambda store, reference: find_candidate(store, reference)[0].notices,
    "runs": lambda store, reference: match_run(store, reference).notices,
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
    """`references` name profiles, searches (as SEARCH[:RANK]) or measured runs. Nothing is stored.

    For profiles, `request` gives a job, or `candidate` a stored plan, to price under each.
    """
    if len(references) < 2:
        raise InputError("Name at least two profiles, searches or runs, as stagewise compare OLD NEW.")
    request = request or PlanRequest()
    with store.read():
        found_kind, notices = _kind_of(store, references, kind)
    if found_kind == "profiles":
        from pipeline.workflows.compare_profiles import compare_profiles

        comparisons = compare_profiles(store, references, request, candidate)
    else:
        from pipeline.workflows.compare_stored import compare_runs, compare_searches

        unused = [option_name(name) for name in request.given() if name != "calibration"]
        if unused := unused + ["--candidate"] * bool(candidate):
            raise InputError(
                f"{', '.join(unused)}: only for profiles. Stored {found_kind} have their own jobs."
            )
        run = compare_searches if found_kind == "searches" else compare_runs
        comparisons = run(store, references, request.calibration)
    return [_with_notices(each, notices) for each in comparisons]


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
        _refuse_clusters(store, references)
        raise _not_of_one_kind(references, {kind: set(names) for kind, names in found.items()}, errors)
    notices = [notice for notices in found[whole[0]].values() for notice in notices]
    notices += [
        f"These are names of {other} too. To compare those, add --kind {other}." for other in whole[1:]
    ]
    return whole[0], notices


def _refuse_clusters(store: Store, references: Sequence[str]) -> None:
    """Whoever has ingested two clusters' nccl-tests output tries their names first."""
    if set(references) <= set(clusters_with_links(store)):
        raise InputError(
            f"{' and '.join(references)} are clusters, and their links are compared through a job. "
            "Run the same search with --cluster NAME --name NAME for each, and then this command again."
        )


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
