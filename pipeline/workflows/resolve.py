"""From a request to the cost model's inputs: names are looked up, defaults filled in, and each is said."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pipeline.accuracy.defaults import calibrated, calibration_warnings, default_efficiency, default_runtime
from pipeline.analytic.flops import step_flops
from pipeline.curves.blocks import text_lengths
from pipeline.report.command_line import option_name
from pipeline.spec.curves import Curves
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.problem import NO_LIMIT_BYTES, Job, Problem
from pipeline.spec.profile import Profile, ProfileInfo
from pipeline.spec.runtime import Runtime
from pipeline.spec.target import Target, parse_target
from pipeline.spec.units import GIB, MIB, parse_size_bytes
from pipeline.spec.vision import Images
from pipeline.store.profile_id import profile_id_of
from pipeline.store.profiles import find_profile, load_curves
from pipeline.store.store import Store
from pipeline.workflows import network
from pipeline.workflows.catalog import find_device, find_model, images_from_options
from pipeline.workflows.profile_options import (
    check_kernels,
    is_target,
    known_device,
    profiled_images,
    target_of,
    with_shape,
    with_tower,
)
from pipeline.workflows.request import PlanRequest

if TYPE_CHECKING:
    from pipeline.launch.job import ScriptJob

T = TypeVar("T")

_TINKER_LIMIT_BYTES = 57000 * MIB


@dataclass(frozen=True)
class Resolved:
    problem: Problem
    profile_id: str
    notes: tuple[str, ...]
    cluster: str | None = None
    script: "ScriptJob | None" = None
    estimate: tuple[Profile, Curves] | None = None
    """Made on the spot, and not stored yet."""


class _Source(NamedTuple):
    profile_id: str
    info: ProfileInfo
    curves: Curves
    device: Device | None
    job: Job
    cluster: str | None
    images: Images | None
    notes: list[str]
    estimate: tuple[Profile, Curves] | None = None


def resolve(
    store: Store,
    request: PlanRequest,
    *,
    efficiency: Callable[[Efficiency], Efficiency] | None = None,
    needs_limit: bool = True,
) -> Resolved:
    """`efficiency` adjusts the constants of an estimate. Nothing is stored."""
    script = _read_script(request)
    if request.profile is None:
        source = _estimated(store, request, script, efficiency)
    else:
        source = _stored(store, request, script)
    info, device, job, notes = source.info, source.device, source.job, source.notes
    framework = info.framework or job.target.framework
    runtime = _with_calibration(store, request, source, default_runtime(device, framework, info.source))
    job = replace(job, memory_limit_bytes=_memory_limit(request, source, runtime, needs_limit))
    has_tower = any(block.role == "vision_layer" for block in info.blocks)
    if has_tower and info.shape and source.images is None:
        notes.append("MFU counts the text model alone: give --images and --image-size to add the tower.")
    flops = step_flops(info.shape, job.seq_len, job.global_batch, source.images) if info.shape else None
    peak = dict(device.peaks).get(info.dtype) if device else None
    problem = Problem(info, source.curves, job, runtime, flops and float(flops), peak)
    said = (*(script.notes if script else ()), *info.notes, *notes)
    return Resolved(problem, source.profile_id, said, source.cluster, script, source.estimate)


def _read_script(request: PlanRequest) -> "ScriptJob | None":
    if request.script is None:
        if request.variables:
            raise InputError("--set gives values to a script: add --script FILE, or drop it.")
        return None
    from pipeline.workflows.script import read_script

    return read_script(Path(request.script), request.variables, needs_model=request.model is None)


def _required(name: str, value: T | None, script: "ScriptJob | None", example: str) -> T:
    if value is None:
        why = f" {script.missing[name]}" if script and name in script.missing else ""
        raise InputError(f"Give {option_name(name)}, as {option_name(name)} {example}.{why}")
    return value


def _job(
    request: PlanRequest,
    script: "ScriptJob | None",
    per_node: int | None,
    seq_len: int | None,
    target: Target,
) -> Job:
    """Options win over the script, and the script over the profile or the device."""
    job = Job(
        nodes=_required("nodes", request.size("nodes") or (script.nodes if script else None), script, "8"),
        devices_per_node=request.devices_per_node
        or (script.devices_per_node if script else None)
        or per_node
        or 8,
        global_batch=_required(
            "global_batch", request.global_batch or (script.global_batch if script else None), script, "512"
        ),
        seq_len=_required(
            "seq_len", request.seq_len or (script.seq_len if script else None) or seq_len, script, "8192"
        ),
        memory_limit_bytes=NO_LIMIT_BYTES,
        target=parse_target(request.target) if request.target else target,
        imbalance=request.imbalance or 1.0,
        extrapolate=bool(request.extrapolate),
    )
    check_limit("The cluster", job.devices, MAX_DEVICES, "devices")
    return job


def _estimated(
    store: Store,
    request: PlanRequest,
    script: "ScriptJob | None",
    adjust: Callable[[Efficiency], Efficiency] | None,
) -> _Source:
    from pipeline.curves.derive import derive_curves
    from pipeline.workflows.spot_estimate import estimate_for

    if request.model is None and script is None:
        raise InputError(
            "Say what to plan: --profile NAME, or --model M --device D --seq-len N, or "
            "--script FILE --device D."
        )
    model = find_model(request.model) if request.model else script.model if script else None
    model = _required("model", model, script, "llama3-70b")
    device = find_device(
        _required("device", request.device, None, "h100-sxm-80gb (or a --profile)"), store.home
    )
    job = _job(
        request, script, device.devices_per_node, None, (script.target if script else None) or Target()
    )
    efficiency = default_efficiency(device, job.target.framework)
    efficiency = adjust(efficiency) if adjust else efficiency
    cluster = request.cluster or device.cluster
    measured = network.cluster_links(store, cluster, asked=request.cluster is not None)
    device = network.as_measured(device, measured, efficiency, model.experts is not None)
    images = images_from_options(model, vars(request))
    profile = estimate_for(request, script, model, device, job, images, efficiency)
    curves = derive_curves(profile)
    links = network.with_cluster(curves.links, measured, elsewhere=True)
    priced, notes = replace(curves, links=links.points), list(links.notes)
    return _Source(
        profile_id_of(profile), profile.info, priced, device, job, cluster, images, notes, (profile, curves)
    )


def _stored(store: Store, request: PlanRequest, script: "ScriptJob | None") -> _Source:
    assert request.profile is not None
    with store.read():
        found = find_profile(store, request.profile)
        curves, cluster = load_curves(store, found.profile_id), request.cluster or found.info.cluster
        measured = network.cluster_links(
            store, cluster, asked=request.cluster not in (None, found.info.cluster)
        )
    notes = list(found.notices)
    info = with_shape(found.info, request, script, notes)
    check_kernels(info, request, script, notes)
    device = find_device(request.device, store.home) if request.device else known_device(info, store.home)
    if request.device and info.device and device and device != known_device(info, store.home):
        notes.append(
            f"The times are those of {info.device}; --device gives only the memory, peak and missing links."
        )
    lengths = text_lengths(info.blocks, curves.blocks)
    if len(lengths) > 1 and not request.seq_len and not (script and script.seq_len):
        raise InputError(
            f"The profile has the lengths {', '.join(map(str, lengths))}: choose with --seq-len."
        )
    per_node = info.devices_per_node or (device.devices_per_node if device else None)
    target = (
        target_of(info, [] if request.target else notes) or (script.target if script else None) or Target()
    )
    if info.framework and not request.target and not is_target(info.framework):
        notes.append(
            f"The profile's framework, {info.framework}, is no launch target, so the rules and flags are "
            f"those of {target}. Pin the axes that yours lacks, as with --zero 0,1."
        )
    job = _job(request, script, per_node, min(lengths, default=None), target)
    links = network.with_cluster(curves.links, measured, elsewhere=cluster != info.cluster)
    links = network.with_spec_sheet(links, device, default_efficiency(device) if device else None, job)
    if request.train_vision is not None:
        info = with_tower(info, request.train_vision)
    images = profiled_images(request, info, notes)
    curves = replace(curves, links=links.points)
    return _Source(found.profile_id, info, curves, device, job, cluster, images, [*notes, *links.notes])


def _with_calibration(store: Store, request: PlanRequest, source: _Source, runtime: Runtime) -> Runtime:
    if request.calibration is None:
        return runtime
    from pipeline.store.calibrations import load_calibration

    calibration, info = load_calibration(store, request.calibration), source.info
    source.notes.append(f"Calibrated with {calibration.name}.")
    source.notes.extend(
        calibration_warnings(
            calibration,
            device=info.device,
            cluster=source.cluster,
            framework=info.framework,
            framework_version=info.framework_version,
            profile_id=None if info.source == "estimated" else source.profile_id,
        )
    )
    return calibrated(runtime, calibration)


def _memory_limit(request: PlanRequest, source: _Source, runtime: Runtime, needed: bool) -> int:
    info, device, notes = source.info, source.device, source.notes
    sheet_bytes = device.memory_bytes if device else None
    memory_bytes = (sheet_bytes if request.device else None) or info.device_memory_bytes or sheet_bytes
    if request.memory_limit is not None:
        limit_bytes = min(parse_size_bytes(str(request.memory_limit), "--memory-limit"), NO_LIMIT_BYTES)
        if memory_bytes and limit_bytes > memory_bytes:
            notes.append(f"Warning: --memory-limit is more than the device's {memory_bytes / GIB:.1f} GiB.")
        return limit_bytes
    if memory_bytes and (limit_bytes := runtime.allocatable_bytes(memory_bytes)) > 0:
        outside = runtime.outside_torch_bytes
        notes.append(
            f"The memory limit is the device's {memory_bytes / GIB:.1f} GiB less a reserve: "
            f"{outside / GIB:.1f} GiB "
            f"outside torch and {(memory_bytes - outside - limit_bytes) / GIB:.1f} GiB of allocator slack."
        )
        return limit_bytes
    if source.job.target.framework == "mindspeed" and not memory_bytes:
        notes.append("The device's memory is unknown: Tinker's default, --memory-limit 57000MiB, is assumed.")
        return _TINKER_LIMIT_BYTES
    if needed:
        raise InputError(
            f"The memory to plan for is unknown in {info.name}. Give --memory-limit, as 57000MiB."
        )
    notes.append("The device's memory is unknown, so the fit was not checked: give --memory-limit.")
    return NO_LIMIT_BYTES
