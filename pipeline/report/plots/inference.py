"""The figures of an inference estimate: its roofline, and its memory and latency against the batch."""

from collections.abc import Sequence

from pipeline.report.plots.style import BLUE, GREEN, GREY, ORANGE, RED, Figure, Trace, axis, figure
from pipeline.spec.inference import InferenceEstimate, Phase
from pipeline.spec.units import GIB

_LOG = {"type": "log", "tickformat": "~g"}


def _operations(name: str, phase: Phase, color: str) -> Trace:
    operations = [op for op in phase.operations if op.flops]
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
    peak = device.peak_flops_per_s(estimate.deployment.dtype)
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
