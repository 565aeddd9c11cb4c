"""Where runs go: a home's own MLflow store, or a team's server. MLflow is not imported here."""

import os
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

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
