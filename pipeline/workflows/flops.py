"""The FLOPs of a training step, and how much of a device's peak a measured step time comes to."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.analytic.flops import VISION_PARTS, FlopsReport, count_flops
from pipeline.analytic.images import image_notes, patch_grid
from pipeline.analytic.parameters import count_parameters
from pipeline.spec.checks import check_size, parse_sizes
from pipeline.spec.device import PEAK_KEYS, Device
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.model import Model
from pipeline.spec.vision import Images
from pipeline.workflows.catalog import find_device, find_model, images_from_options

_LEAST_STEP_TIME_S = 1e-9


@dataclass(frozen=True)
class FlopsRequest:
    seq_lens: Sequence[int]
    """One length for all sequences, or each sequence's own. Image tokens are part of it."""
    global_batch: int | None = None
    """Sequences a step: by default one of each length, else a multiple of that."""
    images: Images | None = None
    step_time_s: float | None = None
    devices: int | None = None
    dtype: str | None = None
    """Whose peak MFU is a share of. By default the device's usual training type."""
    recompute: str = "none"
    """none, selective or full. It adds to HFU only."""
    mtp: bool = True


def flops_from_options(options: Mapping[str, Any]) -> FlopsReport:
    """From the options of `stagewise flops`, by name."""
    model, get = find_model(options["model"]), options.get
    request = FlopsRequest(
        seq_lens=parse_sizes(options["seq_len"], "--seq-len"),
        global_batch=get("global_batch"),
        images=images_from_options(model, options),
        step_time_s=get("step_time"),
        devices=get("devices"),
        dtype=get("dtype"),
        recompute=get("recompute", FlopsRequest.recompute),
        mtp=get("mtp", FlopsRequest.mtp),
    )
    device = None if get("device") is None else find_device(options["device"], get("home"))
    return count_training_flops(model, request, device)


def count_training_flops(model: Model, request: FlopsRequest, device: Device | None = None) -> FlopsReport:
    sequences, images = _sequences(request), request.images if model.vision else None
    counted = model if request.mtp else replace(model, mtp_layers=0)
    flops = count_flops(counted, sequences, images)
    reruns = {"none": 0, "selective": flops.selective_recompute, "full": flops.full_recompute}
    if request.recompute.lower() not in reruns:
        raise InputError(f"Unknown --recompute {request.recompute!r}. Use none, selective or full.")
    report = FlopsReport(
        model=model.name,
        sequences=sum(sequences.values()),
        tokens=sum(length * count for length, count in sequences.items()),
        flops=flops,
        recompute_flops=reruns[request.recompute.lower()],
        images=images,
        device_seconds=_device_seconds(request),
    )
    if model.vision and images:
        one_image = count_flops(model, {1: 1}, replace(images, count=1)).of(*VISION_PARTS)
        report = replace(report, grid=patch_grid(model.vision, images), image_encoder_flops=one_image)
    if device:
        dtype = (request.dtype or device.default_dtype).strip().lower()
        report = replace(
            report, device=device.name, dtype=dtype, peak_flops_per_s=device.peak_flops_per_s(dtype)
        )
    elif request.dtype:
        raise InputError("--dtype chooses a device's peak, so it needs --device.")
    notes = [*image_notes(model.vision, images, min(sequences)), *_notes(counted, request, device, report)]
    return replace(report, notes=(*model.warnings, *notes))


def _sequences(request: FlopsRequest) -> dict[int, int]:
    lengths = request.seq_lens
    if not lengths:
        raise InputError("Give --seq-len: one length, or each sequence's own, as 4096,2500,700.")
    for length in lengths:
        check_size("--seq-len", length)
    batch = len(lengths) if request.global_batch is None else request.global_batch
    check_size("--global-batch", batch)
    if batch % len(lengths):
        raise InputError(
            f"--global-batch {batch} is no multiple of the {len(lengths)} lengths in --seq-len. "
            "Leave it out to count each length once."
        )
    return {length: count * (batch // len(lengths)) for length, count in Counter(lengths).items()}


def _device_seconds(request: FlopsRequest) -> float | None:
    seconds, devices = request.step_time_s, request.devices
    if seconds is not None and not (_LEAST_STEP_TIME_S <= seconds < math.inf):
        raise InputError(f"--step-time must be a positive number of seconds, not {seconds:g}.")
    if devices is not None:
        check_size("--devices", devices)
        check_limit("The job", devices, MAX_DEVICES, "devices")
    if seconds is None and devices is None:
        return None
    if seconds is None or devices is None:
        raise InputError("FLOP/s per device needs both --step-time (--latency) and --devices (--n_npu).")
    return devices * seconds


def _notes(model: Model, request: FlopsRequest, device: Device | None, report: FlopsReport) -> list[str]:
    notes = []
    if model.mtp_layers:
        notes.append(f"The total includes {model.mtp_layers} MTP layer(s); --no-mtp leaves them out.")
    if model.position == "learned" and max(request.seq_lens) > model.max_positions > 0:
        notes.append(f"Warning: {model.name} has only {model.max_positions:,} learned positions.")
    if device is None:
        return notes
    if request.devices is None:
        return [*notes, "MFU and HFU also need --step-time and --devices."]
    if report.dtype and PEAK_KEYS[report.dtype] in device.doubtful:
        notes.append(f"The {report.dtype} peak of {device.name} is doubtful. {device.note}".strip())
    if report.hfu and report.hfu > 1:
        notes.append("Warning: this is above the device's peak. Check the step time, batch and devices.")
    if 2 * count_parameters(model).total > request.devices * device.memory_bytes:
        notes.append(
            f"Warning: {request.devices} x {device.name} cannot hold the 16-bit weights of {model.name}, "
            "so this step time cannot be that of the whole model."
        )
    return notes
