"""The pipeline timeline: a plan's schedule, replayed with its stage times."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipeline.report.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, TEAL, Figure, Trace, axis, figure
from pipeline.report.plots.ticks import linear_ticks, tick_text
from pipeline.report.terminal import duration
from pipeline.search.explain import ChunkTimes, chunk_times
from pipeline.search.schedules.base import Kind, Pass
from pipeline.search.schedules.registry import schedule_of
from pipeline.search.schedules.replay import KINDS, graph_of
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate
from pipeline.spec.strategy import Layout

MAX_DRAWN_PASSES = 1600
"""A browser draws this many at once, and a screen cannot tell more apart."""
MAX_DRAWN_STAGES = 24
_SLIVER = 0.03
"""The share of the time axis that stays of the stretch that is cut out."""
_ENOUGH_MICRO_BATCHES = 64
_NUMBERED_UP_TO_PASSES = 48
"""On one stage. Past this, a bar is too narrow for its micro-batch's number."""
_BROWN = "#9c6b30"
_COLORS = {
    "forward": BLUE,
    "recompute": GREEN,
    "backward": ORANGE,
    "weight gradients": _BROWN,
    "send": GREY,
    "gradient sync": PURPLE,
    "optimizer": TEAL,
}


class Span(NamedTuple):
    stage: int
    activity: str
    start_s: float
    length_s: float
    of: Pass | None = None


def replay(problem: Problem, candidate: Candidate, micro_batches: int) -> list[Span]:
    """One step: each pass starts once its stage is free and the pass that feeds it has ended."""
    layout, stages = candidate.strategy.layout, candidate.stages
    graph, chunks = graph_of(schedule_of(layout), micro_batches), chunk_times(problem, candidate)
    activities = {
        (kind, number): _activities(kind, chunk) for kind in KINDS for number, chunk in enumerate(chunks)
    }
    ends_s = graph.ends_s([sum(parts.values()) for parts in activities.values()])
    spans, free_s, ranks = [], [0.0] * layout.pp, layout.chunk_ranks
    for current, (before, feeder, _) in zip(graph.passes, graph.steps, strict=True):
        clock_s, rank = max(ends_s[before], ends_s[feeder]), ranks[current.chunk]
        for activity, length_s in activities[current.kind, current.chunk].items():
            spans.append(Span(rank, activity, clock_s, length_s, current))
            clock_s += length_s
        free_s[rank] = clock_s
    for stage, end_s in zip(stages, free_s, strict=True):
        spans.append(Span(stage.stage, "gradient sync", end_s, stage.gradient_sync_s))
    # The gradient norm is global, so no optimizer starts before every stage has its gradients.
    synced_s = max(span.start_s + span.length_s for span in spans[-layout.pp :])
    spans += [Span(stage.stage, "optimizer", synced_s, stage.optimizer_s) for stage in stages]
    return [span for span in spans if span.length_s > 0]


def _activities(kind: Kind, chunk: ChunkTimes) -> dict[str, float]:
    if kind == "weight":
        return {"weight gradients": chunk.weight_s}
    if kind == "forward":
        return {"forward": chunk.forward_s, "send": chunk.send_s / 2}
    backward_s = chunk.backward_s - chunk.weight_s * (kind == "input")
    return {"recompute": chunk.recompute_s, "backward": backward_s, "send": chunk.send_s / 2}


class Extent(NamedTuple):
    """How much of a step is drawn."""

    micro_batches: int
    of_micro_batches: int
    stages: list[int]


def extent(problem: Problem, candidate: Candidate) -> Extent:
    """A long steady state only repeats itself, so it is shortened. A deep pipeline shows some stages."""
    layout = candidate.strategy.layout
    total = problem.job.micro_batches(layout)
    drawn = min(total, _micro_batches_to_draw(layout))
    rows = min(layout.pp, MAX_DRAWN_STAGES, max(2, MAX_DRAWN_PASSES // (2 * layout.vpp * drawn)))
    stages = {round(row * (layout.pp - 1) / max(rows - 1, 1)) for row in range(rows)}
    slowest = max(candidate.stages, key=lambda stage: stage.time_s)
    return Extent(drawn, total, sorted(stages | {slowest.stage}))


def _micro_batches_to_draw(layout: Layout) -> int:
    """Whole rounds of the pipeline, and enough of them for every stage to reach its steady state."""
    affordable = min(_ENOUGH_MICRO_BATCHES // layout.vpp, MAX_DRAWN_PASSES // (2 * layout.pp * layout.vpp))
    return layout.pp * max(2, affordable // layout.pp)


class _Step(NamedTuple):
    """A step's spans at their true times. `gap_s` is the stretch of its steady state that is not drawn."""

    spans: list[Span]
    gap_s: tuple[float, float]
    shown: Extent
    passes_on_a_stage: int


def _whole_step(problem: Problem, candidate: Candidate) -> _Step:
    """The micro-batches that are not replayed belong in the middle, and delay all that follows."""
    shown = extent(problem, candidate)
    spans = replay(problem, candidate, shown.micro_batches)
    left_out = shown.of_micro_batches - shown.micro_batches
    middle_s = max(span.start_s + span.length_s for span in spans if span.of) / 2
    delay_s = max(0.0, candidate.pipeline_time_s - 2 * middle_s) if left_out else 0.0

    def delayed(span: Span) -> Span:
        later = span.of and span.of._replace(micro_batch=span.of.micro_batch + left_out)
        return span._replace(start_s=span.start_s + delay_s, of=later)

    spans = [span if span.start_s < middle_s else delayed(span) for span in spans]
    passes_on_a_stage = 2 * shown.micro_batches * candidate.strategy.layout.vpp
    return _Step(spans, (middle_s, middle_s + delay_s), shown, passes_on_a_stage)


def timeline_figure(problem: Problem, candidate: Candidate) -> Figure:
    return timeline_figures([(problem, candidate)])[0]


def timeline_figures(plans: Sequence[tuple[Problem, Candidate]]) -> list[Figure]:
    """On one time axis, so that the longer step is the longer drawing.

    The stretch in which none of them has anything to draw is cut out of that axis, but for a sliver.
    """
    steps = [_whole_step(*plan) for plan in plans]
    end_s = max(span.start_s + span.length_s for step in steps for span in step.spans)
    cut_from_s, cut_to_s = max(step.gap_s[0] for step in steps), min(step.gap_s[1] for step in steps)
    cut_from_s += _SLIVER * (end_s - max(0.0, cut_to_s - cut_from_s))
    cut_s = max(0.0, cut_to_s - cut_from_s)

    def place(time_s: float) -> float:
        return time_s - cut_s if time_s >= cut_to_s else time_s

    length_s = end_s - cut_s
    # A label on each side of the cut would run into the other.
    stretches = [(0, cut_from_s - _SLIVER * length_s), (cut_to_s, end_s)] if cut_s else [(0, end_s)]
    ticks = [tick for start, end in stretches for tick in linear_ticks(start, end, length_s)]
    time_axis = axis(
        "time (s)" + f", with {duration(cut_s)} of the steady state cut out" * (cut_s > 0),
        range=[0, 1.01 * length_s],
        tickvals=list(map(place, ticks)),
        ticktext=list(map(tick_text, ticks)),
    )
    return [_figure(step, place, time_axis) for step in steps]


def _figure(step: _Step, place: Callable[[float], float], time_axis: dict[str, Any]) -> Figure:
    shown = step.shown
    row_of = {stage: row for row, stage in enumerate(shown.stages)}
    by_activity = defaultdict(list)
    for span in step.spans:
        if span.stage in row_of:
            by_activity[span.activity].append(span._replace(start_s=place(span.start_s)))
    numbered = step.passes_on_a_stage <= _NUMBERED_UP_TO_PASSES
    traces = [_bars(name, by_activity[name], row_of, numbered) for name in _COLORS if name in by_activity]
    rows = axis("stage", tickvals=list(row_of.values()), ticktext=shown.stages, autorange="reversed")
    left_out = shown.of_micro_batches - shown.micro_batches
    band = {
        "type": "rect",
        "name": f"{left_out:,} more micro-batches",
        **dict(zip(("x0", "x1"), map(place, step.gap_s), strict=True)),
        **{"yref": "paper", "y0": 0, "y1": 1, "layer": "below", "showlegend": True},
        **{"fillcolor": GREY, "opacity": 0.3, "line": {"width": 0}},
    }
    return figure(
        traces,
        time_axis,
        rows | {"showgrid": False, "automargin": False},
        barmode="overlay",
        shapes=[band] if left_out else [],
        margin={"l": 56, "r": 14, "t": 10, "b": 10},
        height=100 + len(row_of) * (32 if len(row_of) <= 8 else 20),
    )


def _bars(activity: str, spans: list[Span], row_of: dict[int, int], numbered: bool) -> Trace:
    def detail(span: Span) -> str:
        return f", micro-batch {span.of.micro_batch + 1}, chunk {span.of.chunk}" if span.of else ""

    is_pass = activity in ("forward", "backward", "weight gradients")
    trace = {
        "type": "bar",
        "orientation": "h",
        "name": activity,
        "y": [row_of[span.stage] for span in spans],
        "base": [float(f"{span.start_s:.7g}") for span in spans],
        "x": [float(f"{span.length_s:.5g}") for span in spans],
        "width": 0.8,
        "marker": {"color": _COLORS[activity], "line": {"color": "#fff", "width": 0.4 if is_pass else 0}},
        "hovertext": [f"{span.length_s * 1e3:,.2f} ms{detail(span)}" for span in spans],
        "hoverinfo": "name+text",
    }
    if numbered and is_pass:
        trace |= {
            "text": [span.of.micro_batch + 1 for span in spans if span.of],
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textangle": 0,
            "textfont": {"color": "#fff", "size": 11},
        }
    return trace
