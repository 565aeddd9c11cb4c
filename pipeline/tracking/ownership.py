"""Which runs a home may delete. Several homes can log to one server, and each knows only its own store."""

import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from pipeline.tracking.destination import Destination

HOME_TAG = "stagewise.home"
"""The home that created a run."""


def home_id(home: Path) -> str:
    """A copy of a home lies elsewhere, and so gets an id of its own."""
    token = home / "tracking" / "token"
    if not token.exists():
        draft = token.with_name(f"token-{os.getpid()}")
        draft.write_bytes(os.urandom(16))
        # Of several processes, the first wins; a file system without hard links lets the last.
        try:
            with suppress(FileExistsError):
                os.link(draft, token)
            draft.unlink()
        except OSError:
            draft.replace(token)
    return sha256(token.read_bytes() + os.fsencode(home.resolve())).hexdigest()[:16]


def note_deleted(home: Path, keys: Iterable[str]) -> None:
    """A server loses a run only for an item that `delete` removed, and never because a store was lost."""
    if (home / "tracking").is_dir():
        with suppress(OSError), _deleted_file(home).open("a", encoding="utf-8") as file:
            file.writelines(f"{key}\n" for key in keys)


def may_delete(destination: Destination, key: str, creator: str | None) -> bool:
    """Whether the runs of an item that the store lacks are to go. The first release noted no creator."""
    if destination.uri is None:
        return True
    file = _deleted_file(destination.home)
    was_deleted = file.exists() and key in file.read_text(encoding="utf-8").splitlines()
    return was_deleted and creator in (None, home_id(destination.home))


def _deleted_file(home: Path) -> Path:
    return home / "tracking" / "deleted.txt"
