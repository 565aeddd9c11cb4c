"""Figures of a comparison, and of a model's trends."""

from collections.abc import Sequence

from pipeline.history.pace import Pace
from pipeline.history.series import Series
from pipeline.history.step import StepChange
from pipeline.history.trends import Trends, both_passes_us
from pipeline.report.comparison_text import cause, causes_worth_showing
from pipeline.report.plots.style import (
    BLUE,
    GREEN,
    GREY,
    RED,
    Figure,
    Trace,
    axis,
    figure,
    plain,
    series_color,
)
from pipeline.report.table import signed
from pipeline.report.terminal import duration

MAX_BARS = 14
_ROW_PIXELS = 30
_MOST_TIMINGS = 1000
_FIGURES_PIXELS = 88


def _color(change: float, is_noise: bool) -> str:
    return GREY if is_noise else RED if change > 0 else GREEN


def _rows(labels: Sequence[str]) -> dict[str, object]:
    """Rows are numbered, since plotly would merge two categories of one name."""
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [plain(label) for label in labels]}
    return axis("", autorange="reversed", showgrid=False, **ticks)


def waterfall_figure(step: StepChange) -> Figure:
    """From one step time to the other, cause by cause."""
    shown = min(MAX_BARS, causes_worth_showing(step))
    bars = [(cause(change), change.change_s, change.within_spread) for change in step.changes[:shown]]
    if rest := step.changes[shown:]:
        bars.append(
            (f"{len(rest)} smaller", sum(c.change_s for c in rest), all(c.within_spread for c in rest))
        )
    levels = [step.before_s]
    for _, change_s, _ in bars:
        levels.append(levels[-1] + change_s)
    # The axis starts near the lowest level, or a change of a few percent would be a hairline.
    margin_s = 0.25 * (max(levels) - min(levels)) or 0.1 * step.before_s
    low_s, high_s = min(levels) - margin_s, max(levels) + margin_s
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(bars) + 2)),
        "base": [0, *map(min, levels, levels[1:]), 0],
        "x": [step.before_s, *(abs(bar[1]) for bar in bars), step.after_s],
        "marker": {"color": [BLUE, *(_color(*bar[1:]) for bar in bars), BLUE]},
        "hoverinfo": "skip",
    }
    # The figures stand in a column of their own, since at a bar's end the plot's edge would cut them.
    texts = [duration(step.before_s), *(signed(bar[1]) for bar in bars), duration(step.after_s)]
    place = {"xref": "paper", "x": 1, "xanchor": "right", "xshift": _FIGURES_PIXELS, "showarrow": False}
    links = [
        {"type": "line", "x0": level, "x1": level, "y0": row + 0.4, "y1": row + 0.6, "line": {"width": 1}}
        for row, level in enumerate(levels)
    ]
    return figure(
        [trace],
        axis("step time (s)", range=[max(low_s, min(0.0, *levels)), high_s]),
        _rows(["before", *(bar[0] for bar in bars), "after"]),
        showlegend=False,
        shapes=links,
        annotations=[place | {"y": row, "text": text} for row, text in enumerate(texts)],
        margin={"l": 10, "r": _FIGURES_PIXELS + 4, "t": 10, "b": 10},
        height=70 + _ROW_PIXELS * (len(bars) + 2),
    )


def ratios_figure(series: Sequence[Series]) -> Figure:
    """Each block's and link's change in time, with the spread around no change."""
    shown = series[: 2 * MAX_BARS]
    rows = list(range(len(shown)))
    spread = {
        "type": "bar",
        "name": "spread",
        "base": [-100 * each.overall.spread for each in shown],
        "x": [200 * each.overall.spread for each in shown],
        "marker": {"color": "#e6eaf0"},
        "hoverinfo": "skip",
    }
    change = {
        "type": "bar",
        "name": "change",
        "x": [100 * each.overall.change for each in shown],
        "width": 0.45,
        "marker": {"color": [_color(each.overall.change, not each.overall.beyond_spread) for each in shown]},
        "hovertemplate": "%{x:+.1f}%<extra></extra>",
    }
    return figure(
        [trace | {"orientation": "h", "y": rows} for trace in (spread, change)],
        axis("change in time (%)") | {"zeroline": True, "zerolinecolor": GREY},
        _rows([f"{each.name}, {each.quantity}" for each in shown]),
        barmode="overlay",
        showlegend=False,
        height=100 + 24 * len(shown),
    )


def _line(index: int, name: str, points: Sequence[tuple[int, float, str]]) -> Trace:
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": plain(name),
        "x": [point[0] for point in points],
        "y": [point[1] for point in points],
        "hovertext": [plain(point[2]) for point in points],
        "hoverinfo": "name+y+text",
        "line": {"color": series_color(index)},
    }


def steps_figure(names: Sequence[str], paces: Sequence[Pace]) -> Figure:
    """Each log's steady timings. A long log keeps the slowest of every few, so that no stall is lost."""
    traces = []
    for index, (name, pace) in enumerate(zip(names, paces, strict=True)):
        steps, times_s = pace.log.step[pace.log.steady].tolist(), pace.time_s.tolist()
        every = 1 + len(steps) // _MOST_TIMINGS
        kept = (
            max(range(at, min(at + every, len(steps))), key=times_s.__getitem__)
            for at in range(0, len(steps), every)
        )
        points = [(at * pace.log.interval, times_s[at], f"step {steps[at]}") for at in kept]
        traces.append(_line(index, name, points) | {"marker": {"size": 4}})
    return figure(traces, axis("steps since warm-up"), axis("step time (s)"), height=260)


def _dated_axis(trends: Trends) -> dict[str, object]:
    """Profiles in the order of their dates, evenly spaced: many may share a day."""
    every = 1 + len(trends.costs) // 12
    labels = [f"{plain(row.profile.info.name[:24])}<br>{row.profile.dated_at[:10]}" for row in trends.costs]
    return axis(
        "", tickvals=list(range(0, len(labels), every)), ticktext=labels[::every], ticklabeloverflow="allow"
    )


def block_trend_figure(trends: Trends) -> Figure:
    names = dict.fromkeys(name for row in trends.costs for name in row.blocks)
    traces = [
        _line(
            index,
            name,
            [
                (position, both_passes_us(row.blocks[name]) / 1e3, row.profile.info.name)
                for position, row in enumerate(trends.costs)
                if name in row.blocks
            ],
        )
        for index, name in enumerate(names)
    ]
    return figure(traces, _dated_axis(trends), axis("forward + backward (ms)", rangemode="tozero"))


def throughput_trend_figure(trends: Trends) -> Figure:
    position = {row.profile.profile_id: index for index, row in enumerate(trends.costs)}
    traces = [
        _line(
            index,
            job,
            [
                (position[row.profile_id], row.tokens_per_device_s, f"{row.profile}: {row.strategy}")
                for row in trends.throughputs
                if row.job == job
            ],
        )
        for index, job in enumerate(dict.fromkeys(row.job for row in trends.throughputs))
    ]
    return figure(traces, _dated_axis(trends), axis("tokens per device and second", rangemode="tozero"))
