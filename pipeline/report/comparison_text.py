"""A comparison in sentences and tables, the same for the terminal and for HTML."""

from collections import defaultdict
from collections.abc import Sequence
from math import isclose
from statistics import geometric_mean
from typing import get_args

from pipeline.history.attribution import Change
from pipeline.history.comparison import Comparison, Side
from pipeline.history.logs import STALLS
from pipeline.history.profiles import is_negligible
from pipeline.history.series import Series
from pipeline.history.step import CHANGE_OF, UNEXPLAINED, StepChange
from pipeline.history.terms import MEASURED_LESS_PREDICTED, Beside
from pipeline.history.timers import STEP
from pipeline.history.traces import FAMILIES
from pipeline.report.log_text import changed_arguments, log_sentences, timers_table
from pipeline.report.plan import compact
from pipeline.report.table import Table, signed
from pipeline.report.terminal import duration, gib, percent, short_id
from pipeline.report.trace_text import classes_table, kernels_table, trace_sentences
from pipeline.spec.result import Candidate, Term
from pipeline.spec.units import MIB

_ALWAYS_ROWS = 6
_MOST_NAMED = 3
_WORTH_A_ROW = 0.001
"""Of the step time."""


def cause(change: Change) -> str:
    if change.block in (UNEXPLAINED, STEP, change.term, MEASURED_LESS_PREDICTED, *FAMILIES):
        return change.term
    if change.block == STALLS:
        return f"stalls in {change.term}"
    if change.term in get_args(Term):
        return f"{change.block}, {change.term.replace('_', ' ')}"
    return f"{change.term} (in {change.block})"


def step_label(comparison: Comparison) -> str:
    """What the step times are."""
    return "Measured" if comparison.kind in ("runs", "traces") else "Predicted"


def title(comparison: Comparison) -> str:
    sides = comparison.before, comparison.after
    return " -> ".join(
        side.name
        if short_id(side.id) in side.name or side.id == side.name
        else f"{side.name} ({short_id(side.id)})"
        for side in sides
    )


def subject(comparisons: Sequence[Comparison]) -> str:
    """The models and devices that are compared, as far as they are known: 'llama3-70b on h100-sxm-80gb'."""
    sides = _sides(comparisons)
    models, devices = (
        " and ".join(dict.fromkeys(filter(None, names)))
        for names in ([side.model for side in sides], [side.device for side in sides])
    )
    return " on ".join(filter(None, (models, devices)))


def evidence(comparisons: Sequence[Comparison]) -> str | None:
    """A warning against taking an estimate for a measurement."""
    sides = _sides(comparisons)
    estimates = [side.name for side in sides if side.is_estimate]
    if len(estimates) == len(sides):
        return f"{'Both' if len(sides) == 2 else 'All'} sides are estimates: nothing here was measured."
    return f"Estimated, not measured: {', '.join(estimates)}." if estimates else None


def _sides(comparisons: Sequence[Comparison]) -> list[Side]:
    return [comparisons[0].before, *(each.after for each in comparisons)]


def per_token(comparison: Comparison) -> str | None:
    """Device time per token on both sides, where the first side's job is known."""
    step, problem = comparison.step, comparison.before.problem
    if step is None or problem is None:
        return None
    before_us = 1e6 * step.before_s * problem.job.devices / (problem.job.global_batch * problem.job.seq_len)
    return f"{before_us:,.1f} us -> {before_us * (1 + step.slowdown):,.1f} us"


def conclusions(comparison: Comparison) -> list[str]:
    """The answer first."""
    step, names = comparison.step, (comparison.before.name, comparison.after.name)
    found = [f"{names[1]} {comparison.failure}."] if comparison.failure else []
    if step is None:
        if comparison.kind == "runs":
            return found + changed_arguments(comparison.environment)
        if comparison.kind == "clusters":
            return _about_clusters(comparison)
        return [_largest_series(comparison.series)]
    if comparison.against_plan:
        return _against_plan(step, names)
    kind = "Measured mean" if comparison.logs else step_label(comparison)
    found += [
        f"{kind} step time: {duration(step.before_s)} -> {duration(step.after_s)} "
        f"({signed(step.total_s)}, {step.total_s / step.before_s:+.1%}).",
        _largest_change(step),
    ]
    if step.work_ratio != 1:
        # The step times of different jobs say little, so this comes before them.
        times = f" ({both})" if (both := per_token(comparison)) else ""
        found.insert(-2, f"The jobs differ. Device time per token changes by {step.slowdown:+.1%}{times}.")
    if comparison.traces:
        # Between ranks of one job, the step is as long on both, so who waits for whom is the answer.
        about = trace_sentences(comparison.traces, step, names)
        return about + found[:1] if comparison.traces.of_one_job else found + about
    if comparison.logs:
        found += log_sentences(comparison.logs, step, names)
    if comparison.kind == "runs":
        found += changed_arguments(comparison.environment) + _about_the_model(comparison, step)
    return found + _about_rematch(comparison)


def _about_clusters(comparison: Comparison) -> list[str]:
    """The kernels and the links each get a sentence, since the answer is often one and not the other."""
    found, old, new = [], comparison.before.name, comparison.after.name
    for kind in dict.fromkeys(each.kind for each in comparison.series):
        real = [
            f"{each.name}{f' in {each.quantity}' * (kind == 'kernel')} {each.telling.change:+.1%}"
            + f" ({each.telling.where})" * (each.telling is not each.overall)
            for each in comparison.series
            if each.kind == kind and each.real_shifts
        ]
        more = f", and {len(real) - _MOST_NAMED} more" * (len(real) > _MOST_NAMED)
        found.append(
            f"Time of {kind}s on {new}, against {old}: {', '.join(real[:_MOST_NAMED])}{more}."
            if real
            else f"The {kind}s of {old} and {new} are alike, within their spread."
        )
    return found or [_largest_series(comparison.series)]


def _against_plan(step: StepChange, names: Sequence[str]) -> list[str]:
    found = [
        f"{names[1]} takes {duration(step.after_s)} a step, against {duration(step.before_s)} predicted by "
        f"{names[0]} ({signed(step.total_s)}, {step.total_s / step.before_s:+.1%})."
    ]
    if len(step.changes) > 1:
        found.append(
            f"Furthest from the prediction: {cause(step.changes[0])}, {signed(step.changes[0].change_s)}."
        )
    return found


def _about_the_model(comparison: Comparison, step: StepChange) -> list[str]:
    if not step.plans:
        return []
    explained_s = step.plans[1].step_time_s - step.plans[0].step_time_s
    if comparison.logs and comparison.logs.timers:
        return [f"For what differs, the cost model predicts {signed(explained_s)}."] * bool(explained_s)
    rest_s = sum(change.change_s for change in step.changes if change.block == UNEXPLAINED)
    return [f"The cost model explains {signed(explained_s)}; {signed(rest_s)} is unexplained."]


def detail_tables(comparison: Comparison) -> list[tuple[str, Table]]:
    """What logs and traces add to the contributions, each with a title."""
    tables = [("Timers", timers_table(comparison.logs))] if comparison.logs else []
    if traces := comparison.traces:
        tables += [("Kernel classes", classes_table(traces)), ("Kernels that changed", kernels_table(traces))]
    tables += [(f"{each.name} beside {each.plan}", _terms_table(each)) for each in comparison.beside]
    return [(title, table) for title, table in tables if table.rows]


def _terms_table(beside: Beside) -> Table:
    step = beside.step
    times = [*beside.terms, *[("whole step", step.before_s, step.after_s)] * (len(beside.terms) > 1)]
    rows: list[tuple[object, ...]] = [
        (term.replace("_", " "), duration(due_s), duration(got_s), signed(got_s - due_s))
        for term, due_s, got_s in times
    ]
    return Table(
        (f"{beside.name}, a step", f"predicted ({beside.plan})", "measured", "difference"), rows, (0,)
    )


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
    if step.noise_s == step.total_s != 0 or (not real and isclose(step.noise_s, step.total_s)):
        return "All of that is within the spread: it is noise."
    if not real:
        first = step.changes[0]
        return f"No one part stands out. The largest is {cause(first)}, {signed(first.change_s)}."
    direction = 1 if step.total_s >= 0 else -1
    leader, opponent = (pick(real, key=lambda name: direction * real[name]) for pick in (max, min))
    sentences = [f"Largest part: {leader}, {signed(real[leader])}."]
    if opponent != leader and real[opponent] * direction < -_WORTH_A_ROW * step.before_s:
        sentences.append(f"The other way: {opponent}, {signed(real[opponent])}.")
    if abs(step.noise_s) >= _WORTH_A_ROW * step.before_s:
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


def causes_worth_showing(step: StepChange) -> int:
    """How many of the largest. The rest are shown as one."""
    real = [place for place, change in enumerate(step.changes[:_ALWAYS_ROWS], 1) if not change.within_spread]
    return max(1, *real, sum(abs(c.change_s) >= _WORTH_A_ROW * step.before_s for c in step.changes))


def changes_table(step: StepChange) -> Table:
    def row(name: str, term: str, change_s: float, within_spread: bool = False) -> tuple[object, ...]:
        return (
            name,
            term,
            signed(change_s),
            f"{change_s / step.before_s:+.2%}",
            "within spread" * within_spread,
        )

    shown = causes_worth_showing(step)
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

    kinds = {each.kind for each in series}
    subject = "kernel" if kinds == {"kernel"} else "kernel or link" if "kernel" in kinds else "block or link"
    headers = (subject, "of", "points", "before", "after", "ratio", "spread", "verdict")
    return Table(headers, [row(each) for each in series], (0, 1, 7))


def environment_table(comparison: Comparison, longest: int) -> Table:
    names = ("differs in", comparison.before.name, comparison.after.name)
    rows: list[tuple[object, ...]] = [
        tuple(cell if cell is None or len(cell) <= longest else f"{cell[:longest]}..." for cell in difference)
        for difference in comparison.environment
    ]
    return Table(names, rows, (0, 1, 2))
