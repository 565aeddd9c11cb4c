"""Searches and candidates as JSON documents. Scripts rely on these keys."""

from typing import Any

from pipeline.spec.problem import Job
from pipeline.spec.result import Candidate, Search, Stage

_ENDS = ("", "_low", "_high")


def stage_json(stage: Stage) -> dict[str, Any]:
    return {**stage._asdict(), "time_s": stage.time_s, "memory_bytes": stage.memory_bytes}


def candidate_json(candidate: Candidate) -> dict[str, Any]:
    strategy = candidate.strategy
    figures = {name: value for name, value in vars(candidate).items() if name not in ("strategy", "stages")}
    return {
        "rank": candidate.rank,
        "strategy": strategy.describe(),
        **strategy.layout.as_shown(),
        "layers_per_stage": list(strategy.layers_per_stage),
        "layers_per_chunk": list(strategy.layers_per_chunk),
        "recompute": strategy.recompute,
        "recompute_layers": list(strategy.recompute_layers),
        **figures,
        "stages": list(map(stage_json, candidate.stages)),
    }


def job_json(job: Job) -> dict[str, Any]:
    return {**job.as_options(), "devices": job.devices}


def run_figures(search: Search | None, candidate: Candidate | None) -> dict[str, Any]:
    """What the whole run takes with a plan. All are None without --tokens, and the costs without --price."""
    names = [name + end for name in ("days", "device_hours", "cost") for end in _ENDS]
    figures: dict[str, Any] = dict.fromkeys([*names, "meets_deadline"])
    if not (search and candidate and (budget := search.budget)):
        return figures
    times_s = (candidate.step_time_s, candidate.step_time_low_s, candidate.step_time_high_s)
    for end, time_s in zip(_ENDS, times_s, strict=True):
        hours = budget.device_hours(candidate.tokens_per_device_s) * time_s / candidate.step_time_s
        figures |= {f"device_hours{end}": hours, f"days{end}": hours / 24 / search.problem.job.devices}
        if budget.price_per_device_hour is not None:
            figures[f"cost{end}"] = hours * budget.price_per_device_hour
    if budget.deadline_days is not None:
        figures["meets_deadline"] = figures["days"] <= budget.deadline_days
    return figures


def ranked_json(search: Search, candidate: Candidate) -> dict[str, Any]:
    """With the same keys as the view `candidates` has columns."""
    run = run_figures(search, candidate)
    return candidate_json(candidate) | {name: run[name] for name in ("device_hours", "days", "cost")}


def rejection_counts(search: Search) -> dict[str, int]:
    counts: dict[str, int] = {}
    for rejection in search.result.rejections:
        counts[rejection.reason] = counts.get(rejection.reason, 0) + 1
    return counts


def search_json(search: Search) -> dict[str, Any]:
    result = search.result
    return {
        "search_id": search.search_id,
        "search_seconds": result.search_seconds,
        "profile_id": search.profile_id,
        "profile": search.problem.profile.name,
        "source": search.problem.profile.source,
        **job_json(search.problem.job),
        "notes": list(result.notes),
        "rejections": rejection_counts(search),
        "recommended_rank": result.recommended and result.recommended.rank,
        **run_figures(search, next(iter(result.candidates), None)),
        "candidates": [ranked_json(search, each) for each in result.candidates],
    }
