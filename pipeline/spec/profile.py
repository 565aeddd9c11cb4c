"""A profile: what each block and link of a model costs on one kind of device, and where that came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from pipeline.spec.model import Model
    from pipeline.spec.rates import KernelSample

Role = Literal["vision_layer", "projector", "embedding", "layer", "moe_layer", "mtp", "final_norm", "head"]
Source = Literal["measured", "imported", "estimated"]
LinkOp = Literal["send_recv", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
Label = Literal["measured", "interpolated", "extrapolated", "estimated"]

IMAGE_ROLES: tuple[Role, ...] = ("vision_layer", "projector")
LEADING_ROLES: tuple[Role, ...] = (*IMAGE_ROLES, "embedding")
LAYER_ROLES: tuple[Role, ...] = ("layer", "moe_layer")
LABELS: tuple[Label, ...] = ("measured", "interpolated", "extrapolated", "estimated")
"""From the strongest evidence to the weakest."""

KERNELS_MODEL = "kernels"
"""What a profile of kernels gives as its model."""


def weakest(*labels: Label) -> Label:
    return max(labels, key=LABELS.index)


@dataclass(frozen=True)
class Block:
    """A run of identical blocks. A name may come again later in the model; it then shares its samples."""

    name: str
    role: Role
    count: int
    frozen: bool = False
    """A frozen block has no backward pass, gradients, optimizer state or saved activations."""


class Sharding(NamedTuple):
    """How one block is sharded. Blocks without experts need samples at ep 1 and etp = tp only."""

    tp: int = 1
    sp: bool = False
    cp: int = 1
    ep: int = 1
    etp: int = 1

    @property
    def dense(self) -> Sharding:
        """The same for a block without experts, which ep and etp do not touch."""
        return Sharding(self.tp, self.sp, self.cp, ep=1, etp=self.tp)

    def describe(self) -> str:
        """A short name, without the axes that are off: 'tp4 sp ep8'."""
        parts = [
            (f"tp{self.tp}", True),
            ("sp", self.sp),
            (f"cp{self.cp}", self.cp > 1),
            (f"ep{self.ep}", self.ep > 1),
            (f"etp{self.etp}", self.etp != self.tp),
        ]
        return " ".join(text for text, shown in parts if shown)


class BlockCost(NamedTuple):
    """One block, on one device, for one micro-batch. Its own traffic (tp, cp, ep) is in its times."""

    forward_us: float
    backward_us: float
    output_bytes: float
    weight_bytes: float
    """Parameters at the profile's dtype, experts included. A tied head counts its copy of the table."""
    activation_bytes: float
    """Kept from the forward pass until the backward pass."""
    workspace_bytes: float = 0.0
    """Needed briefly, on top of the activations, while the block runs."""
    optimizer_us: float | None = None
    """The unsharded optimizer step over `weight_bytes`."""
    expert_weight_bytes: float | None = None
    """The routed experts' part of `weight_bytes`."""
    selective_us: float | None = None
    """The part of the forward pass that selective recompute reruns."""
    selective_bytes: float | None = None
    """The part of `activation_bytes` that selective recompute drops."""
    expert_us: float | None = None
    """The part of forward plus backward that grows with the tokens routed to this device."""
    expert_activation_bytes: float | None = None
    """The part of `activation_bytes` that grows likewise."""
    overlap_us: float | None = None
    """The part of forward plus backward that overlapping its tp and cp traffic would hide."""
    weight_gradient_us: float | None = None
    """The part of `backward_us` that computes the weights' gradients. The rest gives the input's gradient."""
    layernorm_us: float | None = None
    layernorm_bytes: float | None = None
    moe_act_us: float | None = None
    moe_act_bytes: float | None = None
    mla_up_proj_us: float | None = None
    mla_up_proj_bytes: float | None = None
    shared_experts_us: float | None = None
    shared_experts_bytes: float | None = None
    feed_forward_us: float | None = None
    feed_forward_bytes: float | None = None
    """What recomputing each of Megatron's other modules reruns and drops. The last is `mlp`, or `moe`."""
    ep_overlap_us: float | None = None
    """Forward plus backward if expert overlap hid all the experts' traffic."""
    allgather_us: float | None = None
    deepep_us: float | None = None
    hybridep_us: float | None = None
    """Forward plus backward with that dispatcher in place of the all-to-all."""


WEIGHT_GRADIENT_SHARE = 0.4
"""Of the backward pass, where a profile does not tell: half of each matrix's time, none of attention's."""


class BlockSample(NamedTuple):
    """One measurement. Samples that agree on all but `cost` are repeats."""

    block: str
    sharding: Sharding
    micro_batch: int
    seq_len: int
    """The whole sequence, before context parallelism cuts it."""
    cost: BlockCost | None
    """None where the point ran out of memory or failed: that is no measurement."""


class LinkSample(NamedTuple):
    op: LinkOp
    ranks: int
    nodes: int
    bytes: int
    """The whole buffer, as nccl-tests counts it."""
    time_us: float
    assumed: bool = False
    """From a spec sheet or a tool's built-in constants, not from a clock."""


@dataclass(frozen=True)
class ProfileInfo:
    """Everything about a profile but its samples."""

    name: str
    model: str
    blocks: tuple[Block, ...]
    dtype: str
    source: Source
    device: str | None = None
    attention: str | None = None
    """The attention kernel: flash, unfused, or what the framework calls it."""
    precision: str | None = None
    """The low-precision recipe; None where every product is in `dtype`."""
    device_memory_bytes: int | None = None
    devices_per_node: int | None = None
    cluster: str | None = None
    framework: str | None = None
    framework_version: str | None = None
    library_versions: Mapping[str, str] = field(default_factory=dict)
    measured_at: str | None = None
    """ISO 8601, in UTC."""
    command: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """Caveats that every result resting on this profile repeats."""
    shape: Model | None = None
    """The architecture, where known: MFU and some launch rules need it."""

    @property
    def layers(self) -> int:
        return sum(block.count for block in self.blocks if block.role in LAYER_ROLES)

    @property
    def leading_dense_layers(self) -> int:
        """The layers before the first with experts; 0 for a model without experts."""
        dense = 0
        for block in self.blocks:
            if block.role == "moe_layer":
                return dense
            dense += block.count * (block.role in LAYER_ROLES)
        return 0


@dataclass(frozen=True)
class Profile:
    info: ProfileInfo
    samples: tuple[BlockSample, ...]
    links: tuple[LinkSample, ...] = ()
    kernels: tuple[KernelSample, ...] = ()
    """A profile that has these has no blocks: it describes a device, and serves for any model."""
