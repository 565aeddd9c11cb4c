"""How far a sweep has come, and how long the rest may take."""

from __future__ import annotations

import time
from typing import NamedTuple, Sequence

from pipeline.profiler.worker.plan import Point, Task


class Progress(NamedTuple):
    done: int
    total: int
    seconds_left: float | None
    current: str
    problem: str | None = None
    """A point that was just given up, and why."""

    def describe(self) -> str:
        left = (
            ""
            if self.seconds_left is None
            else time.strftime(", %H:%M:%S left", time.gmtime(self.seconds_left))
        )
        return f"[{self.done}/{self.total}{left}] {self.current}"


class Forecast:
    """Scales the time spent so far. A block's time follows its tokens; a transfer is taken as quick."""

    def __init__(self, pending: Sequence[Task]) -> None:
        tokens = [task.micro_batch * task.seq_len for task in pending if isinstance(task, Point)]
        self._mean_tokens = sum(tokens) / len(tokens) if tokens else 1.0
        self._start_s = time.monotonic()
        self._total = self._work(pending)

    def _work(self, tasks: Sequence[Task]) -> float:
        return sum(
            1 + task.micro_batch * task.seq_len / self._mean_tokens if isinstance(task, Point) else 0.5
            for task in tasks
        )

    def seconds_left(self, pending: Sequence[Task]) -> float | None:
        left = self._work(pending)
        done = self._total - left
        # Until then the workers' start is most of the time spent.
        return (time.monotonic() - self._start_s) * left / done if done > 0.05 * self._total else None
