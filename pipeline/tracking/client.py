"""Opens an MLflow client that sends no telemetry, gives up in seconds, and never half-creates a store."""

import logging
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from pipeline.tracking.destination import QUIET_ENVIRONMENT, Destination, TrackingError, without_credentials

GREETING_TIMEOUT_S = 5
REQUEST_TIMEOUT_S = 15

# Damage comes last: the other errors quote a statement or a path, which may hold its words.
_HOME_FAILURES = {
    ("disk is full", "No space left", "quota exceeded"): (
        "cannot be written: the disk is full, or a quota is used up. Free some space."
    ),
    ("readonly database", "Read-only file system", "Permission denied"): (
        "cannot be written: the home is read-only, or belongs to someone else. "
        "Change its permissions, or set MLFLOW_TRACKING_URI."
    ),
    ("not a database", "malformed", "schema"): (
        "is damaged, or of another MLflow version. Delete it: stagewise track then builds it again."
    ),
}
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# MLflow takes its settings from the environment, which all threads share.
_THREADS = threading.RLock()


@contextmanager
def connect(destination: Destination, read_only: bool = False) -> Iterator[Any]:
    """An MlflowClient. Whatever goes wrong with it inside the block becomes a TrackingError."""
    given = os.environ.get(_TIMEOUT)
    # No retries: repeating a create that timed out could log a run twice.
    settings = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", _TIMEOUT: given or str(REQUEST_TIMEOUT_S)}
    with _THREADS, _environment(QUIET_ENVIRONMENT | settings), _silenced():
        from mlflow import MlflowClient

        try:
            with ExitStack() as stack:
                if read_only and not _is_writable(destination):
                    destination = _scratch_copy(destination, stack)
                destination.state.mkdir(parents=True, exist_ok=True)
                with _environment({_TIMEOUT: given or str(GREETING_TIMEOUT_S)}), _creation_lock(destination):
                    client = MlflowClient(destination.uri or prepare_database(destination))
                    client.search_experiments(max_results=1)
                yield client
        except client_errors() as error:
            raise TrackingError(f"MLflow at {destination} {describe_failure(error, destination)}") from None


def _is_writable(destination: Destination) -> bool:
    nearest = next(folder for folder in (destination.state, *destination.state.parents) if folder.exists())
    return all(os.access(path, os.W_OK) for path in (nearest, destination.home) if path.exists())


def _scratch_copy(destination: Destination, stack: ExitStack) -> Destination:
    """Even to read, SQLite and MLflow write beside the database."""
    copy = replace(destination, home=Path(stack.enter_context(TemporaryDirectory(prefix="stagewise-"))))
    for file in destination.home.glob("mlflow.db*") if destination.uri is None else ():
        shutil.copyfile(file, copy.home / file.name)
    return copy


def client_errors() -> tuple[type[Exception], ...]:
    """What MLflow, its database and its artifact stores raise when they cannot do their job."""
    from alembic.util import CommandError
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    return MlflowException, SQLAlchemyError, CommandError, sqlite3.Error, OSError, ImportError


def describe_failure(error: Exception, destination: Destination) -> str:
    text = " ".join(without_credentials(str(error)).split())
    if "timed out" in text or "timeout exception" in text:
        return f"does not answer in time ({_TIMEOUT} sets the seconds to wait)."
    if "NewConnectionError" in text or "NameResolutionError" in text:
        return "cannot be reached."
    if destination.uri is None:
        for signs, cause in _HOME_FAILURES.items():
            if any(sign in text for sign in signs):
                return cause
    return f"failed: {text[:300].rstrip('.')}."


def prepare_database(destination: Destination) -> str:
    """The URI of the home's own MLflow store, which exists afterwards."""
    if not destination.database.exists():
        _create_database(destination)
    return _sqlite_uri(destination.database)


def _create_database(destination: Destination) -> None:
    """MLflow's migrations are no transaction, so they run on a draft that takes the name when it is whole."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for leftover in (*destination.state.glob("draft-*"), *destination.home.glob("mlflow.db-*")):
        leftover.unlink()
    draft = destination.state / f"draft-{os.urandom(4).hex()}.db"
    SqlAlchemyStore(_sqlite_uri(draft), destination.artifacts.as_uri()).engine.dispose()
    with closing(sqlite3.connect(draft)) as connection:
        # The UI can then read while a search writes.
        connection.execute("PRAGMA journal_mode = WAL")
    draft.replace(destination.database)


def _sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


@contextmanager
def _creation_lock(destination: Destination) -> Iterator[None]:
    """Processes that create one database at the same time break each other's migrations."""
    if destination.is_server:
        yield
        return
    with FileLock(destination.state / "create.lock"):
        yield


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a while only, since a caller of our Python API may use MLflow too."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _silenced() -> Iterator[None]:
    """MLflow logs its migrations, and a traceback before each error that it raises anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
