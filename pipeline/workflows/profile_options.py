"""What a request adds to a stored profile, and what it may not change in one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.report.command_line import option_name
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.target import MINDSPEED_CORES, Target
from pipeline.spec.vision import Images
from pipeline.workflows.catalog import find_device, find_model, images_from_options, preset_model
from pipeline.workflows.request import PlanRequest

if TYPE_CHECKING:
    from pipeline.launch.job import ScriptJob

_TINKER_VERSION = "1.1"
_MINDSPEED, _MEGATRON = re.compile(r"mindspeed|modellink"), re.compile(r"megatron([-_ ](core|lm))?|mcore")
_ESTIMATE_ONLY = ("dtype", "attention", "fused_cross_entropy")


def profiled_images(request: PlanRequest, info: ProfileInfo, notes: list[str]) -> Images | None:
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


def with_tower(info: ProfileInfo, trained: bool) -> ProfileInfo:
    if trained and any(block.frozen and block.role == "vision_layer" for block in info.blocks):
        raise InputError(
            f"The tower in {info.name} was frozen, so it has no backward pass. Profile it trained."
        )
    blocks = (replace(b, frozen=not trained) if b.role == "vision_layer" else b for b in info.blocks)
    return replace(info, blocks=tuple(blocks))


def with_shape(
    info: ProfileInfo, request: PlanRequest, script: "ScriptJob | None", notes: list[str]
) -> ProfileInfo:
    if script and script.layers not in (None, info.layers):
        raise InputError(
            f"{script.path} has {script.layers} layers, but the profile {info.name} has {info.layers}."
        )
    shape = find_model(request.model) if request.model else info.shape or (script.model if script else None)
    if shape and shape.layers != info.layers:
        raise InputError(
            f"{shape.name} has {shape.layers} layers, but the profile {info.name} has {info.layers}."
        )
    if shape is None and (preset := preset_model(info.model)) and preset.layers == info.layers:
        notes.append(f"MFU and the launch rules take the shape of the preset {preset.name}.")
        shape = preset
    return replace(info, shape=shape)


def check_kernels(
    info: ProfileInfo, request: PlanRequest, script: "ScriptJob | None", notes: list[str]
) -> None:
    for name in _ESTIMATE_ONLY:
        asked, had = getattr(request, name), getattr(info, name, None)
        if asked is not None and str(asked).lower() != str(had).lower():
            raise InputError(
                f"{option_name(name)} is for estimates: the profile {info.name} was made with its own."
            )
    if script and script.dtype != info.dtype:
        notes.append(f"The script trains in {script.dtype}, but is priced in the profile's {info.dtype}.")


def known_device(info: ProfileInfo, home: Path) -> Device | None:
    """A profile's device is a label: it may name nothing that we know, and is never followed as a path."""
    try:
        return (
            find_device(info.device, home) if info.device and re.fullmatch(r"[\w -]+", info.device) else None
        )
    except InputError:
        return None


def is_target(framework: str) -> bool:
    return bool(_MINDSPEED.search(framework.lower()) or _MEGATRON.fullmatch(framework.lower()))


def target_of(info: ProfileInfo, notes: list[str]) -> Target | None:
    framework, version = (info.framework or "").lower(), info.framework_version or ""
    if _MINDSPEED.search(framework):
        if version not in MINDSPEED_CORES:
            notes.append(
                f"The profile's MindSpeed version is unknown: {_TINKER_VERSION} is assumed; see --target."
            )
        return Target("mindspeed", version if version in MINDSPEED_CORES else _TINKER_VERSION)
    core = re.fullmatch(r"(?:core[_ -]?)?[rv]?(0\.\d{1,3}(\D.*)?)", version.lower())
    return Target("megatron", core[1]) if core and _MEGATRON.fullmatch(framework) else None
