"""A search as a parent run, and each of its candidates as a child."""

import io
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial

from pipeline.launch.recipe import launch_recipe
from pipeline.report.plan_json import run_figures
from pipeline.report.plan_screen import answer_lines, assumed_words
from pipeline.report.rows import write_csv
from pipeline.report.terminal import short_id
from pipeline.search.recommend import best_of_families
from pipeline.spec.errors import InputError
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.result import Candidate, Search
from pipeline.spec.run import StoredRun
from pipeline.spec.units import GIB
from pipeline.tracking.measured import measured_figures
from pipeline.tracking.records import MAX_VALUE, Metric, RunRecord

LEADERS = 10
"""So many of the fastest candidates, and of the best of their families, carry their launch recipe."""

_DESCRIPTION = "mlflow.note.content"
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
_RUN_FIGURES = ("days", "days_low", "days_high", "device_hours", "cost", "cost_low", "cost_high")
_MARKS = ("label", "block_label", "link_label", "leaner", "pareto", "tie", "at_risk")


def search_record(search: Search, report: Callable[[], str]) -> RunRecord:
    job, candidates = search.problem.job, search.result.candidates
    best, chosen = _figures(search, candidates[0]) if candidates else {}, search.result.recommended
    title, device = search.name or search.problem.profile.name, search.problem.profile.device or "devices"
    return RunRecord(
        kind="search",
        key=search.search_id,
        model=search.problem.profile.model,
        name=f"{title} on {job.nodes}x{job.devices_per_node} {device}, batch {job.global_batch}",
        started_at=datetime.fromisoformat(search.created_at),
        params=_job(search) | {"cost_model_version": search.cost_model_version},
        metrics={f"best_{name}": best.get(name) for name in _BEST_FIGURES}
        | {name: best.get(name) for name in _RUN_FIGURES}
        | {"recommended_rank": chosen.rank if chosen else None}
        | {"candidates": len(candidates), "search_seconds": search.result.search_seconds},
        tags=_search_tags(search)
        | {
            "best_strategy": candidates[0].strategy.describe() if candidates else "nothing fits",
            "recommended_strategy": chosen.strategy.describe() if chosen else None,
            "notes": "\n".join(search.result.notes) or None,
            _DESCRIPTION: _answer(search),
        },
        artifacts={"candidates.csv": partial(_candidates_csv, search), "report.html": report},
        author=search.author,
    )


def candidate_record(
    search: Search, candidate: Candidate, measured: Sequence[StoredRun], is_leader: bool
) -> RunRecord:
    stages, device = candidate.stages, search.problem.profile.device
    per_stage: dict[str, Metric] = {
        f"stage_{name}": {stage.stage: getattr(stage, name) for stage in stages}
        for name in ("time_s", "memory_bytes", "layers")
    }
    plan = candidate.strategy.describe() + f" leaner{candidate.leaner}" * (candidate.leaner > 0)
    is_chosen = _is_recommended(search, candidate)
    measured_metrics, measured_tags = measured_figures(search, candidate, measured)
    return RunRecord(
        kind="candidate",
        key=f"{search.search_id}:{candidate.rank}",
        model=search.problem.profile.model,
        name="Recommended: " * is_chosen + " | ".join(filter(None, (plan, device, search_label(search)))),
        # The UI lists the newest run first, so each rank starts a millisecond before the better one.
        started_at=datetime.fromisoformat(search.created_at) - timedelta(milliseconds=candidate.rank),
        params=_job(search) | _strategy(candidate),
        metrics={
            **_figures(search, candidate),
            **per_stage,
            "recommended": float(is_chosen),
            "slowest_stage_time_s": max(stage.time_s for stage in stages),
            **measured_metrics,
        },
        tags=_search_tags(search)
        | {name: getattr(candidate, name) for name in _MARKS}
        | {"recommended": is_chosen}
        | _launch_tags(search, candidate, is_leader or bool(measured))
        | measured_tags,
        author=search.author,
    )


def leaders(search: Search) -> set[int]:
    """The ranks that carry their whole launch recipe."""
    candidates = search.result.candidates
    return {each.rank for each in (*candidates[:LEADERS], *best_of_families(candidates, LEADERS))}


def _is_recommended(search: Search, candidate: Candidate) -> bool:
    chosen = search.result.recommended
    return chosen is not None and chosen.rank == candidate.rank


def _answer(search: Search) -> str:
    """The terminal's first lines, in Markdown."""
    first, *rest = answer_lines(search)
    warnings = [note for note in search.result.notes if note.startswith("Warning")]
    return "\n\n".join([*warnings, f"**{first}**", *rest, assumed_words(search)])


def search_label(search: Search) -> str:
    return search.name or short_id(search.search_id)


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
        "search": search_label(search),
        "profile_id": search.profile_id,
        "cluster": search.cluster or info.cluster,
        "calibration": search.calibration,
    }


def _job(search: Search) -> dict[str, object]:
    """Candidates have these too, so that those of two searches can be told apart side by side."""
    job = search.problem.job
    return (
        job.as_options()
        | (search.budget._asdict() if search.budget else {})
        | {
            "devices": job.devices,
            "device": search.problem.profile.device,
            "search_id": search.search_id,
        }
    )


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
        **{name: value for name, value in run_figures(search, candidate).items() if name in _RUN_FIGURES},
        "peak_memory_gib": candidate.peak_memory_bytes / GIB,
        "headroom_gib": (search.problem.job.memory_limit_bytes - candidate.peak_memory_bytes) / GIB,
    }


def _launch_tags(search: Search, candidate: Candidate, whole: bool) -> dict[str, object]:
    """Every candidate has the command that gives its recipe. With `whole`, it has the recipe too."""
    command = f"stagewise export {search.search_id}:{candidate.rank}"
    tags: dict[str, object] = dict.fromkeys(("launch_recipe", "launch_flags", "not_launchable"))
    tags |= {"launch_command": command, _DESCRIPTION: f"For the launch recipe, run `{command}`."}
    if not whole:
        return tags
    try:
        recipe = launch_recipe(search.problem, candidate.strategy, search.result.notes)
    except InputError as error:
        return tags | {"not_launchable": str(error), _DESCRIPTION: str(error)}
    # The flags alone are not the plan where a file tells it, or each stage has its own recompute count.
    is_flags = not (recipe.is_script or recipe.config)
    # MLflow does not wrap a code block, so each flag gets a line.
    text = recipe.text.replace(" --", " \\\n--") if is_flags else recipe.text
    notes = "".join(f"\n- {note}" for note in recipe.notes)
    description = (
        f"Launch recipe for {search.problem.job.target}, from `{command}`:\n\n```\n{text}```\n{notes}"
    )
    if _is_recommended(search, candidate):
        description = f"{_answer(search)}\n\n{description}"
    if len(description) > MAX_VALUE:  # MLflow would cut it, and part of a recipe launches another plan.
        return tags
    flags = recipe.flags_line if is_flags else None
    return tags | {"launch_recipe": recipe.text, "launch_flags": flags, _DESCRIPTION: description}


def _candidates_csv(search: Search) -> str:
    return as_csv(
        [
            {"rank": candidate.rank, "strategy": candidate.strategy.describe()}
            | _figures(search, candidate)
            | _strategy(candidate)
            | {name: getattr(candidate, name) for name in _MARKS}
            | {"recommended": _is_recommended(search, candidate)}
            for candidate in search.result.candidates
        ]
    )
