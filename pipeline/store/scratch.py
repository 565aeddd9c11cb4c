"""Temporary folders that do not outlive their process for long, however it ends."""

import os
import platform
import shutil
import signal
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# A lock may not reach across the hosts of a shared disk, so each host clears up only after itself.
_PREFIX = f".stagewise-draft-{zlib.crc32(os.fsencode(platform.node())):08x}-"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder in `parent`, by default in the system's temporary folder.

    It is locked while in use. Whatever is found unlocked was left by `kill -9`, and is removed first.
    """
    parent = parent or Path(tempfile.gettempdir())
    for leftover in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(leftover, wait=False) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(leftover)
    with ExitStack() as stack:
        while True:
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            with suppress(FileNotFoundError):
                stack.enter_context(_locked(folder, wait=True))
            if folder.exists():  # Another process may have removed it before it was locked.
                break
        stack.enter_context(_removed_when_terminated(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Yields False if another process has the lock, or the file system has no locks."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        is_ours = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_ours = True
        yield is_ours
    finally:
        os.close(descriptor)


@contextmanager
def _removed_when_terminated(folder: Path) -> Iterator[None]:
    """A plain `kill` ends Python without running any clean-up. A program's own handler is left alone."""
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    ):
        yield
        return

    def terminate(*_: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
