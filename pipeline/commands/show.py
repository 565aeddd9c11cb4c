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
    from pipeline.report.plan import print_candidate
    from pipeline.report.terminal import print_json, print_notes, say
    from pipeline.store.store import Store
    from pipeline.workflows.plan_documents import shown_json
    from pipeline.workflows.show import show_candidate

    shown = show_candidate(Store(home), candidate)
    search, chosen, notes = shown
    if as_json:
        print_json(shown_json(shown))
    else:
        say(f"Rank {chosen.rank} of {len(search.result.candidates)} in search {search.search_id}")
        print_candidate(search.problem, chosen)
    print_notes(notes)
