"""`build_problem`: from a recipe and a cluster to the cost model's input. All commands come through here."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.analytic.estimate import noted_kernels
from pipeline.analytic.flops import step_flops
from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import framework_of, launchable
from pipeline.planning.calibrated import Calibrator, calibrated, calibration_warnings
from pipeline.planning.cluster import Cluster
from pipeline.planning.constants import Constants, shipped_constants
from pipeline.planning.defaults import with_defaults, with_state_bytes, with_state_defaults
from pipeline.planning.estimate import Points, curves_of, estimate_recipe
from pipeline.planning.finetuning import with_lora, with_lora_defaults, with_packing
from pipeline.planning.links import as_measured, by_domain, placed, with_cluster, with_spec_sheet
from pipeline.spec.curves import Curves
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.problem import NO_LIMIT_BYTES, Job, Problem
from pipeline.spec.profile import Profile, ProfileInfo
from pipeline.spec.recipe import Assumed, Recipe, Training, training_of
from pipeline.spec.runtime import Runtime
from pipeline.spec.target import Target
from pipeline.spec.units import GIB, MIB


class Profiled(NamedTuple):
    """A stored profile."""

    profile_id: str
    info: ProfileInfo
    curves: Curves


@dataclass(frozen=True)
class Built:
    problem: Problem
    framework: type[Framework]
    """The one whose defaults and constants were taken."""
    recipe: Recipe
    """With its defaults."""
    device: Device | None
    """With the links and the NVLink domain that the job has."""
    assumed: Assumed
    warnings: tuple[str, ...]
    """On the links and the calibration. They concern a measured run as much as a plan."""
    notes: tuple[str, ...]
    """On the memory limit and the MFU."""
    estimate: tuple[Profile, Curves] | None
    """What was estimated, as it would be stored."""


def build_problem(
    recipe: Recipe,
    cluster: Cluster,
    basis: Profiled | Points,
    *,
    calibrator: Calibrator | None = None,
    extrapolate: bool = False,
    constants: Constants | None = None,
) -> Built:
    """`basis` is the profile to price from, or the points to estimate. The recipe states length and batch."""
    assert recipe.seq_len and recipe.global_batch
    constants, device, target = constants or shipped_constants(), cluster.device, recipe.target or Target()
    per_node = cluster.devices or cluster.devices_per_node
    job = Job(cluster.nodes, per_node, recipe.global_batch, recipe.seq_len, NO_LIMIT_BYTES, target)
    job = replace(
        job, imbalance=recipe.imbalance or 1.0, extrapolate=extrapolate, nvlink_domain=cluster.nvlink_domain
    )
    job = replace(job, generation=device.generation if device else "")
    check_limit("The cluster", job.devices, MAX_DEVICES, "devices")
    framework = framework_for(recipe, basis.info if isinstance(basis, Profiled) else None)

    cluster = replace(cluster, links=cluster.links._replace(points=by_domain(cluster.links.points, job)))
    if recipe.compile and not recipe.framework and not framework.kernels.eager:
        raise InputError(f"--compile is for torchtitan and DeepSpeed: {target} has fused kernels of its own.")
    tuning = Assumed()
    recipe = with_lora_defaults(recipe, tuning)
    if not recipe.framework:
        usual = launchable(target).usual_training(recipe).items()
        recipe = replace(recipe, **{name: tuning.fill(name, getattr(recipe, name), on) for name, on in usual})
    if recipe.qlora and not recipe.framework and not launchable(target).has_qlora:
        raise InputError(f"{target} has no 4-bit base for LoRA. Use another --target, or drop --qlora.")

    if isinstance(basis, Profiled):
        info, curves, assumed, estimate = basis.info, basis.curves, Assumed(), None
        links = with_cluster(
            by_domain(curves.links, job), cluster.links, elsewhere=cluster.name != info.cluster
        )
        curves = with_packing(info, curves, recipe.packed_mean_len) if recipe.packed_mean_len else curves
        recipe = Recipe(**training_of(info)).over(noted_kernels(info).over(recipe))
        efficiency = constants.efficiency(device, framework_of(None)) if device else None
        links = with_spec_sheet(links, device, efficiency, job)
        recipe = replace(recipe, dtype=info.dtype, precision=info.precision or "bf16")
        recipe = with_state_defaults(recipe, framework, assumed)
    else:
        recipe, assumed, device, profile = _estimate(recipe, cluster, basis, framework, constants)
        info, curves = profile.info, curves_of(profile)
        links, estimate = with_cluster(curves.links, cluster.links, elsewhere=True), (profile, curves)

    has_experts = any(block.role == "moe_layer" for block in info.blocks)
    runtime, warnings = constants.runtime(device, framework, info.source, has_experts), list(links.notes)
    if "inter_node_gbit_per_node" in assumed:
        runtime = replace(runtime, sync_scale=constants.values(framework)["unstated_network"])
    runtime = with_state_bytes(runtime, recipe, framework, device)
    if calibrator:
        calibration = calibrator(framework)
        runtime = calibrated(runtime, calibration)
        warnings += calibration_warnings(
            calibration,
            constants.fingerprint(framework),
            device=info.device,
            cluster=cluster.name,
            framework=recipe.framework or info.framework,
            framework_version=recipe.framework_version or info.framework_version,
            profile_id=basis.profile_id
            if isinstance(basis, Profiled) and info.source != "estimated"
            else None,
        )
    notes = (
        []
        if recipe.framework
        else [*launchable(target).version_notes(), *launchable(target).model_notes(info.shape)]
    )
    limit_bytes = _memory_limit(cluster, info, target, runtime, notes)
    job = replace(job, memory_limit_bytes=limit_bytes, training=Training(**training_of(recipe)))
    if info.shape and recipe.images is None and any(block.role == "vision_layer" for block in info.blocks):
        notes.append("MFU counts the text model alone: give --images and --image-size to add the tower.")
    flops = (
        step_flops(info.shape, job.seq_len, job.global_batch, recipe.images, recipe.packed_mean_len)
        if info.shape
        else None
    )
    peak = dict(device.peaks).get(info.dtype) if device else None
    problem = Problem(info, replace(curves, links=links.points), job, runtime, flops and float(flops), peak)
    assumed |= tuning
    return Built(
        with_lora(problem, device),
        framework,
        recipe,
        device,
        assumed,
        tuple(warnings),
        tuple(notes),
        estimate,
    )


def framework_for(recipe: Recipe, profile: ProfileInfo | None) -> type[Framework]:
    """What a run ran on, else what the profile was measured under, else the target."""
    if recipe.framework:
        return framework_of(recipe.framework, recipe.framework_version)
    if profile and profile.framework:
        return framework_of(profile.framework, profile.framework_version)
    return framework_of(recipe.target.framework if recipe.target else None)


def _estimate(
    recipe: Recipe, cluster: Cluster, points: Points, framework: type[Framework], constants: Constants
) -> tuple[Recipe, Assumed, Device, Profile]:
    if cluster.device is None:
        raise InputError("The device is not stated: give --device or --profile.")
    assert recipe.model
    recipe, assumed = with_defaults(recipe, framework, cluster.device)
    efficiency = constants.efficiency(cluster.device, framework)
    has_experts = bool(recipe.model and recipe.model.experts)
    device = as_measured(cluster.device, cluster.links, efficiency, has_experts)
    device = cluster.with_network(device, efficiency, assumed)
    per_node = cluster.devices_per_node
    devices = cluster.devices or cluster.nodes * per_node
    device = placed(device, cluster.nvlink_domain, per_node)
    return (
        recipe,
        assumed,
        device,
        estimate_recipe(recipe, framework, device, efficiency, points, per_node, devices),
    )


def _memory_limit(
    cluster: Cluster, info: ProfileInfo, target: Target, runtime: Runtime, notes: list[str]
) -> int:
    sheet_bytes = cluster.device.usable_memory_bytes if cluster.device else None
    memory_bytes = cluster.memory_bytes or info.device_memory_bytes or sheet_bytes
    if cluster.memory_limit_bytes is not None:
        if memory_bytes and cluster.memory_limit_bytes > memory_bytes:
            notes.append(f"Warning: --memory-limit is more than the device's {memory_bytes / GIB:.1f} GiB.")
        return min(cluster.memory_limit_bytes, NO_LIMIT_BYTES)
    if memory_bytes and (limit_bytes := runtime.allocatable_bytes(memory_bytes)) > 0:
        outside = runtime.outside_torch_bytes
        notes.append(
            f"The memory limit is the device's {memory_bytes / GIB:.1f} GiB less a reserve: "
            f"{outside / GIB:.1f} GiB outside torch and "
            f"{(memory_bytes - outside - limit_bytes) / GIB:.1f} GiB of allocator slack."
        )
        return limit_bytes
    if not memory_bytes and (usual_bytes := launchable(target).usual_memory_limit_bytes):
        notes.append(f"The device's memory is unknown: --memory-limit {usual_bytes // MIB}MiB is assumed.")
        return usual_bytes
    notes.append("The device's memory is unknown, so the fit was not checked: give --memory-limit.")
    return NO_LIMIT_BYTES
