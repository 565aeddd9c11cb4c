"""Measured inference runs, and the engine constants fitted to them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.spec.inference import EngineConstants, total_latency
from pipeline.spec.model import Model
from pipeline.spec.model_dict import model_from_dict, model_to_dict
from pipeline.spec.quantization import Quantization, quantization_from_dict, quantization_to_dict
from pipeline.spec.serving import ServingConstants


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
    devices: int | None = None
    ep: int | None = None
    attention_dp: int | None = None
    concurrency: int | None = None
    """Over the whole deployment. Empty under continuous batching, it means offline throughput."""
    engine_version: str | None = None
    weight_dtype: str | None = None
    kv_dtype: str | None = None
    is_continuous: bool | None = None
    shape: Model | None = None
    checkpoint: Quantization | None = None
    """Both are from the folder beside the file that `model` names."""


def setup_to_json(setup: InferenceSetup) -> dict[str, Any]:
    values = setup._asdict() | {
        "shape": setup.shape and model_to_dict(setup.shape),
        "checkpoint": setup.checkpoint and quantization_to_dict(setup.checkpoint),
    }
    return {name: value for name, value in values.items() if value is not None}


def setup_from_json(values: Mapping[str, Any]) -> InferenceSetup:
    readers: dict[str, Any] = {"shape": model_from_dict, "checkpoint": quantization_from_dict}
    return InferenceSetup(
        **{key: readers[key](value) if key in readers else value for key, value in values.items()}
    )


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
    output_tokens_per_s: float | None = None
    """Measured, over the whole deployment."""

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
    constants: EngineConstants | ServingConstants
    runs: int
    devices: tuple[str, ...]
    error: float | None
    """The median relative error on runs left out of the fit: in total latency for static batches, and in the
    time per output token under continuous batching. None where there were too few runs to tell."""
    ttft_error: float | None = None
    throughput_error: float | None = None
    """The same for the first token and for offline throughput, under continuous batching."""
    kinds: tuple[str, ...] = ()
    """What its runs had in common with any deployment, as `deployment_kinds` names it. Empty if unknown."""

    @property
    def is_continuous(self) -> bool:
        return isinstance(self.constants, ServingConstants)


@dataclass(frozen=True)
class InferenceCalibration:
    name: str
    fits: tuple[EngineFit, ...]


def fits_to_json(fits: Iterable[EngineFit]) -> list[dict[str, Any]]:
    return [
        {
            **{key: list(value) if type(value) is tuple else value for key, value in fit._asdict().items()},
            "constants": fit.constants._asdict(),
            "batching": "continuous" if fit.is_continuous else "static",
        }
        for fit in fits
    ]


def fits_from_json(values: Iterable[Mapping[str, Any]]) -> tuple[EngineFit, ...]:
    return tuple(
        EngineFit(
            fit["engine"],
            (ServingConstants if fit.get("batching") == "continuous" else EngineConstants)(
                **fit["constants"]
            ),
            fit["runs"],
            tuple(fit["devices"]),
            fit["error"],
            fit.get("ttft_error"),
            fit.get("throughput_error"),
            tuple(fit.get("kinds", ())),
        )
        for fit in values
    )
