"""What `stagewise track` and `stagewise mlflow-ui` do. Here MLflow is the job, so its failure is an error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pipeline.report.terminal import notice
from pipeline.report.tracking import SearchStatus, TrackStatus, progress_bar
from pipeline.store.searches import SearchSummary, find_search, list_searches
from pipeline.store.store import Store
from pipeline.tracking.background import Task, is_running, take_failure, wait_for_urgent
from pipeline.tracking.destination import find_destination
from pipeline.tracking.links import runs_link
from pipeline.tracking.logbook import Logbook, open_logbook
from pipeline.tracking.sync import delete_missing, save_view, stored_keys, sync
from pipeline.tracking.ui import serve
from pipeline.workflows.tracking import WORKER


def track_status(store: Store, references: Sequence[str] = (), uri: str | None = None) -> TrackStatus:
    """How far MLflow is with these searches, or with all."""
    searches, destination = _searches(store, references), find_destination(store.home, uri)
    if failure := take_failure(destination):
        notice(failure)
    with open_logbook(destination, notice, read_only=True) as logbook:
        return _status(logbook, searches)


def track_stored(
    store: Store, references: Sequence[str] = (), uri: str | None = None, best: int | None = None
) -> TrackStatus:
    """Make MLflow equal to these searches, or without any to the whole store, newest first."""
    searches, destination = _searches(store, references), find_destination(store.home, uri)
    take_failure(destination)  # This is the remedy that it names.
    with open_logbook(destination, notice) as logbook:
        for search in searches:
            with progress_bar(search.search_id) as show:
                sync(store, logbook, Task("search", search.search_id, best), show)
        if not references:
            for kind in ("profile", "inference"):
                for key in stored_keys(store, kind):
                    sync(store, logbook, Task(kind, key))
            delete_missing(store, logbook)
        return _status(logbook, searches)


def item_link(store: Store, address: str, kind: str, keys: Sequence[str]) -> str | None:
    """A link to the first of these items that is logged. It waits for what was just queued."""
    destination = find_destination(store.home)
    wait_for_urgent(destination, WORKER)
    with open_logbook(destination, notice) as logbook:
        logged = logbook.logged_keys(kind)
        key = next((each for each in keys if each in logged), None)
        if key and kind == "search":
            save_view(store, logbook, key)
        return logbook.link(address, kind, key) if key else None


@contextmanager
def open_ui(
    store: Store, reference: str | None, host: str, port: int | None
) -> Iterator[tuple[str, Callable[[], int] | None]]:
    """A link to a search's runs, and a function that waits for the UI; None if a team's server shows them."""
    destination = find_destination(store.home)
    search_ids = [search.search_id for search in _searches(store, [reference] if reference else [])]
    link = item_link(store, "", "search", search_ids)
    if failure := take_failure(destination):
        notice(failure)
    if link is None:
        subject = f"Search {search_ids[0]} is not" if reference else "No search is"
        notice(f"{subject} in MLflow yet. Log it with: stagewise track")
        link = runs_link("", "0")
    if destination.is_server:
        yield f"{destination}{link}", None
        return
    with serve(destination, host, port) as (address, server):
        # With a timeout, Python polls. A blocking wait would sleep through SIGINT, since Polars, which
        # MLflow imports, has the system restart the calls that this signal interrupts.
        yield address + link, lambda: server.wait(timeout=float("inf"))


def _searches(store: Store, references: Sequence[str]) -> list[SearchSummary]:
    with store.read():
        matches = [find_search(store, reference) for reference in references]
        searches = list_searches(store)
    for text in (text for match in matches for text in match.notices):
        notice(text)
    ids = {match.id for match in matches}
    return [search for search in searches if not ids or search.search_id in ids]


def _status(logbook: Logbook, searches: Sequence[SearchSummary]) -> TrackStatus:
    rows = [
        SearchStatus(s.search_id, s.name, s.model, s.candidates, logbook.logged_candidates(s.search_id))
        for s in searches
    ]
    added, updated, deleted = (logbook.changes[word] for word in ("added", "updated", "deleted"))
    return TrackStatus(
        str(logbook.destination), rows, added, is_running(logbook.destination), updated, deleted
    )
