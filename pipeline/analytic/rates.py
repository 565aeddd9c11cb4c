"""A device's kernel rates: the user's own, else public ones, else its nearest relative's, scaled."""

import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from pipeline.spec.device import Device
from pipeline.spec.rates import COMPUTE_KERNELS, MEMORY_KERNELS, KernelRates, Rate

_RELATIVES = {"hopper": "h100-sxm-80gb", "blackwell": "b200-sxm-180gb", "cdna3": "h100-sxm-80gb"}
_PLAINEST = "a100-sxm-80gb"
"""For every other generation: its kernels lean least on features of their own."""
_PEAK_OF = {"fp8-block": "fp8", "mxfp8": "fp8", "nvfp4": "fp4"}
_LIKE = {
    "bf16": (), "fp16": ("bf16",), "fp32": ("bf16",), "fp8": ("bf16",), "int8": ("fp8", "bf16"),
    "fp8-block": ("fp8", "bf16"), "mxfp8": ("fp8", "bf16"), "nvfp4": ("fp8", "bf16"),
}  # fmt: skip
"""For a type that was not timed, the types whose share of their peak it is taken to reach."""
_NARROWER_SHARE = 0.85
"""The part of that share which a type with twice the peak keeps (fp8 against bf16 on H100 and B200)."""


@cache
def published_tables() -> Mapping[str, Mapping[str, Any]]:
    """By device: its `rates`, and the spec-sheet figures that they are scaled by when borrowed."""
    return tomllib.loads((files("pipeline.spec") / "presets" / "kernel_rates.toml").read_text("utf-8"))


def _published(name: str | None) -> list[Rate]:
    return [Rate(*row) for row in published_tables().get(name or "", {}).get("rates", ())]


def _is_main(rate: Rate) -> bool:
    return rate.kernel == "matmul" and rate.dtype in ("bf16", "fp16")


def _peak(device: Device, dtype: str) -> float | None:
    return dict(device.peaks).get(_PEAK_OF.get(dtype, dtype))


@lru_cache(maxsize=256)
def device_rates(device: Device) -> KernelRates:
    """Has a rate for every kernel, in every type that the device has a peak for."""
    preset = device.base or device.name
    own = _published(preset)
    relative = preset if any(map(_is_main, own)) else _RELATIVES.get(device.generation, _PLAINEST)
    sheet = published_tables()[relative]
    peak = device.peak_flops_per_s(device.default_dtype)
    same = relative == preset and peak == sheet["peak_flops_per_s"]
    timed = list(device.measured_rates)
    if relative != preset and peak == published_tables().get(preset, {}).get("peak_flops_per_s"):
        timed += [rate for rate in own if rate[:2] not in {mine[:2] for mine in device.measured_rates}]
    measured = next((rate.per_s for rate in timed if _is_main(rate)), None)
    rates = _scaled(device, _published(relative), sheet, measured or device.sustained_flops_per_s)
    kinds = {rate[:2] for rate in timed}
    # A timing in fp16 is one of the 16-bit kernels, whichever type the relative ran them in.
    timed += [rate._replace(dtype="bf16") for rate in timed if rate.dtype == "fp16" == device.default_dtype]
    kinds |= {rate[:2] for rate in timed}
    rates = _with_every_dtype(device, [rate for rate in rates if rate[:2] not in kinds] + timed)
    return KernelRates(
        tuple(rates), "measured" if measured else "published" if same else "borrowed", relative
    )


def _scaled(device: Device, rates: list[Rate], sheet: Mapping[str, Any], best: float | None) -> list[Rate]:
    """`best` is the device's own rate on large 16-bit products, if it is known."""
    peak = device.peak_flops_per_s(device.default_dtype)
    compute = best / next(filter(_is_main, rates)).per_s if best else peak / sheet["peak_flops_per_s"]
    memory = device.memory_bytes_per_s / sheet["memory_bytes_per_s"]
    link = device.intra_node_bytes_per_s / sheet["intra_node_bytes_per_s"]
    scaled = []
    for rate in rates:
        if rate.kernel not in COMPUTE_KERNELS:
            scaled.append(
                rate._replace(per_s=rate.per_s * (memory if rate.kernel in MEMORY_KERNELS else link))
            )
        elif rate.dtype == "bf16" or _peak(device, rate.dtype):
            scaled.append(rate._replace(per_s=rate.per_s * compute))
    return scaled


def _with_every_dtype(device: Device, rates: list[Rate]) -> list[Rate]:
    timed, added = {rate[:2] for rate in rates}, []
    for dtype, alike in _LIKE.items():
        for kernel in COMPUTE_KERNELS:
            like = next((other for other in alike if (kernel, other) in timed), None)
            if (kernel, dtype) in timed or like is None or not (peak := _peak(device, dtype)):
                continue
            ratio = peak / (_peak(device, like) or device.peak_flops_per_s(device.default_dtype))
            if ratio > 1.5:
                # Attention gains nothing from a narrower type without a kernel of its own.
                ratio = 1 if kernel.startswith("attention") else ratio * _NARROWER_SHARE
            rows = [rate for rate in rates if rate[:2] == (kernel, like)]
            added += [rate._replace(dtype=dtype, per_s=rate.per_s * ratio) for rate in rows]
    return rates + added


@lru_cache(maxsize=256)
def power_w(device: Device) -> float:
    """A device whose limit is not known is taken to be as hard pressed as its relative."""
    rates = device_rates(device)
    relative = next(filter(_is_main, _published(rates.relative))).per_s
    usual_w: float = published_tables()[str(rates.relative)]["power_w"]
    return device.power_w or usual_w * rates.rate("matmul").per_s / relative


def rates_note(device: Device) -> str:
    """Where the device's rates come from, as a sentence."""
    rates = device_rates(device)
    if rates.source == "measured":
        return f"Kernel rates are your own, measured on {device.name}."
    if rates.source == "published":
        return f"Kernel rates are from public measurements of {rates.relative}."
    return (
        f"{device.name} has no measured kernel rates, so those of {rates.relative} are scaled to it and the "
        "range is wider. `stagewise profile --kernels` measures them on one device."
    )
