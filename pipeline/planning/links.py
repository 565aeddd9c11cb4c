"""Which links a job is priced with: the cluster's measured ones, the profile's, or a spec sheet's."""

from dataclasses import replace
from typing import NamedTuple

from pipeline.analytic.links import Fabric, estimate_links
from pipeline.curves.links import LinkCurves, scope
from pipeline.spec.curves import LinkPoint
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.problem import Job
from pipeline.spec.profile import LinkOp

_LARGE_MESSAGE_BYTES = 2**28


class Links(NamedTuple):
    points: tuple[LinkPoint, ...]
    notes: tuple[str, ...] = ()

    @property
    def scopes(self) -> set[str]:
        return {scope(point.nodes) for point in self.points}


NO_LINKS = Links(())


def with_cluster(own: tuple[LinkPoint, ...], cluster: Links, elsewhere: bool) -> Links:
    """The cluster's links displace assumed ones, and measured ones too if the profile is from `elsewhere`."""
    covered = cluster.scopes
    kept = [
        point
        for point in own
        if scope(point.nodes) not in covered or (point.label == "measured" and not elsewhere)
    ]
    groups = {point[:3] for point in kept}
    added = [point for point in cluster.points if point[:3] not in groups]
    return Links(tuple(sorted(kept + added)), cluster.notes if added or not cluster.points else ())


def by_domain(points: tuple[LinkPoint, ...], job: Job) -> tuple[LinkPoint, ...]:
    """Benchmarks count hosts, and prices count NVLink domains, which those hosts are taken to fill."""
    hosts = job.domain // job.devices_per_node
    if hosts == 1:
        return points
    moved = (p if p.label == "estimated" else p._replace(nodes=-(-p.nodes // hosts)) for p in points)
    return tuple(sorted({(p.op, p.ranks, p.nodes, p.bytes): p for p in moved}.values()))


def placed(device: Device, nvlink_domain: int | None, devices_per_node: int) -> Device:
    """The device with the domain that a job has, on hosts of which it may use only some devices."""
    hosts = (nvlink_domain or 0) // devices_per_node
    return replace(device, nvlink_domain=hosts * max(devices_per_node, device.devices_per_node) or None)


def with_spec_sheet(links: Links, device: Device | None, efficiency: Efficiency | None, job: Job) -> Links:
    """Where the job needs a link that nothing has measured, the device's own figure stands in."""
    needed = {scope(nodes) for nodes, used in ((1, job.devices_per_node > 1), (2, job.domains > 1)) if used}
    missing = needed - links.scopes
    if device is None or not missing:
        return links
    samples = estimate_links(
        placed(device, job.nvlink_domain, job.devices_per_node), job.devices_per_node, efficiency
    )
    added = [LinkPoint(*s[:5], 1, 0.0, "estimated") for s in samples if scope(s.nodes) in missing]
    rates = {
        scope(1): f"{device.intra_node_bytes_per_s / 1e9:g} GB/s",
        scope(2): f"{device.inter_node_bytes_per_s * 8 / 1e9:g} Gbit/s",
    }
    notes = [
        f"The profile has no {where} link: {rates[where]} a device is assumed, as is usual for {device.name}."
        for where in sorted(missing)
    ]
    return Links(tuple(sorted((*links.points, *added))), (*links.notes, *notes))


def as_measured(device: Device, cluster: Links, efficiency: Efficiency, has_experts: bool) -> Device:
    """The device with the link speeds that its cluster showed, for the traffic inside estimated blocks."""
    curves, per_node = LinkCurves(cluster.points), device.devices_per_node

    def speed(op: LinkOp, ranks: int, nodes: int) -> float:
        if scope(nodes) not in cluster.scopes or ranks < 2:
            return 1.0
        expected_us = Fabric(device, None, efficiency).over_domains_us(op, ranks, nodes, _LARGE_MESSAGE_BYTES)
        return expected_us / curves.at(op, ranks, nodes, _LARGE_MESSAGE_BYTES).time_us

    across = speed("all_to_all", 8 * per_node, 8) if has_experts else speed("all_reduce", 2, 2)
    return replace(
        device,
        intra_node_bytes_per_s=device.intra_node_bytes_per_s * speed("all_reduce", per_node, 1),
        inter_node_bytes_per_s=device.inter_node_bytes_per_s * across,
        inter_node_assumed=device.inter_node_assumed and scope(2) not in cluster.scopes,
    )
