"""Turns the options of `stagewise profile` into the plan that the worker follows."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.analytic.images import image_notes
from pipeline.analytic.shardings import default_shardings
from pipeline.planning.defaults import choose_precision
from pipeline.profiler.arguments import megatron_options, mindspeed_arguments, without_low_precision
from pipeline.profiler.shapes import block_shapes, left_out_note
from pipeline.profiler.worker.mindspeed_versions import entry_points_of, full_version
from pipeline.profiler.worker.plan import Plan, SweepError
from pipeline.spec.checks import check_size
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.model_dict import model_to_dict
from pipeline.spec.precision import PRECISIONS
from pipeline.spec.profile import Sharding
from pipeline.spec.units import DTYPE_BYTES, parse_size_bytes
from pipeline.spec.vision import Images
from pipeline.workflows.catalog import find_model, images_from_options, preset_device

_MICRO_BATCHES = (1, 2, 4)
_LARGEST_NODE = 16
"""The default tp goes up to the devices of a node, which the worker counts for itself."""
_TINKERS_VERSION = "1.1"
_WITH_KERNELS = (
    "kernels", "dtype", "devices", "repeats", "timeout", "memory_limit", "links", "name", "device", "cluster",
    "tags", "output",
)  # fmt: skip


def _option(field_name: str) -> str:
    spelled = {"variables": "set", "seq_lens": "seq-len", "micro_batches": "micro-batch", "tags": "tag"}
    return spelled.get(field_name, field_name.replace("_", "-"))


@dataclass(frozen=True)
class ProfileRequest:
    """The options of `stagewise profile`, by name. An empty axis means all that is legal."""

    kernels: bool = False
    model: str | None = None
    script: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    vocab_size: int | None = None
    seq_lens: tuple[int, ...] = ()
    framework: str | None = None
    framework_version: str | None = None
    framework_path: Path | None = None
    full_tune: bool = False
    tp: tuple[int, ...] = ()
    sp: tuple[bool, ...] = ()
    cp: tuple[int, ...] = ()
    ep: tuple[int, ...] = ()
    etp: tuple[int, ...] = ()
    micro_batches: tuple[int, ...] = ()
    dtype: str | None = None
    precision: str | None = None
    attention: str | None = None
    images: int | None = None
    image_size: str | None = None
    image_min_pixels: int | None = None
    image_max_pixels: int | None = None
    train_vision: bool | None = None
    devices: int | None = None
    repeats: int = 10
    timeout: int = 600
    memory_limit: str | None = None
    links: bool = True
    trace_only: bool = False
    name: str | None = None
    device: str | None = None
    cluster: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    output: Path | None = None

    def command(self) -> str:
        """As one would type it, without the options that are at their defaults."""
        words, defaults = ["stagewise", "profile"], vars(ProfileRequest())
        for name, value in vars(self).items():
            option = _option(name)
            value = (value[0] if len(value) == 1 else ()) if name == "sp" else value
            if value == defaults[name] or (name == "train_vision" and not value):
                continue
            if isinstance(value, bool):
                words.append(f"--{option}" if value else f"--no-{option}")
            elif isinstance(value, Mapping):
                words += [word for key, text in value.items() for word in (f"--{option}", f"{key}={text}")]
            else:
                words += [
                    f"--{option}",
                    ",".join(map(str, value)) if isinstance(value, tuple) else str(value),
                ]
        return shlex.join(words)


class Subject(NamedTuple):
    """What is to be profiled, from the options and the script together."""

    model: Model
    images: Images | None
    seq_lens: tuple[int, ...]
    framework: str
    dtype: str | None
    attention: str | None
    script_words: tuple[str, ...] | None
    notes: tuple[str, ...]
    precision: str | None = None


def _choice(option: str, text: str | None, known: Sequence[str]) -> str | None:
    if text is not None and text.strip().lower() not in known:
        raise InputError(f"Unknown {option} {text!r}. Use one of {', '.join(known)}.")
    return text and text.strip().lower()


def _check_numbers(request: ProfileRequest) -> None:
    axes = {axis: getattr(request, axis) for axis in ("tp", "cp", "ep", "etp")}
    axes |= {"seq-len": request.seq_lens, "micro-batch": request.micro_batches}
    axes |= {name: [getattr(request, name)] for name in ("devices", "repeats", "timeout")}
    for option, values in axes.items():
        for value in values:
            if value is not None:
                check_size(f"--{option}", value)


def find_subject(request: ProfileRequest) -> Subject:
    _check_numbers(request)
    if (request.model is None) == (request.script is None):
        raise InputError("Say what to profile with one of --model and --script, or give --kernels.")
    framework = request.framework and request.framework.strip().lower()
    if not framework and (request.framework_path or request.full_tune or os.environ.get("ML_VERSION")):
        framework = None if request.trace_only else "mindspeed"
    dtype = _choice("--dtype", request.dtype, list(DTYPE_BYTES))
    attention = _choice("--attention", request.attention, ["flash", "unfused"])
    precision = _choice("--precision", request.precision, PRECISIONS)
    seq_lens, words, notes = tuple(dict.fromkeys(request.seq_lens)), None, tuple[str, ...]()
    if request.script is None:
        model = find_model(request.model or "")
        model = replace(model, vocab=request.vocab_size or model.vocab)
    else:
        from pipeline.workflows.script import read_script

        job = read_script(request.script, request.variables, vocab=request.vocab_size)
        if job.recipe.model is None:
            raise InputError(job.missing["model"])
        if not seq_lens and job.recipe.seq_len is None:
            raise InputError(job.missing["seq_len"])
        model, words, notes = job.recipe.model, job.arguments, tuple(job.notes)
        seq_lens, dtype = seq_lens or (job.recipe.seq_len or 0,), dtype or job.recipe.dtype
        precision = precision or job.recipe.precision
        if not framework and not request.trace_only:
            framework = job.recipe.target.framework if job.recipe.target else "megatron"
        if framework in ("torch", None) or (framework == "megatron" and job.recipe.attention == "unfused"):
            attention = attention or job.recipe.attention
    if not seq_lens:
        raise InputError(
            "Give the sequence length to measure, as --seq-len 4096, or several: --seq-len 4096,8192."
        )
    images = images_from_options(model, vars(request))
    images = images if images and images.count else None
    precision = _low_precision(request, precision, dtype)
    return Subject(model, images, seq_lens, framework or "torch", dtype, attention, words, notes, precision)


def _low_precision(request: ProfileRequest, precision: str | None, dtype: str | None) -> str | None:
    """The recipe by its own name; None for bf16."""
    if precision in (None, "bf16"):
        return None
    if request.trace_only:
        raise InputError(
            f"A trace cannot run in {precision}. Give --precision bf16, or use stagewise estimate."
        )
    if device := preset_device(request.device or ""):
        return choose_precision(device, dtype or "bf16", precision)
    if precision == "fp8":
        raise InputError(
            "--precision fp8 is the device's usual recipe. Name the recipe, or a preset with --device."
        )
    return precision


def kernels_plan(request: ProfileRequest) -> Plan:
    _check_numbers(request)
    usual = vars(ProfileRequest())
    if extra := [
        name for name, value in vars(request).items() if value != usual[name] and name not in _WITH_KERNELS
    ]:
        raise InputError(
            "--kernels times the device, in every precision that it has, and serves for any model. "
            f"Leave out {', '.join(f'--{_option(name)}' for name in extra)}."
        )
    labels = {"name": request.name, "device": request.device, "cluster": request.cluster}
    info = {
        "command": request.command(),
        "tags": dict(request.tags),
        **{k: v for k, v in labels.items() if v},
    }
    dtype = _choice("--dtype", request.dtype, list(DTYPE_BYTES))
    return Plan(
        "torch", {}, {}, [], [], info, {}, dtype, links=request.links, kernels=True, **_limits(request)
    )


def _limits(request: ProfileRequest) -> dict[str, Any]:
    limit = request.memory_limit
    return {
        "repeats": request.repeats,
        "warmup": min(3, request.repeats),
        "timeout_s": request.timeout,
        "memory_limit_bytes": parse_size_bytes(limit, "--memory-limit") if limit else None,
    }


def _shardings(request: ProfileRequest, subject: Subject, devices_per_node: int) -> list[Sharding]:
    """Those that suit every sequence length."""
    axes = {axis: getattr(request, axis) for axis in ("tp", "sp", "cp", "ep", "etp")}
    if request.sp == (True,) and (not request.tp or set(request.tp) != {1}):
        axes["sp"] = ()  # Sequence parallelism wherever it exists; tp 1 has none.
    lists = [
        default_shardings(subject.model, seq_len, devices_per_node, **axes) for seq_len in subject.seq_lens
    ]
    shardings = [sharding for sharding in lists[0] if all(sharding in others for others in lists)]
    return [sharding for sharding in shardings if sharding.sp or sharding.tp == 1 or request.sp != (True,)]


def _mindspeed_options(request: ProfileRequest, subject: Subject, notes: list[str]) -> dict[str, Any]:
    version = request.framework_version or os.environ.get("ML_VERSION")
    if not version:
        notes.append(f"MindSpeed version {_TINKERS_VERSION} was assumed: --framework-version was not given.")
    version = full_version(version or _TINKERS_VERSION)
    full_tune = request.full_tune or os.environ.get("IS_TUNE", "0").strip().lower() not in ("0", "", "false")
    try:
        entry_points_of(version, full_tune)
    except SweepError as error:
        raise InputError(str(error)) from None
    words, path = subject.script_words, request.framework_path
    if full_tune and words is None:
        raise InputError("Full fine-tuning takes its data from a launch script. Give it with --script.")
    arguments = mindspeed_arguments(
        subject.model, words, max(subject.seq_lens), subject.dtype, subject.attention
    )
    return {
        "version": version,
        "full_tune": full_tune,
        "path": path and str(path.absolute()),
        "arguments": arguments if subject.precision else without_low_precision(arguments),
        "reads_data": words is not None,
    }


def make_plan(request: ProfileRequest, subject: Subject, devices_per_node: int = _LARGEST_NODE) -> Plan:
    model, images, framework = subject.model, subject.images, subject.framework
    notes = [*model.warnings, *image_notes(model.vision, images, min(subject.seq_lens))]
    if framework == "mindspeed":
        options = _mindspeed_options(request, subject, notes)
    elif request.framework_path or request.full_tune:
        raise InputError(f"--framework-path and --full-tune are for mindspeed, not {framework}.")
    else:
        options = megatron_options(subject.script_words)
    if framework != "mindspeed" or subject.script_words is None:
        notes += left_out_note(model, images, framework)
    shardings = _shardings(request, subject, devices_per_node)
    dense = list(dict.fromkeys(sharding.dense for sharding in shardings))
    blocks = model.blocks(images)
    labels = {
        "device": request.device,
        "cluster": request.cluster,
        "framework_version": request.framework_version,
        "precision": subject.precision,
    }
    info = {
        "name": request.name or f"{model.name}-{'traced' if request.trace_only else framework}",
        "model": model.name,
        "blocks": [asdict(block) for block in blocks],
        "shape": model_to_dict(model),
        "command": request.command(),
        "tags": dict(request.tags),
        "notes": notes,
        **{key: value for key, value in labels.items() if value},
    }
    return Plan(
        framework=framework,
        shapes=block_shapes(model, images),
        settings={
            block.name: [
                (one.tp, one.sp, one.cp, one.ep, one.etp)
                for one in (shardings if model.has_experts(block) else dense)
            ]
            for block in blocks
        },
        micro_batches=list(
            dict.fromkeys(request.micro_batches or ((1,) if request.trace_only else _MICRO_BATCHES))
        ),
        seq_lens=list(subject.seq_lens),
        info=info,
        options=options,
        dtype=subject.dtype,
        attention=subject.attention,
        links=request.links and not request.trace_only,
        trace=request.trace_only,
        precision=subject.precision,
        **_limits(request),
    )
