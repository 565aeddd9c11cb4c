"""A queue of items still to be logged, and the one process of a home that works it off.

A command that only queues must stay quick, so queueing loads neither MLflow nor filelock.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.tracking.destination import URI_VARIABLE, Destination, TrackingError

_PACKAGE_PARENT = Path(__file__).resolve().parents[2]
_NICENESS = 5
_URGENT, _BULK = "urgent-", "bulk-"
_URGENT_FILES = f"{_URGENT}*.queued"


class Task(NamedTuple):
    """Make MLflow show this item as the store has it, which for a deleted item is not at all."""

    kind: str
    """search, profile or inference."""
    key: str
    best: int | None = 0
    """How many of a search's candidates to add, beside the recommended and the measured. None means all."""
    only_if_logged: bool = False

    @property
    def is_bulk(self) -> bool:
        """It can take minutes, so it gives way to the others."""
        return self.best is None


def log_file(destination: Destination) -> Path:
    return destination.state / "background.log"


def enqueue(destination: Destination, tasks: Iterable[Task]) -> None:
    with _writing(destination):
        for position, task in enumerate(tasks):
            name = f"{_BULK if task.is_bulk else _URGENT}{time.time_ns()}-{position:06}-{os.getpid()}"
            draft = destination.state / f"{name}.draft"
            draft.write_text(json.dumps(task._asdict()))
            draft.replace(draft.with_suffix(".queued"))


def start_worker(destination: Destination, worker_module: str) -> int:
    """Returns the id of the new process. It ends at once if another is working the queue off."""
    # -P keeps a `pipeline` of the user's own, in the current folder, from hiding ours.
    program = f"import sys; sys.path.append(sys.argv[1]); from {worker_module} import work; work(sys.argv[2])"
    with _writing(destination), log_file(destination).open("a") as log:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", program, _PACKAGE_PARENT, destination.home],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {URI_VARIABLE: destination.uri or ""},
            start_new_session=True,
        )
    if sys.platform != "win32":
        # It must not slow the command that is ending, or the user's next.
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, worker.pid, _NICENESS)
    worker.returncode = 0  # It is meant to outlive us; this keeps Popen from warning of that.
    return worker.pid


@contextmanager
def _writing(destination: Destination) -> Iterator[None]:
    try:
        destination.state.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise TrackingError(
            f"The queue for MLflow in {destination.state} cannot be written: {error.strerror}."
        ) from None


def is_running(destination: Destination) -> bool:
    if not _queued(destination):
        return False
    try:
        with _worker_lock(destination, wait_s=0) as is_ours:
            return not is_ours
    except OSError:  # No process can be at work in a read-only folder.
        return False


def has_urgent(destination: Destination) -> bool:
    return any(destination.state.glob(_URGENT_FILES))


def wait_for_urgent(destination: Destination, worker_module: str, patience_s: float = 120) -> None:
    """Until the leaders of every queued search are logged. A process that was killed is replaced."""
    if has_urgent(destination) and not is_running(destination):
        start_worker(destination, worker_module)
    deadline = time.monotonic() + patience_s
    while has_urgent(destination) and time.monotonic() < deadline:
        time.sleep(0.1)


def take_queued(destination: Destination) -> Iterator[tuple[Task, Path]]:
    """The first task and its file, until the caller has deleted them all; none if another process does."""
    # Look again after letting go of the lock: a task queued just before then started no process.
    while _queued(destination):
        with _worker_lock(destination, wait_s=1) as is_ours:
            if not is_ours:
                return
            while entries := _queued(destination):
                yield _read(entries[0]), entries[0]


def note_failure(destination: Destination, warning: str) -> None:
    """Nobody reads the background process's output, so the next command passes this on."""
    with suppress(OSError):
        _failure_file(destination).write_text(warning, encoding="utf-8")


def take_failure(destination: Destination) -> str | None:
    try:
        warning = _failure_file(destination).read_text(encoding="utf-8")
        _failure_file(destination).unlink()
    except OSError:
        return None
    return warning


def _failure_file(destination: Destination) -> Path:
    return destination.state / "failure.txt"


def _read(entry: Path) -> Task:
    try:
        return Task(**json.loads(entry.read_text()))
    except (ValueError, TypeError):  # The first release queued an empty file, named after the search.
        return Task("search", entry.stem, best=None)


def _queued(destination: Destination) -> list[Path]:
    return sorted(
        destination.state.glob("*.queued"), key=lambda entry: (not entry.match(_URGENT_FILES), entry)
    )


@contextmanager
def _worker_lock(destination: Destination, wait_s: float) -> Iterator[bool]:
    """Whether we got it. The wait outlasts a process that only looks whether it is taken."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(destination.state / "background.lock", timeout=wait_s).acquire()
    except Timeout:
        yield False
        return
    with lock:
        yield True
