"""A queue of searches still to be logged, and the one process of a home that works it off."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.tracking.destination import URI_VARIABLE, Destination

_PACKAGE_PARENT = Path(__file__).resolve().parents[2]


def log_file(destination: Destination) -> Path:
    return destination.state / "background.log"


def enqueue(destination: Destination, search_id: str, worker_module: str) -> int | None:
    """Queue a search. Returns the id of the process started for it; None if one is at work already."""
    (destination.state / f"{search_id}.queued").touch()
    if is_running(destination):
        return None
    # -P keeps a `pipeline` of the user's own, in the current folder, from hiding ours.
    program = f"import sys; sys.path.append(sys.argv[1]); from {worker_module} import work; work(sys.argv[2])"
    with log_file(destination).open("w") as log:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", program, _PACKAGE_PARENT, destination.home],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {URI_VARIABLE: destination.uri or ""},
            start_new_session=True,
        )
    worker.returncode = 0  # It is meant to outlive us; this keeps Popen from warning of that.
    return worker.pid


def is_running(destination: Destination) -> bool:
    try:
        with _worker_lock(destination, timeout_s=0):
            return False
    except Timeout:
        return True


def take_queued(destination: Destination) -> Iterator[str]:
    """Search ids until the queue is empty; none if another process is working it off."""
    # Look again after letting go of the lock: a search queued just before then started no process.
    while _queued(destination):
        try:
            lock = _worker_lock(destination, timeout_s=1).acquire()
        except Timeout:
            return
        with lock:
            while entries := _queued(destination):
                yield entries[0].stem
                entries[0].unlink(missing_ok=True)


def _queued(destination: Destination) -> list[Path]:
    return sorted(destination.state.glob("*.queued"))


def _worker_lock(destination: Destination, timeout_s: float) -> FileLock:
    return FileLock(destination.state / "background.lock", timeout=timeout_s)
