"""The record of a sweep: one JSON line per finished point, on disk before the next point starts."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any, Iterator

from pipeline.profiler.worker.plan import SweepError, Task, task_from_json

_SAME_ENVIRONMENT = ("device", "dtype", "attention", "framework_version", "library_versions")


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal.jsonl"
        self.results: dict[Task, dict[str, Any]] = {}
        """A task's latest record. Its `status` is ok, oom or failed."""
        self.environments: list[dict[str, Any]] = []
        """One for each set of worker processes that came up."""
        self._digest: str | None = None
        self._read_bytes = 0

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    @property
    def environment(self) -> dict[str, Any]:
        """The fullest account: the processes that measure links load no framework."""
        return max(self.environments, key=len, default={})

    def append_environment(self, found: dict[str, Any]) -> None:
        """Measurements from before and after an upgrade must not meet in one profile."""
        self.refresh()
        for key in _SAME_ENVIRONMENT:
            then, now = self.environment.get(key), found.get(key)
            if isinstance(then, dict) and isinstance(now, dict):
                then, now = ({name: one[name] for name in set(then) & set(now)} for one in (then, now))
            if then and now and then != now:
                raise SweepError(
                    f"{self.path.parent} was begun with {key} {then}, but this is {now}. "
                    "Delete it, or give another --output."
                )
        self.append({"environment": found})

    def refresh(self) -> None:
        """Take in the whole lines that were written since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            try:
                self._take(json.loads(line))
            except (ValueError, TypeError, KeyError):
                raise SweepError(f"{self.path} is damaged. Delete it to measure afresh.") from None
            self._read_bytes += len(line) + 1

    def _take(self, record: dict[str, Any]) -> None:
        if "plan" in record:
            self._digest = record["plan"]
        elif "environment" in record:
            self.environments.append(record["environment"])
        else:
            self.results[task_from_json(record["task"])] = record

    def drop_torn_line(self) -> None:
        """Call when no worker runs: one may have been killed in the middle of a line."""
        self.refresh()
        os.truncate(self.path, self._read_bytes)

    @contextlib.contextmanager
    def opened(self, digest: str) -> Iterator[None]:
        """Hold the folder for one sweep, and read what an earlier run of the same plan left in it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with (self.path.parent / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SweepError(f"Another sweep is running in {self.path.parent}. Wait for it.") from None
            except OSError:
                pass  # Some cluster file systems have no locks.
            if not self.path.exists() and (self.path.parent / "profile.json").exists():
                raise SweepError(f"{self.path.parent} already holds another profile. Give another --output.")
            self.path.touch()
            self.drop_torn_line()
            if self._digest is None:
                self.append({"plan": digest})
            elif self._digest != digest:
                raise SweepError(
                    f"{self.path.parent} holds a sweep of another model, framework, dtype or memory limit. "
                    "Delete it, or give another --output."
                )
            yield
