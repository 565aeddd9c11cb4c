"""Says what went wrong with a store, in terms of what the user can do about it."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from pipeline.spec.errors import InputError, StagewiseError

_FULL = re.compile(r"no space left|disk quota|file too large|not enough space", re.IGNORECASE)
_FORBIDDEN = re.compile(
    r"permission denied|read-only file system|not permitted|access is denied", re.IGNORECASE
)
_HELD = re.compile(r"could not set lock|used by another process|different configuration", re.IGNORECASE)
_NEWER = re.compile(r"with version number|newer version of duckdb|storage version greater", re.IGNORECASE)
_DAMAGED = re.compile(
    r"corrupt|checksum|not a valid duckdb|could not read (enough|all)|replaying wal", re.IGNORECASE
)
_FILE_ERRORS = (OSError, duckdb.OperationalError, duckdb.FatalException, duckdb.InternalError)
_UNSTORABLE = (duckdb.ConversionException, duckdb.OutOfRangeException, UnicodeError)


def is_held(error: Exception) -> bool:
    return bool(_HELD.search(str(error)))


def is_full(error: Exception) -> bool:
    return bool(_FULL.search(str(error)))


def is_forbidden(error: Exception) -> bool:
    return bool(_FORBIDDEN.search(str(error)))


def _is_about_the_file(error: Exception) -> bool:
    # DuckDB 2 reports a bad checksum as a bare Error.
    return isinstance(error, _FILE_ERRORS) or type(error) is duckdb.Error


def is_damage(error: Exception) -> bool:
    if isinstance(error, duckdb.SerializationException):
        return True
    return _is_about_the_file(error) and bool(_DAMAGED.search(str(error)))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def newer_store(path: Path, detail: str) -> StagewiseError:
    return StagewiseError(
        f"The store {path} was written by a newer release ({detail}). It has not been changed. "
        "Upgrade Stagewise, or use another --home."
    )


def damaged_store(path: Path, detail: str) -> StagewiseError:
    return StagewiseError(
        f"The store {path} is damaged, or is not a Stagewise store ({detail}). Put a snapshot or a backup in "
        f"its place; or move it and any {path.name}.wal away, and ingest or import again."
    )


def explain(error: Exception, path: Path) -> StagewiseError | None:
    """The message for a failure of the disk or of the file at `path`; None if the error is neither."""
    text = str(error)
    if isinstance(error, _UNSTORABLE) or re.search(
        r"Malformed JSON|Failed to cast value|cannot encode", text
    ):
        return InputError(f"A value is too large to store, or is not valid text ({first_line(error)[:200]}).")
    if isinstance(error, duckdb.OutOfMemoryException):
        return StagewiseError(f"There is not enough memory to work on {path} ({first_line(error)}).")
    if isinstance(error, duckdb.CatalogException | duckdb.BinderException):
        return damaged_store(path, f"its tables have been altered: {first_line(error)}")
    if not (_is_about_the_file(error) or is_damage(error)):
        return None
    if is_held(error):
        holder = re.search(r"held in (.+? \(PID \d+\))", text)
        named = f": {holder[1]}" if holder else ""
        return StagewiseError(
            f"The store {path} is held by another program{named}. Close it there "
            "and try again. Give SQL clients and notebooks a copy instead: stagewise snapshot FILE."
        )
    if is_full(error):
        return StagewiseError(
            f"The disk that holds {path} is full, or a quota is used up. What was stored before is intact. "
            "Free some space and try again."
        )
    if is_forbidden(error):
        return StagewiseError(
            f"No permission to use {path}: it or its folder is read-only, or belongs to someone else. "
            "Change the permissions, or choose another folder (--home or STAGEWISE_HOME for the store)."
        )
    if _NEWER.search(text):
        return newer_store(path, "its DuckDB file format is unknown here")
    if is_damage(error):
        return damaged_store(path, first_line(error))
    return StagewiseError(f"Could not use {path}: {first_line(error)}.")


def cause_of(error: Exception) -> str:
    if is_full(error):
        return "the disk is full, or a quota is used up"
    return getattr(error, "strerror", None) or first_line(error)


@contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Report a failure to write one of the user's files against that file, not against the store."""
    try:
        yield
    except (OSError, duckdb.IOException) as error:
        raise StagewiseError(f"Cannot write {target}: {cause_of(error)}. Name another path.") from None


@contextmanager
def using_scratch() -> Iterator[None]:
    """Report a failure to write temporary files as that, not as a fault of the store or of the input."""
    try:
        yield
    except (OSError, duckdb.Error) as error:
        if not (_is_about_the_file(error) or is_full(error)):
            raise
        place = f" in {tempfile.tempdir}" if tempfile.tempdir else ""
        raise StagewiseError(
            f"Cannot write temporary files{place}: {cause_of(error)}. Nothing was changed. "
            "Set TMPDIR to a folder that has room, and try again."
        ) from None
