"""A comparison in sentences and tables, the same for the terminal and for HTML."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from pipeline.history.attribution import Change
from pipeline.history.comparison import Comparison
from pipeline.history.profiles import is_negligible
from pipeline.history.series import Series
from pipeline.history.step import CHANGE_OF, UNEXPLAINED, StepChange
from pipeline.report.plan import compact
from pipeline.report.terminal import duration, gib, percent, short_id
from pipeline.spec.result import Candidate
from pipeline.spec.units import MIB

_ALWAYS_ROWS = 6
_WORTH_A_ROW = 0.001
"""Of the step time."""


class Table(NamedTuple):
    headers: tuple[str, ...]
    rows: list[tuple[object, ...]]
    left: tuple[int, ...]
    """The columns of text."""


def signed(seconds: float) -> str:
    return ("+" if seconds > 0 else "") + duration(seconds)


def cause(change: Change) -> str:
    return change.term if change.block == UNEXPLAINED else f"{change.block}, {change.term.replace('_', ' ')}"


def title(comparison: Comparison) -> str:
    sides = comparison.before, comparison.after
    return " -> ".join(
        side.name if short_id(side.id) in side.name else f"{side.name} ({short_id(side.id)})"
        for side in sides
    )


def conclusions(comparison: Comparison) -> list[str]:
    step = comparison.step
    if step is None:
        return [] if comparison.kind != "profiles" else [_largest_series(comparison.series)]
    kind = "Measured" if comparison.kind == "runs" else "Predicted"
    found = [
        f"{kind} step time: {duration(step.before_s)} -> {duration(step.after_s)} "
        f"({signed(step.total_s)}, {step.total_s / step.before_s:+.1%}).",
        _largest_change(step),
    ]
    if step.work_ratio != 1:
        found.append(f"The jobs differ. Device time per token changes by {step.slowdown:+.1%}.")
    if comparison.kind == "runs" and step.plans:
        explained_s = step.plans[1].step_time_s - step.plans[0].step_time_s
        rest = signed(step.total_s - explained_s)
        found.append(f"The cost model explains {signed(explained_s)}; {rest} is unexplained.")
    return found + _about_rematch(comparison)


def _largest_series(series: Sequence[Series]) -> str:
    timed = [each for each in series if each.kind != "memory"]
    real = [each for each in timed if each.real_shifts]
    if real:
        shift = real[0].telling
        size = ", a negligible part of the model" if is_negligible(real[0]) else ""
        return (
            f"Largest change: {real[0].name}, {real[0].quantity}, {shift.change:+.1%} ({shift.where}){size}."
        )
    if not timed:
        return "The two have no times that can be compared."
    same = all(each.verdict == "same" for each in timed)
    return "No time differs." if same else "No time differs by more than its spread."


def _largest_change(step: StepChange) -> str:
    if not step.changes:
        return "Nothing that this step depends on differs."
    # The terms of a new plan largely offset each other, so it counts as one cause.
    real: dict[str, float] = defaultdict(float)
    for change in step.changes:
        if not change.within_spread:
            real[change.block if change.block.startswith(CHANGE_OF) else cause(change)] += change.change_s
    if not real or step.noise_s == step.total_s != 0:
        return "All of that is within the spread: it is noise."
    direction = 1 if step.total_s >= 0 else -1
    leader, opponent = (pick(real, key=lambda name: direction * real[name]) for pick in (max, min))
    sentences = [f"Largest part: {leader}, {signed(real[leader])}."]
    if opponent != leader and real[opponent] * direction < -_WORTH_A_ROW * step.before_s:
        sentences.append(f"The other way: {opponent}, {signed(real[opponent])}.")
    if step.noise_s:
        sentences.append(f"Of the total, {signed(step.noise_s)} is within the spread.")
    return " ".join(sentences)


def describe_plan(plan: Candidate) -> str:
    strategy = plan.strategy
    split = f", layers {compact(strategy.layers_per_stage)}" if strategy.layout.pp > 1 else ""
    return strategy.describe() + split


def _about_rematch(comparison: Comparison) -> list[str]:
    match, step = comparison.rematch, comparison.step
    if match is None or step is None or step.plans is None:
        return []
    held, name = step.plans[1], comparison.after.name
    found = (
        []
        if held.fits
        else [f"The plan does not fit under {name}: it needs {gib(held.peak_memory_bytes)} GiB."]
    )
    if match.best is None:
        return [*found, f"The search finds no plan that fits under {name}."]
    if not match.wins:
        return [*found, f"No other plan is faster under {name}."]
    rival, share = describe_plan(match.best), abs(match.gain_s) / held.step_time_s
    if match.tie:
        return [
            f"No plan is clearly faster under {name}: {rival} gains {share:.2%}, which is too close to call."
        ]
    opening = "Another plan wins" if held.fits else "The best plan that fits"
    word = "faster" if match.gain_s > 0 else "slower"
    found.append(
        f"{opening} under {name}: {rival}, at {duration(match.best.step_time_s)}, "
        f"{duration(abs(match.gain_s))} ({share:.1%}) {word} than the held plan."
    )
    if earlier := match.best_before:
        already = earlier.fits and earlier.step_time_s < step.before_s
        verdict = ", so it was already ahead" if already else "" if earlier.fits else " and does not fit"
        found.append(
            f"Under {comparison.before.name} that plan takes {duration(earlier.step_time_s)}{verdict}."
        )
    return found


def plan_lines(comparison: Comparison) -> list[str]:
    """Which job and plan the step times are for."""
    if not (comparison.step and comparison.step.plans):
        return []
    lines = []
    for side, plan in zip((comparison.before, comparison.after), comparison.step.plans, strict=True):
        assert side.problem is not None
        job = side.problem.job
        batch = f"global batch {job.global_batch} x {job.seq_len}"
        lines.append(f"{describe_plan(plan)}; {job.nodes} x {job.devices_per_node} devices, {batch}")
    return (
        [f"Plan held: {lines[0]}"] if lines[0] == lines[1] else [f"Before: {lines[0]}", f"After: {lines[1]}"]
    )


def changes_table(step: StepChange) -> Table:
    def row(name: str, term: str, change_s: float, within_spread: bool = False) -> tuple[object, ...]:
        return (
            name,
            term,
            signed(change_s),
            f"{change_s / step.before_s:+.2%}",
            "within spread" * within_spread,
        )

    shown = max(_ALWAYS_ROWS, sum(abs(c.change_s) >= _WORTH_A_ROW * step.before_s for c in step.changes))
    rows = [row(*change) for change in step.changes[:shown]]
    if rest := step.changes[shown:]:
        rows.append(row(f"{len(rest)} smaller", "", sum(change.change_s for change in rest)))
    rows.append(row("total", "", step.total_s))
    return Table(("cause", "term", "change", "of the step", ""), rows, (0, 1, 4))


def _verdict_word(series: Series) -> str:
    words = (
        {"higher": "larger", "lower": "smaller"}
        if series.kind == "memory"
        else {"higher": "slower", "lower": "faster"}
    )
    return words.get(series.verdict, series.verdict.replace("_", " "))


def series_table(series: Sequence[Series]) -> Table:
    def row(each: Series) -> tuple[object, ...]:
        means = geometric_mean(p.before for p in each.points), geometric_mean(p.after for p in each.points)
        shown = [
            f"{mean / MIB:,.1f} MiB" if each.kind == "memory" else duration(mean / 1e6) for mean in means
        ]
        shift = each.telling
        local = "" if shift is each.overall else f": {percent(shift.change, '+')} at {shift.where}"
        return (
            each.name,
            each.quantity,
            len(each.points),
            *shown,
            f"{1 + each.overall.change:.3f}",
            f"{each.overall.spread:.1%}" if each.has_repeats else None,
            _verdict_word(each) + local,
        )

    headers = ("block or link", "of", "points", "before", "after", "ratio", "spread", "verdict")
    return Table(headers, [row(each) for each in series], (0, 1, 7))


def environment_table(comparison: Comparison, longest: int) -> Table:
    names = ("differs in", comparison.before.name, comparison.after.name)
    rows: list[tuple[object, ...]] = [
        tuple(cell if cell is None or len(cell) <= longest else f"{cell[:longest]}..." for cell in difference)
        for difference in comparison.environment
    ]
    return Table(names, rows, (0, 1, 2))
