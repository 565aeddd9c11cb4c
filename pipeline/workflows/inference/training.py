"""The training mode of `infer`: one step of batch x dp sequences, priced by the training cost model."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from pipeline.analytic.rates import device_rates
from pipeline.analytic.roofline import Roofline
from pipeline.planning.options import PlanRequest
from pipeline.report.inference_json import Document, training_json
from pipeline.report.plan_json import candidate_json
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.errors import InputError
from pipeline.spec.inference import Deployment
from pipeline.spec.kernels import Kernels
from pipeline.spec.units import DTYPE_BYTES
from pipeline.store.store import Store
from pipeline.workflows.inference.notes import no_effect
from pipeline.workflows.inference.request import InferRequest
from pipeline.workflows.simulate import run_simulate

_SERVING_ONLY = (
    "engine",
    "generate_len",
    "kv_cache",
    "kv_bytes",
    "kv_dtype",
    "max_batched_tokens",
    "max_ttft_ms",
    "max_tpot_ms",
    "max_total_ms",
)


def price_step(store: Store, request: InferRequest, deployment: Deployment) -> Document:
    if DTYPE_BYTES.get(deployment.dtype) != deployment.bytes_per_param:
        raise InputError(
            f"Training is priced in bf16 or fp16 at 2 bytes a parameter, or in fp32 at 4; not in "
            f"{deployment.dtype} at {deployment.bytes_per_param:g}. Change --bytes-per-param or --dtype."
        )
    per_node = _devices_per_node(deployment)
    plan = PlanRequest(
        model=request.model,
        device=request.device,
        seq_len=deployment.seq_len,
        dtype=deployment.dtype,
        nodes=deployment.devices // per_node,
        devices_per_node=per_node,
        global_batch=deployment.batch * deployment.dp,
        micro_batch=deployment.batch if deployment.pp == 1 else 1,
        tp=deployment.tp,
        pp=deployment.pp,
        sp=deployment.sp,
        zero=deployment.zero,
        memory_limit=request.memory_limit,
        calibration=request.calibration,
    )
    simulation = run_simulate(store, plan, lambda fitted: _with_efficiencies(fitted, request, deployment))
    step = simulation.candidate
    deployment = replace(deployment, memory_limit_bytes=simulation.problem.job.memory_limit_bytes)
    document = training_json(deployment, step, candidate_json(step), request.device_hour_price)
    return {**document, "notes": [*_notes(request, deployment), *simulation.notes]}


def _devices_per_node(deployment: Deployment) -> int:
    """The cost model takes nodes that are filled alike."""
    size = deployment.device.devices_per_node
    return deployment.devices if deployment.devices <= size else gcd(deployment.devices, size)


def _with_efficiencies(fitted: Efficiency, request: InferRequest, deployment: Deployment) -> Efficiency:
    """The user's are shares of a peak, and the estimate's are shares of a kernel's rate."""
    device, dtype = deployment.device, deployment.dtype
    rates, sustained = device_rates(device), Roofline(device, dtype, Kernels(), fitted).sustained

    def of_rate(share: float | None, peak: float, rate: float, usual: float) -> float:
        return share * peak / rate if share else usual

    products = rates.rate("matmul", dtype).per_s * sustained
    matmul = of_rate(request.flops_efficiency, device.peak_flops_per_s(dtype), products, fitted.matmul)
    ring = rates.rate("all_gather", size=deployment.tp).per_s
    return replace(
        fitted,
        matmul=matmul,
        attention=fitted.attention * matmul / fitted.matmul,
        memory=of_rate(
            request.memory_efficiency, device.memory_bytes_per_s, rates.memory_bytes_per_s, fitted.memory
        ),
        intra_node=of_rate(
            request.intra_node_efficiency, device.intra_node_bytes_per_s, ring, fitted.intra_node
        ),
        inter_node=request.inter_node_efficiency or fitted.inter_node,
    )


def _notes(request: InferRequest, deployment: Deployment) -> Iterator[str]:
    per_node = _devices_per_node(deployment)
    idle = dict.fromkeys(_SERVING_ONLY, "training generates no tokens")
    idle["norm_bytes"] = "training keeps the norms' activations in its dtype"
    if deployment.dp == 1:
        idle["zero"] = "ZeRO shards over dp, and dp is 1"
    if per_node == 1:
        idle["intra_node_efficiency"] = "no two devices share a node"
    if per_node == deployment.devices:
        idle["inter_node_efficiency"] = "all devices are in one node"
    yield from (no_effect(name, why) for name, why in idle.items() if name in request.given)
    if per_node < min(deployment.devices, deployment.device.devices_per_node):
        yield f"{deployment.devices} devices do not fill whole nodes, so each is taken to hold {per_node}."
    if deployment.pp > 1:
        yield "Each micro-batch is one sequence; `stagewise simulate` takes other sizes."
