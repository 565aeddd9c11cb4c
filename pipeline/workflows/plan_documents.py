"""The whole JSON documents of `search`, `simulate` and `show`, which the Python API returns too."""

from typing import TYPE_CHECKING, Any

from pipeline.report.plan_json import ranked_json, search_json
from pipeline.report.plan_sweep import Outcomes, sweep_rows
from pipeline.report.plan_terms import explained_json, gap_json

if TYPE_CHECKING:
    from pipeline.workflows.plan import Planned
    from pipeline.workflows.show import Shown
    from pipeline.workflows.simulate import Simulation


def planned_json(planned: "Planned") -> dict[str, Any]:
    search, today = planned.search, planned.today
    gap = gap_json(search.problem.job, today, next(iter(search.result.candidates), None)) if today else {}
    return {**search_json(search), **gap}


def sweep_json(outcomes: Outcomes) -> dict[str, Any]:
    return {
        "sweep": sweep_rows(outcomes),
        "searches": [search_json(search) for search in outcomes.values() if not isinstance(search, str)],
    }


def simulation_json(priced: "Simulation") -> dict[str, Any]:
    document = explained_json(priced.problem, priced.candidate, priced.notes)
    own = {
        "profile_id": priced.profile_id,
        "launchable": not priced.refusals,
        "parameters": priced.parameters,
    }
    return document | own


def shown_json(shown: "Shown") -> dict[str, Any]:
    search = shown.search
    document = explained_json(search.problem, shown.candidate, shown.notes)
    document |= ranked_json(search, shown.candidate)
    return {**document, "profile_id": search.profile_id, "search_id": search.search_id}
