"""Makes Stagewise processes take turns at a store.

DuckDB's own lock fails at once and cannot say whether waiting would help. Ours is waited for, so when
DuckDB's is still taken afterwards, another program holds it. Ours is on the home folder itself: it needs no
file, works in a read-only home, and dies with its process.
"""

import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.spec.errors import StagewiseError

WAIT_FOR_STAGEWISE_S = 120.0
WAIT_FOR_OTHERS_S = 3.0


def attempts(patience_s: float) -> Iterator[None]:
    """Yield until the time is up, with short random pauses so that waiting processes do not fall in step."""
    deadline = time.monotonic() + patience_s
    yield
    while time.monotonic() < deadline:
        time.sleep(random.uniform(0.005, 0.04))
        yield


@contextmanager
def turn(home: Path, writing: bool) -> Iterator[bool]:
    """Hold the home, alone if writing. Yields False where only DuckDB's own lock is to be had."""
    if sys.platform == "win32":
        yield False
        return
    folder = os.open(home, os.O_RDONLY)
    try:
        yield _lock(folder, home, writing)
    finally:
        os.close(folder)


def _lock(folder: int, home: Path, writing: bool) -> bool:
    """False where the file system cannot lock a folder, as on NFS."""
    import fcntl

    for _ in attempts(WAIT_FOR_STAGEWISE_S):
        try:
            fcntl.flock(folder, (fcntl.LOCK_EX if writing else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:
            return False
        return True
    raise StagewiseError(
        f"Another stagewise command has been using the store in {home} for over "
        f"{WAIT_FOR_STAGEWISE_S:.0f} s. Let it finish, or end it, and try again."
    )
