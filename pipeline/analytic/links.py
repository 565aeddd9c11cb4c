"""The time of a collective, from a spec sheet: a latency for each hop, and the bytes at the slower link."""

import math

from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.profile import LinkOp, LinkSample

_COLLECTIVES: tuple[LinkOp, ...] = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_SAMPLED_BYTES = tuple(2**power for power in (10, 18, 22, 26, 30, 40))
_SAMPLED_NODES = (2, 4, 16, 256)


def nodes_spanned(ranks: int, stride: int, devices_per_node: int) -> int:
    """The nodes under a group of `ranks` ranks that lie `stride` apart."""
    return min(ranks, math.ceil(ranks * stride / devices_per_node))


def collective_us(
    device: Device, op: LinkOp, ranks: int, nodes: int, size_bytes: float, efficiency: Efficiency
) -> float:
    """`size_bytes` is the whole buffer, as nccl-tests counts it."""
    if ranks == 1:
        return 0.0
    if op == "send_recv":
        ranks, nodes = 2, min(nodes, 2)
    local = ranks / nodes
    intra = device.intra_node_bytes_per_s * efficiency.intra_node
    if device.mesh and 1 < local < device.devices_per_node:
        intra *= (local - 1) / (device.devices_per_node - 1)
    inter = device.inter_node_bytes_per_s * efficiency.inter_node
    if op == "all_to_all":
        seconds = size_bytes / ranks * max((local - 1) / intra, (ranks - local) / inter)
    else:
        # A ring leaves each node over as many network cards as it has ranks there.
        slowest = min(intra if local > 1 else math.inf, local * inter if nodes > 1 else math.inf)
        seconds = size_bytes * (1 if op == "send_recv" else (ranks - 1) / ranks) / slowest
    latency_us = (local - 1) * (device.intra_node_latency_us or efficiency.intra_node_latency_us)
    latency_us += math.log2(nodes) * (device.inter_node_latency_us or efficiency.inter_node_latency_us)
    return efficiency.collective_us + (2 if op == "all_reduce" else 1) * (latency_us + seconds * 1e6)


def estimate_links(
    device: Device, devices_per_node: int | None = None, efficiency: Efficiency | None = None
) -> tuple[LinkSample, ...]:
    """Samples for groups of every kind: inside a node, and over nodes with one to all of their devices."""
    per_node, efficiency = devices_per_node or device.devices_per_node, efficiency or Efficiency()
    locals_ = sorted({2**power for power in range(per_node.bit_length())} | {per_node})
    groups = [(local * nodes, nodes) for nodes in (1, *_SAMPLED_NODES) for local in locals_]
    cases: list[tuple[LinkOp, int, int]] = [
        ("send_recv", 2, nodes) for nodes in (1, 2) if nodes * per_node > 1
    ]
    cases += [(op, ranks, nodes) for op in _COLLECTIVES for ranks, nodes in groups if ranks > 1]
    return tuple(
        LinkSample(op, ranks, nodes, size, collective_us(device, op, ranks, nodes, size, efficiency), True)
        for op, ranks, nodes in cases
        for size in _SAMPLED_BYTES
    )
