"""A profile of traced memory and estimated times."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.analytic.estimate import estimate_profile
from pipeline.profiler.worker.plan import Plan, Point
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.model import Model
from pipeline.spec.profile import BlockCost, BlockSample, Profile, Sharding
from pipeline.spec.vision import Images


def _with_sizes(cost: BlockCost, sizes: Mapping[str, int]) -> BlockCost:
    """No size stays estimated: a part that the trace did not find is absent."""
    traced: dict[str, Any] = {name: sizes.get(name) for name in BlockCost._fields if name.endswith("_bytes")}
    return cost._replace(**traced)


def traced_profile(
    plan: Plan,
    document: Mapping[str, Any],
    results: Mapping[Point, Mapping[str, Any]],
    model: Model,
    images: Images | None,
    device: Device,
    efficiency: Efficiency,
) -> Profile:
    """`document` is what profile.json would say of a measured sweep."""
    samples = []
    for seq_len in plan.seq_lens:
        estimate = estimate_profile(
            model,
            device,
            seq_len,
            dtype=plan.dtype,
            attention=document["attention"],
            shardings=dict.fromkeys(Sharding(*point.setting) for point in results),
            micro_batches=plan.micro_batches,
            images=images,
            efficiency=efficiency,
        )
        for block, sharding, micro_batch, _, cost in estimate.samples:
            result = results.get(Point(block, *sharding, micro_batch, seq_len))
            if cost and result and result["status"] == "ok":
                samples.append(
                    BlockSample(block, sharding, micro_batch, seq_len, _with_sizes(cost, result["sizes"]))
                )
    note = (
        f"Memory was traced from {plan.framework} layers with fake tensors. Every time and link is an "
        f"estimate from the spec sheet of {device.name}; none was measured."
    )
    info = replace(
        estimate.info,
        name=document["name"],
        framework=plan.framework,
        framework_version=document.get("framework_version"),
        library_versions=document["library_versions"],
        command=document["command"],
        cluster=document.get("cluster", estimate.info.cluster),
        tags={**document["tags"], "memory": "traced"},
        notes=tuple(dict.fromkeys((note, *document["notes"], *estimate.info.notes[1:]))),
    )
    return Profile(info, tuple(samples), estimate.links)
