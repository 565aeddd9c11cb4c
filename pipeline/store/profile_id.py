"""The ids of profiles, link runs and curves: hashes that no later release may change.

The first release's columns are named here. A field that was added since is hashed only where it is set, so
adding one with a default changes no stored id.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from pipeline.spec.curves import BlockPoint, LinkPoint
from pipeline.spec.profile import Block, BlockCost, LinkSample, Profile, ProfileInfo, Sharding
from pipeline.spec.rates import KernelSample
from pipeline.store.records import POINT_COLUMNS, SAMPLE_COLUMNS, flatten_sample
from pipeline.store.rows import content_id, to_json

ID_RECIPE = 1

_ORIGIN = (
    "source",
    "model",
    "dtype",
    "attention",
    "device",
    "device_memory_bytes",
    "devices_per_node",
    "cluster",
    "framework",
    "framework_version",
    "library_versions",
    "tags",
)
# The first three are wording, and the samples reflect the shape. The last two are hashed on their own.
_NOT_ORIGIN = ("name", "command", "notes", "shape", "measured_at", "blocks")
_BLOCK = ("name", "role", "count", "frozen")
_SAMPLE = (
    *("block", "tp", "sp", "cp", "ep", "etp", "micro_batch", "seq_len", "forward_us", "backward_us"),
    *("output_bytes", "weight_bytes", "activation_bytes", "workspace_bytes", "optimizer_us"),
    *("expert_weight_bytes", "selective_us", "selective_bytes", "expert_us", "expert_activation_bytes"),
    "overlap_us",
)
_POINT = (*_SAMPLE, "repeats", "forward_spread_us", "backward_spread_us", "label")
_KERNEL = ("kernel", "dtype", "count", "m", "k", "n", "time_us")
_LINK = ("op", "ranks", "nodes", "bytes", "time_us")
_LINK_SAMPLE = (*_LINK, "assumed")
_LINK_POINT = (*_LINK, "repeats", "spread_us", "label")

_BLOCK_DEFAULTS = Sharding._field_defaults | BlockCost._field_defaults | BlockPoint._field_defaults


def profile_id_of(profile: Profile) -> str:
    """Hash the samples, in any order, and what the profile's files say of their origin."""
    info = profile.info
    samples = _rows(SAMPLE_COLUMNS, list(map(flatten_sample, profile.samples)), _SAMPLE, _BLOCK_DEFAULTS)
    links = _link_rows(profile.links)
    kernels = _rows(KernelSample._fields, profile.kernels, _KERNEL, KernelSample._field_defaults)
    return content_id(
        {
            "recipe": ID_RECIPE,
            "origin": {name: getattr(info, name) for name in _ORIGIN} | _later(info, _ORIGIN + _NOT_ORIGIN),
            # An estimate is the same whenever it is made.
            "measured_at": None if info.source == "estimated" else info.measured_at,
            "blocks": [
                [*(getattr(block, name) for name in _BLOCK), *sorted(_later(block, _BLOCK).items())]
                for block in info.blocks
            ],
            "samples": sorted(map(to_json, samples)),
            "links": sorted(map(to_json, links)),
            **({"kernels": sorted(map(to_json, kernels))} if kernels else {}),
        }
    )


def id_of_block_curves(rows: Sequence[Sequence[Any]]) -> str:
    """Of points as `flatten_sample` gives them."""
    return content_id(_rows(POINT_COLUMNS, rows, _POINT, _BLOCK_DEFAULTS))


def id_of_link_curves(points: Sequence[LinkPoint]) -> str:
    return content_id(_rows(LinkPoint._fields, points, _LINK_POINT, LinkPoint._field_defaults))


def id_of_link_run(samples: Sequence[LinkSample]) -> str:
    return content_id(sorted(_link_rows(samples)))


def _link_rows(samples: Sequence[LinkSample]) -> list[list[Any]]:
    return _rows(LinkSample._fields, samples, _LINK_SAMPLE, LinkSample._field_defaults)


def _rows(
    names: Sequence[str], rows: Sequence[Sequence[Any]], first: Sequence[str], defaults: Mapping[str, Any]
) -> list[list[Any]]:
    """Of each row, the values of the `first` columns, then a [name, value] for each later one that is set."""
    places = [names.index(name) for name in first]
    later = sorted((name, place) for place, name in enumerate(names) if name not in first)
    return [
        [_canonical(row[place]) for place in places]
        + [[name, _canonical(row[at])] for name, at in later if row[at] not in (None, defaults.get(name))]
        for row in rows
    ]


def _later(value: ProfileInfo | Block, first: Sequence[str]) -> dict[str, Any]:
    """The other fields, where they are not at their default."""
    values = {each.name: getattr(value, each.name) for each in fields(value)}
    blank = type(value)(**{name: values[name] for name in first})
    return {name: each for name, each in values.items() if each != getattr(blank, name)}


def _canonical(value: Any) -> Any:
    """2, 2.0 and NumPy's 2 become one value, as do 0.0 and -0.0."""
    return value if value is None or isinstance(value, str) else float(value) + 0.0
