"""Gives a device the rates of the kernels that were timed on it."""

from collections.abc import Iterable
from dataclasses import replace

from pipeline.spec.device import PEAK_KEYS, Device
from pipeline.spec.errors import InputError
from pipeline.spec.profile import Profile
from pipeline.spec.rates import KernelSample, Rate, median_samples
from pipeline.store.kernels import load_kernels
from pipeline.store.store import Store

_ASSUMED_LINK_BYTES_PER_S = 25e9
"""PCIe 4 inside a node, and 200 Gbit/s a device between nodes."""


def measured_rates(samples: Iterable[KernelSample]) -> tuple[Rate, ...]:
    from pipeline.analytic.rate_fit import fit_rates

    return fit_rates(median_samples(samples))


def with_stored_kernels(store: Store, device: Device, cluster: str | None, notes: list[str]) -> Device:
    """The device as it is, unless the store holds timings of it."""
    found = load_kernels(store, device.name, cluster or device.cluster)
    if found is None:
        return device
    notes.append(f"Kernel rates are your own, from {found.origin}.")
    return replace(device, measured_rates=measured_rates(found.samples))


def device_of_kernels(profile: Profile, known: Device | None, notes: list[str]) -> Device:
    """`known` is the spec sheet. Without one, the timings are all that is known of the device."""
    info, rates = profile.info, measured_rates(profile.kernels)
    notes.append(f"Kernel rates are your own, from {info.name}.")
    if known:
        if info.device and info.device.lower() not in (known.name.lower(), known.base):
            notes.append(f"Warning: {known.name} is priced with kernels that were timed on {info.device}.")
        return replace(known, measured_rates=rates)
    products = {rate.dtype: rate.per_s for rate in rates if rate.kernel == "matmul"}
    peaks = {
        dtype.removeprefix("nv"): rate
        for dtype, rate in products.items()
        if dtype.removeprefix("nv") in PEAK_KEYS
    }
    copy = next((rate.per_s for rate in rates if rate.kernel == "copy"), None)
    if not (copy and info.device_memory_bytes and peaks.keys() & {"bf16", "fp16"}):
        raise InputError(
            f"{info.name} does not describe its device in full: that takes its memory, and timings of a copy "
            "and of 16-bit products. Give --device, as a preset or a device file."
        )
    name = info.device or info.name
    notes.append(
        f"{name} is no known device, so MFU is of its best measured rate, and its links are taken to carry "
        f"{_ASSUMED_LINK_BYTES_PER_S / 1e9:g} GB/s unless they were timed. Give --device with a device file."
    )
    link = _ASSUMED_LINK_BYTES_PER_S
    return Device(
        name, info.device_memory_bytes, copy, tuple(peaks.items()), link, link, measured_rates=rates
    )
