"""The document that `infer --json` prints. The terminal, the web page and MLflow all show it."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.accuracy.inference_engines import EngineChoice, unlike_runs
from pipeline.analytic.inference import flops_by_part
from pipeline.analytic.inference_memory import mean_weight_bytes
from pipeline.analytic.inference_sizing import Remedy
from pipeline.analytic.parameters import count_parameters
from pipeline.report.command_line import option_words
from pipeline.spec.inference import (
    INFERENCE_MODEL_VERSION,
    Deployment,
    EngineConstants,
    InferenceEstimate,
    Phase,
    Targets,
    total_latency,
)
from pipeline.spec.quantization import quantization_to_dict
from pipeline.spec.result import Candidate
from pipeline.spec.serving import ServingConstants, ServingEstimate

Document = dict[str, Any]
_LAYOUT = ("tp", "pp", "ep", "attention_dp")


def layout_words(row: Mapping[str, Any]) -> str:
    """As 'tp 1, ep 8, attention dp 8'. But for tp, a size of 1 is left out."""
    return ", ".join(
        f"{key.replace('_', ' ')} {row[key]}" for key in _LAYOUT if key == "tp" or row.get(key, 1) > 1
    )


def deployment_json(deployment: Deployment) -> Document:
    """What both modes begin with."""
    parameters = count_parameters(deployment.model)
    return {
        "model": deployment.model.name,
        "device": deployment.device.name,
        **{
            key: getattr(deployment, key)
            for key in ("dtype", "batch", "seq_len", "tp", "pp", "dp", "zero", "devices")
        },
        "sp": deployment.tp if deployment.sp else 1,
        "bytes_per_param": float(deployment.bytes_per_param),
        "parameters": parameters.total,
        "active_parameters": parameters.active,
        "parameters_by_part": dict(parameters.by_part),
        "active_parameters_by_part": dict(parameters.active_by_part),
        "memory_limit_bytes": deployment.memory_limit_bytes,
    }


def _rates(devices: int, tokens_per_s: float, price: float) -> Document:
    return {
        "tokens_per_s": tokens_per_s,
        "tokens_per_device_s": tokens_per_s / devices,
        "cost_per_1k_tokens": 1000 * devices / tokens_per_s * price / 3600,
        "cost_per_million_tokens": 1e6 * devices / tokens_per_s * price / 3600,
    }


def headline_json(estimate: InferenceEstimate, price: float) -> Document:
    """One row of a ranking."""
    deployment = estimate.deployment
    return {
        **{key: getattr(deployment, key) for key in (*_LAYOUT, "dp", "batch", "devices")},
        "fits": estimate.fits,
        "peak_memory_bytes": estimate.fullest.total_bytes,
        "ttft_ms": estimate.prefill.time_s * 1e3,
        "tpot_ms": estimate.decode.time_s * 1e3,
        "total_ms": estimate.total_s * 1e3,
        **_rates(deployment.devices, estimate.tokens_per_s, price),
    }


def _phase_json(phase: Phase, flops: dict[str, float]) -> Document:
    return {
        "flops": sum(flops.values()),
        "flops_by_part": flops,
        "time_ms_by_part": {part: time_s * 1e3 for part, time_s in phase.time_s_by_part.items()},
        "operations": [
            {
                "name": op.name,
                "part": op.part,
                "flops": op.flops,
                "moved_bytes": op.moved_bytes,
                "time_ms": op.time_s * 1e3,
                "bound": op.bound,
            }
            for op in phase.operations
        ],
    }


def _served_json(
    estimate: InferenceEstimate | ServingEstimate,
    engine: EngineChoice,
    constants: EngineConstants | ServingConstants,
    remedies: Sequence[Remedy],
    price: float,
) -> Document:
    """What a static batch and continuous batching have in common."""
    deployment, fullest, fit = estimate.deployment, estimate.fullest, engine.fit
    quantization, unlike = deployment.quantization, unlike_runs(fit, deployment)
    return {
        "mode": "inference",
        "batching": "continuous" if fit.is_continuous else "static",
        **deployment_json(deployment),
        "bytes_per_param": mean_weight_bytes(deployment),
        "weight_dtype": deployment.weight_dtype,
        "quantization": quantization and quantization_to_dict(quantization),
        "generate_len": deployment.generate_len,
        "kv_cache": deployment.kv_cache,
        "norm_bytes": float(deployment.norm_bytes),
        "kv_dtype": deployment.kv_dtype,
        "kv_bytes": float(deployment.kv_bytes),
        "price": float(price),
        "weight_bytes": fullest.weight_bytes,
        "kv_cache_bytes": fullest.kv_cache_bytes,
        "activation_bytes": fullest.activation_bytes,
        "would_fit": [
            {
                "options": shlex.join(option_words(remedy.changes)),
                "peak_memory_bytes": remedy.peak_memory_bytes,
            }
            for remedy in remedies
        ],
        "stages": [stage._asdict() for stage in estimate.stages],
        "engine": fit.engine,
        "calibration": engine.calibration,
        "constants": constants._asdict(),
        "constants_runs": fit.runs,
        "constants_error": None if unlike else fit.error,
        "constants_unchecked_for": unlike,
        "inference_model_version": INFERENCE_MODEL_VERSION,
    }


def inference_json(
    estimate: InferenceEstimate,
    engine: EngineChoice,
    constants: EngineConstants,
    remedies: Sequence[Remedy],
    price: float,
) -> Document:
    deployment = estimate.deployment
    prefill, decode = map(_phase_json, (estimate.prefill, estimate.decode), flops_by_part(deployment))
    return {
        **_served_json(estimate, engine, constants, remedies, price),
        **headline_json(estimate, price),
        "max_batch": estimate.max_batch,
        "max_tokens": estimate.max_tokens,
        "total_flops": total_latency(prefill["flops"], decode["flops"], deployment.generate_len),
        "prefill": prefill,
        "decode": decode,
    }


def serving_headline_json(estimate: ServingEstimate, price: float) -> Document:
    """One row of a ranking. `batch` is what a replica runs at once."""
    deployment = estimate.deployment
    return {
        **{key: getattr(deployment, key) for key in (*_LAYOUT, "dp", "devices")},
        "concurrency": estimate.concurrency,
        "batch": estimate.running,
        "fits": estimate.fits,
        "peak_memory_bytes": estimate.fullest.total_bytes,
        **{key: time_s * 1e3 for key, time_s in zip(Targets._fields, estimate.latencies_s, strict=True)},
        "queue_ms": estimate.queue_s * 1e3,
        "tokens_per_user_s": 1 / estimate.tpot_s,
        "output_tokens_per_s": estimate.tokens_per_s,
        **_rates(deployment.devices, estimate.tokens_per_s, price),
    }


def serving_json(
    estimate: ServingEstimate,
    engine: EngineChoice,
    constants: ServingConstants,
    remedies: Sequence[Remedy],
    price: float,
) -> Document:
    shared, service = _served_json(estimate, engine, constants, remedies, price), estimate.service
    is_checked = not shared["constants_unchecked_for"]
    steps = {"decode_step_ms": estimate.decode_step_s, "prefill_step_ms": estimate.prefill_step_s}
    return {
        **shared,
        **serving_headline_json(estimate, price),
        "offline": service.concurrency is None,
        "max_batched_tokens": service.step_tokens,
        "steady_ttft_ms": estimate.steady_ttft_s * 1e3,
        "max_batch": estimate.capacity,
        "max_tokens": estimate.capacity * estimate.deployment.total_len,
        "cache_pool_bytes": estimate.cache_pool_bytes,
        "prefill_step_share": estimate.prefill_step_share,
        **{key: {part: time_s * 1e3 for part, time_s in parts.items()} for key, parts in steps.items()},
        "constants_ttft_error": engine.fit.ttft_error if is_checked else None,
        "constants_throughput_error": engine.fit.throughput_error if is_checked else None,
    }


def training_json(deployment: Deployment, step: Candidate, step_json: Document, price: float) -> Document:
    """`step_json` is what `simulate --json` prints for the step."""
    return {
        "mode": "training",
        **deployment_json(deployment),
        "fits": step.fits,
        "peak_memory_bytes": step.peak_memory_bytes,
        "step_time_s": step.step_time_s,
        "mfu": step.mfu,
        **_rates(deployment.devices, step.tokens_per_device_s * deployment.devices, price),
        "price": float(price),
        "step": step_json,
    }
