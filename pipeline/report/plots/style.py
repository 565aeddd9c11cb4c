"""The look that every figure shares.

A figure is plotly's own JSON, as a dict: plotly's classes take longer to import and to validate than a
search takes to run. `to_plotly` wraps one for a library that wants those classes.
"""

from html import escape
from typing import Any

from pipeline.report.plots.ticks import log_ticks, tick_text

Figure = dict[str, Any]
Trace = dict[str, Any]

BLUE, ORANGE, GREEN, PURPLE, TEAL, RED, GREY = (
    "#2f6fde",
    "#f0923b",
    "#2a9d6b",
    "#8b63d2",
    "#38b2cc",
    "#d9453c",
    "#a3adbd",
)
_SERIES = (BLUE, ORANGE, GREEN, PURPLE, TEAL, RED, "#9a7b4f", "#d669b0")


def series_color(index: int) -> str:
    return _SERIES[index % len(_SERIES)]


def plain(text: object) -> str:
    """Plotly reads tags and links in its labels; this keeps a user's text as text.

    Pass the result as a name, a tick or hover text, never inside a hovertemplate, which expands %{...}.
    """
    return escape(str(text), quote=False)


def axis(title: str, **settings: Any) -> dict[str, Any]:
    return {
        "title": {"text": title, "standoff": 8},
        "gridcolor": "#edf0f4",
        "zeroline": False,
        "automargin": True,
        **settings,
    }


def figure(traces: list[Trace], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    legend = {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "traceorder": "normal"}
    shared = {
        "height": 320,
        "margin": {"l": 10, "r": 14, "t": 10, "b": 10},
        "font": {"family": "system-ui, Segoe UI, Helvetica, Arial, sans-serif", "color": "#39445a"},
        "paper_bgcolor": "#fff",
        "plot_bgcolor": "#fff",
        "hovermode": "closest",
        "hoverlabel": {"namelength": -1},
        "showlegend": True,
        "legend": legend | {"font": {"size": 11}, "tracegroupgap": 0},
    }
    axes = {"xaxis": _labelled(x, traces, "x"), "yaxis": _labelled(y, traces, "y")}
    return {"data": traces, "layout": shared | axes | layout}


def _labelled(settings: dict[str, Any], traces: list[Trace], along: str) -> dict[str, Any]:
    """On a log axis, plotly would label both 0.2 and 20 as "2"."""
    if settings.get("type") != "log" or "ticktext" in settings:
        return settings
    values = (value for trace in traces for value in trace.get(along, ()) if value is not None)
    ticks = settings.get("tickvals") or log_ticks(values)
    return settings | {"tickvals": ticks, "ticktext": list(map(tick_text, ticks))}


def to_plotly(drawn: Figure) -> Any:
    """The figure as a `plotly.graph_objects.Figure`."""
    from plotly import graph_objects

    return graph_objects.Figure(drawn)
