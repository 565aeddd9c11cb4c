"""The time of a transfer: the device's measured collectives inside an NVLink domain, the network between."""

import math
from typing import Literal

from pipeline.analytic.rates import device_rates
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.profile import LinkOp, LinkSample
from pipeline.spec.rates import bus_share, joined_us

_COLLECTIVES: tuple[LinkOp, ...] = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_SAMPLED_BYTES = tuple(2**power for power in (10, 18, 22, 26, 30, 40))
_SAMPLED_DOMAINS = (2, 4, 16, 256)
_HOP_US = 1.0
"""For each rank of a ring beyond the largest group that was timed: the step from 4 ranks to 8 shows it."""


def nodes_spanned(ranks: int, stride: int, devices_per_node: int) -> int:
    """The nodes, or domains, under a group of `ranks` ranks that lie `stride` apart."""
    return min(ranks, math.ceil(ranks * stride / devices_per_node))


def reached(places: float, choices: int) -> float:
    """How many of `places` a token's `choices` experts lie in, on average, if routing is even."""
    return places * (1 - (1 - 1 / places) ** choices)


class Fabric:
    """Hosts lie in domains, which NVLink or its like joins. In most clusters a domain is one host."""

    def __init__(
        self, device: Device, devices_per_node: int | None = None, efficiency: Efficiency | None = None
    ) -> None:
        self.device, self.efficiency = device, efficiency or Efficiency()
        self.rates, self.domain = device_rates(device), device.domain(devices_per_node)
        self.network_bytes_per_us = device.inter_node_bytes_per_s * self.efficiency.inter_node / 1e6

    def domains(self, ranks: int, stride: int) -> int:
        """The domains under the worst-placed group of `ranks` ranks that lie `stride` apart."""
        width = ranks * stride
        if self.device.nvlink_domain and width < self.domain and self.domain % width:
            return 2  # Groups of 32 do not tile a rack of 72.
        return nodes_spanned(ranks, stride, self.domain)

    def collective_us(self, op: LinkOp, ranks: int, stride: int, size_bytes: float) -> float:
        """`size_bytes` is the whole buffer, as nccl-tests counts it."""
        return self.over_domains_us(op, ranks, self.domains(ranks, stride), size_bytes)

    def over_domains_us(self, op: LinkOp, ranks: int, domains: int, size_bytes: float) -> float:
        if ranks == 1:
            return 0.0
        if op == "send_recv":
            # To one peer, at the rate of an exchange between two.
            local = self._inside_us("all_to_all", 2, 2 * size_bytes)
            return local if domains == 1 else self._network_us(2, size_bytes)
        local = ranks / domains
        if domains == 1:
            return self._inside_us(op, local, size_bytes)
        if op == "all_to_all":
            inside = self._inside_us(op, local, size_bytes / domains)
            return joined_us(inside, self._network_us(domains, size_bytes * bus_share(op, domains)))
        # A ring leaves each domain over as many network cards as it has ranks there.
        ring_bytes = size_bytes * bus_share(op, ranks)
        inside = self._inside_us(op, local, ring_bytes / bus_share(op, local)) if local > 1 else 0.0
        passes = 2 if op == "all_reduce" else 1
        return max(inside, ring_bytes / local / self.network_bytes_per_us) + passes * self._latency_us(
            domains
        )

    def dispatch_us(self, dispatcher: str, ranks: int, stride: int, token_bytes: float, top_k: int) -> float:
        """One dispatch or combine of a rank's `token_bytes`, each token going to `top_k` experts."""
        domains, efficiency = self.domains(ranks, stride), self.efficiency
        local = ranks / domains
        if dispatcher == "allgather":
            return (
                self.over_domains_us("all_gather", ranks, domains, token_bytes * ranks) / efficiency.exchange
            )
        if dispatcher == "alltoall":
            inside = self._inside_us("all_to_all", local, token_bytes * top_k / domains)
            crossings = top_k * (1 - 1 / domains)
        else:
            # A token goes once to each rank that holds any of its experts, and once over the network to each
            # domain, which passes it on.
            kernel: Literal["deepep", "hybridep"] = "deepep" if dispatcher == "deepep" else "hybridep"
            inside = self.rates.dispatch_us(kernel, token_bytes * reached(ranks, top_k))
            crossings = reached(domains, top_k) * (1 - 1 / domains)
        if domains == 1:
            return inside / efficiency.exchange
        network = self._network_us(domains, token_bytes * crossings / efficiency.network_exchange)
        return joined_us(inside / efficiency.exchange, network)

    def _inside_us(self, op: LinkOp, ranks: float, size_bytes: float) -> float:
        assert op != "send_recv"
        if ranks <= 1:
            return 0.0
        device = self.device
        if device.mesh and ranks < device.devices_per_node:
            size_bytes *= (device.devices_per_node - 1) / (ranks - 1)
        hops = (2 if op == "all_reduce" else op != "all_to_all") * (ranks - 1)
        if device.intra_node_latency_us:
            latency_us = hops * device.intra_node_latency_us
        else:
            latency_us = hops * _HOP_US * max(0, 1 - self.rates.rate(op, "bf16", ranks).size / ranks)
        return self.rates.collective_us(op, ranks, size_bytes) + latency_us

    def _latency_us(self, domains: int) -> float:
        return math.log2(domains) * (
            self.device.inter_node_latency_us or self.efficiency.inter_node_latency_us
        )

    def _network_us(self, domains: int, size_bytes: float) -> float:
        start_us = self.rates.rate("all_to_all").start_us
        return start_us + self._latency_us(domains) + size_bytes / self.network_bytes_per_us


def estimate_links(
    device: Device, devices_per_node: int | None = None, efficiency: Efficiency | None = None
) -> tuple[LinkSample, ...]:
    """Samples for groups of every kind. A sample's `nodes` counts domains."""
    fabric = Fabric(device, devices_per_node, efficiency)
    locals_ = sorted({2**power for power in range(fabric.domain.bit_length())} | {fabric.domain})
    groups = [(local * domains, domains) for domains in (1, *_SAMPLED_DOMAINS) for local in locals_]
    cases: list[tuple[LinkOp, int, int]] = [
        ("send_recv", 2, domains) for domains in (1, 2) if domains * fabric.domain > 1
    ]
    cases += [(op, ranks, domains) for op in _COLLECTIVES for ranks, domains in groups if ranks > 1]
    return tuple(
        LinkSample(*case, size, fabric.over_domains_us(*case, size), True)
        for case in cases
        for size in _SAMPLED_BYTES
    )
