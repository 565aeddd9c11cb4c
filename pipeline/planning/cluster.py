"""The machines that a job runs on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.planning.links import NO_LINKS, Links
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.recipe import Assumed


class StatedNetwork(NamedTuple):
    """What a measured run says of its network. None means not stated."""

    gbit_per_node: float | None = None
    allreduce_gb_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Cluster:
    device: Device | None
    """None where a profile's device is unknown."""
    nodes: int
    devices_per_node: int
    devices: int | None = None
    """Only for a run that took less than one node."""
    name: str | None = None
    links: Links = NO_LINKS
    """Those that were measured under its name."""
    network: StatedNetwork | None = None
    """None for a plan, which takes the device's own figure."""
    memory_bytes: int | None = None
    """It outranks the profile's and the device's."""
    memory_limit_bytes: int | None = None
    """By default, the memory less a reserve."""

    @property
    def nvlink_domain(self) -> int | None:
        """The devices of this job that share one, where that is more than a node's.

        A job that neither fits in one domain nor fills whole ones is placed in blocks of a power of two, as
        schedulers do: 64 of a rack's 72.
        """
        per_node, devices = self.devices_per_node, self.nodes * self.devices_per_node
        domain = min(self.device.domain(per_node), devices) if self.device else per_node
        if devices % domain:
            domain = per_node * 2 ** ((domain // per_node).bit_length() - 1)
        return domain if domain > per_node else None

    def with_network(self, device: Device, efficiency: Efficiency, assumed: Assumed) -> Device:
        """The device with the network that a run had."""
        if self.network is None or self.nodes == 1:
            return device
        if self.network.gbit_per_node:
            node_bytes_per_s = self.network.gbit_per_node * 1e9 / 8
        elif self.network.allreduce_gb_per_s:
            # A ring's bus bandwidth is what a whole node achieves over the network.
            node_bytes_per_s = self.network.allreduce_gb_per_s * 1e9 / efficiency.inter_node
        elif device.inter_node_assumed:
            node_bytes_per_s = device.inter_node_bytes_per_s * self.devices_per_node
            assumed["inter_node_gbit_per_node"] = f"{node_bytes_per_s * 8 / 1e9:.0f}"
            return device
        else:
            return device
        rate = node_bytes_per_s / self.devices_per_node
        return replace(device, inter_node_bytes_per_s=rate, inter_node_assumed=False)
