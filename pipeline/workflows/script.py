"""Reads a user's launch script, or a config of torchtitan or DeepSpeed, as the input of a command."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.ingest.text import read_head, read_json, read_toml
from pipeline.launch import deepspeed_job, torchtitan_job
from pipeline.launch.config_keys import ConfigKeys
from pipeline.launch.job import ScriptJob, describe_job
from pipeline.launch.script import parse_script
from pipeline.launch.shell.files import load_code
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.target import Target
from pipeline.workflows.catalog import model_names, preset_model
from pipeline.workflows.model_name import name_by_shape


def read_script(
    path: Path,
    variables: Mapping[str, str] | None = None,
    model: Model | None = None,
    vocab: int | None = None,
    target: Target | None = None,
) -> ScriptJob:
    """`variables` are the values that the script takes from outside; '1' is its first argument."""
    if (document := _config_document(path)) is not None:
        if variables:
            raise InputError(f"--set gives values to a shell script, and {path} is a config file. Drop it.")
        return _read_config(path, document, model)
    code, _ = load_code(path)
    job = describe_job(parse_script(code, str(path), variables or {}), _presets, model, vocab, target)
    if (model := job.recipe.model) is None:
        return job
    named = replace(model, name=name_by_shape(model, path.name + code))
    return replace(job, recipe=replace(job.recipe, model=named))


def _config_document(path: Path) -> dict[str, Any] | None:
    """None for what may be a shell script, which can also come through a pipe."""
    head, suffix = read_head(path) if path.is_file() else "", path.suffix.lower()
    if suffix == ".json" or re.match(r'\s*\{\s*"', head):
        return read_json(path)
    is_toml = re.match(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*\[(job|model|training|parallelism)\]", head[:4096])
    return read_toml(path) if suffix == ".toml" or is_toml else None


def _read_config(path: Path, document: Mapping[str, Any], model: Model | None) -> ScriptJob:
    keys = ConfigKeys(path, document)
    if any(isinstance(document.get(table), dict) for table in torchtitan_job.TOP_KEYS):
        return torchtitan_job.torchtitan_job(keys, model, preset_model)
    if any(key in document for key in deepspeed_job.TOP_KEYS):
        return deepspeed_job.deepspeed_job(keys, model)
    raise InputError(
        f"{path} is no config of torchtitan, which has [training] or [parallelism], nor of DeepSpeed, which "
        "has zero_optimization. A model's config.json goes to --model."
    )


def _presets() -> Iterable[Model]:
    return filter(None, map(preset_model, model_names()))
