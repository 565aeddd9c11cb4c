"""Copies the store into one file."""

from contextlib import closing
from pathlib import Path

from pipeline.store.failures import writing_to
from pipeline.store.store import Store, connect, copy_with_log, log_of


def copy_store(store: Store, draft: Path, target: Path) -> None:
    """Write a whole, consistent copy to `draft`, which will become `target`."""
    with store.read(), writing_to(target):
        copy_with_log(store.path, draft)
    if log_of(draft).exists():
        with writing_to(target), closing(connect(draft)) as connection:
            connection.execute("CHECKPOINT")
    # DuckDB would replay the log of an earlier copy into this one.
    log_of(target).unlink(missing_ok=True)
