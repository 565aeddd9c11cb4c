"""What the cost model needs to know about the training framework and the cluster, beyond a profile."""

from dataclasses import dataclass

from pipeline.spec.units import GIB


@dataclass(frozen=True)
class Runtime:
    """The defaults describe Megatron with Adam, and take a profile's times as they are."""

    compute_scale: float = 1.0
    """Multiplies every block's time."""
    attention_scale: float = 1.0
    """Multiplies the attention kernel's part of it further, where the profile tells that part."""
    straggling: float = 0.0
    """The share by which blocks slow down with each doubling of the nodes, as all wait for the slowest."""
    replica_wait: float = 0.0
    """The same for a measured profile, whose times stay as they are: replicas wait at the gradient sync."""
    block_overhead_s: float = 0.0
    """Added to each block's forward plus backward pass."""
    send_scale: float = 1.0
    """Multiplies the time of sends between stages."""
    splits_sends: bool = False
    """Without sequence parallelism, the ranks of a tp group each send only their share between stages."""
    sync_scale: float = 1.0
    """Multiplies the time of gradient and parameter traffic."""
    sharded_sync_scale: float = 1.0
    """Multiplies it further at ZeRO 1, which frameworks implement with more or fewer copies."""
    step_overhead_s: float = 0.0
    """Per step: data loading, gradient norm and logging. It is counted with the optimizer."""
    hidden_share: float = 0.9
    """The most that overlap can hide of any transfer."""
    ep_overlap_hidden: float = 0.6
    """The share of the experts' traffic that overlap hides, up to the compute beside it."""
    chunk_overhead_s: float = 0.0
    """Added to each send between stages: the schedule's own work on the host, which nothing hides."""
    ring_hop_s: float = 4e-6
    """For each rank of a ring across the network. FSDP pays it for every block, in every micro-batch."""
    host_bytes_per_s: float = 22e9
    """What offload reaches between a device and its host."""
    host_optimizer_s_per_parameter: float = 3e-9
    """Adam on the host's processors, which the devices of a node share."""
    optimizer_s_per_parameter: float = 3e-11
    """For profiles that did not time the optimizer."""
    gradient_bytes: float | None = None
    """Per parameter. None follows Megatron for the dtype."""
    optimizer_bytes: float | None = None
    """Per parameter, before sharding. None follows Megatron for the dtype."""
    table_optimizer_bytes: float | None = None
    """The same for the embedding and the head, where they have another optimizer."""
    low_weight_bytes: float = 0.0
    """Per parameter of a layer: its low-precision copies, in the orientations that the products need."""
    low_gather_bytes: float | None = None
    """What a sharded optimizer gathers of it, if those copies take the place of the 16-bit weights."""
    replica_buffer_bytes: float = 0.0
    shard_buffer_bytes: float = 0.0
    """Per parameter: further copies made for data-parallel traffic, at ZeRO 0 and at ZeRO 1."""
    adapter_share: float | None = None
    expert_adapter_share: float = 0.0
    """With LoRA, the adapters' parameters over those of the layers: dense, and of the routed experts."""
    frozen_weight_bytes: float | None = None
    """Per parameter of the layers, where LoRA's frozen weights are quantised."""
    fsdp2: bool = False
    """A pipeline keeps weights and gradients whole until its step ends."""
    fp32_shards: bool = True
    """FSDP2's shards are the optimizer's fp32 weights. If not, they are of the model's own type."""
    transients_apart: bool = False
    """See `search/transients.py`."""
    offloads_gradients: bool = False
    """Sharded gradients go to the host with the optimizer."""
    steps_in_parts: bool = False
    """At ZeRO 3 the optimizer makes its fp32 copy of the gradients a part at a time."""
    bucket_bytes: float = 0.0
    """Buffers for data-parallel traffic, whatever the model."""
    placeholder_gradients: bool = False
    """Transformer Engine keeps a stand-in gradient for each shape of weight. A measured profile has them."""
    activation_scale: float = 1.0
    """Multiplies saved activations and workspace."""
    allocator_slack: float = 0.04
    """Reserved by the allocator but unused, as a share of what is allocated."""
    outside_torch_bytes: float = 2 * GIB
    """The device context and communication buffers."""
    time_error: float = 0.1
    """The relative error that predictions of this kind showed against measured runs."""
    tie_error: float = 0.02
    """Two plans for one job that are closer than this cannot be told apart."""
    memory_error: float = 0.04
    """A plan within this share of the memory limit is at risk."""

    def reserved_bytes(self, allocated_bytes: float) -> float:
        """What the allocator holds when that much is in use."""
        return allocated_bytes * (1 + self.allocator_slack)

    def allocatable_bytes(self, device_bytes: float) -> int:
        """The most that can be in use on a device of that size: the default memory limit."""
        return int((device_bytes - self.outside_torch_bytes) / (1 + self.allocator_slack))
