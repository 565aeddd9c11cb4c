"""The figures of an inference estimate: its roofline, and how it behaves under other loads."""

from collections.abc import Sequence

from pipeline.analytic.inference_weights import PEAK_OF, matmul_dtype
from pipeline.analytic.serving_sizing import Curve
from pipeline.report.inference_json import layout_words
from pipeline.report.plots.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Figure,
    Trace,
    axis,
    figure,
    series_color,
)
from pipeline.spec.inference import InferenceEstimate, Phase, Targets
from pipeline.spec.serving import ServingEstimate
from pipeline.spec.units import GIB

_LOG = {"type": "log", "tickformat": "~g"}


def _operations(name: str, phase: Phase, color: str) -> Trace:
    operations = [op for op in phase.operations if op.flops and op.moved_bytes]
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [op.flops / op.moved_bytes for op in operations],
        "y": [op.flops / op.time_s / 1e12 for op in operations],
        "text": [f"{op.name}: {op.bound}-bound" for op in operations],
        "marker": {"color": color, "size": 9, "opacity": 0.75},
        "hovertemplate": "%{text}<br>%{x:.3g} FLOPs/byte, %{y:.3g} TFLOP/s<extra></extra>",
    }


def roofline_figure(estimate: InferenceEstimate) -> Figure:
    device = estimate.deployment.device
    dtype = matmul_dtype(estimate.deployment)
    peak = device.peak_flops_per_s(PEAK_OF.get(dtype, dtype))
    points = [
        _operations("prompt", estimate.prefill, BLUE),
        _operations("later token", estimate.decode, ORANGE),
    ]
    intensities, ridge = [x for trace in points for x in trace["x"]], peak / device.memory_bytes_per_s
    corners = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
    roof = {
        "type": "scatter",
        "mode": "lines",
        "name": "spec sheet",
        "x": corners,
        "y": [min(peak, x * device.memory_bytes_per_s) / 1e12 for x in corners],
        "line": {"color": GREY},
        "hoverinfo": "skip",
    }
    return figure(
        [roof, *points], axis("FLOPs per byte moved", dtick=1, **_LOG), axis("TFLOP/s", dtick=1, **_LOG)
    )


def memory_by_batch_figure(sweep: Sequence[InferenceEstimate]) -> Figure:
    batches = [estimate.deployment.batch for estimate in sweep]
    parts = (("weights", "weight_bytes", BLUE), ("KV cache", "kv_cache_bytes", ORANGE))
    bars: list[Trace] = [
        {
            "type": "bar",
            "name": name,
            "x": batches,
            "y": [getattr(estimate.fullest, field) / GIB for estimate in sweep],
            "marker": {"color": color},
            "hovertemplate": "%{y:.2f} GiB",
        }
        for name, field, color in (*parts, ("activations", "activation_bytes", GREEN))
    ]
    limit = {
        "type": "scatter",
        "mode": "lines",
        "name": "limit",
        "x": batches,
        "y": [sweep[0].deployment.memory_limit_bytes / GIB] * len(sweep),
        "line": {"color": RED, "width": 1.5, "dash": "dash"},
        "hovertemplate": "%{y:.2f} GiB",
    }
    x, y = axis("batch", type="category"), axis("GiB on the fullest device")
    return figure([*bars, limit], x, y, barmode="stack", hovermode="x unified")


def latency_by_batch_figure(sweep: Sequence[InferenceEstimate]) -> Figure:
    series = (
        ("first token", [estimate.prefill.time_s for estimate in sweep], BLUE),
        ("later token", [estimate.decode.time_s for estimate in sweep], ORANGE),
        ("total", [estimate.total_s for estimate in sweep], GREEN),
    )
    lines = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": name,
            "x": [estimate.deployment.batch for estimate in sweep],
            "y": [time_s * 1e3 for time_s in times_s],
            "line": {"color": color},
            "hovertemplate": "%{y:,.1f} ms",
        }
        for name, times_s, color in series
    ]
    return figure(lines, axis("batch", type="category"), axis("ms", dtick=1, **_LOG), hovermode="x unified")


def inference_figures(estimate: InferenceEstimate, sweep: Sequence[InferenceEstimate]) -> dict[str, Figure]:
    """By title."""
    return {
        "Roofline": roofline_figure(estimate),
        "Memory against batch": memory_by_batch_figure(sweep),
        "Latency against batch": latency_by_batch_figure(sweep),
    }


def _tradeoff_figure(shown: Sequence[tuple[ServingEstimate, Curve]], targets: Targets) -> Figure:
    traces: list[Trace] = []
    for index, (estimate, curve) in enumerate(shown):
        deployment, color = estimate.deployment, series_color(index)
        name = layout_words(vars(deployment))
        line = {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "legendgroup": name,
            "x": [1 / time_s for time_s in curve.tpot_s],
            "y": curve.tokens_per_device_s,
            "customdata": [
                [count, time_s * 1e3] for count, time_s in zip(curve.requests, curve.ttft_s, strict=True)
            ],
            "line": {"color": color},
            "hovertemplate": "%{customdata[0]:,} requests a replica<br>%{x:,.1f} tokens/s a user, "
            "%{y:,.0f} a device<br>first token %{customdata[1]:,.0f} ms",
        }
        chosen = {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "legendgroup": name,
            "showlegend": False,
            "x": [1 / estimate.tpot_s],
            "y": [estimate.tokens_per_s / deployment.devices],
            "marker": {"color": color, "size": 13 if index == 0 else 8},
            "hovertemplate": "as priced: %{x:,.1f} tokens/s a user, %{y:,.0f} a device",
        }
        traces += [line, chosen]
    if targets.tpot_ms:
        top = max(max(trace["y"]) for trace in traces)
        traces.append(_target_line("TPOT target", [1e3 / targets.tpot_ms] * 2, [0, top]))
    x, y = axis("tokens/s a user", rangemode="tozero"), axis("tokens/s a device", rangemode="tozero")
    # The curves leave the upper right corner empty.
    return figure(
        traces, x, y, legend={"x": 1, "xanchor": "right", "y": 1, "font": {"size": 11}, "tracegroupgap": 0}
    )


def _target_line(name: str, x: Sequence[float], y: Sequence[float]) -> Trace:
    line = {"color": RED, "width": 1.5, "dash": "dash"}
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "x": x,
        "y": y,
        "line": line,
        "hoverinfo": "skip",
    }


def _latency_by_load_figure(curve: Curve) -> Figure:
    lines = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "x": curve.requests,
            "y": [time_s * 1e3 for time_s in times_s],
            "line": {"color": color},
            "hovertemplate": "%{y:,.1f} ms",
        }
        for name, times_s, color in (
            ("first token", curve.ttft_s, BLUE),
            ("each output token", curve.tpot_s, ORANGE),
        )
    ]
    x, y = axis("requests a replica", dtick=1, **_LOG), axis("ms", dtick=1, **_LOG)
    return figure(lines, x, y, hovermode="x unified")


def serving_figures(shown: Sequence[tuple[ServingEstimate, Curve]], targets: Targets) -> dict[str, Figure]:
    """By title. The first of `shown` is the deployment that the result describes."""
    return {
        "Throughput a device against speed a user": _tradeoff_figure(shown, targets),
        "Latency against concurrency": _latency_by_load_figure(shown[0][1]),
    }
