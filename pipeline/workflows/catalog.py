"""Finds the model, the device and the images that a user names."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from pipeline.ingest.device_file import build_device, checked_keys, over_base
from pipeline.ingest.hf.config import CONFIG_NAME, read_config
from pipeline.ingest.hf.hub import HUB_ID, fetch_config
from pipeline.ingest.text import read_toml
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.model import Model
from pipeline.spec.model_dict import model_from_dict
from pipeline.spec.vision import Images

# Unlike pathlib's, these answer False for a name that is too long or in a folder that cannot be read.
_exists, _is_file, _is_folder = os.path.exists, os.path.isfile, os.path.isdir


@cache
def _presets(kind: str) -> dict[str, dict[str, Any]]:
    return tomllib.loads((files("pipeline.spec") / "presets" / f"{kind}.toml").read_text("utf-8"))


def _match(text: str, names: Iterable[str]) -> str | None:
    """Letter case, hyphens and underscores do not matter: Llama-3-70B is llama3-70b."""

    def plain(name: str) -> str:
        return re.sub(r"[-_\s]", "", name.lower())

    return next((name for name in names if plain(name) == plain(text)), None)


def _model_values(name: str) -> dict[str, Any]:
    own = dict(_presets("models")[name])
    base = _model_values(own.pop("base")) if "base" in own else {}
    merged = {key: {**base.get(key, {}), **part} for key, part in own.items() if isinstance(part, dict)}
    return {**base, **own, **merged, "name": name}


def model_names() -> list[str]:
    return list(_presets("models"))


def preset_model(text: str) -> Model | None:
    """A preset only: this never looks at a path or the network."""
    # The sizes at the end of a name may be left out: qwen3.5-122b, nemotron-3-nano.
    short = {
        re.sub(end, "", name): name
        for name in model_names()
        for end in (r"-a\d+b$", r"(?<=[a-z]{4})-\d+b-a\d+b$")
    }
    name = _match(text, model_names()) or short.get(_match(text, short) or "")
    return model_from_dict(_model_values(name)) if name else None


def list_models() -> list[Model]:
    return [model_from_dict(_model_values(name)) for name in model_names()]


def find_model(text: str) -> Model:
    """A config.json or its folder, else a preset, else a Hugging Face id."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if text.strip() and (_is_file(path / CONFIG_NAME) or (_is_file(path) and path.suffix.lower() == ".json")):
        return read_config(path)
    if preset := preset_model(text):
        return preset
    if text.strip() and _exists(path):
        return read_config(path)
    hub = HUB_ID.fullmatch(text.strip())
    # A mistyped path must not go to the network.
    if hub and not _is_folder(path.parent) and path.suffix.lower() != ".json":
        return read_config(fetch_config(hub[1], hub[2]), name=hub[1])
    if "/" in text or path.suffix.lower() == ".json":
        raise InputError(f"{text} does not exist. Give a {CONFIG_NAME}, its folder, a preset or OWNER/NAME.")
    raise InputError(
        f"Unknown model {text!r}.{did_you_mean(text, model_names())} `stagewise models` lists the presets; "
        f"a {CONFIG_NAME}, its folder or a Hugging Face id (OWNER/NAME) also works."
    )


def device_names() -> list[str]:
    return list(_presets("devices"))


def preset_of_driver_name(text: str) -> str | None:
    """The maker's name must stand in front: a bare H200 may be the user's own device file."""
    named = re.fullmatch(r"(?i)\s*(?:(?:nvidia|tesla|amd|ascend)[-_\s]*)+(.+)", text)
    presets = _presets("driver_names").items()
    return next((preset for preset, names in presets if _match(named[1], names)), None) if named else None


def preset_device(text: str) -> Device | None:
    """A preset only, by our name or its driver's: this never looks at a path."""
    name = _match(text, device_names()) or preset_of_driver_name(text)
    return build_device(name, _presets("devices")[name]) if name else None


def own_device_files(home: Path | None = None) -> dict[str, Path]:
    """The user's devices and clusters, by name: the TOML files in the home's `devices` folder."""
    from pipeline.store.store import default_home

    folder = (home or default_home()).expanduser() / "devices"
    return {file.stem: file for file in sorted(folder.glob("*.toml"))} if _is_folder(folder) else {}


def read_device(path: Path) -> Device:
    document = read_toml(path)
    try:
        values = checked_keys(document)
        if "base" in values:
            base = _match(values["base"], device_names())
            if base is None:
                hint = did_you_mean(values["base"], device_names())
                raise InputError(f"base is {values['base']!r}, which is no preset.{hint}")
            values = over_base(_presets("devices")[base], values | {"base": base})
        return build_device(path.stem, values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def find_device(text: str, home: Path | None = None) -> Device:
    """A preset, else a TOML file, else one of the home's. A preset's name always means the preset."""
    if preset := preset_device(text):
        return preset
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if path.suffix.lower() == ".toml" or _is_file(path):
        return read_device(path)
    own = own_device_files(home)
    if name := _match(text, own):
        return read_device(own[name])
    near = [name for name in device_names() if text.strip() and name.startswith(f"{text.strip().lower()}-")]
    hint = f" Did you mean {', '.join(near)}?" if near else did_you_mean(text, [*device_names(), *own])
    raise InputError(
        f"Unknown device {text!r}.{hint} `stagewise devices` lists them; a TOML file also works."
    )


def known_device(label: str | None, home: Path) -> Device | None:
    """A profile's device is a label: it may name nothing that we know, and is never followed as a path."""
    try:
        return find_device(label, home) if label and re.fullmatch(r"[\w -]+", label) else None
    except InputError:
        return None


def list_devices(home: Path | None = None) -> tuple[list[Device], list[str]]:
    """The presets and then the home's own, with a warning for each file that cannot be used by its name."""
    devices = [build_device(name, values) for name, values in _presets("devices").items()]
    warnings = []
    for name, path in own_device_files(home).items():
        try:
            if _match(name, device_names()):
                raise InputError(
                    f'{path} has the name of a preset. Rename it, and set base = "{name}" in it.'
                )
            devices.append(replace(read_device(path), name=name))
        except InputError as error:
            warnings.append(f"Left out: {error}")
    return devices, warnings


def parse_image_size(text: str) -> tuple[int, int]:
    """Width and height from '1024x768', or from '1024' for a square."""
    match = re.fullmatch(r"\s*(-?\d{1,18})\s*(?:[x×*,]\s*(-?\d{1,18})\s*)?", text.lower())
    if not match:
        raise InputError(f"--image-size {text!r} is not a size in pixels. Write it as 1024x768.")
    return int(match[1]), int(match[2] or match[1])


def images_from_options(model: Model, options: Mapping[str, Any]) -> Images | None:
    """None for text alone. An option about images without their count means one image a sequence."""
    count, size, trained = options.get("images"), options.get("image_size"), options.get("train_vision")
    min_pixels, max_pixels = options.get("image_min_pixels"), options.get("image_max_pixels")
    if count is None and (size, min_pixels, max_pixels) == (None, None, None) and not trained:
        return None
    width, height = (Images.width, Images.height) if size is None else parse_image_size(size)
    images = Images(1 if count is None else count, width, height, min_pixels, max_pixels, bool(trained))
    if model.vision is None and images.count:
        raise InputError(f"{model.name} has no vision tower, so it takes no images. Drop the image options.")
    return images if model.vision else None
