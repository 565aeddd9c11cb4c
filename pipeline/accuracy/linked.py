"""A measured run that is linked to a candidate: what it takes from it, and why their predictions differ."""

from dataclasses import replace
from math import isclose
from typing import Any

from pipeline.accuracy.matching import job_differences, strategy_differences
from pipeline.accuracy.prediction import Prediction
from pipeline.planning.problem import framework_for
from pipeline.search.cost_model import VERSION
from pipeline.spec.recipe import Recipe, training_of
from pipeline.spec.result import Candidate, Search
from pipeline.spec.run import MeasuredRun
from pipeline.spec.units import GIB

_SAME = 0.005


def as_planned(run: MeasuredRun, search: Search, planned: Candidate) -> MeasuredRun:
    """What the run leaves unstated of its plan is the candidate's, unless it states that it ran another."""
    strategy = planned.strategy
    if job_differences(run, search) or strategy_differences(run, strategy, stated_only=True):
        return run
    plan: dict[str, Any] = strategy.layout._asdict() | {
        "layers_per_stage": strategy.layers_per_chunk,
        "recompute": strategy.recompute,
    }
    unstated = {
        name: plan[name] for name, value in run.setup._asdict().items() if value is None and name in plan
    }
    return replace(run, setup=run.setup._replace(**unstated))


def other_prediction(
    run: MeasuredRun, own: Prediction, search: Search, planned: Candidate, calibration: str | None
) -> str | None:
    """A sentence with both predictions and the reasons. None if they agree."""
    priced = own.candidate
    if isclose(priced.step_time_s, planned.step_time_s, rel_tol=_SAME) and isclose(
        priced.peak_memory_bytes, planned.peak_memory_bytes, rel_tol=_SAME
    ):
        return None
    here, there = (
        f"{each.step_time_s:.4g} s and {each.peak_memory_bytes / GIB:.1f} GiB" for each in (priced, planned)
    )
    return (
        f"{run.name or run.origin} is predicted here at {here}. MLflow and the SQL views set it against "
        f"its candidate {search.search_id}:{planned.rank}, which predicted {there}. "
        + " ".join(_reasons(run, own, search, planned, calibration))
    )


def _reasons(
    run: MeasuredRun, own: Prediction, search: Search, planned: Candidate, calibration: str | None
) -> list[str]:
    reasons, problem = [], own.case.problem
    if search.calibration and search.calibration != calibration:
        reasons.append(f"The search was calibrated: add --calibration {search.calibration}.")
    elif calibration != search.calibration:
        reasons.append("The search was not calibrated.")
    ran, assumed = training_of(problem.job.training), training_of(search.problem.job.training)
    differences = [
        *job_differences(run, search),
        *strategy_differences(as_planned(run, search, planned), planned.strategy),
        *(
            f"{name} {value}, not {assumed[name]}"
            for name, value in ran.items()
            if None not in (value, assumed[name]) and value != assumed[name]
        ),
    ]
    if own.case.framework is not framework_for(
        Recipe(target=search.problem.job.target), search.problem.profile
    ):
        differences.append(f"framework {own.case.framework.name}, not {search.problem.job.target}")
    if differences:
        reasons.append(f"The run has {'; '.join(dict.fromkeys(differences))}.")
    if search.cost_model_version != VERSION:
        reasons.append("The search was priced by an earlier release.")
    return reasons or ["The run is priced with its own settings and today's profile and links."]
