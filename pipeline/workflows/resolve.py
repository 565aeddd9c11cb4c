"""Looks up the names in a request, and has `planning` build its problem."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pipeline.frameworks.registry import parse_target
from pipeline.planning.cluster import Cluster
from pipeline.planning.constants import shipped_constants
from pipeline.planning.estimate import Points
from pipeline.planning.options import PlanRequest
from pipeline.planning.problem import Profiled, build_problem
from pipeline.planning.profiled import check_shape, recipe_on_profile, with_shape, with_tower
from pipeline.spec.curves import Curves
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.option import option_name
from pipeline.spec.problem import NO_LIMIT_BYTES, Problem
from pipeline.spec.profile import Profile, ProfileInfo
from pipeline.spec.recipe import Recipe, training_of
from pipeline.spec.units import parse_size_bytes
from pipeline.spec.vision import Images
from pipeline.store.profile_id import profile_id_of
from pipeline.store.profiles import StoredProfile, find_profile, load_curves, load_profile
from pipeline.store.store import Store
from pipeline.workflows.calibrator import calibrator_for
from pipeline.workflows.catalog import (
    find_device,
    find_model,
    images_from_options,
    known_device,
    preset_model,
)
from pipeline.workflows.kernels import device_of_kernels, with_stored_kernels
from pipeline.workflows.network import cluster_links

if TYPE_CHECKING:
    from pipeline.launch.job import ScriptJob

T = TypeVar("T")


@dataclass(frozen=True)
class Resolved:
    problem: Problem
    profile_id: str
    notes: tuple[str, ...]
    cluster: str | None = None
    script: "ScriptJob | None" = None
    estimate: tuple[Profile, Curves] | None = None
    """Made on the spot, and not stored yet."""
    device: Device | None = None


class _Found(NamedTuple):
    recipe: Recipe
    device: Device | None
    basis: Profiled | Points
    own_cluster: str | None
    """The cluster that the profile or the device file names."""
    usual_devices_per_node: int | None
    notes: list[str]


def resolve(
    store: Store,
    request: PlanRequest,
    *,
    efficiency: Callable[[Efficiency], Efficiency] | None = None,
    needs_limit: bool = True,
    device: Device | None = None,
) -> Resolved:
    """Nothing is stored. `efficiency` adjusts an estimate's constants, and `device` saves looking it up."""
    model = find_model(request.model) if request.model else None
    if request.vocab_size and not (model or request.script):
        raise InputError("--vocab-size completes a model: give --script or --model too, or drop it.")
    model = model and replace(model, vocab=request.vocab_size or model.vocab)
    script = _read_script(request, model)
    asked = Recipe(
        **training_of(request),
        model=model,
        seq_len=request.seq_len,
        global_batch=request.global_batch,
        imbalance=request.imbalance,
        target=parse_target(request.target) if request.target else None,
    )
    stored = None if request.profile is None else find_profile(store, request.profile)
    if stored and stored.info.blocks:
        found = _stored(store, request, asked, script, stored)
    else:
        found = _estimated(store, request, asked, script, stored, device)
    cluster = _cluster(store, request, script, found)
    if script:
        script = script.on_devices(cluster.nodes * cluster.devices_per_node)
        found = found._replace(recipe=found.recipe.over(Recipe(global_batch=script.recipe.global_batch)))
    _required("global_batch", found.recipe.global_batch, script, "512")
    _required("seq_len", found.recipe.seq_len, script, "8192")
    built = build_problem(
        found.recipe,
        cluster,
        found.basis,
        calibrator=calibrator_for(store, request.calibration),
        extrapolate=bool(request.extrapolate),
        constants=replace(shipped_constants(), adjust=efficiency),
    )
    problem, info = built.problem, built.problem.profile
    if needs_limit and request.memory_limit is None and problem.job.memory_limit_bytes == NO_LIMIT_BYTES:
        raise InputError(
            f"The memory to plan for is unknown in {info.name}. Give --memory-limit, as 57000MiB."
        )
    notes = [*(script.notes if script else ()), *info.notes, *found.notes]
    notes += [f"Calibrated with {request.calibration}."] if request.calibration else []
    if isinstance(found.basis, Profiled):
        profile_id = found.basis.profile_id
    else:
        assert built.estimate
        profile_id = profile_id_of(built.estimate[0])
    said = (*notes, *built.warnings, *built.notes)
    return Resolved(problem, profile_id, said, cluster.name, script, built.estimate, found.device)


def _read_script(request: PlanRequest, model: Model | None) -> "ScriptJob | None":
    if request.script is None:
        if request.variables:
            raise InputError("--set gives values to a script: add --script FILE, or drop it.")
        return None
    from pipeline.workflows.script import read_script

    target = parse_target(request.target) if request.target else None
    return read_script(Path(request.script), request.variables, model, request.vocab_size, target)


def _required(name: str, value: T | None, script: "ScriptJob | None", example: str) -> T:
    if value is None:
        why = f" {script.missing[name]}" if script and name in script.missing else ""
        raise InputError(f"Give {option_name(name)}, as {option_name(name)} {example}.{why}")
    return value


def _cluster(store: Store, request: PlanRequest, script: "ScriptJob | None", found: _Found) -> Cluster:
    """Options win over the script, and the script over the profile or the device."""
    per_node = request.devices_per_node or (script.devices_per_node if script else None)
    per_node, nodes = (
        per_node or found.usual_devices_per_node or 8,
        request.one("nodes") or (script and script.nodes),
    )
    if script and script.devices and not nodes:
        per_node = min(per_node, script.devices)
        nodes, spare = divmod(script.devices, per_node)
        if spare:
            raise InputError(f"{script.path} is for {script.devices} devices: give --devices-per-node.")
    limit, name = request.memory_limit, request.cluster or found.own_cluster
    # A profile's own cluster need not have links beside those in the profile.
    asked = request.cluster not in (None, found.own_cluster if request.profile else None)
    return Cluster(
        device=found.device,
        nodes=_required("nodes", nodes or None, script, "8"),
        devices_per_node=per_node,
        name=name,
        links=cluster_links(store, name, asked),
        memory_bytes=found.device.usable_memory_bytes if found.device and request.device else None,
        memory_limit_bytes=None if limit is None else parse_size_bytes(str(limit), "--memory-limit"),
    )


def _estimated_device(
    store: Store, request: PlanRequest, kernels: StoredProfile | None, notes: list[str]
) -> Device:
    if kernels is None:
        device = find_device(
            _required("device", request.device, None, "h100-sxm-80gb (or a --profile)"), store.home
        )
        return with_stored_kernels(store, device, request.cluster, notes)
    notes += kernels.notices
    known = (
        find_device(request.device, store.home)
        if request.device
        else known_device(kernels.info.device, store.home)
    )
    device = device_of_kernels(load_profile(store, kernels.profile_id), known, notes)
    return replace(device, cluster=kernels.info.cluster or device.cluster)


def _estimated(
    store: Store,
    request: PlanRequest,
    asked: Recipe,
    script: "ScriptJob | None",
    kernels: StoredProfile | None,
    device: Device | None,
) -> _Found:
    if request.model is None and script is None:
        if kernels:
            raise InputError(f"{kernels.info.name} holds a device's kernel rates. Add --model or --script.")
        raise InputError(
            "Say what to plan: --profile NAME, or --model M --device D --seq-len N, or "
            "--script FILE --device D."
        )
    recipe = asked.over(script.recipe) if script else asked
    model = _required("model", recipe.model, script, "llama3-70b")
    notes: list[str] = []
    device = device or _estimated_device(store, request, kernels, notes)
    points = Points(
        # Sequence parallelism does nothing at tp 1, so asking for it does not rule tp 1 out.
        sp=() if request.sp is None else (False, True) if request.sp else (False,),
        also=script.strategy.layout if script and script.strategy else None,
        **{axis: request.sizes(axis) for axis in ("tp", "cp", "ep", "etp", "micro_batch")},
    )
    recipe = replace(recipe, images=images_from_options(model, vars(request)))
    # Graphs only tune, so a script's give way to a recompute that is asked for.
    wants_layers = request.stated_recompute not in (None, "auto", "per-stage", "none", "selective", (0,))
    if wants_layers and asked.cuda_graphs is None and (recipe.cuda_graphs or "").startswith("partial"):
        recipe = replace(recipe, cuda_graphs="none")
        notes.append("The script's CUDA graphs are left out, since they exclude recomputing whole layers.")
    return _Found(recipe, device, points, device.cluster, device.devices_per_node, notes)


def _stored(
    store: Store, request: PlanRequest, asked: Recipe, script: "ScriptJob | None", stored: StoredProfile
) -> _Found:
    curves = load_curves(store, stored.profile_id)
    info, notes, scripted = stored.info, list(stored.notices), script.recipe if script else Recipe()
    if script and script.layers not in (None, info.layers):
        raise InputError(
            f"{script.path} has {script.layers} layers, but the profile {info.name} has {info.layers}."
        )
    if asked.model and info.shape:  # It may add what the profile's own shape lacks.
        check_shape(asked.model.name, asked.model, info)
        info = replace(info, shape=asked.model)
    info = with_shape(info, curves, asked.model or scripted.model, preset_model(info.model), notes)
    recipe = recipe_on_profile(asked, scripted, info, curves, notes)
    own = known_device(info.device, store.home)
    device = find_device(request.device, store.home) if request.device else own
    if info.device and device != own:
        notes.append(
            f"The times are those of {info.device}; --device gives only the memory, peak and missing links."
        )
    if request.train_vision is not None:
        info = with_tower(info, request.train_vision)
    recipe = replace(recipe, images=_profiled_images(request, info, notes))
    per_node = info.devices_per_node or (device.devices_per_node if device else None)
    return _Found(recipe, device, Profiled(stored.profile_id, info, curves), info.cluster, per_node, notes)


def _profiled_images(request: PlanRequest, info: ProfileInfo, notes: list[str]) -> Images | None:
    """A profile's tower was run on its own images, so these count only towards MFU."""
    if not (request.images or request.image_size or request.train_vision):
        return None
    tower = [block for block in info.blocks if block.role == "vision_layer"]
    if not tower:
        raise InputError(
            f"The profile {info.name} has no vision blocks. Profile or estimate one with --images."
        )
    if request.images or request.image_size:
        notes.append(
            f"Time and memory are for the images that {info.name} was made with: --images and --image-size "
            "change only the MFU. Profile or estimate again for another load."
        )
    trained = not all(block.frozen for block in tower)
    return images_from_options(info.shape, vars(request) | {"train_vision": trained}) if info.shape else None
