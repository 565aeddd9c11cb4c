"""Estimates a profile from a device's spec sheet, and stores it like any other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.analytic.estimate import MICRO_BATCHES
from pipeline.curves.derive import derive_curves
from pipeline.frameworks.megatron import Megatron
from pipeline.planning.constants import default_efficiency
from pipeline.planning.defaults import with_defaults
from pipeline.planning.estimate import Points, estimate_recipe
from pipeline.spec.checks import parse_sizes
from pipeline.spec.profile import Profile, Sharding
from pipeline.spec.recipe import Recipe, training_of
from pipeline.store.labels import Labels
from pipeline.store.profiles import Saved, find_profile, save_profile
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, find_model, images_from_options
from pipeline.workflows.job_file import request_from
from pipeline.workflows.kernels import with_stored_kernels


def estimate_from_options(store: Store, options: Mapping[str, Any]) -> tuple[Saved, Profile]:
    """From the options of `stagewise estimate`, by name. The profile comes back with its labels as stored."""
    request = request_from({name: options[name] for name in options.keys() - {"seq_len", "output"}})
    lengths = sorted(set(parse_sizes(options["seq_len"], "--seq-len")))
    model, device = find_model(options["model"]), find_device(options["device"], store.home)
    notes: list[str] = []
    device = with_stored_kernels(store, device, request.cluster, notes)
    recipe = Recipe(**training_of(request), model=model, images=images_from_options(model, options))
    recipe, _ = with_defaults(recipe, Megatron, device)
    points = Points(also=None, **{axis: request.values(axis) for axis in Sharding._fields})
    points = replace(points, micro_batch=request.sizes("micro_batch") or MICRO_BATCHES)
    per_node, efficiency = request.devices_per_node or device.devices_per_node, default_efficiency(device)
    parts = [
        estimate_recipe(replace(recipe, seq_len=length), Megatron, device, efficiency, points, per_node)
        for length in lengths
    ]
    info = replace(
        parts[0].info,
        name=parts[0].info.name + "".join(f"-{length}" for length in lengths[1:]),
        notes=(*dict.fromkeys(note for part in parts for note in part.info.notes), *notes),
    )
    profile = Profile(info, tuple(sample for part in parts for sample in part.samples), parts[0].links)
    labels = Labels(name=request.name, cluster=request.cluster, tags=request.tags or {})
    curves = derive_curves(profile)
    with store.write():  # A folder that cannot be written leaves nothing stored.
        saved = save_profile(store, profile, curves, labels)
        profile = replace(profile, info=find_profile(store, saved.profile_id).info)
        if (output := options.get("output")) is not None:
            from pipeline.ingest.native import check_replaceable, folder_texts
            from pipeline.workflows.files import write_files

            check_replaceable(output)
            texts = folder_texts(replace(profile, info=replace(info, name=profile.info.name)))
            write_files(output, texts, store.home)
    return saved, profile
