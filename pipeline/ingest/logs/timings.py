"""Collects the steps of a log as it streams past, whatever its format, and sums them up at the end."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.ingest.logs.ending import Ending
from pipeline.ingest.logs.pauses import Pauses
from pipeline.ingest.logs.timers import Timers
from pipeline.ingest.text import open_text
from pipeline.spec.limits import MAX_LOG_BYTES
from pipeline.spec.run import Measurement
from pipeline.spec.steps import PHASES, STEADY, Counts, PauseKind, Seconds, StepLog
from pipeline.spec.units import MIB

WARM_UP_STEPS = 2
NUMBER = r"\d{1,12}(?:\.\d+)?(?:[eE][+-]?\d\d?)?"

_WARM_UP, _RAMP_UP = PHASES.index("warm_up"), PHASES.index("ramp_up")
_SKIPPED = re.compile(r"number of (?:skipped|nan) iterations:\s*+([1-9]\d{0,11})")
_NAN_LOSS = re.compile(r"loss:\s*+-?(?:nan|NAN|NaN|inf|INF)\b")


class Printed(NamedTuple):
    """One timing, as a reader finds it in a piece of the log."""

    at: int
    """Where in the piece its line starts."""
    step: int | None
    time_s: float
    global_batch: int = 0
    """0 if the line does not say."""


class Timed(NamedTuple):
    measured: Measurement
    log: StepLog | None
    global_batch: int | None
    """That of the steps which were timed."""


class Timings:
    """The steps of one job, over all its restarts. A timing takes 24 bytes, as does each of its timers."""

    def __init__(self, lag: int = 0) -> None:
        """`lag` is how many steps one rank's lines may trail another's, where every rank prints each step."""
        self.timers, self.pauses, self.ending = Timers(), Pauses(), Ending()
        self._step, self._batch, self._time_s = array("q"), array("q"), array("d")
        self._starts = [0]
        self._skipped: dict[int, int] = {}
        self._nan_at: int | None = None
        self._lag = lag

    def __len__(self) -> int:
        return len(self._step)

    def restart(self) -> None:
        """The job starts again: it warms up anew, and how it ended before no longer counts."""
        if self._starts[-1] < len(self):
            self._starts.append(len(self))
        self.ending, self._nan_at = Ending(), None

    def add(self, step: int | None, time_s: float, global_batch: int = 0) -> bool:
        """False for a step that was printed before."""
        last = self._step[-1] if len(self._step) > self._starts[-1] else None
        if step is not None and last is not None and 0 <= last - step <= self._lag:
            return False
        self._step.append((last or 0) + 1 if step is None else step)
        self._time_s.append(time_s)
        self._batch.append(global_batch)
        return True

    def mark_nan_loss(self) -> None:
        self._nan_at = len(self) - 1

    def read(self, text: str, printed: Iterable[Printed]) -> None:
        """Add a piece's timings, and whatever it says between them."""
        first = len(self)
        places = [at for at, step, time_s, batch in printed if self.add(step, time_s, batch)]

        def last_before(at: int) -> int:
            return first + bisect_right(places, at) - 1

        for match in _SKIPPED.finditer(text):
            index = last_before(match.start())
            self._skipped[index] = max(self._skipped.get(index, 0), int(match[1]))
        for match in _NAN_LOSS.finditer(text):
            self._nan_at = last_before(match.start())
        self.timers.read(text, last_before, self.pauses)
        self.pauses.read(text, last_before)
        self.ending.read(text, places[-1] if places else None)

    def finish(
        self,
        remarks: list[str],
        global_batch: int | None = None,
        pause_every: Mapping[PauseKind, int] | None = None,
        scale: float = 1.0,
    ) -> Timed:
        """`global_batch` is the one that the job was given, and `scale` turns the timings into seconds."""
        step = np.asarray(self._step)
        last = int(step[-1]) if step.size else None
        status = self.ending.status(last, self._nan_at == len(self) - 1, remarks)
        if not step.size:
            return Timed(Measurement(status), None, global_batch)
        printed_s, timers = np.asarray(self._time_s), self.timers.columns()
        digest = sha256(repr([sorted(self._skipped.items()), sorted(timers)]).encode())
        for column in (step, printed_s, *(column for name in sorted(timers) for column in timers[name])):
            digest.update(column.data)
        time_s = printed_s if scale == 1 else printed_s * scale
        phase, global_batch = self._phases(global_batch, remarks)
        median_s, timings, spread_s = _middle(time_s[phase == STEADY])
        pauses = self.pauses.set_apart(step, time_s, phase, pause_every or {})
        digest.update(repr([pause[:2] for pause in pauses] + self.pauses.timed).encode())
        skipped = np.zeros(step.size, np.int64)
        for index, count in self._skipped.items():
            skipped[max(index, 0)] = count
        log = StepLog(digest.hexdigest(), step, time_s, phase, skipped, timers, pauses)
        steady_s = time_s[log.steady]
        if median_s <= 0:
            return Timed(Measurement(status), None, global_batch)
        measured = Measurement(
            status,
            step_time_s=round(median_s, 9),
            steps=timings,
            step_spread_s=round(spread_s, 9),
            mean_step_time_s=round(float(steady_s.mean()), 9),
            p95_step_time_s=round(float(np.percentile(steady_s, 95, overwrite_input=True)), 9),
        )
        return Timed(measured, log, global_batch)

    def _phases(self, global_batch: int | None, remarks: list[str]) -> tuple[Counts, int | None]:
        phase, batch = np.full(len(self), STEADY, np.int8), np.asarray(self._batch)
        for start in self._starts:
            phase[start : start + WARM_UP_STEPS] = _WARM_UP
        if not (phase == STEADY).any():
            remarks.append(
                f"It has no timing past the first {WARM_UP_STEPS}, so its time may include warm-up."
            )
            phase[-1] = STEADY
            return phase, global_batch or int(batch[-1]) or None
        batches = batch[phase == STEADY]
        chosen = global_batch if global_batch and global_batch in batches else int(batches[-1])
        if chosen and global_batch and chosen != global_batch:
            remarks.append(f"Its steps at its last global batch, {chosen}, are the ones timed.")
        phase[(phase == STEADY) & (batch != chosen)] = _RAMP_UP
        return phase, chosen or global_batch


def _middle(time_s: Seconds) -> tuple[float, int, float]:
    """The median, the count, and the median distance from the median. It overwrites the times."""
    median_s = float(np.median(time_s, overwrite_input=True))
    time_s -= median_s
    return median_s, time_s.size, float(np.median(np.abs(time_s, out=time_s), overwrite_input=True))


def chunks_of(path: Path) -> Iterator[str]:
    """A log in pieces of whole lines. Most lines do not matter, so a piece is searched for phrases."""
    with open_text(path, MAX_LOG_BYTES) as stream:
        while chunk := stream.read(MIB):
            yield (chunk + stream.readline(MIB)).replace("\xa0", " ")


def line_start(text: str, at: int) -> int:
    """Looks back only so far, or a file without line ends would take quadratic time."""
    low = max(0, at - 2000)
    return max(text.rfind("\n", low, at) + 1, low)
