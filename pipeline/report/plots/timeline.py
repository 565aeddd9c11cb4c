"""The pipeline timeline: a plan's schedule, replayed with its stage times."""

from collections import defaultdict
from typing import NamedTuple

from pipeline.report.plots.style import BLUE, GREEN, GREY, ORANGE, PURPLE, TEAL, Figure, Trace, axis, figure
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


def timeline_figure(problem: Problem, candidate: Candidate) -> Figure:
    shown = extent(problem, candidate)
    row_of = {stage: row for row, stage in enumerate(shown.stages)}
    by_activity = defaultdict(list)
    for span in replay(problem, candidate, shown.micro_batches):
        if span.stage in row_of:
            by_activity[span.activity].append(span)
    numbered = 2 * shown.micro_batches * candidate.strategy.layout.vpp <= _NUMBERED_UP_TO_PASSES
    traces = [_bars(name, by_activity[name], row_of, numbered) for name in _COLORS if name in by_activity]
    rows = axis("stage", tickvals=list(row_of.values()), ticktext=shown.stages, autorange="reversed")
    return figure(
        traces,
        axis("time (s)", rangemode="tozero"),
        rows | {"showgrid": False},
        barmode="overlay",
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
