"""Shares a change in step time among Megatron's timers, down to the innermost.

The timers nest, and each is known only as its least and its most over the ranks. Those do not add up: when
one rank is slow, its own timer grows, and so does the timer in which the others wait for it. So the change
is handed down from the step. A timer of work first claims the change of its slowest rank, and a timer of
communication that of its quickest, which is the rank that did not wait. What is over or short is then settled
within what each timer's ranks, or the timers inside it, can account for. The rest is the outer timer's own.
"""

import re
from collections.abc import Iterator, Mapping
from math import hypot
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.history.pace import Pace, standard_error
from pipeline.spec.steps import Seconds, Timer

STEP = "step"
STANDARD_ERRORS = 2

_COMMUNICATION = re.compile(r"send|recv|sync|reduce|gather")
_INSIDE = (
    (r"batch-generator", "forward-compute"),
    (r"optimizer-.*|params-all-gather", "optimizer"),
    (r"(forward|backward)-(compute|(backward-)?(send|recv).*)|all-grads-sync", "forward-backward"),
    (r"(?!backward-).+-grads-all-reduce", "forward-backward"),
    (r"forward-backward|optimizer|grads-.*|backward-(params|embedding)-all-reduce", STEP),
)
"""Where Megatron starts each timer (megatron/core/pipeline_parallel, distributed and optimizer)."""


class Reading(NamedTuple):
    """A timer's means over some timings. A log with one figure has it in both."""

    least_s: float
    most_s: float


class TimerChange(NamedTuple):
    timer: str
    before: Reading
    after: Reading
    noise_s: float
    slowest_rank: int | None
    """After, if the log lists the ranks and one is the slowest more often than not."""

    @property
    def least_s(self) -> float:
        return self.after.least_s - self.before.least_s

    @property
    def most_s(self) -> float:
        return self.after.most_s - self.before.most_s

    @property
    def widening_s(self) -> float:
        return self.most_s - self.least_s


def is_communication(timer: str) -> bool:
    return _COMMUNICATION.search(timer) is not None


def reading(timer: Timer, chosen: NDArray[np.bool_]) -> Reading | None:
    """None if none of the chosen timings has the timer."""
    _, least_s, most_s, _ = timer.where(chosen)
    if not most_s.size:
        return None
    return Reading(float(np.where(np.isnan(least_s), most_s, least_s).mean()), float(most_s.mean()))


def timer_changes(before: Pace, after: Pace, with_stalls: bool) -> dict[str, TimerChange]:
    """For the timers that both logs have."""
    changes = {}
    chosen = [pace.log.steady if with_stalls else pace.usual for pace in (before, after)]
    for name in sorted(before.log.timers.keys() & after.log.timers.keys()):
        old, new = before.log.timers[name], after.log.timers[name]
        first, second = reading(old, chosen[0]), reading(new, chosen[1])
        if first and second:
            error_s = hypot(
                standard_error(old.where(before.usual).most_s), standard_error(new.where(after.usual).most_s)
            )
            changes[name] = TimerChange(
                name, first, second, STANDARD_ERRORS * error_s, _slowest(new, chosen[1])
            )
    return changes


def _slowest(timer: Timer, chosen: NDArray[np.bool_]) -> int | None:
    """Each timing votes with its gap, so a rank that stalls now and then is found too."""
    listed = chosen[timer.position] & (timer.slowest_rank >= 0)
    ranks, vote = np.unique(timer.slowest_rank[listed], return_inverse=True)
    gaps_s: Seconds = np.bincount(vote, (timer.most_s - timer.least_s)[listed]).astype(np.float64)
    return int(ranks[gaps_s.argmax()]) if ranks.size and gaps_s.max() > gaps_s.sum() / 2 else None


def outer_timer(timer: str, present: Mapping[str, object]) -> str | None:
    """The innermost of the present timers that runs around this one; None for a timer that we do not know."""
    outer = next((outer for pattern, outer in _INSIDE if re.fullmatch(pattern, timer)), None)
    return outer if outer in (None, STEP) or outer in present else outer_timer(outer, present)


def shares(total_s: float, changes: Mapping[str, TimerChange]) -> dict[str, float]:
    """Each timer's own share, and under STEP that of no timer. They sum to `total_s`."""
    inside: dict[str, list[TimerChange]] = {name: [] for name in (STEP, *changes)}
    for name, change in changes.items():
        inside[outer_timer(name, changes) or STEP].append(change)

    def reach_s(change: TimerChange, sign: int) -> float:
        """The furthest that a timer's change can be taken to go in one direction."""
        inner = [reach for each in inside[change.timer] if (reach := reach_s(each, sign)) > each.noise_s]
        return max(sign * change.least_s, sign * change.most_s, *[sum(inner)] * bool(inner))

    def first_claim_s(change: TimerChange) -> float:
        if outer_timer(change.timer, changes) is None:
            return 0.0  # It may lie inside any other, so it only takes what is left.
        return change.least_s if is_communication(change.timer) else change.most_s

    def handed_down(outer: str, budget_s: float) -> Iterator[tuple[str, float]]:
        claims_s = {change.timer: first_claim_s(change) for change in inside[outer]}
        left_s = budget_s - sum(claims_s.values())
        sign = 1 if left_s > 0 else -1
        room_s = {each.timer: reach_s(each, sign) - sign * claims_s[each.timer] for each in inside[outer]}
        # Claims that exceed the change are cut first where ranks wait: the backward pass overlaps the sync.
        is_cut = sign * budget_s < 0
        for name in sorted(room_s, key=lambda name: (is_cut and name != "backward-compute", -room_s[name])):
            taken_s = sign * min(max(room_s[name], 0.0), abs(left_s))
            claims_s[name], left_s = claims_s[name] + taken_s, left_s - taken_s
        yield outer, left_s
        for name, claim_s in claims_s.items():
            yield from handed_down(name, claim_s)

    return dict(handed_down(STEP, total_s))
