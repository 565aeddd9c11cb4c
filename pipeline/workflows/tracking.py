"""Keeps MLflow up with the store. The store is the record, so a failure here never costs a result."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pipeline.report.terminal import notice
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.store.store import Store

if TYPE_CHECKING:
    from pipeline.tracking.logbook import Logbook
    from pipeline.tracking.records import RunRecord

AT_ONCE = 100
"""By default, so many candidates are logged before a search returns."""

Mode = Literal["default", "all", "none"] | int


def check_track(mode: str | int | None) -> Mode:
    """Read `--track`. Call it before the work, so that a typing error costs nothing."""
    text = ("" if mode is None else str(mode)).strip().lower()
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text) or "none"
    modes: dict[str, Mode] = {"": "default", "all": "all", "none": "none"}
    if text not in modes:
        raise InputError(f"--track {mode!r} is not all, none or a number of candidates.")
    return modes[text]


def track_search(
    store: Store, search_id: str, mode: str | int | None = None, ui: str | None = None
) -> str | None:
    """Log a stored search and its profile. Returns a link to its runs: on the server, or else under `ui`."""
    wanted = check_track(mode)
    if wanted == "none":
        return None
    from pipeline.report.tracking import progress_bar
    from pipeline.tracking.background import enqueue
    from pipeline.tracking.links import runs_link
    from pipeline.tracking.sync import log_search

    best = AT_ONCE if wanted == "default" else None if wanted == "all" else wanted
    with _or_warn(store, f"stagewise track {search_id}") as opening, opening as logbook:
        with progress_bar() as show:
            progress = log_search(store, logbook, search_id, best, show)
        destination = logbook.destination
        address = str(destination) if destination.is_server else ui
        link = runs_link(address, progress.experiment_id, search_id) if address else None
        notice(
            f"Logged {progress.logged:,} of {progress.candidates:,} candidates to MLflow. "
            f"Browse them: {link or 'stagewise mlflow-ui'}"
        )
        if wanted == "default" and progress.logged < progress.candidates:
            pid = enqueue(destination, search_id, __name__)
            worker = f"A background process (pid {pid})" if pid else "The background process at work"
            notice(f"{worker} logs the rest, then ends. Progress: stagewise track --status")
        return link
    return None


def track_profile(store: Store, profile_id: str, mode: str | int | None = None) -> None:
    if check_track(mode) != "none":
        track_ingested(store, [profile_id], [], "all")


def track_ingested(
    store: Store, profile_ids: Sequence[str], search_ids: Sequence[str], mode: str | None
) -> None:
    """Show new measured runs on their candidates. Without `all`, a profile waits for its first search."""
    wanted = check_track(mode)
    profile_ids = profile_ids if wanted == "all" else []
    if wanted == "none" or not (profile_ids or search_ids):
        return
    from pipeline.tracking.sync import log_profile, log_search

    with _or_warn(store, "stagewise track") as opening, opening as logbook:
        for profile_id in profile_ids:
            log_profile(store, logbook, profile_id)
        for search_id in search_ids:
            log_search(store, logbook, search_id, best=0)
        notice(f"Logged to MLflow at {logbook.destination}.")


def track_records(
    store: Store, records: Sequence["RunRecord"], mode: str | int | None = None, ui: str | None = None
) -> str | None:
    """Log runs that have no children, each key once. Returns a link to the last, as `track_search` does."""
    if check_track(mode) == "none" or not records:
        return None
    from pipeline.tracking.links import run_link

    with _or_warn(store, "stagewise track") as opening, opening as logbook:
        last = [logbook.log(record) for record in records][-1]
        address = str(logbook.destination) if logbook.destination.is_server else ui
        link = run_link(address, last.experiment_id, last.run_id) if address else None
        notice(f"Logged to MLflow. See it: {link or 'stagewise mlflow-ui'}")
        return link
    return None


def work(home: str) -> None:
    """The background process: it logs the queued searches whole, and ends."""
    from pipeline.tracking.background import take_queued
    from pipeline.tracking.destination import find_destination
    from pipeline.tracking.sync import log_search

    store = Store(Path(home))
    for search_id in take_queued(find_destination(store.home)):
        with _or_warn(store, f"stagewise track {search_id}") as opening, opening as logbook:
            log_search(store, logbook, search_id)


@contextmanager
def _or_warn(store: Store, remedy: str) -> Iterator["AbstractContextManager[Logbook]"]:
    """A logbook still to be opened, so that a failure to open it is caught like any other."""
    from pipeline.tracking.destination import find_destination
    from pipeline.tracking.logbook import open_logbook

    try:
        yield open_logbook(find_destination(store.home), notice)
    except StagewiseError as error:
        notice(f"Warning: {error} The result is stored. Log it later with: {remedy}")
