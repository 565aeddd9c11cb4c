"""Predicted inference runs beside their measurements."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeline.accuracy.percentiles import error_percentiles
from pipeline.spec.inference import InferenceEstimate
from pipeline.spec.inference_run import InferenceRun
from pipeline.spec.serving import ServingEstimate

MEASURES = {
    "time": "total latency",
    "tpot": "time per output token",
    "ttft": "time to first token",
    "throughput": "throughput",
}
"""The first is that of static batches, and the others are those of continuous batching."""


class PricedRun(NamedTuple):
    """It has an estimate and the engine whose constants made it, or else a reason."""

    run: InferenceRun
    estimate: InferenceEstimate | ServingEstimate | None = None
    engine: str | None = None
    reason: str | None = None

    @property
    def errors(self) -> dict[str, float | None]:
        """Relative and signed, by `MEASURES`: above 0 where the prediction is above the measurement."""
        run, estimate = self.run, self.estimate
        if estimate is None:
            return dict.fromkeys(MEASURES)
        ttft_s, tpot_s, total_s = estimate.latencies_s
        pairs = {"time": (total_s * 1e3, run.total_ms)}
        if isinstance(estimate, ServingEstimate):
            pairs = {
                "tpot": (tpot_s * 1e3, run.measured.tpot_ms),
                # Offline, the first token's time is mostly that of a queue of unknown length.
                "ttft": (ttft_s * 1e3, run.setup.concurrency and run.measured.ttft_ms),
                "throughput": (estimate.tokens_per_s, run.output_tokens_per_s),
            }
        known = {name: predicted / measured - 1 for name, (predicted, measured) in pairs.items() if measured}
        return {name: known.get(name) for name in MEASURES}

    @property
    def error(self) -> float | None:
        """In the first of `MEASURES` that was measured."""
        return next((error for error in self.errors.values() if error is not None), None)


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
