"""What the page's tabs share."""

from dataclasses import dataclass

from pipeline.store.store import Store
from pipeline.workflows.tracking import Mode

MLFLOW_ROUTE = "/mlflow"


@dataclass(frozen=True)
class Site:
    store: Store
    track: Mode
    has_login: bool
    links_to_mlflow: bool
    """The home's own MLflow UI has no login, so a page that asks for one does not start it."""
