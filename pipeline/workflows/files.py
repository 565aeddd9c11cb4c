"""The one way to write a file or a folder: whole or not at all, and never over the home's own files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipeline.spec.errors import InputError, StagewiseError
from pipeline.store.failures import cause_of
from pipeline.store.scratch import scratch_folder
from pipeline.store.store import default_home

SNAPSHOT = "snapshot.duckdb"
_DATABASES = (
    *(f"store.duckdb{suffix}" for suffix in ("", ".wal", ".wal.checkpoint", ".wal.recovery", ".tmp")),
    *(f"mlflow.db{suffix}" for suffix in ("", "-wal", "-shm", "-journal")),
)
_OWN = (*_DATABASES, SNAPSHOT, "artifacts", "devices", "sweeps", "tracking", "uploads")
"""What a home keeps. Other names in it are the user's, since a home may be the working folder."""


@contextmanager
def drafted(path: Path, home: Path | None) -> Iterator[Path]:
    """A path at which to build a file or a folder. If the block ends well, that takes the place of `path`.

    A link is followed, not replaced. `home` is None only for a file of Stagewise's own, at a path it chose.
    """
    if home is not None:
        refuse_own_files(path, home)
    real = _real(path)
    with _reported(path):
        real.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(real.parent) as scratch:
            draft = scratch / "draft"
            yield draft
            _flush(draft)
            if real.exists() and (draft.is_dir() or real.is_dir()):  # A rename replaces only a file.
                real.rename(scratch / "old")
            draft.replace(real)


def write_whole(
    path: Path, data: bytes, home: Path | None, executable: bool = False, mode_of: Path | None = None
) -> None:
    """A full disk leaves an earlier file of that name as it was."""
    with _reported(path):
        if path.exists() and not path.is_file() and not path.is_dir():  # A pipe or a device: /dev/stdout.
            path.write_bytes(data)
            return
        with _drafted_file(path, home) as draft:
            draft.touch(0o777 if executable else 0o666)
            draft.write_bytes(data)
            if mode_of:
                draft.chmod(mode_of.stat().st_mode & 0o777 | 0o200)


def write_files(folder: Path, texts: Mapping[str, str], home: Path | None) -> None:
    """The folder may hold other files. All of these are on disk before any replaces an older one."""
    with ExitStack() as stack:
        for name, text in reversed(list(texts.items())):  # The stack publishes them last in, first out.
            stack.enter_context(_drafted_file(folder / name, home)).write_bytes(text.encode())


def write_page(path: Path, html: str, home: Path) -> None:
    """It replaces an earlier page, but no other kind of file."""
    refuse_own_files(path, home)
    if path.suffix.lower() not in (".html", ".htm") and would_lose(path, b""):
        raise InputError(f"{path} exists and is not named as a web page. Name a .html file with -o.")
    write_whole(path, html.encode("utf-8", "replace"), home)


def refuse_own_files(path: Path, home: Path) -> None:
    """`drafted` does this. Call it sooner where a check of your own would otherwise suggest --force."""
    real = _real(path)
    # With --home, the usual home is still somebody's store.
    for folder in dict.fromkeys([home, default_home().expanduser()]):
        for own in (folder / name for name in _OWN):
            if _lies_in(real, _real(own)) or _is_hard_link_into(real, own):
                raise InputError(
                    f"{path} would overwrite {own}, which Stagewise keeps for itself. Name another path."
                )


def require_folder(path: Path) -> None:
    """For backups, where a missing folder more likely means a disk that is not mounted."""
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist. Create it, or give another path.")


def would_lose(path: Path, harmless: bytes) -> bool:
    """Whether a file is there, with other contents than none or `harmless`."""
    try:
        size_bytes = path.stat().st_size if path.is_file() else 0
        return size_bytes > 0 and (size_bytes != len(harmless) or path.read_bytes() != harmless)
    except OSError:
        return False  # Writing will fail too, and say why.


def is_same_file(path: Path, other: Path) -> bool:
    """Whether writing to `path` would replace `other`."""
    try:
        return _real(path).samefile(other)
    except OSError:
        return False


@contextmanager
def _drafted_file(path: Path, home: Path | None) -> Iterator[Path]:
    with drafted(path, home) as draft:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give -o the name of a file.")
        if _real(path).name in _DATABASES and path.exists():
            raise InputError(f"{path} would overwrite the database of another home. Name another path.")
        yield draft


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StagewiseError(f"Cannot write {path}: {cause_of(error)}. Name another path.") from None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _lies_in(path: Path, own: Path) -> bool:
    """Also on a disk that ignores letter case, or that is mounted twice, and before `own` exists."""
    return any(
        each.name.casefold() == own.name.casefold()
        and (each.parent == own.parent or is_same_file(each.parent, own.parent))
        for each in (path, *path.parents)
    )


def _is_hard_link_into(path: Path, own: Path) -> bool:
    try:
        if not path.is_file() or path.stat().st_nlink == 1:
            return False
        return any(is_same_file(path, file) for file in (own, *own.rglob("*")))
    except OSError:
        return False


def _flush(draft: Path) -> None:
    """Otherwise a power cut just after the rename could leave an empty file in place of the old one."""
    for file in (draft, *draft.rglob("*")):
        if file.is_file():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
