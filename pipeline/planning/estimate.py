"""The estimate behind a job that has no profile: just the points that the job can use."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from pipeline.analytic.estimate import estimate_profile
from pipeline.analytic.links import estimate_links
from pipeline.analytic.shardings import default_shardings, sharding_fault
from pipeline.frameworks.base import Framework
from pipeline.planning.defaults import kernels_of
from pipeline.spec.checks import divisors
from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.kernels import Kernels
from pipeline.spec.profile import LinkSample, Profile, Sharding
from pipeline.spec.recipe import Recipe
from pipeline.spec.strategy import Layout

_MOST_MICRO_BATCH_TOKENS = 32768
"""A larger micro-batch uses the device no better, and only deepens the bubble."""
_MOST_MICRO_BATCH = 32


@dataclass(frozen=True)
class Points:
    """Where to estimate. An empty axis takes every value that is worth trying."""

    tp: Sequence[int] = ()
    sp: Sequence[bool] = ()
    cp: Sequence[int] = ()
    ep: Sequence[int] = ()
    etp: Sequence[int] = ()
    micro_batch: Sequence[int] = ()
    also: Layout | None = None
    """A script's own plan, which is priced beside whatever the axes allow."""

    @classmethod
    def at(cls, sharding: Sharding, micro_batch: int) -> "Points":
        axes = {axis: (value,) for axis, value in sharding._asdict().items()}
        return cls(also=None, micro_batch=(micro_batch,), **axes)


def estimate_recipe(
    recipe: Recipe,
    framework: type[Framework],
    device: Device,
    efficiency: Efficiency,
    points: Points,
    devices_per_node: int,
    devices: int | None = None,
) -> Profile:
    """`recipe` has its defaults. `devices` leaves out the sizes that would not divide the job."""
    model, seq_len, kernels = recipe.model, recipe.seq_len, kernels_of(recipe, framework)
    assert model and seq_len
    # A measured run had one kind of cp. A plan takes the kind that each sharding can launch with.
    if is_plan := recipe.framework is None:
        kernels = kernels._replace(cp_type="ring")
    axes = {axis: getattr(points, axis) for axis in Sharding._fields}
    shardings = default_shardings(model, seq_len, devices_per_node, kernels=kernels, devices=devices, **axes)
    most = min(max(_MOST_MICRO_BATCH_TOKENS // seq_len, 2), _MOST_MICRO_BATCH)
    sizes = list(points.micro_batch or (n for n in divisors(recipe.global_batch or 1) if n <= most))
    if also := points.also:
        if also.sharding not in shardings and not sharding_fault(model, also.sharding, seq_len, kernels):
            shardings.append(also.sharding)
        sizes = sorted({*sizes, also.micro_batch})
    by_kernels: dict[Kernels, list[Sharding]] = defaultdict(list)
    for sharding in shardings:
        by_heads = is_plan and model.cp_by_heads(recipe.cp_type, seq_len, sharding.tp * sharding.cp)
        by_kernels[kernels._replace(cp_type="all_to_all") if by_heads and sharding.cp > 1 else kernels] += [
            sharding
        ]
    profiles = [
        estimate_profile(
            model,
            device,
            seq_len,
            dtype=recipe.dtype,
            kernels=own_kernels,
            shardings=own_shardings,
            micro_batches=sizes,
            devices_per_node=devices_per_node,
            images=recipe.images,
            efficiency=efficiency,
            links=False,
        )
        for own_kernels, own_shardings in by_kernels.items()
    ]
    samples = tuple(sample for profile in profiles for sample in profile.samples)
    return replace(profiles[0], samples=samples, links=_links(device, devices_per_node, efficiency))


def curves_of(estimate: Profile) -> Curves:
    """What `derive_curves` gives, without Polars: an estimate has no repeats to reduce."""
    blocks = sorted(BlockPoint(*sample, 1, 0.0, 0.0, "estimated") for sample in estimate.samples)
    return Curves(tuple(blocks), assumed_points(estimate.links))


@lru_cache(maxsize=64)
def _links(device: Device, devices_per_node: int, efficiency: Efficiency) -> tuple[LinkSample, ...]:
    return estimate_links(device, devices_per_node, efficiency)


@lru_cache(maxsize=64)
def assumed_points(samples: tuple[LinkSample, ...]) -> tuple[LinkPoint, ...]:
    return tuple(
        sorted(LinkPoint(s.op, s.ranks, s.nodes, s.bytes, s.time_us, 1, 0.0, "estimated") for s in samples)
    )
