"""Finds how the model that a user names is quantised."""

import os
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.ingest.hf.config import CONFIG_NAME
from pipeline.ingest.hf.hub import HUB_ID, fetch_beside, fetch_config
from pipeline.ingest.hf.quantization import MODELOPT_NAME, quantization_from_config, read_quantization
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.quantization import Quantization, weight_dtype_named
from pipeline.workflows.catalog import preset_model


class Found(NamedTuple):
    quantization: Quantization | None = None
    path: str | None = None
    """The folder or Hugging Face id that an engine could load."""
    notes: tuple[str, ...] = ()


@cache
def _published() -> dict[str, dict[str, Any]]:
    return tomllib.loads((files("pipeline.spec") / "presets" / "checkpoints.toml").read_text("utf-8"))


def preset_checkpoint(model: Model, weight_dtype: str | None) -> Quantization | None:
    """A preset's published checkpoint. One that has a 16-bit sibling counts only if it is asked for."""
    if (values := _published().get(model.name)) is None:
        return None
    found = quantization_from_config(values, model, "its makers' published checkpoint")
    is_wanted = not values.get("optional") or (
        weight_dtype and weight_dtype_named(weight_dtype) == found.dtype
    )
    return found if is_wanted else None


def find_checkpoint(text: str, model: Model, weight_dtype: str | None, is_overridden: bool) -> Found:
    """`model` is what `find_model` made of `text`. With `is_overridden`, an unknown format only warns."""
    if preset_model(text) == model and not os.path.isfile(Path(text) / CONFIG_NAME):  # noqa: PTH113
        return Found(preset_checkpoint(model, weight_dtype))
    path, notes = Path(os.path.expanduser(text)), list[str]()  # noqa: PTH111 (as in find_model)
    if not os.path.exists(path) and (hub := HUB_ID.fullmatch(text.strip())):  # noqa: PTH110
        path, loadable = fetch_config(hub[1], hub[2]), None if hub[2] else hub[1]
        if not fetch_beside(hub[1], hub[2], MODELOPT_NAME):
            notes.append(f"Warning: the Hub could not be asked whether {hub[1]} has a {MODELOPT_NAME}.")
    else:
        folder = path if path.is_dir() else path.parent
        loadable = str(folder.absolute()) if path.is_dir() or path.name == CONFIG_NAME else None
    try:
        return Found(read_quantization(path, model), loadable, tuple(notes))
    except InputError as error:
        if not is_overridden:
            raise
        return Found(None, None, (f"Warning: the checkpoint's own quantisation is not used. {error}",))
