"""Links into MLflow's UI. Without `workflowType`, an experiment opens on its GenAI overview instead."""

import json
from typing import NamedTuple
from urllib.parse import urlencode

_MODEL_TRAINING = {"workflowType": "machine_learning"}
_ALL = "candidates"
_NAME_COLUMNS = {"attributes.`Run Name`": 480, "runDateAndNestInfo": 140}
_COLUMNS = (
    "metrics.`rank`",
    "metrics.`step_time_s`",
    "metrics.`measured_step_time_s`",
    "metrics.`peak_memory_gib`",
    "metrics.`measured_peak_memory_gib`",
    "metrics.`tokens_per_device_s`",
    "metrics.`mfu`",
    "metrics.`days`",
    "metrics.`cost`",
)
_ORIGIN_COLUMNS = ("params.`device`", "params.`devices`", "tags.`search`")


class View(NamedTuple):
    """A saved view of the runs table, which alone can choose columns. It is a tag of the experiment."""

    key: str
    """A search's id."""
    title: str
    created_ms: int = 0

    def as_text(self) -> str:
        search_id = None if self.key == _ALL else self.key
        # Among all searches, where a candidate is from must be seen without scrolling.
        columns = _COLUMNS + _ORIGIN_COLUMNS if search_id else _ORIGIN_COLUMNS + _COLUMNS
        widths = _NAME_COLUMNS | {column: 20 + 6 * len(column) for column in columns}
        state = _candidates(search_id) | {
            "orderByAsc": False,
            "selectedColumns": columns,
            "columnOrder": list(widths),
            "columnWidths": widths,
        }
        name = f"Candidates of {self.title[:200]}"
        return json.dumps({"name": name, "createdAt": self.created_ms, "state": json.dumps(state)})


ALL_CANDIDATES = View(_ALL, "all searches")


def view_tag(key: str) -> str:
    return f"mlflow.sharedViewState.{key}"


def run_link(server: str, experiment_id: str, run_id: str) -> str:
    return f"{server}/#/experiments/{experiment_id}/runs/{run_id}?{urlencode(_MODEL_TRAINING)}"


def runs_link(server: str, experiment_id: str, search_id: str | None = None) -> str:
    """The runs table; for a search, its candidates alone: the recommended one, then by rank."""
    query = _MODEL_TRAINING | (_candidates(search_id) | {"orderByAsc": "false"} if search_id else {})
    return f"{server}/#/experiments/{experiment_id}/runs?{urlencode(query)}"


def view_link(server: str, experiment_id: str, search_id: str) -> str:
    """The runs table in a search's saved view."""
    return f"{runs_link(server, experiment_id)}&{urlencode({'viewStateShareKey': search_id})}"


def _candidates(search_id: str | None) -> dict[str, str]:
    """Sorted by a metric, the UI lists children as plain rows, and not folded under their parent."""
    if search_id is None:
        return {"searchFilter": "metrics.rank>0", "orderByKey": "metrics.`tokens_per_device_s`"}
    return {
        "searchFilter": f"tags.search_id='{search_id}' and metrics.rank>0",
        # Runs that are equal in this stay in the order of their start times, which is that of their ranks.
        "orderByKey": "metrics.`recommended`",
    }
