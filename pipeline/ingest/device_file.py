"""Reads a device or a cluster from TOML: a whole spec sheet, or changes to a preset named as `base`."""

from collections.abc import Mapping
from typing import Any

from pipeline.spec.checks import check_size, unquoted
from pipeline.spec.device import PEAK_KEYS, Device
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.units import GIB

_REQUIRED = ("memory_gib", "memory_gb_per_s", "intra_node_gb_per_s")
_ASSUMED_LINK = "assumed_inter_node_gbit_per_device"
_LINKS = ("inter_node_gbit_per_device", "inter_node_gbit_per_node", _ASSUMED_LINK)
_OPTIONAL = (
    "usable_memory_gib", "host_gb_per_s", "sustained_tflops", "power_w", "intra_node_latency_us",
    "inter_node_latency_us"
)  # fmt: skip
_FIGURES = (*_REQUIRED, *PEAK_KEYS.values(), *_LINKS, *_OPTIONAL)
_TEXTS = ("name", "base", "cluster", "generation", "link", "note")
_KEYS = (*_FIGURES, *_TEXTS, "devices_per_node", "nvlink_domain", "mesh", "doubtful")
_FOLLOWS = {"usable_memory_gib": "memory_gib", "sustained_tflops": "bf16_tflops", "power_w": "bf16_tflops"}
"""A preset's figures that do not hold once another is changed."""
_LEAST_FIGURE, _GREATEST_FIGURE = 1e-3, 1e6


def checked_keys(document: Mapping[str, Any]) -> dict[str, Any]:
    """The file's keys in lower case, each with a value of its kind. [device] and [cluster] may group them."""
    values: dict[str, Any] = {}
    for key, value in document.items():
        group = key.lower() if key.lower() in ("device", "cluster") and isinstance(value, dict) else None
        for inner, entry in value.items() if group else [(key, value)]:
            name = inner.strip().lower().replace("-", "_")
            name = "cluster" if (group, name) == ("cluster", "name") else name
            if name in values:
                raise InputError(f"The key {name} is given twice. Keep one.")
            values[name] = entry if name in _TEXTS else unquoted(entry)
            _check_value(name, values[name])
    if len(links := [key for key in _LINKS if key in values]) > 1:
        raise InputError(f"Give the inter-node link once, not as both {links[0]} and {links[1]}.")
    return values


def _check_value(key: str, value: object) -> None:
    if key not in _KEYS:
        raise InputError(f"Unknown key {key!r}.{did_you_mean(key, _KEYS)} The keys are {', '.join(_KEYS)}.")
    if key in _FIGURES:
        number = value if isinstance(value, int | float) and not isinstance(value, bool) else None
        if number is None or not _LEAST_FIGURE <= number <= _GREATEST_FIGURE:
            raise InputError(
                f"{key} must be a number from {_LEAST_FIGURE:g} to {_GREATEST_FIGURE:,.0f}, in the unit that "
                f"its name gives, not {value!r}."
            )
    elif key in _TEXTS and not (isinstance(value, str) and value.strip()):
        raise InputError(f"{key} must be text, in quotes, not {value!r}.")
    elif key == "mesh" and not isinstance(value, bool):
        raise InputError(f"mesh must be true or false, not {value!r}.")
    elif key == "doubtful" and not (isinstance(value, list) and all(entry in _FIGURES for entry in value)):
        raise InputError(f'doubtful must be a list of figures\' keys, as ["memory_gb_per_s"], not {value!r}.')
    elif key in ("devices_per_node", "nvlink_domain"):
        check_size(key, value)


def over_base(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A figure that the user gives is no longer assumed or doubtful."""
    own_link = any(key in changes for key in _LINKS)
    kept = {key: value for key, value in base.items() if not (own_link and key in _LINKS)}
    for key, follows in _FOLLOWS.items():
        if changes.get(follows, base.get(follows)) != base.get(follows):
            kept.pop(key, None)
    kept["doubtful"] = [key for key in base.get("doubtful", ()) if key in kept and key not in changes]
    return {**kept, **changes}


def build_device(name: str, values: Mapping[str, Any]) -> Device:
    missing = [key for key in _REQUIRED if key not in values]
    missing += [] if any(key in values for key in _LINKS) else [_LINKS[0]]
    missing += [] if any(key in values for key in PEAK_KEYS.values()) else ["a peak such as bf16_tflops"]
    if missing:
        raise InputError(
            f'Missing: {", ".join(missing)}. Add them, or start from a preset with base = "NAME".'
        )
    per_node = values.get("devices_per_node", 8)
    check_limit("devices_per_node", per_node, MAX_DEVICES, "devices")
    domain, usable_gib = values.get("nvlink_domain", per_node), values.get("usable_memory_gib")
    check_limit("nvlink_domain", domain, MAX_DEVICES, "devices")
    if domain % per_node:
        raise InputError(
            f"nvlink_domain is {domain}, which is not a whole number of hosts of {per_node} devices. "
            "Change it, or devices_per_node."
        )
    if usable_gib and usable_gib > values["memory_gib"]:
        raise InputError(f"usable_memory_gib ({usable_gib:g}) is more than memory_gib. Lower it, or drop it.")
    link = next(key for key in _LINKS if key in values)
    return Device(
        name=values.get("name", name).strip(),
        memory_bytes=round(values["memory_gib"] * GIB),
        memory_bytes_per_s=values["memory_gb_per_s"] * 1e9,
        peaks=tuple((dtype, values[key] * 1e12) for dtype, key in PEAK_KEYS.items() if key in values),
        intra_node_bytes_per_s=values["intra_node_gb_per_s"] * 1e9,
        inter_node_bytes_per_s=values[link] * 1e9 / 8 / (per_node if link.endswith("per_node") else 1),
        devices_per_node=per_node,
        generation=values.get("generation", "unknown").strip().lower(),
        link=values.get("link", ""),
        mesh=values.get("mesh", False),
        inter_node_assumed=link == _ASSUMED_LINK,
        intra_node_latency_us=values.get("intra_node_latency_us"),
        inter_node_latency_us=values.get("inter_node_latency_us"),
        doubtful=tuple(values.get("doubtful", ())),
        note=values.get("note", ""),
        cluster=values.get("cluster"),
        nvlink_domain=domain if domain > per_node else None,
        visible_memory_bytes=round(usable_gib * GIB) if usable_gib else None,
        host_bytes_per_s=values.get("host_gb_per_s", Device.host_bytes_per_s / 1e9) * 1e9,
        sustained_flops_per_s=values["sustained_tflops"] * 1e12 if "sustained_tflops" in values else None,
        power_w=values.get("power_w"),
        base=values.get("base"),
    )
