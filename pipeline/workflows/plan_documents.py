"""The whole JSON documents of `search`, `simulate` and `show`, which the Python API returns too."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.report.plan_json import search_json
from pipeline.report.plan_sweep import budget, sweep_rows
from pipeline.report.plan_terms import explained_json, gap_json
from pipeline.spec.errors import InputError

if TYPE_CHECKING:
    from pipeline.planning.options import PlanRequest
    from pipeline.spec.result import Search
    from pipeline.workflows.plan import Planned
    from pipeline.workflows.show import Shown
    from pipeline.workflows.simulate import Simulation


def planned_json(planned: "Planned", request: "PlanRequest") -> dict[str, Any]:
    search, today = planned.search, planned.today
    gap = gap_json(search.problem.job, today, next(iter(search.result.candidates), None)) if today else {}
    return {**search_json(search), **budget(search, request.token_budget, request.price), **gap}


def searches_by_size(outcomes: Mapping[int, "Planned | InputError"]) -> dict[int, "Search | str"]:
    """A text in place of a search says why that size has none."""
    return {nodes: str(out) if isinstance(out, InputError) else out.search for nodes, out in outcomes.items()}


def sweep_json(outcomes: Mapping[int, "Planned | InputError"], request: "PlanRequest") -> dict[str, Any]:
    by_size = searches_by_size(outcomes)
    return {
        "sweep": sweep_rows(by_size, request.token_budget, request.price),
        "searches": [search_json(search) for search in by_size.values() if not isinstance(search, str)],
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
    return {**document, "profile_id": search.profile_id, "search_id": search.search_id}
