"""Links into MLflow's UI. Without `workflowType`, an experiment opens on its GenAI overview instead."""

import json
from urllib.parse import urlencode

_MODEL_TRAINING = {"workflowType": "machine_learning"}
_METRICS = ("rank", "step_time_s", "peak_memory_gib", "tokens_per_device_s", "mfu")


def run_link(server: str, experiment_id: str, run_id: str) -> str:
    return f"{server}/#/experiments/{experiment_id}/runs/{run_id}?{urlencode(_MODEL_TRAINING)}"


def runs_link(server: str, experiment_id: str, search_id: str | None = None) -> str:
    """The runs table; for a search, its candidates alone, best first."""
    query = _MODEL_TRAINING | (_candidates(search_id) | {"orderByAsc": "true"} if search_id else {})
    return f"{server}/#/experiments/{experiment_id}/runs?{urlencode(query)}"


def view_link(server: str, experiment_id: str, search_id: str) -> str:
    """The runs table in the view that `saved_view` describes."""
    return f"{runs_link(server, experiment_id)}&{urlencode({'viewStateShareKey': search_id})}"


def saved_view(search_id: str | None, created_ms: int) -> tuple[str, str]:
    """The experiment tag for a view of one search's candidates, or of all. Only a view can choose columns."""
    figures = {f"metrics.`{name}`": 60 + 6 * len(name) for name in _METRICS} | {
        "params.`layers_per_stage`": 170
    }
    widths = {"attributes.`Run Name`": 340, "runDateAndNestInfo": 140} | figures
    state = _candidates(search_id) | {
        "orderByAsc": search_id is not None,
        "selectedColumns": list(figures),
        "columnOrder": list(widths),
        "columnWidths": widths,
    }
    name = f"Candidates of {search_id or 'all searches'}"
    view = {"name": name, "createdAt": created_ms, "state": json.dumps(state)}
    return f"mlflow.sharedViewState.{search_id or 'candidates'}", json.dumps(view)


def _candidates(search_id: str | None) -> dict[str, str]:
    """Sorted by a metric, the UI lists children as plain rows, and not folded under their parent."""
    if search_id is None:
        return {"searchFilter": "metrics.rank>0", "orderByKey": "metrics.`tokens_per_device_s`"}
    return {
        "searchFilter": f"tags.search_id='{search_id}' and metrics.rank>0",
        "orderByKey": "metrics.`rank`",
    }
