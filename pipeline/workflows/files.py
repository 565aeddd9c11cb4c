"""Writes a file where the user asked, whole or not at all."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.spec.errors import InputError, StagewiseError


def write_whole(path: Path, data: bytes, executable: bool = False, mode_of: Path | None = None) -> None:
    """A full disk leaves an earlier file of that name as it was. A link is followed, not replaced."""
    real = Path(os.path.realpath(path))
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give -o the name of a file.")
        if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/stdout.
            path.write_bytes(data)
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=real.parent, prefix=".stagewise-") as folder:
            draft = Path(folder, "draft")
            draft.touch(0o777 if executable else 0o666)
            draft.write_bytes(data)
            if mode_of:
                draft.chmod(mode_of.stat().st_mode & 0o777 | 0o200)
            draft.replace(real)
    except OSError as error:
        raise StagewiseError(f"Cannot write {path}: {error.strerror}. Name another file with -o.") from None


def would_lose(path: Path, harmless: bytes) -> bool:
    """Whether a file is there, with other contents than none or `harmless`."""
    try:
        size_bytes = path.stat().st_size if path.is_file() else 0
        return size_bytes > 0 and (size_bytes != len(harmless) or path.read_bytes() != harmless)
    except OSError:
        return False  # Writing will fail too, and say why.


def write_page(path: Path, html: str) -> None:
    """It replaces an earlier page, but no other kind of file."""
    if path.suffix.lower() not in (".html", ".htm") and would_lose(path, b""):
        raise InputError(f"{path} exists and is not named as a web page. Name a .html file with -o.")
    write_whole(path, html.encode("utf-8", "replace"))


def is_same_file(path: Path, other: Path) -> bool:
    """Whether writing to `path` would replace `other`."""
    try:
        return Path(os.path.realpath(path)).samefile(other)
    except OSError:
        return False
