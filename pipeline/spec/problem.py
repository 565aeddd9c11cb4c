"""The inputs of the cost model and the search, with every name and default resolved."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pipeline.spec.curves import Curves
from pipeline.spec.option import options_of
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.recipe import Training
from pipeline.spec.runtime import Runtime
from pipeline.spec.strategy import Layout
from pipeline.spec.target import Target

NO_LIMIT_BYTES = 2**62
"""The memory limit of a job whose device is unknown."""


@dataclass(frozen=True)
class Job:
    nodes: int
    devices_per_node: int
    global_batch: int
    seq_len: int
    memory_limit_bytes: int
    """The budget for allocated memory on each device."""
    target: Target = field(default_factory=Target)
    imbalance: float = 1.0
    """The busiest expert rank's tokens over the mean."""
    extrapolate: bool = False
    training: Training = field(default_factory=Training)
    """With its defaults for an estimate; for a profile, only what the profile or a script states."""
    generation: str = ""
    """The device's, such as hopper, on which some launch rules depend."""

    def as_options(self) -> dict[str, Any]:
        """Flat, and by the names that options have."""
        own = {name: value for name, value in vars(self).items() if name not in ("training", "generation")}
        return (
            own
            | {"target": str(self.target)}
            | {name: getattr(self.training, name) for name in options_of(Training)}
        )

    nvlink_domain: int | None = None
    """The job's devices that NVLink joins, where that is more than one node's."""

    @property
    def domain(self) -> int:
        return self.nvlink_domain or self.devices_per_node

    @property
    def domains(self) -> int:
        return -(-self.devices // self.domain)

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    def micro_batches(self, layout: Layout) -> int:
        """How many each replica runs in a step."""
        return self.global_batch // (layout.dp * layout.micro_batch)


@dataclass(frozen=True)
class Problem:
    profile: ProfileInfo
    curves: Curves
    """Its links are the ones to price with: the profile's, or its cluster's where those are measured."""
    job: Job
    runtime: Runtime = field(default_factory=Runtime)
    model_flops_per_step: float | None = None
    peak_flops_per_device_s: float | None = None


@dataclass(frozen=True)
class Space:
    """What a search may try. An empty axis is open."""

    tp: tuple[int, ...] = ()
    sp: tuple[bool, ...] = ()
    cp: tuple[int, ...] = ()
    ep: tuple[int, ...] = ()
    etp: tuple[int, ...] = ()
    pp: tuple[int, ...] = ()
    vpp: tuple[int, ...] = ()
    dp: tuple[int, ...] = ()
    micro_batch: tuple[int, ...] = ()
    zero: tuple[int, ...] = ()
    dp_shard: tuple[int, ...] = ()
    ep_overlap: tuple[bool, ...] = ()
    dispatcher: tuple[str, ...] = ()
    recompute_modules: tuple[str, ...] = ()
    """Each entry is one set of modules, as `Layout` spells it."""
    offload: tuple[str, ...] = ()
    schedule: tuple[str, ...] = ()
    recompute: str = "auto"
    """auto (selective, or one count for all stages), per-stage, none, selective, full, or a count."""
    overlap: bool | None = False
    """None is open. False also turns off the other variants (`search/variants.py`) that are not pinned."""
    advised: bool = False
    """Leave out what the target advises against, unless nothing else fits."""
    alternatives: int | None = 20
    """How many of the best layouts also get leaner splits. None means all."""
    keep: int | Literal["auto"] | None = "auto"
    """How many of the best layouts become candidates. None means all; so does auto, if few fit."""
