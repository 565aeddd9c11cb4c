"""The report of a comparison: one HTML file that needs no network."""

from collections.abc import Sequence

from pipeline.history.comparison import Comparison
from pipeline.history.step import StepChange
from pipeline.report import comparison_text as text
from pipeline.report.html.page import Html, bullets, card, chart, join, page, side_by_side, table, tag, tiles
from pipeline.report.html.plan import block_curve_cards, link_curve_cards, memory_card, timeline_cards
from pipeline.report.plots.changes import ratios_figure, steps_figure, waterfall_figure
from pipeline.report.table import signed
from pipeline.report.terminal import duration


def comparison_html(comparisons: Sequence[Comparison]) -> str:
    """All have the same first side."""
    first = comparisons[0]
    title = f"{first.before.name} against {', '.join(each.after.name for each in comparisons)}"
    title = ": ".join(filter(None, (text.subject(comparisons), title)))
    ids = ", ".join([first.before.id, *(each.after.id for each in comparisons)])
    parts = [
        join((tag("h3", text.title(each)) if len(comparisons) > 1 else None, _pair(each)))
        for each in comparisons
    ]
    return page(title, f"A comparison of the {first.kind} {ids}. {text.evidence(comparisons) or ''}", *parts)


def _pair(comparison: Comparison) -> Html:
    step, findings = comparison.step, text.conclusions(comparison) + text.plan_lines(comparison)
    environment = text.environment_table(comparison, longest=2000)
    return join(
        (
            _headline(comparison, step) if step else None,
            card("Findings", None, bullets(findings)) if findings else None,
            _waterfall(step) if step and step.changes else None,
            _steps(comparison),
            *(card(title, None, table(*details)) for title, details in text.detail_tables(comparison)),
            card("What differs", None, table(*environment)) if environment.rows else None,
            _series(comparison),
            _plans(comparison),
            link_curve_cards([comparison.before.links, comparison.after.links]),
            card("Notes", None, bullets(comparison.notes)) if comparison.notes else None,
        )
    )


def _headline(comparison: Comparison, step: StepChange) -> Html:
    kind = text.step_label(comparison)
    if comparison.against_plan:
        return tiles(
            (
                ("Predicted step", duration(step.before_s), comparison.before.name),
                ("Measured step", duration(step.after_s), comparison.after.name),
                ("Difference", f"{step.total_s / step.before_s:+.1%}", signed(step.total_s)),
            )
        )
    jobs_differ = step.work_ratio != 1
    per_token = (
        "Device time per token",
        f"{step.slowdown:+.1%}",
        text.per_token(comparison) or "the jobs differ",
    )
    return tiles(
        (
            *[per_token] * jobs_differ,
            (f"{kind} step, before", duration(step.before_s), comparison.before.name),
            (f"{kind} step, after", duration(step.after_s), comparison.after.name),
            (
                "Change in step time" if jobs_differ else "Change",
                f"{step.total_s / step.before_s:+.1%}",
                signed(step.total_s),
            ),
            *[("Within the spread", signed(step.noise_s), "of that change is noise")] * bool(step.noise_s),
        )
    )


def _waterfall(step: StepChange) -> Html:
    caption = "Red is slower, green is faster, grey is within the spread. The axis is cut."
    return side_by_side(
        card("Where the change comes from", caption, chart(waterfall_figure(step), "waterfall")),
        card(
            "Contributions", "They sum to the total.", table(*text.changes_table(step), id_="contributions")
        ),
    )


def _steps(comparison: Comparison) -> Html | None:
    if not (logs := comparison.logs):
        return None
    drawn = steps_figure((comparison.before.name, comparison.after.name), (logs.before, logs.after))
    return card("Step by step", "Without warm-up, checkpoints and evaluation.", chart(drawn, "steps"))


def _series(comparison: Comparison) -> Html | None:
    if not any(each.kind != "memory" for each in comparison.series):
        return None
    changed = [each for each in comparison.series if each.kind != "memory" and each.verdict != "same"]
    styles = {"higher": "slower", "lower": "faster"}
    rows = [{"class_": styles.get(each.verdict, "quiet")} for each in comparison.series]
    return card(
        "Kernel by kernel, link by link" if comparison.kind == "clusters" else "Block by block, link by link",
        "Geometric means over the points that both sides reach. A grey band is what noise would explain.",
        chart(ratios_figure(changed), "ratios") if changed else None,
        table(*text.series_table(comparison.series), rows, "series"),
    )


def _plans(comparison: Comparison) -> Html | None:
    old, new = comparison.before.problem, comparison.after.problem
    if not (old and new and comparison.step and comparison.step.plans):
        return None
    before, after = comparison.step.plans
    return join(
        (
            side_by_side(memory_card(old, before, "before"), memory_card(new, after, "after")),
            timeline_cards({"before": (old, before), "after": (new, after)}),
            block_curve_cards([old, new], before.strategy.layout),
        )
    )
