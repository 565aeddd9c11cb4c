"""Measured inference runs, and the engine constants fitted to them."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.spec.inference import EngineConstants


class InferenceSetup(NamedTuple):
    """All that a prediction may read of a run. None is a cell that the source left empty."""

    engine: str | None
    device: str | None
    model: str | None
    dtype: str | None
    gated_mlp: bool | None
    tp: int | None
    pp: int | None
    batch: int | None
    input_len: int | None
    output_len: int | None
    layers: int | None
    hidden: int | None
    ffn_hidden: int | None
    heads: int | None
    kv_heads: int | None
    vocab: int | None
    head_dim: int | None = None
    devices_per_node: int | None = None


class Latencies(NamedTuple):
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    total_ms: float | None = None


@dataclass(frozen=True)
class InferenceRun:
    setup: InferenceSetup
    measured: Latencies
    source: str | None = None
    note: str | None = None

    @property
    def total_ms(self) -> float | None:
        """The measured total, or the one that follows from the other two latencies."""
        ttft_ms, tpot_ms, total_ms = self.measured
        output_len = self.setup.output_len
        if total_ms is not None or ttft_ms is None or output_len is None:
            return total_ms
        if output_len == 1:
            return ttft_ms
        return None if tpot_ms is None else ttft_ms + (output_len - 1) * tpot_ms


class EngineFit(NamedTuple):
    """One engine's constants, with the evidence for them."""

    engine: str
    constants: EngineConstants
    runs: int
    devices: tuple[str, ...]
    error: float | None
    """The median relative error in total latency on runs left out of the fit. None for a single run."""


@dataclass(frozen=True)
class InferenceCalibration:
    name: str
    created_at: str
    """ISO 8601, in UTC."""
    fits: tuple[EngineFit, ...]
