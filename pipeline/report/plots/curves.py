"""Cost curves as lines, with the points that they pass through as markers."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from pipeline.curves.blocks import Reading
from pipeline.curves.links import Group, LinkCurves, scope
from pipeline.history.trends import both_passes_us
from pipeline.report.plots.style import Figure, Trace, axis, figure, plain, series_color
from pipeline.search.cost_model import CostModel
from pipeline.spec.curves import LinkPoint
from pipeline.spec.limits import MAX_DEVICES
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Label
from pipeline.spec.strategy import Layout
from pipeline.spec.units import MIB

MAX_CURVES = 8
_POINTS_BETWEEN = 6
_Knot = tuple[float, float, float, Label]
"""Where, the value, its spread, and its label."""


def _curve(name: str, color: str, line: Sequence[_Knot], points: Sequence[_Knot], old: bool) -> list[Trace]:
    shared = {"type": "scatter", "name": plain(name + " (before)" * old), "legendgroup": plain(name)}
    drawn = {
        "mode": "lines",
        "x": [knot[0] for knot in line],
        "y": [float(f"{knot[1]:.6g}") for knot in line],
        "line": {"color": color, "width": 1.5, "dash": "dot" if old else "solid"},
        "hoverinfo": "skip",
        "showlegend": not old,
    }
    marked = {
        "mode": "markers",
        "x": [knot[0] for knot in points],
        "y": [knot[1] for knot in points],
        "error_y": {"array": [knot[2] for knot in points], "thickness": 1, "width": 0},
        "text": [knot[3] for knot in points],
        "marker": {
            "color": color,
            "size": 4 if old else 7,
            "symbol": ["circle" if knot[3] == "measured" else "circle-open" for knot in points],
        },
        "hoverinfo": "name+x+y+text",
        "showlegend": False,
    }
    return [shared | drawn, shared | marked]


def _filled(knots: Sequence[int]) -> list[int]:
    steps = range(_POINTS_BETWEEN + 1)
    between = (low + (high - low) * step // steps[-1] for low, high in pairwise(knots) for step in steps)
    return sorted({*knots, *between})


def block_curves_figure(
    problems: Sequence[Problem], layout: Layout, along: Literal["micro_batch", "seq_len"]
) -> Figure | None:
    """Through the layout's point. With two problems, the first is dotted. None if only one size is known."""
    names = list(dict.fromkeys(block.name for each in problems for block in each.profile.blocks))[:MAX_CURVES]
    traces, sizes = [], set[int]()
    for problem in problems:
        curves = CostModel(problem).curves
        point = {"micro_batch": layout.micro_batch, "seq_len": problem.job.seq_len}
        known = defaultdict(set)
        for each in problem.curves.blocks:
            if each.sharding.dense == layout.sharding.dense:
                known[each.block].add(getattr(each, along))
        for index, name in enumerate(names):
            knots = []
            for size in _filled(sorted(known[name] | {point[along]})):
                where = point | {along: size}
                found = curves.at(
                    name, layout.sharding, where["micro_batch"], where["seq_len"], problem.job.extrapolate
                )
                if isinstance(found, Reading):
                    spread_us = found.forward_spread_us + found.backward_spread_us
                    knots.append((size, both_passes_us(found) / 1e3, spread_us / 1e3, found.label))
            marked = [knot for knot in knots if knot[0] in known[name]]
            sizes.update(knot[0] for knot in knots if knot[0] in known[name] | {point[along]})
            traces += _curve(name, series_color(index), knots, marked, problem is not problems[-1])
    if along == "seq_len" and len(sizes) < 2:
        return None
    title = "micro-batch" if along == "micro_batch" else "sequence length"
    return figure(
        traces, axis(title, type="log", tickvals=sorted(sizes)), axis("forward + backward (ms)", type="log")
    )


def link_curves_figure(
    sides: Sequence[Sequence[LinkPoint]], where: str, devices: int = MAX_DEVICES
) -> Figure | None:
    """The intra-node or inter-node links: of each operation, the widest group that the devices could form.

    With two sides, the first is dotted. None if there is no such link.
    """
    groups = {Group(*point[:3]) for links in sides for point in links if scope(point.nodes) == where}
    by_fitness = sorted(groups, key=lambda g: (g.ranks if g.ranks <= devices else -g.ranks, g.nodes))
    widest = {group.op: group for group in by_fitness if group.ranks > 1}
    traces = []
    for position, links in enumerate(sides):
        curves = LinkCurves(links)
        for index, (name, group) in enumerate(sorted(widest.items())):
            own = sorted(point for point in links if point[:3] == group)
            readings = ((size, curves.at(*group, size)) for size in _filled([point.bytes for point in own]))
            line = [(size / MIB, found.time_us / 1e3, 0.0, found.label) for size, found in readings]
            marked = [(p.bytes / MIB, p.time_us / 1e3, p.spread_us / 1e3, p.label) for p in own]
            label = name if group.op == "send_recv" else f"{name} ×{group.ranks}"
            traces += _curve(label, series_color(index), line, marked, position < len(sides) - 1)
    if not traces:
        return None
    return figure(traces, axis("message (MiB)", type="log"), axis("time (ms)", type="log"))
