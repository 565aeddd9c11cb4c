"""A request from options by name, over those of a job file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.planning.options import PlanRequest
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.option import options_of


def request_from(options: Mapping[str, Any], job_file: Path | None = None) -> PlanRequest:
    """A job file holds options under the same names. Those in `options` win."""
    _check_names(options, "the options")
    given = {name: value for name, value in options.items() if value is not None and value != {}}
    return replace(_read_job_file(job_file) if job_file else PlanRequest(), **_read_texts(given))


def _read_texts(values: Mapping[str, Any]) -> dict[str, Any]:
    readers = {name: option.read for name, (_, option) in options_of(PlanRequest).items() if option.read}
    if isinstance(listed := values.get("lora_targets"), list | tuple):
        values = {**values, "lora_targets": ",".join(map(str, listed))}
    return {
        name: readers[name](value) if name in readers and isinstance(value, str) else value
        for name, value in values.items()
    }


def _check_names(options: Mapping[str, Any], place: str) -> None:
    known = options_of(PlanRequest)
    for name in options:
        if name not in known:
            raise InputError(f"Unknown key {name!r} in {place}.{did_you_mean(name, known)}")


def _read_job_file(path: Path) -> PlanRequest:
    from pydantic import TypeAdapter, ValidationError

    from pipeline.ingest.text import read_toml

    aliases = {"tag": "tags", "set": "variables"}
    values = {key.strip().lower().replace("-", "_"): value for key, value in read_toml(path).items()}
    values = {aliases.get(key, key): value for key, value in values.items()}
    _check_names(values, str(path))
    for name in ("script", "model", "device"):
        # A file named in a job file lies beside it, wherever the command is run.
        if isinstance(values.get(name), str) and (path.parent / values[name]).exists():
            values[name] = str(path.parent / values[name])
    for name in ("tags", "variables"):
        if isinstance(values.get(name), dict):
            values[name] = {key: str(value) for key, value in values[name].items()}
    try:
        return TypeAdapter(PlanRequest).validate_python(_read_texts(values))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise InputError(f"{path}: {cause}") from None
        key = fault["loc"][0]
        hint = ' Give a size with its unit, as "57000MiB".' if key == "memory_limit" else ""
        raise InputError(f"{path}: {key} is {values[str(key)]!r}. {cause}.{hint}") from None
