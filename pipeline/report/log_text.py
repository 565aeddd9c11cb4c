"""What two logs say, in sentences and tables."""

import re
from collections.abc import Sequence

from pipeline.history.environment import Difference
from pipeline.history.logs import LogChange
from pipeline.history.pace import Pace, PauseCost
from pipeline.history.step import StepChange
from pipeline.history.timers import STEP, Reading, is_communication, outer_timer
from pipeline.report.table import Table, signed
from pipeline.report.terminal import duration

_INDENT = "\N{NO-BREAK SPACE}" * 2
"""HTML would drop plain spaces."""
_MOST_NAMED = 6
_WORTH_A_ROW = 0.001
"""Of the step time."""
_BOOKKEEPING = re.compile(
    r"^(status|peak_memory|tag .*|arguments of its own)$|wandb|tensorboard|^argument (local_)?rank$"
    r"|^argument (.*_)?(seed|save|load|dir|path|file|name|port|id|project|iters|samples|iteration|lr)$"
)
"""These differ between any two runs, so they are listed in the table only."""


def stall_sentence(name: str, pace: Pace) -> str:
    stalls = pace.stalls
    if stalls is None:
        return f"{name} has no stalls."
    if stalls.is_stretch:
        return (
            f"{name} is {duration(stalls.excess_s)} a step slower than its usual {duration(pace.usual_s)} "
            f"from step {stalls.first_step} to step {stalls.last_step}."
        )
    if stalls.timings == 1:
        return f"{name} stalls once, for {duration(stalls.excess_s)} at step {stalls.first_step}."
    when = f"every {stalls.period} steps" if stalls.period else "with no fixed period"
    return (
        f"{name} stalls {when}, for {duration(stalls.excess_s)} each: {stalls.timings:,} of "
        f"{pace.time_s.size:,} timings, from step {stalls.first_step}."
    )


def log_sentences(change: LogChange, step: StepChange, names: Sequence[str]) -> list[str]:
    old, new = change.before, change.after
    found = []
    if old.stalls or new.stalls:
        found.append(f"{stall_sentence(names[1], new)} {stall_sentence(names[0], old)}")
    # The timer that holds the cause says more than those around it, or those in which other ranks wait.
    order = [each.term for each in step.changes if each.change_s > 0]
    gaps = sorted(
        change.wider_gaps, key=lambda each: order.index(each.timer) if each.timer in order else len(order)
    )
    for gap in gaps[:1]:
        before_s, after_s = (side.most_s - side.least_s for side in (gap.before, gap.after))
        slowest = "the slowest rank" if gap.slowest_rank is None else f"rank {gap.slowest_rank}, the slowest,"
        meaning = (
            "some ranks wait for others" if is_communication(gap.timer) else "one rank or a few are slow"
        )
        found.append(
            f"The gap between ranks in {gap.timer} widened from {duration(before_s)} to {duration(after_s)}, "
            f"so {meaning}: {slowest} changed by {signed(gap.most_s)} and the fastest by "
            f"{signed(gap.least_s)}."
        )
    found.append(
        f"The median goes from {duration(old.median_s)} to {duration(new.median_s)} "
        f"({new.median_s / old.median_s - 1:+.1%}), and the 95th percentile from {duration(old.p95_s)} to "
        f"{duration(new.p95_s)} ({new.p95_s / old.p95_s - 1:+.1%})."
    )
    if old.pauses or new.pauses:
        sides = (f"{name} {_pauses(pace.pauses)}" for name, pace in zip(names, (old, new), strict=True))
        found.append(f"Counted apart: {'; '.join(sides)}.")
    if old.skipped != new.skipped:
        found.append(
            f"Steps without an update (overflow or NaN) go from {old.skipped:,} of {old.steps:,} to "
            f"{new.skipped:,} of {new.steps:,}."
        )
    return found


def _pauses(pauses: Sequence[PauseCost]) -> str:
    parts = [
        f"{each.times:,} {each.kind}{'s' * (each.times > 1)} of {duration(each.mean_s)} "
        f"({duration(each.per_step_s)} a step)"
        for each in pauses
    ]
    return f"has {' and '.join(parts)}" if parts else "shows no checkpoint or evaluation"


def changed_arguments(environment: Sequence[Difference]) -> list[str]:
    changed = [
        f"{each.name.removeprefix('argument ')} {each.before[:40]} -> {each.after[:40]}"
        for each in environment
        if each.before is not None and each.after is not None and not _BOOKKEEPING.search(each.name)
    ]
    more = f" and {len(changed) - _MOST_NAMED} more" if len(changed) > _MOST_NAMED else ""
    return [f"Changed between the two: {', '.join(changed[:_MOST_NAMED])}{more}."] if changed else []


def timers_table(change: LogChange) -> Table:
    """Nested as the timers are, without those that are too short to matter."""
    timers = {each.timer: each for each in change.timers}
    rows: list[tuple[object, ...]] = []

    def add_inside(outer: str, depth: int) -> None:
        inner = [each for each in change.timers if (outer_timer(each.timer, timers) or STEP) == outer]
        for each in sorted(inner, key=lambda each: -each.before.most_s):
            if max(each.before.most_s, each.after.most_s) >= _WORTH_A_ROW * change.before.mean_s:
                noise = "within spread" * (abs(each.most_s) <= each.noise_s)
                rows.append(
                    (
                        _INDENT * depth + each.timer,
                        _span(each.before),
                        _span(each.after),
                        signed(each.most_s),
                        noise,
                    )
                )
            add_inside(each.timer, depth + 1)

    add_inside(STEP, 0)
    return Table(("timer (ms, least..most over ranks)", "before", "after", "most", ""), rows, (0, 4))


def _span(reading: Reading) -> str:
    least, most = (f"{1e3 * time_s:,.1f}" for time_s in reading)
    return most if least == most else f"{least}..{most}"
