"""The DuckDB file in a home, and short connections to it."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import duckdb
from duckdb import DuckDBPyConnection

from pipeline.spec.errors import InputError
from pipeline.store.failures import damaged_store, explain, is_forbidden, is_held, newer_store, using_scratch
from pipeline.store.locking import WAIT_FOR_OTHERS_S, WAIT_FOR_STAGEWISE_S, attempts, turn
from pipeline.store.migrations import has_current_views, latest_version, migrate, stored_version
from pipeline.store.scratch import scratch_folder

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "storage_compatibility_version": "v1.4.0",
    # SQL must never start a download, or read a Python variable as a table.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}

_DRAFT = ".new-store-"

# DuckDB lets a process open a file in one mode at a time, so threads take turns and nested uses share.
_THREADS = threading.RLock()
_OPEN: dict[Path, tuple[DuckDBPyConnection, bool]] = {}


def default_home() -> Path:
    if chosen := os.environ.get("STAGEWISE_HOME"):
        return Path(chosen)
    from platformdirs import user_data_path

    return user_data_path("stagewise", appauthor=False)


def connect(path: Path | None, read_only: bool = False) -> DuckDBPyConnection:
    """Open a DuckDB file, or a database in memory, with the settings that all of ours have."""
    connection = duckdb.connect(path or ":memory:", read_only=read_only, config=_SETTINGS)
    connection.execute("SET enable_progress_bar = false")
    return connection


def log_of(path: Path) -> Path:
    """DuckDB's write-ahead log for a file."""
    return path.with_name(f"{path.name}.wal")


def copy_with_log(path: Path, copy: Path) -> None:
    """After a crash the last commits are in the log only."""
    if log_of(path).exists():
        shutil.copyfile(log_of(path), log_of(copy))
    shutil.copyfile(path, copy)


class Store:
    """A handle on a home's store. It holds nothing open: each `read` or `write` is one short connection."""

    def __init__(self, home: Path | str | None = None) -> None:
        self.home = Path(home or default_home()).expanduser().resolve()
        self.path = self.home / "store.duckdb"
        if "?" in str(self.home):
            raise InputError(f"DuckDB cannot keep a store in {self.home}. Choose a path without '?'.")
        if os.path.isfile(self.home):  # noqa: PTH113 (Path.is_file raises where permission is denied)
            raise InputError(
                f"The home {self.home} is a file. Give --home the folder that holds store.duckdb."
            )

    def read(self) -> AbstractContextManager[DuckDBPyConnection]:
        """A read-only connection. A home without a store reads as an empty one, and stays untouched.

        Uses of the store inside it share the connection, which saves opening the file again.
        """
        return self._use(writing=False)

    def write(self) -> AbstractContextManager[DuckDBPyConnection]:
        """One transaction: all of it is stored, or none. Reads and writes inside it join it."""
        return self._use(writing=True)

    @contextmanager
    def _use(self, writing: bool) -> Iterator[DuckDBPyConnection]:
        with _THREADS:
            if self.path in _OPEN:
                connection, is_writable = _OPEN[self.path]
                assert is_writable or not writing, "a write cannot start inside a read"
                yield connection
                return
            try:
                with self._transaction() if writing else self._reader() as connection:
                    _OPEN[self.path] = connection, writing
                    with _interruptible(connection):
                        yield connection
            except (duckdb.Error, OSError, UnicodeError) as error:
                raise explain(error, self.path) or error from None
            finally:
                _OPEN.pop(self.path, None)

    @contextmanager
    def _reader(self) -> Iterator[DuckDBPyConnection]:
        if not self.path.exists():
            with closing(connect(None)) as connection:
                migrate(connection, documented=False)
                yield connection
            return
        for _ in ("as it is", "once migrated"):
            with (
                turn(self.home, writing=False) as has_turn,
                closing(self._open(True, has_turn)) as connection,
            ):
                if self._is_current(connection):
                    yield connection
                    return
            try:
                with self._transaction():
                    pass
            except (duckdb.Error, OSError) as error:
                if not is_forbidden(error):
                    raise
                break
        with self._upgraded_copy() as connection:
            yield connection

    @contextmanager
    def _upgraded_copy(self) -> Iterator[DuckDBPyConnection]:
        """For reading an earlier release's store that is read-only, such as a colleague's or a backup."""
        with ExitStack() as stack:
            with using_scratch():
                copy = stack.enter_context(scratch_folder()) / self.path.name
                with turn(self.home, writing=False):
                    copy_with_log(self.path, copy)
                with closing(connect(copy)) as connection:
                    migrate(connection)
            with closing(connect(copy, read_only=True)) as connection:
                yield connection

    @contextmanager
    def _transaction(self) -> Iterator[DuckDBPyConnection]:
        self.home.mkdir(parents=True, exist_ok=True)
        with turn(self.home, writing=True) as has_turn:
            # With the home to ourselves, any draft is that of a process that was killed.
            for leftover in self.home.glob(f"{_DRAFT}*") if has_turn else ():
                leftover.unlink()
            if not self.path.exists():
                self._create()
            # Closing a connection rolls back whatever it has not committed.
            with closing(self._open(False, has_turn)) as connection:
                if not self._is_current(connection):
                    migrate(connection)
                connection.begin()
                yield connection
                connection.commit()

    def _open(self, read_only: bool, has_turn: bool) -> DuckDBPyConnection:
        for _ in attempts(WAIT_FOR_OTHERS_S if has_turn else WAIT_FOR_STAGEWISE_S):
            try:
                return connect(self.path, read_only)
            except duckdb.Error as error:
                if not is_held(error):
                    raise
        return connect(self.path, read_only)

    def _is_current(self, connection: DuckDBPyConnection) -> bool:
        version, latest = stored_version(connection), latest_version()
        if version is None:
            raise damaged_store(self.path, "it has no record of migrations")
        if version > latest:
            raise newer_store(self.path, f"its format is {version}; this release knows up to {latest}")
        return version == latest and has_current_views(connection)

    def _create(self) -> None:
        """Build the store under another name, so that a kill never leaves half a file in its place."""
        draft = self.home / f"{_DRAFT}{token_hex(4)}.duckdb"
        try:
            with closing(connect(draft)) as connection:
                migrate(connection)
                connection.execute("CHECKPOINT")
            if not self.path.exists():
                # A log without its store is left from one that was deleted, and must not be replayed here.
                log_of(self.path).unlink(missing_ok=True)
                _publish(draft, self.path)
        finally:
            for leftover in self.home.glob(f"{draft.name}*"):
                leftover.unlink()


@contextmanager
def _interruptible(connection: DuckDBPyConnection) -> Iterator[None]:
    """On Ctrl-C DuckDB raises a RuntimeError but runs on, and closing would wait for the query."""
    try:
        yield
    except (KeyboardInterrupt, RuntimeError) as error:
        if isinstance(error, RuntimeError) and str(error) != "Query interrupted":
            raise
        connection.interrupt()
        raise KeyboardInterrupt from None


def _publish(draft: Path, path: Path) -> None:
    """Give the draft its name, unless another process was first."""
    try:
        with suppress(FileExistsError):
            os.link(draft, path)
    except OSError:  # This file system has no hard links.
        draft.rename(path)
