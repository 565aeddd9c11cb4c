"""`stagewise show`."""

from typing import Annotated

import typer

from pipeline.commands import options


def show(
    candidate: Annotated[
        str,
        typer.Argument(metavar="SEARCH[:RANK]", help="A search's id, its name or last; the best by default."),
    ] = "last",
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Explain a candidate: its step time term by term, and each stage's time and memory.

    Example: stagewise show last:2
    """
    from pipeline.report.plan import print_candidate, print_notes
    from pipeline.report.plan_terms import explained_json
    from pipeline.report.terminal import print_json, say
    from pipeline.store.searches import find_candidate, load_candidate
    from pipeline.store.store import Store

    store = Store(home)
    with store.read():
        match, _ = find_candidate(store, candidate)
        search, chosen = load_candidate(store, candidate, rejections=False)
    notes = (*match.notices, *search.result.notes)
    if as_json:
        document = explained_json(search.problem, chosen, notes)
        print_json({**document, "profile_id": search.profile_id, "search_id": search.search_id})
    else:
        say(f"Rank {chosen.rank} of {len(search.result.candidates)} in search {search.search_id}")
        print_candidate(search.problem, chosen)
    print_notes(notes)
