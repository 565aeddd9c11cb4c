"""`stagewise rerun`."""

from typing import Annotated

import typer

from pipeline.commands import options


def rerun(
    search: Annotated[str, typer.Argument(metavar="SEARCH", help="A search's id, its name or last.")],
    track: options.Track = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Run a stored search again, from the curves, links and constants that it recorded.

    Example: stagewise rerun last
    """
    from pipeline.report.plan_json import search_json
    from pipeline.report.plan_screen import print_answer, print_other_notes
    from pipeline.report.terminal import notice, print_json, print_warnings, say
    from pipeline.store.store import Store
    from pipeline.workflows.plan import rerun_search, same_result
    from pipeline.workflows.tracking import check_track, track_search

    check_track(track)
    store = Store(home)
    old, new = rerun_search(store, search)
    same = same_result(old, new)
    notes = print_warnings(new.result.notes)
    if as_json:
        print_json({**search_json(new), "rerun_of": old.search_id, "same_result": same})
    else:
        print_answer(new)
    print_other_notes(notes, verbose=False)
    versions = f"cost model {old.cost_model_version} then, {new.cost_model_version} now"
    verdict = "is the same as" if same else f"differs ({versions}) from"
    (notice if as_json else say)(f"Stored as search {new.search_id}. The result {verdict} {old.search_id}.")
    track_search(store, new.search_id, track)
    if not new.result.candidates:
        raise typer.Exit(1)
