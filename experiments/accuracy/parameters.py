"""The constants that are fitted, with what was believed about each before the fit."""

from dataclasses import asdict
from typing import NamedTuple

from pipeline.spec.efficiency import Efficiency
from pipeline.spec.runtime import Runtime


class Prior(NamedTuple):
    """Standard deviations of a constant's logarithm. At 0, the constant does not vary that way."""

    base: float
    unfused: float = 0.0
    """Its factor for all frameworks without Transformer Engine."""
    framework: float = 0.0
    """Its further factor for each of those. A framework's own constants are added here."""
    source: float = 0.0
    """A source's quirk, such as its power cap or its network. It is fitted, and never shipped."""
    most: float = float("inf")


TIME = {
    "matmul": Prior(0.05, most=1.05),
    "throttling": Prior(0.5),
    "throttling_exponent": Prior(0.2, most=3.5),
    "low_throttling": Prior(0.6, most=1.0),
    "moe_throttling": Prior(0.6, most=1.0),
    "fp8_matmul": Prior(0.08),
    "block_matmul": Prior(0.08),
    "misaligned": Prior(0.5),
    "grouping": Prior(0.6),
    "attention": Prior(0.1, unfused=0.1, framework=0.15),
    "attention_backward": Prior(0.1),
    "older_attention": Prior(0.2),
    "elementwise_passes": Prior(0.2, framework=0.3),
    "loss_passes": Prior(0.2, framework=0.3),
    "scan_passes": Prior(0.6),
    "cast_passes": Prior(0.3),
    "permute_passes": Prior(0.3),
    "accumulation_passes": Prior(0.3),
    "optimizer_passes": Prior(0.2),
    "kernel_us": Prior(0.5),
    "routing_us": Prior(0.6),
    "expert_kernel_us": Prior(0.7),
    "launch_us": Prior(0.25, framework=0.2),
    "bare_launch": Prior(0.2),
    "backward_launch": Prior(0.15),
    "transfer_launch": Prior(0.5),
    "cast_launch": Prior(0.5),
    "routing_launch": Prior(0.6),
    "expert_launch": Prior(0.7),
    "fused_routing_launch": Prior(0.3),
    "graphed_routing": Prior(0.5, most=0.8),
    "ep_overlap_launch": Prior(0.8),
    "host_sharpness": Prior(0.4),
    "synced_sharpness": Prior(0.4),
    "intra_node": Prior(0.1, most=1.1),
    "exchange": Prior(0.2, most=1.1),
    "network_exchange": Prior(0.2, most=1.15),
    "collective_us": Prior(0.5, framework=0.7),
    "concurrent_hidden": Prior(0.2, most=0.95),
    "overlap_hidden": Prior(0.25, most=0.95),
    "ring_hidden": Prior(0.25, most=0.95),
    "ep_overlap_hidden": Prior(0.3, most=0.95),
    "hidden_share": Prior(0.1, unfused=0.2, most=0.95),
    "chunk_overhead_s": Prior(0.7),
    "natural_imbalance": Prior(0.15),
    "straggling": Prior(0.6, unfused=0.5, framework=0.5),
    "step_overhead_s": Prior(0.7),
    "sharded_sync_scale": Prior(0, framework=0.3),
    "unstated_network": Prior(0, framework=1.0),
    "compute_scale": Prior(0, source=0.01),
    "sync_scale": Prior(0, source=0.2),
    "send_scale": Prior(0, source=0.4),
}
MEMORY = {
    "activation_scale": Prior(0, framework=0.3),
    "allocator_slack": Prior(0, framework=0.7),
    "outside_torch_bytes": Prior(0, framework=0.5),
}

_FIRST_GUESSES = {
    "straggling": 0.005,
    "step_overhead_s": 0.01,
    "chunk_overhead_s": 1e-4,
    "older_attention": 0.55,
    "natural_imbalance": 1.4,
    "hidden_share": 0.85,
    "unstated_network": 1.0,
}
CENTRES = {
    name: value
    for name, value in (asdict(Efficiency()) | asdict(Runtime()) | _FIRST_GUESSES).items()
    if name in TIME | MEMORY
}
