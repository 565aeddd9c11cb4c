"""A model as plain JSON values, as presets, profiles and the store hold it."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.mixers import Compression, DeltaNet, Indexer, Mamba
from pipeline.spec.model import Experts, LatentAttention, Model, Window, pattern_fields
from pipeline.spec.vision import Vision

_PARTS: dict[str, type] = {
    "experts": Experts,
    "mla": LatentAttention,
    "window": Window,
    "vision": Vision,
    "delta_net": DeltaNet,
    "mamba": Mamba,
    "indexer": Indexer,
    "compression": Compression,
}


def model_to_dict(model: Model) -> dict[str, Any]:
    """Plain JSON values. Defaults are left out, so that a field added later changes no stored hash."""
    return _to_dict(model)


def model_from_dict(values: Mapping[str, Any]) -> Model:
    """A hybrid's layers may also be stated as one `layer_pattern`."""
    pattern = values.get("layer_pattern") if isinstance(values, Mapping) else None
    if isinstance(pattern, str):
        rest = model_from_dict({key: values[key] for key in values if key != "layer_pattern"} | {"layers": 1})
        return replace(rest, **pattern_fields(pattern, rest.experts))
    model: Model = _from_dict(Model, values, "the model's shape")
    return model


def _to_dict(part: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for one in fields(part):
        value = getattr(part, one.name)
        if is_dataclass(value):
            values[one.name] = _to_dict(value)
        elif one.compare and value != one.default:
            values[one.name] = list(value) if isinstance(value, tuple) else value
    return values


def _from_dict(kind: type, values: object, place: str) -> Any:
    if not isinstance(values, Mapping):
        raise InputError(f"Expected keys and values for {place}, but found {values!r}.")
    known = {one.name: one for one in fields(kind) if one.compare}
    for key in values:
        if key not in known:
            raise InputError(f"Unknown key {key!r} in {place}.{did_you_mean(str(key), known)}")
    missing = [name for name, one in known.items() if one.default is MISSING and name not in values]
    if missing:
        raise InputError(f"Missing from {place}: {', '.join(missing)}.")
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
    for key, part in _PARTS.items():
        if kind is Model and arguments.get(key) is not None:
            arguments[key] = _from_dict(part, arguments[key], key)
    return kind(**arguments)
