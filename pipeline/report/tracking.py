"""How far MLflow is with the store's searches."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pipeline.report.ingest import counted
from pipeline.report.terminal import notice, print_table, say

_LINE_EVERY = 100


class SearchStatus(NamedTuple):
    search_id: str
    name: str | None
    model: str
    candidates: int
    logged: int


class TrackStatus(NamedTuple):
    destination: str
    searches: list[SearchStatus]
    new_runs: int
    background: bool
    """Whether this home's background process is at work."""
    updated_runs: int
    deleted_runs: int


@contextmanager
def progress_bar(subject: str = "candidates") -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). Without a terminal it prints a line now and then instead."""
    if not sys.stderr.isatty():

        def print_line(done: int, total: int) -> None:
            if done % _LINE_EVERY == 0 and done < total:
                notice(f"Logging {subject} to MLflow: {done:,} of {total:,}")

        yield print_line
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(f"Logging {subject} to MLflow", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def status_json(status: TrackStatus) -> dict[str, Any]:
    return status._asdict() | {"searches": [search._asdict() for search in status.searches]}


def print_status(status: TrackStatus) -> None:
    counts = {"added": status.new_runs, "updated": status.updated_runs, "deleted": status.deleted_runs}
    changes = ", ".join(f"{counted(count, 'run')} {word}" for word, count in counts.items() if count)
    say(f"MLflow at {status.destination}" + f": {changes}" * bool(changes))
    if not status.searches:
        say("This store has no searches yet.")
        return
    print_table(("search", "name", "model", "candidates", "logged"), status.searches, left=(0, 1, 2))
    missing = sum(search.candidates - search.logged for search in status.searches)
    if missing <= 0:
        say("Every candidate is logged.")
    elif status.background:
        say(f"{missing:,} candidates are not logged yet. The background process is at work.")
    else:
        say(f"{missing:,} candidates are not logged. Log them with: stagewise track")
