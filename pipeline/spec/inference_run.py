"""Measured inference runs, and the engine constants fitted to them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.spec.inference import EngineConstants, total_latency


class InferenceSetup(NamedTuple):
    """All that a prediction may read of a run. None is a cell that the source left empty."""

    engine: str | None = None
    device: str | None = None
    model: str | None = None
    dtype: str | None = None
    gated_mlp: bool | None = None
    tp: int | None = None
    pp: int | None = None
    batch: int | None = None
    input_len: int | None = None
    output_len: int | None = None
    layers: int | None = None
    hidden: int | None = None
    ffn_hidden: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    vocab: int | None = None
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
        return None if tpot_ms is None else float(total_latency(ttft_ms, tpot_ms, output_len))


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
    fits: tuple[EngineFit, ...]


def fits_to_json(fits: Iterable[EngineFit]) -> list[dict[str, Any]]:
    return [
        {**fit._asdict(), "constants": fit.constants._asdict(), "devices": list(fit.devices)} for fit in fits
    ]


def fits_from_json(values: Iterable[Mapping[str, Any]]) -> tuple[EngineFit, ...]:
    return tuple(
        EngineFit(
            fit["engine"],
            EngineConstants(**fit["constants"]),
            fit["runs"],
            tuple(fit["devices"]),
            fit["error"],
        )
        for fit in values
    )
