"""The cards about one plan, which the reports of searches and of comparisons share."""

from collections.abc import Mapping, Sequence

from pipeline.curves.blocks import describe_sharding
from pipeline.curves.links import scope
from pipeline.report.html.page import Html, card, chart, join, side_by_side
from pipeline.report.plots.curves import block_curves_figure, link_curves_figure
from pipeline.report.plots.search import memory_figure
from pipeline.report.plots.timeline import extent, timeline_figures
from pipeline.spec.curves import LinkPoint
from pipeline.spec.limits import MAX_DEVICES
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate
from pipeline.spec.strategy import Layout

_MARKERS = "Filled markers are measured, open ones are not; whiskers show the spread."


def memory_card(problem: Problem, plan: Candidate, whose: str) -> Html:
    figure = memory_figure(plan, problem.job.memory_limit_bytes)
    return card(f"Memory per stage, {whose}", plan.strategy.describe(), chart(figure, "memory"))


def timeline_cards(plans: Mapping[str, tuple[Problem, Candidate]]) -> Html:
    """By whose each is. They share one time axis."""
    figures = timeline_figures(list(plans.values()))
    return join(
        card(
            f"Pipeline timeline, {whose}", _timeline_caption(*plan, len(plans) > 1), chart(drawn, "timeline")
        )
        for (whose, plan), drawn in zip(plans.items(), figures, strict=True)
    )


def _timeline_caption(problem: Problem, plan: Candidate, is_compared: bool) -> str:
    shown, layout = extent(problem, plan), plan.strategy.layout
    sentences = {
        f"{plan.strategy.describe()}: one step, replayed with the predicted stage times.": True,
        "Both timelines have the same scale.": is_compared,
        f"{len(shown.stages)} of the {layout.pp} stages are shown, the slowest among them.": (
            len(shown.stages) < layout.pp
        ),
        "Gradient traffic that is not hidden is drawn at the end, wherever it falls.": (
            layout.zero >= 2 or layout.overlap
        ),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def block_curve_cards(problems: Sequence[Problem], layout: Layout) -> Html:
    where = describe_sharding(layout.sharding)
    dotted = " Dotted lines are before." if len(problems) > 1 else ""
    by_size, by_length = (
        block_curves_figure(problems, layout, "micro_batch"),
        block_curves_figure(problems, layout, "seq_len"),
    )
    size_caption = f"At {where}, sequence {problems[-1].job.seq_len:,}. {_MARKERS}{dotted}"
    length_caption = f"At {where}, micro-batch {layout.micro_batch}.{dotted}"
    return side_by_side(
        card("Block cost by micro-batch", size_caption, chart(by_size, "blocks")) if by_size else None,
        card("Block cost by sequence length", length_caption, chart(by_length, "lengths"))
        if by_length
        else None,
    )


def link_curve_cards(sides: Sequence[Sequence[LinkPoint]], devices: int = MAX_DEVICES) -> Html:
    caption = _MARKERS + (" Dotted lines are before." if len(sides) > 1 else "")
    figures = {scope(nodes): link_curves_figure(sides, scope(nodes), devices) for nodes in (1, 2)}
    return side_by_side(
        *(card(f"Links, {where}", caption, chart(drawn, where)) for where, drawn in figures.items() if drawn)
    )
