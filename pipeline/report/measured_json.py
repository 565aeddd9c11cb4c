"""The JSON of what logs and traces add to a comparison."""

from typing import Any

from pipeline.history.comparison import Comparison
from pipeline.history.logs import LogChange
from pipeline.history.pace import Pace
from pipeline.history.timers import TimerChange
from pipeline.history.traces import TraceChange

Document = dict[str, Any]


def side_json(comparison: Comparison, index: int) -> Document:
    """`index` is 0 for the first side and 1 for the second."""
    if logs := comparison.logs:
        return _pace_json((logs.before, logs.after)[index])
    if traces := comparison.traces:
        late = traces.awaited[index]
        return {"ranks": traces.ranks[index], "awaited": late._asdict() if late else None}
    return {}


def measured_json(comparison: Comparison) -> Document:
    found: Document = {}
    if comparison.kind in ("runs", "traces"):
        found["failure"] = comparison.failure
        found["predicted_vs_measured"] = [
            {"name": each.name, "plan": each.plan, "terms": [term._asdict() for term in each.terms]}
            for each in comparison.beside
        ]
    if comparison.logs:
        found |= _logs_json(comparison.logs)
    return found | (_traces_json(comparison.traces) if comparison.traces else {})


def _pace_json(pace: Pace) -> Document:
    return {
        "timings": pace.time_s.size,
        "mean_step_time_s": pace.mean_s,
        "median_step_time_s": pace.median_s,
        "p95_step_time_s": pace.p95_s,
        "skipped_steps": pace.skipped,
        "stalls": pace.stalls._asdict() if pace.stalls else None,
        "pauses": [each._asdict() for each in pace.pauses],
    }


def _logs_json(change: LogChange) -> Document:
    def timer_json(each: TimerChange) -> Document:
        return each._asdict() | {"before": each.before._asdict(), "after": each.after._asdict()}

    return {
        "timers": [timer_json(each) for each in change.timers],
        "rank_gaps": [
            {"timer": each.timer, "widening_s": each.widening_s, "slowest_rank": each.slowest_rank}
            for each in change.wider_gaps
        ],
    }


def _traces_json(change: TraceChange) -> Document:
    return {
        "classes": [each._asdict() for each in change.classes],
        "kernels": [each._asdict() for each in change.kernels],
        "awaited_rank": change.awaited[1].rank if change.awaited[1] else None,
    }
