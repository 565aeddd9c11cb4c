"""Finds the adapter of a framework: one of ours, or one that an installed package offers."""

from __future__ import annotations

from importlib import metadata
from typing import Any

from pipeline.profiler.worker.adapter import Adapter
from pipeline.profiler.worker.megatron_adapter import MegatronAdapter
from pipeline.profiler.worker.mindspeed_adapter import MindSpeedAdapter
from pipeline.profiler.worker.plan import SweepError
from pipeline.profiler.worker.torch_adapter import TorchAdapter

_ENTRY_POINT_GROUP = "stagewise.adapters"
_BUILT_IN: dict[str, type[Adapter]] = {
    "torch": TorchAdapter,
    "megatron": MegatronAdapter,
    "mindspeed": MindSpeedAdapter,
}


def find_adapter(framework: str) -> type[Adapter]:
    if framework in _BUILT_IN:
        return _BUILT_IN[framework]
    points: Any = metadata.entry_points()
    # Before Python 3.10 this is a dictionary of groups.
    group = (
        points.select(group=_ENTRY_POINT_GROUP)
        if hasattr(points, "select")
        else points.get(_ENTRY_POINT_GROUP)
    )
    offered = {point.name: point for point in group or ()}
    if framework not in offered:
        raise SweepError(f"Unknown framework {framework!r}. Known: {', '.join([*_BUILT_IN, *offered])}.")
    adapter: type[Adapter] = offered[framework].load()
    return adapter
