"""Writes an HTML page where the user asked."""

import os
from pathlib import Path

from pipeline.spec.errors import InputError, StagewiseError


def write_page(path: Path, html: str) -> None:
    """Whole or not at all: a full disk leaves an earlier report of that name as it was."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, as -o {path / 'report.html'}.")
    draft = path.with_name(f".stagewise-{os.getpid()}.partial")
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device must be written to, not replaced.
            path.write_text(html, encoding="utf-8", errors="replace")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(html, encoding="utf-8", errors="replace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StagewiseError(
            f"Cannot write {path}: {error.strerror}. Choose another place with -o."
        ) from error
