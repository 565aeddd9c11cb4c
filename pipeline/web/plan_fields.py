"""The fields of the training tab. They derive from the options of `search`, so a new option gets one."""

from collections.abc import Iterable
from dataclasses import fields
from itertools import islice
from typing import Any, get_args

import gradio as gr

from pipeline.frameworks.registry import TARGETS
from pipeline.planning.options import IMAGE_OPTIONS, PlanRequest, Sizes
from pipeline.report.terminal import short_id
from pipeline.spec.option import SEARCH, Option, options_of
from pipeline.spec.problem import Space
from pipeline.spec.recipe import Training
from pipeline.store.calibrations import calibration_names
from pipeline.store.links import clusters_with_links
from pipeline.store.profiles import list_profiles
from pipeline.store.store import Store
from pipeline.web.form import NOT_GIVEN, Form

OPTIONS = {name: each for name, each in options_of(PlanRequest).items() if SEARCH in each[1].commands}
LEFT_OUT = ("script", "variables", "tags")
"""A script is a path on the server. Tags can be added with `stagewise label`."""
START = {"model": "llama3-70b", "device": "h100-sxm-80gb", "seq_len": "8192"}
"""What a stored profile brings itself."""
MORE_DEVICES = "more_devices"
"""Its choices join the device, as in --device a,b,c."""

_IN_VIEW = (("seq_len", "global_batch", "nodes"), ("precision", "target"))
_VALUES: dict[str, object] = START | {"global_batch": 512, "nodes": 8}
_LISTED = {
    "profile": "none: estimate one from the model and device",
    "cluster": "none",
    "calibration": "none",
}
_PER_ROW = 3
_LABELS = {
    "profile": "Stored profile",
    "seq_len": "Sequence length",
    "target": "Framework",
    "dtype": "Weight type",
    "grad_dtype": "Gradient type",
    "cuda_graphs": "CUDA graphs",
    "lora_rank": "LoRA rank",
    "lora_targets": "LoRA targets",
    "compile": "torch.compile",
    "dp_shard": "Sharding group (HSDP)",
    "qlora": "4-bit base (QLoRA)",
    "packed_mean_len": "Packed mean length",
    "fused_cross_entropy": "Fused loss",
    "images": "Images per sequence",
    "image_min_pixels": "Least pixels",
    "image_max_pixels": "Most pixels",
    "tokens": "Tokens to train on",
    "price": "Price, device-hour",
    "imbalance": "Expert imbalance",
    "name": "Name of the search",
    "micro_batch": "Micro-batch",
    "zero": "ZeRO",
    "ep_overlap": "Expert overlap",
    **{name: name.upper().replace("_", " ") for name in ("tp", "sp", "cp", "ep", "etp", "pp", "vpp", "dp")},
    "tp_overlap": "TP overlap",
}
_EMPTY = {
    "seq_len": "the profile's",
    "nodes": "8, or 8,16,32",
    "devices_per_node": "the device's",
    "memory_limit": "such as 72GiB",
    "lora_rank": "no LoRA",
    "lora_targets": "such as qkv",
    "packed_mean_len": "not packed",
    "images": "none",
    "image_size": "1024x1024",
    "tokens": "such as 2T",
    "deadline": "such as 30d",
    "price": "none",
    "name": "none",
    "goodput": "100%",
    "keep": "auto",
    "alternatives": "20",
    "vocab_size": "the model's",
}


def main_fields(form: Form) -> None:
    with gr.Group():
        _field(form, "profile")
        form.model_and_device(START["model"], START["device"], "the profile's", "the profile's")
        for row in _IN_VIEW:
            _row(form, row)


def further_fields(form: Form) -> None:
    """Every other option, folded away by what it is about."""
    axes = {field.name for field in fields(Space)}
    sections = {
        "How it is trained: optimizer, LoRA, packing, kernels": {
            *options_of(Training),
            "vocab_size",
            "imbalance",
        },
        "Images": IMAGE_OPTIONS,
        "Narrow the search (a value, or a list such as 2,4)": axes,
    }
    rest = OPTIONS.keys() - {name for names in sections.values() for name in names}
    for title, names in {"Cluster, days and cost": rest, **sections}.items():
        left = iter([name for name in OPTIONS if name in names and name not in (*form.fields, *LEFT_OUT)])
        with gr.Accordion(title, open=False), gr.Group():
            while row := list(islice(left, _PER_ROW)):
                _row(form, row, empty="any" if names is axes else "default")
            if names is rest:
                devices = [name for _, name in form.fields["device"].choices if name]
                label = "Also on these devices (give a price for each, as 2.5,4)"
                form.add(MORE_DEVICES, gr.Dropdown, label, [], choices=devices, multiselect=True)


def stored_choices(store: Store) -> dict[str, list[tuple[str, str]]]:
    """For each list that the store fills, what it shows and what that stands for."""
    with store.read():
        found = {
            "profile": [
                (f"{each.info.name} ({each.info.source}, {short_id(each.profile_id)})", each.profile_id)
                for each in list_profiles(store)
            ],
            "cluster": [(name, name) for name in clusters_with_links(store)],
            "calibration": [(name, name) for name in calibration_names(store)],
        }
    return {name: [(_LISTED[name], NOT_GIVEN), *choices] for name, choices in found.items()}


def _row(form: Form, names: Iterable[str], empty: str = "default") -> None:
    with gr.Row():
        for name in names:
            if name in OPTIONS:
                _field(form, name, empty)


def _field(form: Form, name: str, empty: str = "default") -> None:
    kind, option = OPTIONS[name]
    label, empty = _LABELS.get(name, name.replace("_", " ").capitalize()), _EMPTY.get(name, empty)
    value: Any = _VALUES.get(name)
    kinds = set(get_args(kind)) - {type(None)}
    if name in _LISTED:
        form.choice(name, label, (), NOT_GIVEN, _LISTED[name])
    elif name == "target":
        # A version can be typed after the name.
        form.choice_or_text(name, label, sorted(TARGETS), empty)
    elif words := _words(option):
        form.choice(name, label, words, NOT_GIVEN, empty)
    elif kinds == {bool}:
        form.switch(name, label, empty)
    elif kinds in ({int}, {float}):
        form.number(name, label, value, empty, kind=kinds.pop())
    elif kind == Sizes:
        form.numbers(name, label, value, empty)
    else:
        form.text(name, label, value, empty)


def _words(option: Option) -> tuple[str, ...]:
    """The words that an option takes, if it takes no others."""
    words = tuple((option.metavar or "").split("|"))
    return option.choices or (words if len(words) > 1 and all(word.islower() for word in words) else ())
