"""Whether a log ends in a failure, and in which."""

import re

from pipeline.ingest.text import UNDECODED, without_colours
from pipeline.spec.run import RunStatus

_OUT_OF_MEMORY = (
    *("CUDA out of memory", "HIP out of memory", "PU out of memory"),
    *("error: out of memory", "OutOfMemoryError"),
)
_CRASH = re.compile(
    r"Traceback \(most recent call last\)|ChildFailedError|DistBackendError|RuntimeError:|CUDA error:"
    r"|NCCL error|Watchdog caught collective operation timeout|Segmentation fault|srun: error:|oom[-_]kill"
)
_CRASH_HINTS = ("Traceback", "rror", "Watchdog", "Segmentation", "kill")
"""Every phrase of _CRASH holds one, and looking for these is many times quicker."""
_ON_PURPOSE = (
    *("DUE TO TIME LIMIT", "DUE TO PREEMPTION", "KeyboardInterrupt", "got signal: 15", "exiting program"),
    *("after training is done", "Training completed", "`Trainer.fit` stopped"),
)
"""A job that was stopped, or had finished, often prints errors as its ranks are torn down."""
_EXCEPTION = re.compile(r"\b\w{1,60}(?:Error|Exception): [^\n]{0,160}")


class Ending:
    """An error counts only if no step follows it: libraries print tracebacks that they then survive."""

    def __init__(self) -> None:
        self._out_of_memory = self._on_purpose = False
        self._error: str | None = None

    def read(self, text: str, last_step_at: int | None) -> None:
        self._out_of_memory |= any(phrase in text for phrase in _OUT_OF_MEMORY)
        if last_step_at is not None:
            text, self._error, self._on_purpose = text[last_step_at:], None, False
        self._on_purpose |= any(phrase in text for phrase in _ON_PURPOSE)
        if self._error is None and any(hint in text for hint in _CRASH_HINTS):
            crash = _CRASH.search(text)
            if crash and "Exception ignored" not in text[max(0, crash.start() - 400) : crash.start()]:
                cause = _EXCEPTION.search(text, crash.start())
                said = cause[0] if cause else text[crash.start() : crash.start() + 160].partition("\n")[0]
                self._error = UNDECODED.sub("\ufffd", without_colours(said)).strip().rstrip(".")

    def status(self, last_step: int | None, loss_is_nan: bool, remarks: list[str]) -> RunStatus:
        when = ", with no finished step" if last_step is None else f" after step {last_step}"
        if self._out_of_memory:
            remarks.append(f"It ran out of memory{when}.")
            return "oom"
        if self._error and not self._on_purpose:
            remarks.append(f"It failed{when}: {self._error}.")
            return "failed"
        if last_step is None:
            remarks.append("It has no finished step.")
            return "unfinished"
        if loss_is_nan:
            remarks.append(f"It failed: its loss is not finite at step {last_step}, its last.")
        return "failed" if loss_is_nan else "ok"
