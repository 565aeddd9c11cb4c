"""A search as a parent run, and each of its candidates as a child."""

import io
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial

from pipeline.launch.flags import flags_line
from pipeline.report.rows import write_csv
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.result import Candidate, Search
from pipeline.spec.run import StoredRun
from pipeline.spec.units import GIB
from pipeline.tracking.records import Metric, RunRecord

LEADERS = 10
"""How many of the best candidates carry their launch flags."""

_FIGURES = (
    "rank",
    "step_time_s",
    "step_time_low_s",
    "step_time_high_s",
    "pipeline_time_s",
    "bubble_s",
    "gradient_sync_s",
    "optimizer_s",
    "peak_memory_bytes",
    "tokens_per_device_s",
    "mfu",
)
_BEST_FIGURES = ("step_time_s", "peak_memory_gib", "tokens_per_device_s", "mfu")
_MARKS = ("label", "block_label", "link_label", "leaner", "pareto", "tie", "at_risk")


def search_record(search: Search, report: Callable[[], str]) -> RunRecord:
    job, candidates = search.problem.job, search.result.candidates
    best = _figures(search, candidates[0]) if candidates else {}
    title = search.name or search.problem.profile.name
    return RunRecord(
        kind="search",
        key=search.search_id,
        model=search.problem.profile.model,
        name=f"{title} on {job.nodes}x{job.devices_per_node}, batch {job.global_batch}",
        started_at=datetime.fromisoformat(search.created_at),
        params=job.as_options() | {"cost_model_version": search.cost_model_version},
        metrics={f"best_{name}": best.get(name) for name in _BEST_FIGURES}
        | {"candidates": len(candidates), "search_seconds": search.result.search_seconds},
        tags=_search_tags(search)
        | {
            "best_strategy": candidates[0].strategy.describe() if candidates else "nothing fits",
            "notes": "\n".join(search.result.notes) or None,
        },
        artifacts={"candidates.csv": partial(_candidates_csv, search), "report.html": report},
        author=search.author,
    )


def candidate_record(search: Search, candidate: Candidate, measured: Sequence[StoredRun] = ()) -> RunRecord:
    stages = candidate.stages
    per_stage: dict[str, Metric] = {
        f"stage_{name}": {stage.stage: getattr(stage, name) for stage in stages}
        for name in ("time_s", "memory_bytes", "layers")
    }
    return RunRecord(
        kind="candidate",
        key=f"{search.search_id}:{candidate.rank}",
        model=search.problem.profile.model,
        name=candidate.strategy.describe() + f" leaner{candidate.leaner}" * (candidate.leaner > 0),
        # The UI lists the newest run first, so each rank starts a millisecond before the better one.
        started_at=datetime.fromisoformat(search.created_at) - timedelta(milliseconds=candidate.rank),
        params=_strategy(candidate),
        metrics={
            **_figures(search, candidate),
            **per_stage,
            "slowest_stage_time_s": max(stage.time_s for stage in stages),
            **_measured_figures(candidate, measured),
        },
        tags=_search_tags(search)
        | {name: getattr(candidate, name) for name in _MARKS}
        | (_launch_tags(search.problem, candidate) if candidate.rank <= LEADERS else {})
        | {"measured_runs": ", ".join(f"{run.run_id} {run.run.measured.status}" for run in measured) or None},
        author=search.author,
    )


def origin_tags(info: ProfileInfo, tags: Mapping[str, str] | None = None) -> dict[str, object]:
    """Users' tags get a prefix, so that none can pass for one of ours or of MLflow's."""
    names = ("model", "source", "cluster", "device", "dtype", "framework", "framework_version")
    return {
        **{f"tag.{key}": value for key, value in {**info.tags, **(tags or {})}.items()},
        **{f"version.{library}": version for library, version in info.library_versions.items()},
        **{name: getattr(info, name) for name in names},
        "profile": info.name,
    }


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    write_csv(text, list(rows[0]) if rows else [], [list(row.values()) for row in rows])
    return text.getvalue()


def _search_tags(search: Search) -> dict[str, object]:
    info = search.problem.profile
    return origin_tags(info, search.tags) | {
        "search_id": search.search_id,
        "search_name": search.name,
        "profile_id": search.profile_id,
        "cluster": search.cluster or info.cluster,
        "calibration": search.calibration,
    }


def _strategy(candidate: Candidate) -> dict[str, object]:
    strategy = candidate.strategy
    lists = ("layers_per_stage", "layers_per_chunk", "recompute_layers")
    return {
        **strategy.layout.as_shown(),
        "recompute": strategy.recompute,
        **{name: ",".join(map(str, getattr(strategy, name))) for name in lists},
    }


def _figures(search: Search, candidate: Candidate) -> dict[str, float | None]:
    return {name: getattr(candidate, name) for name in _FIGURES} | {
        "peak_memory_gib": candidate.peak_memory_bytes / GIB,
        "headroom_gib": (search.problem.job.memory_limit_bytes - candidate.peak_memory_bytes) / GIB,
    }


def _measured_figures(candidate: Candidate, runs: Sequence[StoredRun]) -> dict[str, Metric]:
    """One step for each run, so that the table shows the latest."""
    measurements = dict(enumerate(stored.run.measured for stored in runs))
    times = {step: each.step_time_s for step, each in measurements.items() if each.step_time_s}
    return {
        "measured_step_time_s": times,
        "measured_over_predicted": {step: time_s / candidate.step_time_s for step, time_s in times.items()},
        "measured_peak_memory_bytes": {
            step: each.peak_memory_bytes for step, each in measurements.items() if each.peak_memory_bytes
        },
    }


def _launch_tags(problem: Problem, candidate: Candidate) -> dict[str, object]:
    try:
        flags = flags_line(problem, candidate.strategy)
    except InputError as error:
        return {"not_launchable": str(error)}
    note = f"Launch flags for {problem.job.target}:\n\n```\n{flags.replace(' --', chr(10) + '--')}\n```"
    if candidate.strategy.shared_recompute_count is None:
        note += "\n\nNo flag gives each stage its own recompute count: `stagewise export` writes a launcher."
    return {"launch_flags": flags, "mlflow.note.content": note}


def _candidates_csv(search: Search) -> str:
    return as_csv(
        [
            {"rank": candidate.rank, "strategy": candidate.strategy.describe()}
            | _figures(search, candidate)
            | _strategy(candidate)
            | {name: getattr(candidate, name) for name in _MARKS}
            for candidate in search.result.candidates
        ]
    )
