"""The fitted engine presets, and which constants an engine's name selects."""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from pipeline.spec.inference_run import EngineFit, InferenceCalibration, fits_from_json

GENERIC = "generic"
PRESETS_FILE = "inference_engines.json"
_FAMILIES = {"ft": "fastertransformer", "tensorrtllm": "tensorrt-llm", "trtllm": "tensorrt-llm"}
_VERSIONED = re.compile(r"(.*?)(?:(?:[\s@_=-]+v?|(?<=[a-z])v?(?=\d+\.))(\d.*))?", re.DOTALL)


class EngineChoice(NamedTuple):
    fit: EngineFit
    calibration: str | None
    """The calibration that it came from; None for a preset."""
    is_exact: bool
    """False where the constants are of the engine's family, or of all engines."""
    unused_calibration: str | None = None
    """One that was asked for, but has no runs of this engine."""


def engine_key(name: str | None) -> str:
    """One spelling for an engine: 'TensorRT-LLM v0.5.0' gives tensorrt-llm@0.5."""
    match = _VERSIONED.fullmatch((name or "").strip().casefold())
    assert match, "the pattern takes any text"
    words = re.findall(r"[^\W_]+", match[1])
    family = _FAMILIES.get("".join(words), "".join(words))
    if family in ("", "unknown", GENERIC):
        return GENERIC
    return f"{family}@{match[2].removesuffix('.0')}" if match[2] else family


def engine_lineage(key: str) -> tuple[str, ...]:
    """The engine, then its family, then all engines."""
    return tuple(dict.fromkeys((key, key.partition("@")[0], GENERIC)))


@cache
def engine_presets() -> Mapping[str, EngineFit]:
    """Written by experiments/inference/accuracy.py."""
    text = files(__package__).joinpath(PRESETS_FILE).read_text(encoding="utf-8")
    return {fit.engine: fit for fit in fits_from_json(json.loads(text))}


def choose_engine(name: str | None, calibration: InferenceCalibration | None = None) -> EngineChoice:
    """A calibration wins over the presets, but only for the engines that it knows and for the generic one."""
    own = {fit.engine: fit for fit in calibration.fits} if calibration else {}
    known, wanted = {**engine_presets(), **own}, engine_key(name)
    key = next(key for key in engine_lineage(wanted) if key in known)
    asked = calibration.name if calibration else None
    if key in own:
        return EngineChoice(own[key], asked, key == wanted)
    return EngineChoice(known[key], None, key == wanted, asked)


def engine_notes(name: str | None, choice: EngineChoice, device: str) -> list[str]:
    """Where the constants rest on runs that were not like this one."""
    fit, notes = choice.fit, []
    if not choice.is_exact:
        notes.append(
            f"Warning: no constants were fitted for the engine {name!r}, so those of {fit.engine} stand in. "
            f"The presets are {', '.join(engine_presets())}."
        )
    if choice.unused_calibration:
        notes.append(
            f"Warning: the calibration {choice.unused_calibration!r} has no runs of {fit.engine}, so the "
            "preset is used. Without an engine, its generic constants would be."
        )
    if device not in fit.devices:
        notes.append(
            f"The {fit.engine} constants were fitted on {', '.join(fit.devices)}. On {device} they are "
            "unchecked; `stagewise calibrate` fits them to your own runs."
        )
    return notes
