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
from pipeline.spec.errors import InputError
from pipeline.spec.inference import (
    PARTS,
    Bound,
    Deployment,
    EngineConstants,
    InferenceEstimate,
    OperationTime,
    Phase,
    total_latency,
)
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.profile import Sharding


def check_deployment(deployment: Deployment) -> None:
    """Refuse what no engine could run, however much memory there were."""
    model, tp = deployment.model, deployment.tp
    check_limit("The deployment", deployment.devices, MAX_DEVICES, "devices")
    check_sharding(model, Sharding(tp=tp), deployment.seq_len)
    _check_experts(deployment)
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


def _check_experts(deployment: Deployment) -> None:
    """Where ep does not divide the experts, engines fill the spare places with copies of busy ones."""
    model, ep, ranks = deployment.model, deployment.ep, deployment.stage_devices
    if model.experts is None:
        if ep > 1 or deployment.attention_dp > 1:
            raise InputError(
                f"ep and attention dp need experts, and {model.name} has none. For more replicas, raise dp."
            )
        return
    if ranks % ep:
        raise InputError(
            f"ep {ep} does not divide the {ranks} device(s) of a stage, which are tp "
            f"{deployment.tp} x attention "
            f"dp {deployment.attention_dp}. Make tp x attention dp a multiple of ep."
        )
    if ep > model.experts.count:
        raise InputError(f"ep {ep} is more than the {model.experts.count} experts of {model.name}. Lower it.")
    if model.experts.ffn_hidden % (ranks // ep):
        raise InputError(
            f"With ep {ep}, each expert is split over {ranks // ep} devices, which does not "
            "divide its width, "
            f"{model.experts.ffn_hidden}. Use ep {ranks}."
        )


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


def static_latencies_s(deployment: Deployment, constants: EngineConstants) -> tuple[float, float, float]:
    """Those of `estimate_inference`, without its memory and its details."""
    ttft_s, tpot_s = (
        float(terms(demands(tasks), constants).seconds.sum()) for tasks in phase_tasks(deployment)
    )
    return ttft_s, tpot_s, total_latency(ttft_s, tpot_s, deployment.generate_len)


def flops_by_part(deployment: Deployment) -> tuple[dict[str, float], dict[str, float]]:
    """Of one replica's whole batch, without what sharding repeats: for the prompts, and for a later token."""
    whole = replace(deployment, tp=1, sp=False, ep=1, attention_dp=1)
    return _flops(whole, [prefill_pass(whole)]), _flops(whole, decode_passes(whole))


def _flops(deployment: Deployment, passes: Sequence[Pass]) -> dict[str, float]:
    parts: dict[str, float] = defaultdict(float)
    for step in passes:
        for block in served_blocks(deployment.model):
            for op in forward_table(deployment, block, deployment.batch, step).operations:
                if op.flops and op.in_model_flops:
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
