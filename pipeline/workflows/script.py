"""Reads a user's launch script as the input of a search, a simulation or a profile."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from pipeline.launch.job import ScriptJob, describe_job
from pipeline.launch.script import parse_script
from pipeline.launch.shell.files import load_code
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
    code, _ = load_code(path)
    job = describe_job(parse_script(code, str(path), variables or {}), _presets, model, vocab, target)
    if (model := job.recipe.model) is None:
        return job
    named = replace(model, name=name_by_shape(model, path.name + code))
    return replace(job, recipe=replace(job.recipe, model=named))


def _presets() -> Iterable[Model]:
    return filter(None, map(preset_model, model_names()))
