"""One MLflow run, as plain values. Building one needs no MLflow."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256

Metric = float | Mapping[int, float] | None
"""One figure, or a curve by step."""

MAX_KEY, MAX_VALUE = 240, 5000
MEASURED = "measured_"
"""Starts the name of each metric and tag that a candidate has from its measured runs."""
OPEN_TAG_PREFIXES = ("tag.", "version.")
"""Every tag that starts so is ours, whether or not a record names it."""


@dataclass(frozen=True)
class RunRecord:
    """A value of None means that the run must not have that key. Keys that are not named are the user's."""

    kind: str
    """search, candidate, profile or inference."""
    key: str
    """Our id, unique within its kind across stores."""
    model: str
    """Chooses the experiment."""
    name: str
    started_at: datetime
    """In UTC. It must not change between attempts: MLflow drops a repeated metric only by its time."""
    params: Mapping[str, object] = field(default_factory=dict)
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    tags: Mapping[str, object] = field(default_factory=dict)
    artifacts: Mapping[str, Callable[[], str]] = field(default_factory=dict)
    """By file name. The text is made only when it is to be logged."""
    author: str | None = None

    @property
    def id(self) -> str:
        return record_id(self.kind, self.key)

    def curves(self) -> dict[str, dict[int, float]]:
        """Each metric by step, under its name in MLflow, which takes only finite numbers."""
        return {
            mlflow_key(name): {
                step: float(value)
                for step, value in (metric.items() if isinstance(metric, Mapping) else [(0, metric)])
                if value is not None and math.isfinite(value)
            }
            for name, metric in self.metrics.items()
        }


def record_id(kind: str, key: str) -> str:
    return f"{kind}:{safe_key(key)}"


def safe_key(key: str) -> str:
    """Ids can come from a bundle, and go into filters and file names."""
    return key if re.fullmatch(r"[\w:-]{1,100}", key, re.ASCII) else sha256(key.encode()).hexdigest()[:32]


def mlflow_key(name: str) -> str:
    """MLflow takes few characters in a key, and refuses one that does not look like a tidy relative path."""
    parts = (re.sub(r"[^\w. -]|^\.+", "_", part) or "_" for part in name[:MAX_KEY].split("/"))
    return "/".join(parts)


def mlflow_texts(values: Mapping[str, object]) -> dict[str, str | None]:
    return {mlflow_key(key): None if value is None else _text(value) for key, value in values.items()}


def _text(value: object) -> str:
    text = str(value).replace("\0", "")
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]} [cut]"
