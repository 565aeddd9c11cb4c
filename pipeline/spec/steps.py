"""Every timing of a training log: its steps, the timers printed with them, and the pauses between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]
Counts = NDArray[np.signedinteger[Any]]

PauseKind = Literal["checkpoint", "evaluation"]
PHASES = ("steady", "warm_up", "ramp_up", "checkpoint", "evaluation")
"""Only steady timings count as throughput. The last two are timings that such a pause made longer."""
STEADY = PHASES.index("steady")


class Timer(NamedTuple):
    """One value for each timing that the log prints the timer with."""

    position: Counts
    """The timing's place in the StepLog."""
    least_s: Seconds
    most_s: Seconds
    """Over the ranks. Where a log prints one figure, the least is NaN."""
    slowest_rank: Counts
    """-1 unless the log lists the ranks."""

    def where(self, chosen: NDArray[np.bool_]) -> "Timer":
        """`chosen` has a value for each timing of the log."""
        own = chosen[self.position]
        return Timer(self.position[own], self.least_s[own], self.most_s[own], self.slowest_rank[own])


class Pause(NamedTuple):
    kind: PauseKind
    step: int
    """The last step that was logged before it."""
    time_s: float


@dataclass(frozen=True)
class StepLog:
    """The arrays have one value for each timing. A log that prints every tenth step times ten at once."""

    digest: str
    """Of the figures as printed, so that it does not depend on what the user supplies."""
    step: Counts = field(compare=False)
    time_s: Seconds = field(compare=False)
    """The mean step time since the timing before."""
    phase: Counts = field(compare=False)
    """An index into PHASES."""
    skipped: Counts = field(compare=False)
    """Steps without an update, because the gradients overflowed or the loss was NaN."""
    timers: Mapping[str, Timer] = field(default_factory=dict, compare=False)
    pauses: tuple[Pause, ...] = ()

    @property
    def steady(self) -> NDArray[np.bool_]:
        return np.asarray(self.phase == STEADY)

    @property
    def interval(self) -> int:
        return log_interval(self.step)


def log_interval(step: Counts) -> int:
    """The steps that one timing covers."""
    gaps = np.diff(step)
    return int(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1
