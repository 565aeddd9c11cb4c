"""Copies the store for SQL clients and notebooks, whose open connection would block every writer."""

import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.spec.errors import InputError
from pipeline.store.failures import writing_to
from pipeline.store.store import Store, connect, log_of


def take_snapshot(store: Store, target: Path | None = None, replace: bool = False) -> Path:
    """Write a whole, consistent copy as one file. The default one, in the home, is always replaced."""
    default = store.home / "snapshot.duckdb"
    target = (target or default).expanduser().resolve()
    if target in (store.path, log_of(store.path)):
        raise InputError(f"{target} is the store itself. Give another file, or none for {default}.")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give a file, such as {target / default.name}.")
    if target.exists() and target != default and not replace:
        raise InputError(f"{target} exists. Add --force to replace it.")
    if not store.path.exists():
        raise InputError(f"There is no store in {store.home} yet. Check --home, or run stagewise demo.")
    with writing_to(target), TemporaryDirectory(prefix=".snapshot-", dir=target.parent) as folder:
        draft = Path(folder) / store.path.name
        with store.read(), writing_to(target):
            # After a crash the last commits are in the log only.
            if log_of(store.path).exists():
                shutil.copyfile(log_of(store.path), log_of(draft))
            shutil.copyfile(store.path, draft)
        if log_of(draft).exists():
            with closing(connect(draft)) as connection:
                connection.execute("CHECKPOINT")
        log_of(target).unlink(missing_ok=True)
        draft.replace(target)
    return target
