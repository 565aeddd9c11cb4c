"""Where runs go: a home's own MLflow store, or a team's server. MLflow is not imported here."""

import os
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlencode

from pipeline.spec.errors import StagewiseError

URI_VARIABLE = "MLFLOW_TRACKING_URI"
ID_TAG = "stagewise.id"
KIND_TAG = "kind"

QUIET_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_SHOWN_METRICS = ("rank", "step_time_s", "peak_memory_gib", "tokens_per_device_s", "mfu")
_SHOWN_PARAMS = ("layers_per_stage",)


class TrackingError(StagewiseError):
    """MLflow could not be reached, or refused. The store is not affected."""


@dataclass(frozen=True)
class Destination:
    home: Path
    uri: str | None = None
    """None means the home's own mlflow.db."""

    @property
    def database(self) -> Path:
        return self.home / "mlflow.db"

    @property
    def artifacts(self) -> Path:
        return self.home / "artifacts"

    @property
    def is_server(self) -> bool:
        return self.uri is not None and self.uri.lower().startswith(("http://", "https://"))

    @property
    def state(self) -> Path:
        """The folder of this destination's locks and queue. What is logged is known to MLflow alone."""
        return self.home / "tracking" / (sha256(self.uri.encode()).hexdigest()[:12] if self.uri else "local")

    def __str__(self) -> str:
        return without_credentials(self.uri or str(self.database)).rstrip("/")


def find_destination(home: Path, uri: str | None = None) -> Destination:
    """`uri`, else MLFLOW_TRACKING_URI, else the home."""
    return Destination(home, (uri or os.environ.get(URI_VARIABLE, "")).strip() or None)


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def run_link(server: str, experiment_id: str, run_id: str) -> str:
    return f"{server}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning"


def runs_link(server: str, experiment_id: str, search_id: str | None = None) -> str:
    """A link to the runs table. Without `workflowType`, MLflow opens its GenAI overview instead."""
    query = {"workflowType": "machine_learning"}
    if search_id:
        columns = [f"metrics.`{name}`" for name in _SHOWN_METRICS] + [
            f"params.`{name}`" for name in _SHOWN_PARAMS
        ]
        query |= {
            "searchFilter": f"tags.search_id='{search_id}' and metrics.rank>0",
            "orderByKey": "metrics.`rank`",
            "orderByAsc": "true",
            "selectedColumns": ",".join(columns),
        }
    return f"{server}/#/experiments/{experiment_id}/runs?{urlencode(query)}"
