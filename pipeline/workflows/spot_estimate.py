"""The estimate that `search` and `simulate` make for themselves: just the points that the job can use."""

from typing import TYPE_CHECKING

from pipeline.accuracy.defaults import default_kernels
from pipeline.analytic.estimate import choose_dtype, choose_kernels, estimate_profile
from pipeline.analytic.shardings import default_shardings, sharding_fault
from pipeline.spec.checks import divisors
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.model import Model
from pipeline.spec.problem import Job
from pipeline.spec.profile import Profile
from pipeline.spec.vision import Images
from pipeline.workflows.request import PlanRequest

if TYPE_CHECKING:
    from pipeline.launch.job import ScriptJob

_MOST_MICRO_BATCH_TOKENS = 32768
"""A larger micro-batch uses the device no better, and only deepens the bubble."""
_MOST_MICRO_BATCH = 32


def estimate_for(
    request: PlanRequest,
    script: "ScriptJob | None",
    model: Model,
    device: Device,
    job: Job,
    images: Images | None,
    efficiency: Efficiency,
) -> Profile:
    dtype = choose_dtype(device, request.dtype or (script.dtype if script else None))
    attention = request.attention or (script.attention if script else None)
    kernels = default_kernels(job.target.framework)
    kernels = kernels._replace(attention=choose_kernels(device, dtype, attention).attention)
    if request.fused_cross_entropy is not None:
        kernels = kernels._replace(fused_cross_entropy=request.fused_cross_entropy)
    elif script and script.loss_fusion:
        kernels = kernels.with_fused_loss(script.loss_fusion)
    pins = {axis: request.sizes(axis) for axis in ("tp", "cp", "ep", "etp")}
    # Sequence parallelism does nothing at tp 1, so asking for it does not rule tp 1 out.
    sp = () if request.sp is None else (False, True) if request.sp else (False,)
    shardings = default_shardings(
        model, job.seq_len, job.devices_per_node, kernels=kernels, devices=job.devices, sp=sp, **pins
    )
    most = min(max(_MOST_MICRO_BATCH_TOKENS // job.seq_len, 2), _MOST_MICRO_BATCH)
    sizes = list(
        request.sizes("micro_batch") or (size for size in divisors(job.global_batch) if size <= most)
    )
    if script and script.strategy:
        today = script.strategy.layout
        if today.sharding not in shardings and not sharding_fault(
            model, today.sharding, job.seq_len, kernels
        ):
            shardings.append(today.sharding)
        sizes.append(today.micro_batch)
    return estimate_profile(
        model,
        device,
        job.seq_len,
        dtype=dtype,
        kernels=kernels,
        shardings=shardings,
        micro_batches=sorted(sizes),
        devices_per_node=job.devices_per_node,
        images=images,
        efficiency=efficiency,
    )
