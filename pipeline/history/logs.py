"""Two training logs: what their timers and stalls say of the change, and the gate on their throughput."""

from dataclasses import dataclass, replace
from math import hypot, sqrt

from pipeline.history.attribution import Change
from pipeline.history.pace import Pace, pace_of, standard_error
from pipeline.history.series import ROUNDING
from pipeline.history.step import UNEXPLAINED, StepChange, observed_change
from pipeline.history.timers import (
    STANDARD_ERRORS,
    STEP,
    Reading,
    TimerChange,
    outer_timer,
    shares,
    timer_changes,
)
from pipeline.spec.steps import StepLog

STALLS = "stalls"
_NOTABLE = 0.005
"""Of the step time."""
_PRINTED_TO_S = 1e-4
"""Megatron rounds a step's time to this."""
_TAIL_CHANCE = 0.05


@dataclass(frozen=True)
class LogChange:
    before: Pace
    after: Pace
    timers: tuple[TimerChange, ...]
    """Over all steady timings, stalls included."""
    usual_noise_s: float
    stall_noise_s: float
    """How far chance alone can move the usual step, and what the stalls add to it."""

    @property
    def wider_gaps(self) -> list[TimerChange]:
        """The timers whose ranks moved apart, the most first."""
        floor_s = _NOTABLE * self.before.mean_s
        wider = [
            each for each in self.timers if min(each.widening_s, each.most_s) > max(each.noise_s, floor_s)
        ]
        return sorted(wider, key=lambda each: -each.widening_s)


def compare_logs(
    before: StepLog, after: StepLog, predicted: StepChange | None, work_ratio: float
) -> tuple[StepChange, LogChange]:
    """The change of the mean step: that of the usual step, and that of the stalls.

    The timers explain both. Without timers, the cost model's prediction explains what it can of the first.
    """
    old, new = pace_of(before), pace_of(after)
    usual, whole = timer_changes(old, new, with_stalls=False), timer_changes(old, new, with_stalls=True)
    errors_s = (standard_error(pace.log.time_s[pace.usual]) for pace in (old, new))
    # Only stalls like those that the first run had are chance: new ones are the very thing to report.
    stall_error_s = old.stall_error_s * sqrt(1 + old.time_s.size / new.time_s.size)
    found = LogChange(
        old, new, tuple(whole.values()), STANDARD_ERRORS * hypot(*errors_s), STANDARD_ERRORS * stall_error_s
    )
    usual_s = new.usual_s - old.usual_s
    stalls_s = new.mean_s - old.mean_s - usual_s
    if usual:
        changes = [_by_timer(name, share_s, usual, found) for name, share_s in shares(usual_s, usual).items()]
    else:
        changes = [
            each._replace(within_spread=abs(each.change_s) <= found.usual_noise_s)
            if each.block == UNEXPLAINED
            else each
            for each in observed_change(old.usual_s, new.usual_s, predicted).changes
        ]
    changes += _by_stalls(stalls_s, usual, whole, found)
    kept = [each for each in changes if abs(each.change_s) > ROUNDING * old.mean_s]
    quiet = (
        abs(usual_s) <= found.usual_noise_s,
        abs(stalls_s) <= found.stall_noise_s + ROUNDING * old.mean_s,
    )
    step = StepChange(
        old.mean_s,
        new.mean_s,
        tuple(sorted(kept, key=lambda each: -abs(each.change_s))),
        predicted.plans if predicted else None,
        noise_s=usual_s * quiet[0] + stalls_s * quiet[1],
        work_ratio=work_ratio,
    )
    return replace(step, noise_s=step.total_s) if all(quiet) else step, found


def _by_timer(name: str, share_s: float, timers: dict[str, TimerChange], found: LogChange) -> Change:
    if name == STEP:
        return Change(UNEXPLAINED, UNEXPLAINED, share_s, abs(share_s) <= found.usual_noise_s)
    noise_s = max(timers[name].noise_s, _PRINTED_TO_S)
    return Change(outer_timer(name, timers) or STEP, name, share_s, abs(share_s) <= noise_s)


def _by_stalls(
    total_s: float, usual: dict[str, TimerChange], whole: dict[str, TimerChange], found: LogChange
) -> list[Change]:
    def added(with_stalls: Reading, without: Reading) -> Reading:
        return Reading(with_stalls.least_s - without.least_s, with_stalls.most_s - without.most_s)

    in_stalls = {
        name: each._replace(
            before=added(whole[name].before, each.before), after=added(whole[name].after, each.after)
        )
        for name, each in usual.items()
    }
    floor_s = _NOTABLE * found.before.mean_s
    timed = {
        name: share_s
        for name, share_s in shares(total_s, in_stalls).items()
        if name != STEP and share_s * total_s > 0 and abs(share_s) > max(usual[name].noise_s, floor_s)
    }
    parts = timed | {STALLS: total_s - sum(timed.values())}
    return [
        Change(STALLS, name, share_s, abs(total_s) <= found.stall_noise_s) for name, share_s in parts.items()
    ]


def log_regressions(change: LogChange, work_ratio: float, threshold: float) -> list[str]:
    """The mean, the median and the tail each fail if they rose past the limit, and by more than noise."""
    old, new = change.before, change.after
    what = "step time" if work_ratio == 1 else "device time per token"
    noise_s = {"mean": hypot(change.usual_noise_s, change.stall_noise_s), "median": change.usual_noise_s}
    found = []
    for name, before_s, after_s in (("mean", old.mean_s, new.mean_s), ("median", old.median_s, new.median_s)):
        rise_s = after_s / work_ratio - before_s
        if rise_s > max((threshold + ROUNDING) * before_s, noise_s[name]):
            found.append(f"the {name} {what} rose by {rise_s / before_s:.1%}")
    tail = new.p95_s / work_ratio / old.p95_s - 1
    if tail > threshold + ROUNDING and _has_longer_tail(change, old.p95_s * (1 + threshold), work_ratio):
        found.append(f"the 95th percentile of the {what} rose by {tail:.1%}")
    if new.skipped > 1 and new.skipped / new.steps - old.skipped / old.steps > threshold:
        found.append(
            f"{new.skipped:,} of its {new.steps:,} steps made no update (overflow or NaN), against "
            f"{old.skipped:,} of {old.steps:,}"
        )
    return found


def _has_longer_tail(change: LogChange, limit_s: float, work_ratio: float) -> bool:
    """A short log's 95th percentile is one step, so Fisher's test asks if slow steps got more common."""
    old, new = change.before.time_s, change.after.time_s / work_ratio
    slow_before, slow_after = int((old > limit_s).sum()), int((new > limit_s).sum())
    from scipy.stats import hypergeom  # Slow to import, and most comparisons do not get here.

    chance = hypergeom.sf(slow_after - 1, old.size + new.size, slow_before + slow_after, new.size)
    return bool(chance < _TAIL_CHANCE)
