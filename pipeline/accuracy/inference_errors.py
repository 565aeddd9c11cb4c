"""Predicted inference runs beside their measurements."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeline.accuracy.percentiles import error_percentiles
from pipeline.spec.inference import InferenceEstimate
from pipeline.spec.inference_run import InferenceRun


class PricedRun(NamedTuple):
    """It has an estimate and the engine whose constants made it, or else a reason."""

    run: InferenceRun
    estimate: InferenceEstimate | None = None
    engine: str | None = None
    reason: str | None = None

    @property
    def error(self) -> float | None:
        """Of the total latency, relative and signed: above 0 where the prediction is too slow."""
        measured_ms = self.run.total_ms
        return self.estimate.total_s * 1e3 / measured_ms - 1 if self.estimate and measured_ms else None


class Errors(NamedTuple):
    runs: int
    median: float | None = None
    p90: float | None = None
    bias: float | None = None
    """The median of the signed errors."""


def summarise(errors: Iterable[float | None]) -> Errors:
    signed = [error for error in errors if error is not None]
    return Errors(len(signed), *error_percentiles(signed)) if signed else Errors(0)


def summarise_by(groups: Sequence[str | None], errors: Iterable[float | None]) -> dict[str, Errors]:
    grouped = defaultdict(list)
    for group, error in zip(groups, errors, strict=True):
        grouped[group or "not stated"].append(error)
    return {group: summarise(grouped[group]) for group in sorted(grouped)}
