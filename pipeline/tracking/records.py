"""One MLflow run, as plain values. Building one needs no MLflow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

Metric = float | Mapping[int, float] | None
"""One figure, or a curve by step. None is left out."""


@dataclass(frozen=True)
class RunRecord:
    kind: str
    """search, candidate, profile or inference."""
    key: str
    """Our id, unique within its kind across stores. A run with this key is never logged again."""
    model: str
    """Chooses the experiment."""
    name: str
    started_at: datetime
    """In UTC. It must not change between attempts: MLflow drops a repeated metric only by its time."""
    params: Mapping[str, object] = field(default_factory=dict)
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    tags: Mapping[str, object] = field(default_factory=dict)
    """A change here, such as a corrected label, updates a run that is already logged."""
    artifacts: Mapping[str, Callable[[], str]] = field(default_factory=dict)
    """By file name. The text is made only when it is to be logged."""
    author: str | None = None
