"""Estimates a profile from a device's spec sheet, and stores it like any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.accuracy.defaults import default_efficiency, default_kernels
from pipeline.analytic.estimate import MICRO_BATCHES, choose_dtype, choose_kernels, estimate_profile
from pipeline.analytic.shardings import default_shardings
from pipeline.curves.derive import derive_curves
from pipeline.spec.checks import parse_sizes
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.profile import Profile
from pipeline.spec.vision import Images
from pipeline.store.labels import Labels
from pipeline.store.profiles import Saved, find_profile, save_profile
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, find_model, images_from_options


@dataclass(frozen=True)
class EstimateRequest:
    """An empty axis takes its default values."""

    seq_lens: Sequence[int]
    dtype: str | None = None
    attention: str | None = None
    fused_cross_entropy: bool = False
    devices_per_node: int | None = None
    images: Images | None = None
    tp: Sequence[int] = ()
    sp: Sequence[bool] = ()
    cp: Sequence[int] = ()
    ep: Sequence[int] = ()
    etp: Sequence[int] = ()
    micro_batches: Sequence[int] = ()
    name: str | None = None
    cluster: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    output: Path | None = None
    """A folder that also gets the profile, in the native format."""


def estimate_from_options(store: Store, options: Mapping[str, Any]) -> tuple[Saved, Profile]:
    """From the options of `stagewise estimate`, by name."""
    model, get = find_model(options["model"]), options.get
    request = EstimateRequest(
        seq_lens=parse_sizes(options["seq_len"], "--seq-len"),
        dtype=get("dtype"),
        attention=get("attention"),
        fused_cross_entropy=bool(get("fused_cross_entropy")),
        devices_per_node=get("devices_per_node"),
        images=images_from_options(model, options),
        tp=parse_sizes(get("tp"), "--tp"),
        sp=() if get("sp") is None else (options["sp"],),
        cp=parse_sizes(get("cp"), "--cp"),
        ep=parse_sizes(get("ep"), "--ep"),
        etp=parse_sizes(get("etp"), "--etp"),
        micro_batches=parse_sizes(get("micro_batch"), "--micro-batch"),
        name=get("name"),
        cluster=get("cluster"),
        tags=get("tags", {}),
        output=get("output"),
    )
    return run_estimate(store, model, find_device(options["device"], store.home), request)


def run_estimate(
    store: Store, model: Model, device: Device, request: EstimateRequest
) -> tuple[Saved, Profile]:
    """The profile comes back with its labels as they are stored."""
    lengths = sorted(set(request.seq_lens))
    if not lengths:
        raise InputError("Give --seq-len: one length, or several, as 4096,8192.")
    parts = [_estimate_length(model, device, request, length) for length in lengths]
    info = replace(
        parts[0].info,
        name=parts[0].info.name + "".join(f"-{length}" for length in lengths[1:]),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.info.notes)),
    )
    profile = Profile(info, tuple(sample for part in parts for sample in part.samples), parts[0].links)
    labels = Labels(name=request.name, cluster=request.cluster, tags=request.tags)
    curves = derive_curves(profile)
    with store.write():  # A folder that cannot be written leaves nothing stored.
        saved = save_profile(store, profile, curves, labels)
        profile = replace(profile, info=find_profile(store, saved.profile_id).info)
        if request.output is not None:
            from pipeline.ingest.native import check_replaceable, folder_texts
            from pipeline.workflows.files import write_files

            check_replaceable(request.output)
            texts = folder_texts(replace(profile, info=replace(info, name=profile.info.name)))
            write_files(request.output, texts, store.home)
    return saved, profile


def _estimate_length(model: Model, device: Device, request: EstimateRequest, seq_len: int) -> Profile:
    per_node = device.devices_per_node if request.devices_per_node is None else request.devices_per_node
    dtype = choose_dtype(device, request.dtype)
    attention = choose_kernels(device, dtype, request.attention).attention
    kernels = default_kernels()._replace(attention=attention, fused_cross_entropy=request.fused_cross_entropy)
    axes = {axis: getattr(request, axis) for axis in ("tp", "sp", "cp", "ep", "etp")}
    return estimate_profile(
        model,
        device,
        seq_len,
        dtype=dtype,
        kernels=kernels,
        shardings=default_shardings(model, seq_len, per_node, kernels=kernels, **axes),
        micro_batches=request.micro_batches or MICRO_BATCHES,
        devices_per_node=per_node,
        images=request.images,
        efficiency=default_efficiency(device),
    )
