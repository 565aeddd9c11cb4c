"""What `stagewise track` and `stagewise mlflow-ui` do. Here MLflow is the job, so its failure is an error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pipeline.report.terminal import notice
from pipeline.report.tracking import SearchStatus, TrackStatus, progress_bar
from pipeline.store.profiles import list_profiles
from pipeline.store.searches import SearchSummary, find_search, list_searches
from pipeline.store.store import Store
from pipeline.tracking.background import is_running
from pipeline.tracking.destination import find_destination
from pipeline.tracking.inference import stored_records
from pipeline.tracking.links import runs_link, view_link
from pipeline.tracking.logbook import Logbook, open_logbook
from pipeline.tracking.sync import log_profile, log_search
from pipeline.tracking.ui import serve


def track_status(store: Store, references: Sequence[str] = (), uri: str | None = None) -> TrackStatus:
    """How far MLflow is with these searches, or with all."""
    searches = _searches(store, references)
    with open_logbook(find_destination(store.home, uri), notice) as logbook:
        return _status(logbook, searches, new_runs=0)


def track_stored(
    store: Store, references: Sequence[str] = (), uri: str | None = None, best: int | None = None
) -> TrackStatus:
    """Log what MLflow lacks of these searches, or without any of the whole store, newest first."""
    searches = _searches(store, references)
    profiles = [] if references else list_profiles(store)
    inferences = [] if references else stored_records(store)
    with open_logbook(find_destination(store.home, uri), notice) as logbook:
        new_runs = 0
        for search in searches:
            with progress_bar(search.search_id) as show:
                new_runs += log_search(store, logbook, search.search_id, best, show).new_runs
        new_runs += sum(log_profile(store, logbook, profile.profile_id) for profile in profiles)
        new_runs += sum(logbook.log(record).new_runs for record in inferences)
        return _status(logbook, searches, new_runs)


@contextmanager
def open_ui(
    store: Store, reference: str | None, host: str, port: int | None
) -> Iterator[tuple[str, Callable[[], int] | None]]:
    """A link to a search's runs, and a function that waits for the UI; None if a team's server shows them."""
    destination = find_destination(store.home)
    search_id = _searches(store, [reference])[0].search_id if reference else None
    with open_logbook(destination, notice) as logbook:
        newest_first = [search_id] if search_id else [search.search_id for search in list_searches(store)]
        found = logbook.first_logged(newest_first)
        if found:
            logbook.save_view(*found)
    if found is None:
        subject = f"Search {search_id} is not" if search_id else "No search is"
        notice(f"{subject} in MLflow yet. Log it with: stagewise track")

    def link(address: str) -> str:
        return view_link(address, *found) if found else runs_link(address, "0")

    if destination.is_server:
        yield link(str(destination)), None
        return
    with serve(destination, host, port) as (address, server):
        # With a timeout, Python polls. A blocking wait would sleep through SIGINT, since Polars, which
        # MLflow imports, has the system restart the calls that this signal interrupts.
        yield link(address), lambda: server.wait(timeout=float("inf"))


def _searches(store: Store, references: Sequence[str]) -> list[SearchSummary]:
    with store.read():
        matches = [find_search(store, reference) for reference in references]
        searches = list_searches(store)
    for text in (text for match in matches for text in match.notices):
        notice(text)
    ids = {match.id for match in matches}
    return [search for search in searches if not ids or search.search_id in ids]


def _status(logbook: Logbook, searches: Sequence[SearchSummary], new_runs: int) -> TrackStatus:
    rows = [
        SearchStatus(s.search_id, s.name, s.model, s.candidates, logbook.logged_candidates(s.search_id))
        for s in searches
    ]
    return TrackStatus(str(logbook.destination), rows, new_runs, is_running(logbook.destination))
