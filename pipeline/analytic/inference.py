"""Latency, throughput and memory of a deployment. docs/inference.md explains the model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from pipeline.analytic.inference_memory import Footprint
from pipeline.analytic.inference_passes import (
    Pass,
    Task,
    decode_passes,
    demands,
    forward_table,
    part_of,
    phase_tasks,
    prefill_pass,
    served_blocks,
    terms,
)
from pipeline.analytic.shardings import check_sharding
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.inference import (
    PARTS,
    Bound,
    Deployment,
    EngineConstants,
    InferenceEstimate,
    OperationTime,
    Phase,
)
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.profile import Sharding
from pipeline.spec.units import DTYPE_ALIASES, DTYPE_BYTES

_WEIGHT_BYTES = {**DTYPE_BYTES, "fp8": 1, "int8": 1}


def choose_widths(device: Device, dtype: str | None, bytes_per_param: float | None) -> tuple[str, float]:
    """Each follows the other. Narrow weights alone are widened before they are multiplied."""
    if dtype is None:
        is_wide = bytes_per_param == DTYPE_BYTES["fp32"] and "fp32" in dict(device.peaks)
        dtype = "fp32" if is_wide else device.default_dtype
    chosen = DTYPE_ALIASES.get(dtype.strip().lower(), dtype.strip().lower())
    if chosen not in _WEIGHT_BYTES:
        raise InputError(f"Unknown dtype {dtype!r}. Use one of {', '.join(_WEIGHT_BYTES)}.")
    return chosen, bytes_per_param or _WEIGHT_BYTES[chosen]


def check_deployment(deployment: Deployment) -> None:
    """Refuse what no engine could run, however much memory there were."""
    model, tp = deployment.model, deployment.tp
    check_limit("tp x pp x dp", deployment.devices, MAX_DEVICES, "devices")
    check_sharding(model, Sharding(tp=tp, etp=tp), deployment.seq_len)
    if deployment.pp > model.layers:
        raise InputError(
            f"pp {deployment.pp} leaves a stage without a layer, since {model.name} has {model.layers}. "
            f"Use pp {model.layers} or less."
        )
    if model.position == "learned" and deployment.total_len - 1 > model.max_positions > 0:
        raise InputError(
            f"{deployment.seq_len:,} prompt and {deployment.generate_len:,} new tokens are more than the "
            f"{model.max_positions:,} positions that {model.name} has learned. Shorten one of them."
        )
    deployment.device.peak_flops_per_s(deployment.dtype)


def estimate_inference(deployment: Deployment, constants: EngineConstants) -> InferenceEstimate:
    """It is priced whether or not it fits."""
    check_deployment(deployment)
    prefill, decode = phase_tasks(deployment)
    footprint = Footprint(deployment)
    return InferenceEstimate(
        deployment=deployment,
        prefill=_phase(prefill, constants),
        decode=_phase(decode, constants),
        stages=footprint.stages(deployment.batch),
        max_batch=footprint.max_batch(),
        max_tokens=footprint.max_tokens(),
    )


def flops_by_part(deployment: Deployment) -> tuple[dict[str, float], dict[str, float]]:
    """Of one replica's whole batch, without what sharding repeats: for the prompts, and for a later token."""
    whole = replace(deployment, tp=1, sp=False)
    return _flops(whole, [prefill_pass(whole)]), _flops(whole, decode_passes(whole))


def _flops(deployment: Deployment, passes: Sequence[Pass]) -> dict[str, float]:
    parts: dict[str, float] = defaultdict(float)
    for step in passes:
        for block in served_blocks(deployment.model):
            for op in forward_table(deployment, block, deployment.batch, step).operations:
                if op.flops:
                    parts[part_of(op)] += step.weight * block.count * op.flops
    return dict(parts)


def _phase(tasks: Sequence[Task], constants: EngineConstants) -> Phase:
    times = terms(demands(tasks), constants)
    counts = np.array([task.repeats for task in tasks])
    sizes = np.array([(task.flops, task.moved_bytes) for task in tasks], dtype=float).T * counts
    # Tasks of one name are summed: an operation recurs in every kind of layer, and in every sampled pass.
    index: dict[tuple[str, str], int] = {}
    groups = [index.setdefault((task.name, task.part), len(index)) for task in tasks]
    flops, moved_bytes, time_s, *causes = (
        np.bincount(groups, row) for row in (*sizes, times.seconds, *times)
    )
    bounds = [get_args(Bound)[cause] for cause in np.argmax(causes, axis=0)]
    rows = zip(index, flops.tolist(), moved_bytes.tolist(), time_s.tolist(), bounds, strict=True)
    operations = tuple(OperationTime(*key, *figures) for key, *figures in rows)
    by_part = {part: sum((op.time_s for op in operations if op.part == part), 0.0) for part in PARTS}
    return Phase(sum(by_part.values()), by_part, operations)
