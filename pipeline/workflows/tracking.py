"""Keeps MLflow up with the store. The store is the record, so a failure here never costs a result."""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pipeline.report.terminal import notice
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.store.kinds import INFERENCES, MEASURED_RUNS, PROFILES, SEARCHES, Selection
from pipeline.store.store import Store
from pipeline.tracking import background
from pipeline.tracking.background import Task
from pipeline.tracking.destination import Destination, find_destination

if TYPE_CHECKING:
    from pipeline.tracking.logbook import Logbook

AT_ONCE = 100
"""So many of a search's candidates are logged first: in a script, before the search returns."""
WORKER = __name__
"""The module whose `work` is the background process."""

Mode = Literal["default", "all", "background", "none"] | int


def check_track(mode: str | int | None) -> Mode:
    """Read `--track`. Call it before the work, so that a typing error costs nothing."""
    text = ("" if mode is None else str(mode)).strip().lower()
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text) or "none"
    modes: dict[str, Mode] = {"": "default", "all": "all", "background": "background", "none": "none"}
    if text not in modes:
        raise InputError(f"--track {mode!r} is not all, background, none or a number of candidates.")
    return modes[text]


def search_tasks(search_id: str, mode: Mode) -> list[Task]:
    """The leaders come first, so that they can be browsed while the rest is logged."""
    if isinstance(mode, int):
        return [Task("search", search_id, mode)]
    return [Task("search", search_id, AT_ONCE), Task("search", search_id, best=None)]


def track_search(store: Store, search_id: str, mode: str | int | None = None) -> None:
    """Log a stored search and its profile."""
    wanted = check_track(mode)
    if wanted == "none":
        return
    tasks = search_tasks(search_id, wanted)
    with _or_warn(f"stagewise track {search_id}"):
        if wanted == "background":
            hand_over(store, tasks)
            notice("Logging to MLflow in the background. Browse the candidates: stagewise mlflow-ui")
            return
        from pipeline.report.tracking import progress_bar
        from pipeline.tracking.sync import sync

        with _logbook(store) as logbook:
            with progress_bar() as show:
                progress = sync(store, logbook, tasks[-1 if wanted == "all" else 0], show)
            notice(
                f"Logged {progress.logged:,} of {progress.candidates:,} candidates to MLflow. "
                f"Browse them: {_where(logbook, tasks[0])}"
            )
        if wanted == "default" and progress.logged < progress.candidates:
            destination = logbook.destination
            was_running = background.is_running(destination)
            pid = hand_over(store, tasks[1:])
            worker = "The background process at work" if was_running else f"A background process (pid {pid})"
            notice(f"{worker} logs the rest, then ends. Progress: stagewise track --status")


def track_profile(store: Store, profile_id: str, mode: str | int | None = None) -> None:
    _track(store, [Task("profile", profile_id)], mode)


def track_inference(store: Store, inference_id: str, mode: str | int | None = None) -> None:
    _track(store, [Task("inference", inference_id)], mode)


def track_ingested(
    store: Store, profile_ids: Sequence[str], search_ids: Sequence[str], mode: str | None
) -> None:
    """Show measured runs on their candidates. Without `all`, a new profile waits for its first search."""
    tasks = [Task("search", search_id) for search_id in search_ids]
    if check_track(mode) == "all":
        tasks += [Task("profile", profile_id) for profile_id in profile_ids]
    _track(store, tasks, mode)


def track_labelled(store: Store, kind: str, keys: Sequence[str], mode: str | None) -> None:
    """Update what is logged of these searches, or of these profiles and the searches that rest on them."""
    from pipeline.store.deletion import searches_resting_on

    items = [(kind, key) for key in keys]
    if kind == "profile" and keys:
        items += [("search", key) for key in searches_resting_on(store, list(keys))]
    _update(store, items, mode)


@contextmanager
def tracked_deletion(store: Store, selection: Selection, mode: str | None) -> Iterator[None]:
    """The block deletes the selection from the store, and MLflow then follows."""
    from pipeline.store.runs import list_runs
    from pipeline.tracking.ownership import note_deleted

    kinds = {"search": SEARCHES, "profile": PROFILES, "inference": INFERENCES}
    items = [(word, key) for word, kind in kinds.items() for key in selection.get(kind, ())]
    run_ids = set(selection.get(MEASURED_RUNS, ()))
    measured = {run.search_id for run in list_runs(store) if run.run_id in run_ids} if run_ids else set()
    yield
    note_deleted(store.home, [key for _, key in items])
    _update(store, items + [("search", key) for key in sorted(filter(None, measured))], mode)


def hand_over(store: Store, tasks: Sequence[Task]) -> int:
    """Leave the tasks to the background process. Returns the id of the process started for them."""
    destination = find_destination(store.home)
    if failure := background.take_failure(destination):
        notice(failure)
    background.enqueue(destination, tasks)
    return background.start_worker(destination, WORKER)


def work(home: str) -> None:
    """The background process: it works the queue off, and ends."""
    store = Store(Path(home))
    destination = find_destination(store.home)
    for task, entry in background.take_queued(destination):
        if _work_on(store, destination, task):
            entry.unlink(missing_ok=True)


class _GivesWay(Exception):
    pass


def _work_on(store: Store, destination: Destination, task: Task) -> bool:
    """False if the task has given way to an urgent one, and is to be taken up again."""
    from pipeline.tracking.sync import sync

    def give_way(_done: int, _total: int) -> None:
        if task.is_bulk and background.has_urgent(destination):
            raise _GivesWay

    def warn(warning: str) -> None:
        notice(warning)
        background.note_failure(destination, warning)

    try:
        with (
            _or_warn("stagewise track", warn, "Logging in the background failed: "),
            _logbook(store) as logbook,
        ):
            sync(store, logbook, task, give_way)
    except _GivesWay:
        return False
    except Exception as error:  # Left in the queue, the task would stop every later process too.
        traceback.print_exc()
        warn(
            f"Warning: logging in the background failed ({error!r}). See {background.log_file(destination)}."
        )
    return True


def _update(store: Store, items: Sequence[tuple[str, str]], mode: str | None) -> None:
    """A home that has never logged here is spared the seconds that MLflow takes to load."""
    destination = find_destination(store.home)
    if destination.state.exists() or (destination.uri is None and destination.database.exists()):
        _track(store, [Task(kind, key, only_if_logged=True) for kind, key in items], mode)


def _track(store: Store, tasks: Sequence[Task], mode: str | int | None) -> None:
    wanted = check_track(mode)
    if wanted == "none" or not tasks:
        return
    with _or_warn("stagewise track"):
        if wanted == "background":
            hand_over(store, tasks)
            notice("Updating MLflow in the background.")
            return
        from pipeline.tracking.sync import sync

        with _logbook(store) as logbook:
            for task in tasks:
                sync(store, logbook, task)
            if not tasks[-1].only_if_logged:
                notice(f"Logged to MLflow. See it: {_where(logbook, tasks[-1])}")


def _where(logbook: "Logbook", task: Task) -> str:
    destination = logbook.destination
    link = logbook.link(str(destination), task.kind, task.key) if destination.is_server else None
    return link or "stagewise mlflow-ui"


@contextmanager
def _logbook(store: Store) -> Iterator["Logbook"]:
    from pipeline.tracking.logbook import open_logbook

    with open_logbook(find_destination(store.home), notice) as logbook:
        yield logbook


@contextmanager
def _or_warn(remedy: str, warn: Callable[[str], None] = notice, opening: str = "") -> Iterator[None]:
    try:
        yield
    except StagewiseError as error:
        warn(f"Warning: {opening}{error} The store has the result. Bring MLflow up to date with: {remedy}")
