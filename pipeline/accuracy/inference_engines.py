"""The fitted engine presets, and which constants an engine's name selects."""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import NamedTuple, TypeVar

from pipeline.spec.inference import Deployment, EngineConstants
from pipeline.spec.inference_run import EngineFit, InferenceCalibration, fits_from_json
from pipeline.spec.serving import ServingConstants

Constants = TypeVar("Constants", EngineConstants, ServingConstants)
GENERIC = "generic"
PRESETS_FILE = "inference_engines.json"
SERVING_PRESETS_FILE = "serving_engines.json"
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
def engine_presets(is_continuous: bool = False) -> Mapping[str, EngineFit]:
    """Written by accuracy.py and serving.py in experiments/inference."""
    text = (
        files(__package__)
        .joinpath(SERVING_PRESETS_FILE if is_continuous else PRESETS_FILE)
        .read_text(encoding="utf-8")
    )
    return {fit.engine: fit for fit in fits_from_json(json.loads(text))}


def preset_constants(kind: type[Constants]) -> dict[str, Constants]:
    fits = engine_presets(kind is ServingConstants).values()
    return {fit.engine: fit.constants for fit in fits if isinstance(fit.constants, kind)}


def choose_engine(
    name: str | None, calibration: InferenceCalibration | None = None, is_continuous: bool = False
) -> EngineChoice:
    """A calibration wins over the presets, but only for the engines that it knows and for the generic one."""
    own = {
        fit.engine: fit
        for fit in (calibration.fits if calibration else ())
        if fit.is_continuous == is_continuous
    }
    known, wanted = {**engine_presets(is_continuous), **own}, engine_key(name)
    key = next(key for key in engine_lineage(wanted) if key in known)
    asked = calibration.name if calibration else None
    if key in own:
        return EngineChoice(own[key], asked, key == wanted)
    return EngineChoice(known[key], None, key == wanted, asked)


def deployment_kinds(deployment: Deployment) -> list[str]:
    """What sets a deployment apart. An error is quoted for it only from runs that shared all of this."""
    model, device = deployment.model, deployment.device
    is_narrow = deployment.quantization is not None or deployment.bytes_per_param < 2
    kinds = {
        "dense models": not model.experts,
        "mixtures of experts": bool(model.experts),
        "latent attention": bool(model.mla),
        "sparse attention": bool(model.indexer),
        "linear attention or state spaces": any(not layer.attends for layer in model.stack),
        "quantised weights": is_narrow,
        "pipeline stages": deployment.pp > 1,
        "attention dp": deployment.attention_dp > 1,
        "replicas of several nodes": deployment.replica_devices > max(8, device.devices_per_node),
        "sharded weights": deployment.shards_weights,
    }
    return [kind for kind, applies in kinds.items() if applies]


def unlike_runs(fit: EngineFit, deployment: Deployment) -> list[str]:
    """What none of the fit's runs had. A calibration of the first release does not know its runs' kinds."""
    kinds = [kind for kind in deployment_kinds(deployment) if fit.kinds and kind not in fit.kinds]
    return kinds + [deployment.device.name] * (deployment.device.name not in fit.devices)


def engine_notes(name: str | None, choice: EngineChoice, device: str) -> list[str]:
    """Where the constants rest on runs that were not like this one."""
    fit, notes = choice.fit, []
    if not choice.is_exact:
        notes.append(
            f"Warning: no constants were fitted for the engine {name!r}, so those of {fit.engine} stand in. "
            f"The presets are {', '.join(engine_presets(fit.is_continuous))}."
        )
    if choice.unused_calibration:
        batching = "continuous-batching" if fit.is_continuous else "static-batch"
        notes.append(
            f"Warning: the calibration {choice.unused_calibration!r} has no {batching} runs "
            f"of {fit.engine}, so the "
            "preset is used. Without an engine, its generic constants would be."
        )
    if device not in fit.devices:
        notes.append(
            f"The {fit.engine} constants were fitted on {', '.join(fit.devices)}. On {device} they are "
            "unchecked; `stagewise calibrate` fits them to your own runs."
        )
    return notes
