"""What a candidate shows of the measured runs that are linked to it."""

from collections.abc import Sequence

from pipeline.accuracy.matching import job_differences, strategy_differences
from pipeline.spec.result import Candidate, Search
from pipeline.spec.run import Measurement, StoredRun
from pipeline.spec.units import GIB
from pipeline.tracking.records import Metric


def measured_figures(
    search: Search, candidate: Candidate, runs: Sequence[StoredRun]
) -> tuple[dict[str, Metric], dict[str, object]]:
    """Metrics with one step for each run, so that the table shows the latest, and tags.

    A run of another model or job says nothing about the candidate. It is named, and gives no figures.
    """
    counted: list[Measurement] = []
    verdicts = []
    for stored in runs:
        run, status = stored.run, stored.run.measured.status or "ok"
        if other_job := job_differences(run, search):
            verdicts.append(f"{stored.run_id} left out, as another job ({'; '.join(other_job)})")
            continue
        counted.append(run.measured)
        other_plan = strategy_differences(run, candidate.strategy, stated_only=True)
        verdicts.append(
            f"{stored.run_id} {status}" + f" with another plan ({'; '.join(other_plan)})" * bool(other_plan)
        )
    times = {step: each.step_time_s for step, each in enumerate(counted) if each.step_time_s}
    peaks = {step: each.peak_memory_bytes for step, each in enumerate(counted) if each.peak_memory_bytes}
    metrics: dict[str, Metric] = {
        "measured_step_time_s": times,
        "measured_over_predicted": {step: time_s / candidate.step_time_s for step, time_s in times.items()},
        "measured_peak_memory_bytes": peaks,
        "measured_peak_memory_gib": {step: size_bytes / GIB for step, size_bytes in peaks.items()},
    }
    return metrics, {"measured_runs": ", ".join(verdicts) or None}
