"""How one run's steady steps went: their usual time, their stalls, and how far noise can move their mean."""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.spec.steps import Counts, PauseKind, Seconds, StepLog

_BLOCKS = 5
_STALL_SPREADS, _STALL_SHARE = 6, 0.15
"""A stall lies so many standard deviations, and this share, above the lower quartile."""
_SIGMAS_FROM_P10_TO_P40 = 1.03
_FEWEST_FOR_A_PERIOD, _AGREEMENT = 3, 0.6
_SHORTEST_STRETCH = 5


class Stalls(NamedTuple):
    timings: int
    excess_s: float
    """What one costs, on average."""
    per_step_s: float
    period: int | None
    """In steps, if they come regularly."""
    first_step: int
    last_step: int
    is_stretch: bool
    """They follow each other: the run was slower for a while."""


class PauseCost(NamedTuple):
    kind: PauseKind
    times: int
    mean_s: float
    per_step_s: float


@dataclass(frozen=True, eq=False)
class Pace:
    log: StepLog
    time_s: Seconds
    """Of the steady timings."""
    usual: NDArray[np.bool_]
    """Among all the log's timings, the steady ones that are no stalls."""
    stalls: Stalls | None
    stall_error_s: float
    """The standard error of what the stalls add to the mean."""
    pauses: tuple[PauseCost, ...]

    @property
    def mean_s(self) -> float:
        return float(self.time_s.mean())

    @property
    def median_s(self) -> float:
        return float(np.median(self.time_s))

    @property
    def p95_s(self) -> float:
        return float(np.percentile(self.time_s, 95))

    @property
    def usual_s(self) -> float:
        return float(self.log.time_s[self.usual].mean())

    @property
    def skipped(self) -> int:
        """Steady steps that made no update."""
        return int(self.log.skipped[self.log.steady].sum())

    @property
    def steps(self) -> int:
        return self.time_s.size * self.log.interval


def standard_error(values: Seconds) -> float:
    """Of their mean. Step times drift, so whole stretches are the samples (the method of batch means)."""
    if values.size < 2:
        return 0.0
    means = [block.mean() for block in np.array_split(values, min(_BLOCKS, values.size))]
    return float(np.std(means, ddof=1)) / sqrt(len(means))


def pace_of(log: StepLog) -> Pace:
    time_s = log.time_s[log.steady]
    # The lower quantiles still show the usual step when half of all steps stall.
    low_s, quartile_s, high_s = np.percentile(time_s, (10, 25, 40)).tolist()
    margin_s = max(_STALL_SPREADS * (high_s - low_s) / _SIGMAS_FROM_P10_TO_P40, _STALL_SHARE * quartile_s)
    stalled = log.steady & (log.time_s > quartile_s + margin_s)
    usual = log.steady & ~stalled
    if not stalled.any():
        return Pace(log, time_s, usual, None, 0.0, _pauses(log))
    excess_s, steps = log.time_s[stalled] - log.time_s[usual].mean(), log.step[stalled]
    in_a_row = int((np.diff(np.flatnonzero(stalled)) == 1).sum()) + 1
    is_stretch = in_a_row >= max(_SHORTEST_STRETCH, _AGREEMENT * steps.size)
    stalls = Stalls(
        timings=steps.size,
        excess_s=float(excess_s.mean()) * (1 if is_stretch else log.interval),
        per_step_s=float(excess_s.sum()) / time_s.size,
        period=None if is_stretch else _period(steps, log.interval),
        first_step=int(steps[0]),
        last_step=int(steps[-1]),
        is_stretch=is_stretch,
    )
    # Stalls at random times are a Poisson process; of regular ones, a log holds one more or one fewer.
    error_s = float(excess_s.mean()) / 2 if stalls.period else sqrt(float((excess_s**2).sum()))
    return Pace(log, time_s, usual, stalls, error_s / time_s.size, _pauses(log))


def _period(steps: Counts, interval: int) -> int | None:
    """A stall that takes several steps counts once. One that follows the clock may be a few steps off."""
    starts = steps[np.concatenate(([True], np.diff(steps) != interval))]
    gaps = np.diff(starts)
    if starts.size < _FEWEST_FOR_A_PERIOD:
        return None
    period = np.sort(gaps)[(gaps.size - 1) // 2]
    agreeing = np.abs(gaps - period) <= period // 20
    return int(period) if period > 0 and agreeing.sum() >= max(2, _AGREEMENT * gaps.size) else None


def _pauses(log: StepLog) -> tuple[PauseCost, ...]:
    costs = []
    for kind in sorted({pause.kind for pause in log.pauses}):
        times_s = [pause.time_s for pause in log.pauses if pause.kind == kind]
        total_s = sum(times_s)
        costs.append(
            PauseCost(kind, len(times_s), total_s / len(times_s), total_s / (log.step.size * log.interval))
        )
    return tuple(costs)
