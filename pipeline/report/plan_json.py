"""Searches and candidates as JSON documents. Scripts rely on these keys."""

from typing import Any

from pipeline.spec.problem import Job
from pipeline.spec.result import Candidate, Search, Stage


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
        "candidates": list(map(candidate_json, result.candidates)),
    }
