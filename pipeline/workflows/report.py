"""`report`: the HTML page of a search, or of a comparison."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.planning.options import PlanRequest
from pipeline.report.html.search import search_html
from pipeline.report.terminal import short_id
from pipeline.spec.errors import InputError
from pipeline.spec.option import option_name
from pipeline.store.names import UnknownName
from pipeline.store.searches import find_candidate, load_candidate, load_search
from pipeline.store.store import Store


class Report(NamedTuple):
    html: str
    file_name: str
    """Made of ids, so that no name of the user's becomes a path."""
    notes: tuple[str, ...]


def report(
    store: Store,
    references: Sequence[str],
    request: PlanRequest | None = None,
    *,
    candidate: str | None = None,
    kind: str | None = None,
) -> Report:
    """One reference is a search, as SEARCH[:RANK]. Several, or a run or a trace, go to `compare`."""
    if len(references) > 1 or (references and _is_measured(store, references[0])):
        from pipeline.report.html.comparison import comparison_html
        from pipeline.workflows.compare import compare

        comparisons = compare(store, references, request, candidate=candidate, kind=kind)
        # A cluster's id is its name.
        sides = comparisons[0].before, comparisons[-1].after
        ids = "-".join(re.sub(r"\W", "_", short_id(side.id)) for side in sides)
        return Report(comparison_html(comparisons), f"comparison-{ids}.html", ())
    unused = [option_name(name) for name in (request or PlanRequest()).given()]
    if unused := unused + ["--candidate"] * bool(candidate) + ["--kind"] * bool(kind):
        raise InputError(f"{', '.join(unused)}: only for a comparison. Name two things, or one search alone.")
    with store.read():
        reference = references[0] if references else "last"
        match, rank = find_candidate(store, reference)
        # A search in which nothing fits has a report too, but no rank.
        search = load_search(store, match.id) if rank == 1 else load_candidate(store, f"{match.id}:{rank}")[0]
    is_named = rank > 1 or reference.endswith(":1")
    return Report(
        search_html(search, rank if is_named else None), f"search-{short_id(match.id)}.html", match.notices
    )


def _is_measured(store: Store, reference: str) -> bool:
    """A name that is also a search's means the search."""
    try:
        find_candidate(store, reference)
    except UnknownName:
        from pipeline.workflows.compare import measured_kind

        return reference != "last" and measured_kind(store, reference) is not None
    return False
