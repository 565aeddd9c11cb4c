"""Figures of a search and of one plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.report.plots.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    TEAL,
    Figure,
    Trace,
    axis,
    figure,
    series_color,
)
from pipeline.spec.result import Candidate
from pipeline.spec.units import GIB

_MEMORY_PARTS = (
    ("weights", "weight_bytes", BLUE),
    ("gradients", "gradient_bytes", TEAL),
    ("optimizer", "optimizer_bytes", PURPLE),
    ("activations", "activation_bytes", ORANGE),
    ("recompute", "recompute_bytes", GREEN),
    ("workspace", "workspace_bytes", GREY),
)
_TERM_COLORS = {
    "forward": BLUE,
    "backward": ORANGE,
    "recompute": GREEN,
    "send": GREY,
    "bubble": RED,
    "gradient_sync": PURPLE,
    "optimizer": TEAL,
}
_FAR_LIMIT = 10
_LOG_AXIS_ABOVE = 3
"""The slowest candidate over the fastest. Past this, a linear axis squeezes the leaders together."""


def _limit_line(limit_bytes: int, along: str, used_bytes: int) -> list[dict[str, Any]]:
    """Nothing where the limit is so far away that it would flatten the figure."""
    if limit_bytes > _FAR_LIMIT * used_bytes:
        return []
    across = "y" if along == "x" else "x"
    line = {
        "type": "line",
        f"{along}0": limit_bytes / GIB,
        f"{along}1": limit_bytes / GIB,
        f"{across}ref": "paper",
        f"{across}0": 0,
        f"{across}1": 1,
        "line": {"color": RED, "width": 1.5, "dash": "dash"},
        "name": "limit",
        "showlegend": True,
    }
    return [line]


def _candidate_points(name: str, candidates: Sequence[Candidate], **style: Any) -> Trace:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [round(each.peak_memory_bytes / GIB, 3) for each in candidates],
        "y": [each.step_time_s for each in candidates],
        "text": [f"{each.rank}. {each.strategy.describe()}" for each in candidates],
        "hovertemplate": "%{text}<br>%{y:.4g} s, %{x:.1f} GiB<extra></extra>",
        **style,
    }


def _step_time_axis(times_s: Sequence[float]) -> dict[str, Any]:
    if not times_s or max(times_s) <= _LOG_AXIS_ABOVE * min(times_s):
        return axis("step time (s)")
    return axis("step time (s), log scale", type="log")


def pareto_figure(candidates: Sequence[Candidate], memory_limit_bytes: int) -> Figure:
    """Step time against peak memory, for candidates given best first."""
    front = sorted((each for each in candidates if each.pareto), key=lambda each: each.peak_memory_bytes)
    others = [each for each in candidates if not each.pareto]
    chosen = [each for each in candidates if each.recommended]
    stairs = {"mode": "lines+markers", "line": {"shape": "hv", "color": BLUE, "width": 1.5}}
    traces = [
        _candidate_points("candidates", others, marker={"color": GREY, "size": 6, "opacity": 0.6}),
        _candidate_points("Pareto front", front, marker={"color": BLUE, "size": 7}, **stairs),
        _candidate_points(
            "recommended", chosen or candidates[:1], marker={"color": ORANGE, "size": 14, "symbol": "star"}
        ),
    ]
    return figure(
        traces,
        axis("peak memory (GiB)"),
        _step_time_axis([each.step_time_s for each in candidates]),
        shapes=_limit_line(
            memory_limit_bytes, "x", max((c.peak_memory_bytes for c in candidates), default=0)
        ),
    )


def memory_figure(candidate: Candidate, memory_limit_bytes: int) -> Figure:
    """Memory on one device of each pipeline stage, by part."""
    stages = list(candidate.stages)
    traces = [
        {
            "type": "bar",
            "name": name,
            "x": [stage.stage for stage in stages],
            "y": [round(getattr(stage, field) / GIB, 4) for stage in stages],
            "marker": {"color": color},
            "hovertemplate": "%{y:.2f} GiB",
        }
        for name, field, color in _MEMORY_PARTS
        if any(getattr(stage, field) for stage in stages)
    ]
    limit = _limit_line(memory_limit_bytes, "y", candidate.peak_memory_bytes)
    top_gib = 1.06 * max(memory_limit_bytes if limit else 0, candidate.peak_memory_bytes) / GIB
    return figure(
        traces,
        axis("pipeline stage", dtick=1 + len(stages) // 17, showgrid=False),
        axis("GiB per device", range=[0, top_gib]),
        barmode="stack",
        bargap=0.6 if len(stages) < 3 else 0.25,
        hovermode="x unified",
        shapes=limit,
    )


def terms_figure(plans: Mapping[str, Mapping[str, float]]) -> Figure:
    """Each plan's step as a bar of its terms, which are in seconds."""
    names = dict.fromkeys(name for terms in plans.values() for name, time_s in terms.items() if time_s)
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name.replace("_", " "),
            "y": list(plans),
            "x": [terms.get(name, 0.0) for terms in plans.values()],
            "marker": {"color": _TERM_COLORS.get(name) or series_color(index)},
            "hovertemplate": "%{x:.4g} s",
        }
        for index, name in enumerate(names)
    ]
    rows = axis("", autorange="reversed", showgrid=False)
    return figure(traces, axis("step time (s)"), rows, barmode="stack", height=130 + 55 * len(plans))
