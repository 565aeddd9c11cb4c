"""The document that `infer --json` prints. The terminal, the web page and MLflow all show it."""

import shlex
from collections.abc import Sequence
from typing import Any

from pipeline.accuracy.inference_engines import EngineChoice
from pipeline.analytic.inference import flops_by_part
from pipeline.analytic.inference_sizing import Remedy
from pipeline.analytic.parameters import count_parameters
from pipeline.report.command_line import option_words
from pipeline.spec.inference import (
    INFERENCE_MODEL_VERSION,
    Deployment,
    EngineConstants,
    InferenceEstimate,
    Phase,
    total_latency,
)
from pipeline.spec.result import Candidate

Document = dict[str, Any]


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
    }


def headline_json(estimate: InferenceEstimate, price: float) -> Document:
    """One row of a ranking."""
    deployment = estimate.deployment
    return {
        **{key: getattr(deployment, key) for key in ("tp", "pp", "dp", "batch", "devices")},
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


def inference_json(
    estimate: InferenceEstimate,
    engine: EngineChoice,
    constants: EngineConstants,
    remedies: Sequence[Remedy],
    price: float,
) -> Document:
    deployment, fullest = estimate.deployment, estimate.fullest
    prefill, decode = map(_phase_json, (estimate.prefill, estimate.decode), flops_by_part(deployment))
    return {
        "mode": "inference",
        **deployment_json(deployment),
        "generate_len": deployment.generate_len,
        "kv_cache": deployment.kv_cache,
        "norm_bytes": float(deployment.norm_bytes),
        "kv_bytes": float(deployment.kv_bytes),
        **headline_json(estimate, price),
        "price": float(price),
        "weight_bytes": fullest.weight_bytes,
        "kv_cache_bytes": fullest.kv_cache_bytes,
        "activation_bytes": fullest.activation_bytes,
        "max_batch": estimate.max_batch,
        "max_tokens": estimate.max_tokens,
        "would_fit": [
            {
                "options": shlex.join(option_words(remedy.changes)),
                "peak_memory_bytes": remedy.peak_memory_bytes,
            }
            for remedy in remedies
        ],
        "stages": [stage._asdict() for stage in estimate.stages],
        "total_flops": total_latency(prefill["flops"], decode["flops"], deployment.generate_len),
        "prefill": prefill,
        "decode": decode,
        "engine": engine.fit.engine,
        "calibration": engine.calibration,
        "constants": constants._asdict(),
        "constants_runs": engine.fit.runs,
        "constants_error": engine.fit.error,
        "inference_model_version": INFERENCE_MODEL_VERSION,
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
