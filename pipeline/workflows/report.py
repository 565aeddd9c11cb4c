"""`report`: the HTML page of a search, or of a comparison."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.planning.options import PlanRequest
from pipeline.report.html.search import search_html
from pipeline.report.terminal import short_id
from pipeline.spec.errors import InputError
from pipeline.spec.option import option_name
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
    """One reference is a search, as SEARCH[:RANK]. Several are compared, as by `compare`."""
    if len(references) > 1:
        from pipeline.report.html.comparison import comparison_html
        from pipeline.workflows.compare import compare

        comparisons = compare(store, references, request, candidate=candidate, kind=kind)
        ids = f"{short_id(comparisons[0].before.id)}-{short_id(comparisons[-1].after.id)}"
        return Report(comparison_html(comparisons), f"comparison-{ids}.html", ())
    unused = [option_name(name) for name in (request or PlanRequest()).given()]
    if unused := unused + ["--candidate"] * bool(candidate) + ["--kind"] * bool(kind):
        raise InputError(f"{', '.join(unused)}: only for a comparison. Name two things, or one search alone.")
    with store.read():
        match, rank = find_candidate(store, references[0] if references else "last")
        # A search in which nothing fits has a report too, but no rank.
        search = load_search(store, match.id) if rank == 1 else load_candidate(store, f"{match.id}:{rank}")[0]
    return Report(search_html(search, rank), f"search-{short_id(match.id)}.html", match.notices)
