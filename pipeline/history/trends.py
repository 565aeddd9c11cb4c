"""One model's block costs and best throughput, from profile to profile."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.curves.blocks import BlockCurves, Reading
from pipeline.spec.curves import BlockPoint
from pipeline.spec.profile import Label, ProfileInfo, Sharding, weakest


class DatedProfile(NamedTuple):
    profile_id: str
    dated_at: str
    info: ProfileInfo
    points: Sequence[BlockPoint]


class CostRow(NamedTuple):
    profile: DatedProfile
    blocks: Mapping[str, Reading]
    """Those that its curves reach at the trend's point."""
    model_us: float | None
    """Forward and backward through every block. None if a block is missing."""
    change: float | None
    """Of `model_us`, since the row before that has one."""

    @property
    def label(self) -> Label | None:
        return weakest(*(reading.label for reading in self.blocks.values())) if self.blocks else None


class ThroughputRow(NamedTuple):
    """A search's best plan."""

    search_id: str
    created_at: str
    profile_id: str
    profile: str
    cluster: str | None
    device: str | None
    framework_version: str | None
    devices: int
    global_batch: int
    seq_len: int
    strategy: str
    step_time_s: float
    tokens_per_device_s: float
    mfu: float | None
    change: float | None = None
    """Of the throughput, since the row before with the same job."""
    lora_rank: int | None = None
    packed_mean_len: int | None = None

    @property
    def job(self) -> str:
        """LoRA and packing leave work out, so their speed is not comparable with full training's."""
        return (
            f"{self.devices} / {self.global_batch} / {self.seq_len}"
            + f", LoRA {self.lora_rank}" * bool(self.lora_rank)
            + f", packed {self.packed_mean_len}" * bool(self.packed_mean_len)
        )


@dataclass(frozen=True)
class Trends:
    model: str
    sharding: Sharding
    micro_batch: int
    seq_len: int
    costs: tuple[CostRow, ...]
    throughputs: tuple[ThroughputRow, ...]
    notes: tuple[str, ...]


def commonest_sharding(profiles: Iterable[DatedProfile]) -> Sharding:
    """Of shardings that differ only in the experts' grid. Those of blocks with experts come first."""
    counts: Counter[tuple[bool, Sharding]] = Counter()
    for profile in profiles:
        with_experts = {block.name for block in profile.info.blocks if block.role == "moe_layer"}
        counts.update(
            {(point.block in with_experts, point.sharding) for point in profile.points if point.cost}
        )
    return min(counts, key=lambda key: (not key[0], -counts[key], key[1]))[1]


def cost_rows(
    profiles: Iterable[DatedProfile], sharding: Sharding, micro_batch: int, seq_len: int
) -> tuple[CostRow, ...]:
    """Oldest first."""
    rows = []
    previous_us: float | None = None
    for profile in sorted(profiles, key=lambda profile: profile.dated_at):
        curves, blocks = BlockCurves(profile.points), profile.info.blocks
        found = {block.name: curves.at(block.name, sharding, micro_batch, seq_len) for block in blocks}
        readings = {name: reading for name, reading in found.items() if isinstance(reading, Reading)}
        model_us = None
        if len(readings) == len(found):
            model_us = sum(block.count * both_passes_us(readings[block.name]) for block in blocks)
        change = model_us / previous_us - 1 if model_us and previous_us else None
        rows.append(CostRow(profile, readings, model_us, change))
        previous_us = model_us or previous_us
    return tuple(rows)


def both_passes_us(reading: Reading) -> float:
    return reading.cost.forward_us + reading.cost.backward_us


def best_throughputs(
    searches: Iterable[ThroughputRow], dated_at: Mapping[str, str]
) -> tuple[ThroughputRow, ...]:
    """The best search per profile, cluster and job, in the order of the profiles' dates."""
    slowest_first = sorted(searches, key=lambda row: (row.tokens_per_device_s, row.created_at))
    best = {(row.profile_id, row.cluster, row.job): row for row in slowest_first}.values()
    rows = []
    previous: dict[str, float] = {}
    for row in sorted(best, key=lambda row: (dated_at[row.profile_id], row.created_at)):
        change = row.tokens_per_device_s / previous[row.job] - 1 if row.job in previous else None
        rows.append(row._replace(change=change))
        previous[row.job] = row.tokens_per_device_s
    return tuple(rows)
