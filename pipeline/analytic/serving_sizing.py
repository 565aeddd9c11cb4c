"""Choosing a deployment under continuous batching: the layouts worth trying, and the best load for each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.analytic.inference import check_deployment
from pipeline.analytic.inference_memory import CachePool
from pipeline.analytic.inference_weights import cuts_scale_blocks, least_weight_bytes
from pipeline.analytic.serving import Replica, steady_state
from pipeline.analytic.shardings import tp_sizes
from pipeline.spec.errors import InputError
from pipeline.spec.inference import Deployment, Targets, total_latency
from pipeline.spec.serving import Service, ServingConstants, ServingEstimate

_PP_SIZES = (2, 3, 4, 6, 8, 12, 16)
_WIDEST_EP = 384
_FAST_LINK_BYTES_PER_S = 100e9
_LOADS = 160
"""How many loads are tried for a layout: every small one, and steps of 5% or less among the large."""


class Layout(NamedTuple):
    tp: int
    pp: int = 1
    ep: int = 1
    attention_dp: int = 1

    @property
    def devices(self) -> int:
        return self.tp * self.pp * self.attention_dp


class Pins(NamedTuple):
    """What the user gave stays as it is. None is left to the ranking."""

    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    attention_dp: int | None = None


def serving_layouts(pattern: Deployment, budget: int, pins: Pins = Pins()) -> list[Layout]:  # noqa: B008
    """Each layout that the engines can launch within the budget, fewest devices first."""
    found = {
        layout
        for layout in _candidates(pattern, budget, pins)
        if layout.devices <= budget and pins.ep in (None, layout.ep) and _is_legal(pattern, layout)
    }
    return sorted(found, key=lambda layout: (layout.devices, layout.pp, layout.attention_dp, layout.ep))


def _candidates(pattern: Deployment, budget: int, pins: Pins) -> Iterator[Layout]:
    device, experts = pattern.device, pattern.model.experts
    per_node, domain = device.devices_per_node, device.domain()
    whole = [tp for tp in tp_sizes(pattern.model) if per_node % tp == 0 or tp % per_node == 0]
    widest = max(tp for tp in whole if tp <= domain)
    for tp in [pins.tp] if pins.tp else [tp for tp in whole if tp <= 2 * domain]:
        # As the engines' guides advise: stages come in only once tp fills the fast link, or without one.
        wants_stages = pins.tp or tp == widest or device.intra_node_bytes_per_s < _FAST_LINK_BYTES_PER_S
        stages = [pins.pp] if pins.pp else [1, *(_PP_SIZES if wants_stages else ())]
        ranks = [pins.attention_dp] if pins.attention_dp else [1]
        if experts and not pins.attention_dp and (pins.tp or tp <= per_node):
            ranks += [size // tp for size in _expert_groups(pattern, budget, pins.ep) if size % tp == 0]
        for attention_dp in ranks:
            own = {tp * attention_dp, *([1] if attention_dp == 1 else [])} if experts else {1}
            for ep in [pins.ep] if pins.ep else own:
                plain = attention_dp == 1 and ep == 1
                yield from (Layout(tp, pp, ep, attention_dp) for pp in (stages if plain else stages[:1]))


def _expert_groups(pattern: Deployment, budget: int, ep: int | None) -> set[int]:
    """Sizes that divide the experts and share out nodes evenly, and the whole budget."""
    assert pattern.model.experts, "only a model with experts has such groups"
    count, per_node = pattern.model.experts.count, pattern.device.devices_per_node
    most = min(budget, count, _WIDEST_EP)
    sizes = {size for size in range(2, most + 1) if count % size == 0} | {most - most % per_node}
    return {ep} if ep else {size for size in sizes if size and (per_node % size == 0 or size % per_node == 0)}


def _is_legal(pattern: Deployment, layout: Layout) -> bool:
    deployment = replace(pattern, dp=1, **layout._asdict())
    try:
        check_deployment(deployment)
    except InputError:
        return False
    return not cuts_scale_blocks(deployment)


def fitting_replica(service: Service, layout: Layout) -> Replica | None:
    """None if the layout cannot hold the weights and one sequence."""
    deployment = replace(service.deployment, **layout._asdict())
    if least_weight_bytes(deployment) > layout.devices * deployment.memory_limit_bytes:
        return None
    replica = Replica(replace(service, deployment=deployment))
    return replica if replica.capacity else None


def smallest_layout(service: Service) -> Layout | None:
    """The fewest devices that hold the model."""
    layouts = serving_layouts(service.deployment, 16 * service.deployment.device.domain())
    return next((layout for layout in layouts if fitting_replica(service, layout)), None)


def fitting_tps(service: Service) -> dict[Layout, int]:
    """Each tp that holds the model without attention dp, in order, and the sequences that it has room for."""
    pattern, capacities = service.deployment, {}
    for tp in tp_sizes(pattern.model):
        # Experts that cannot be split so many ways are dealt out instead.
        layouts = (Layout(tp, pattern.pp, ep) for ep in (1, tp))
        if layout := next((each for each in layouts if _is_legal(pattern, each)), None):
            capacities[layout] = CachePool(
                replace(pattern, **layout._asdict()), service.step_tokens
            ).sequences
    return {layout: sequences for layout, sequences in capacities.items() if sequences}


def _counts(most: int) -> NDArray[np.int64]:
    return np.unique(np.geomspace(1, most, _LOADS).round().astype(np.int64))


def _loads(replica: Replica) -> NDArray[np.int64]:
    """Each attention rank gets as many sequences as the others."""
    ranks = replica.service.deployment.attention_dp
    return _counts(max(1, replica.offline_running // ranks)) * ranks


def best_load(
    replica: Replica, constants: ServingConstants, targets: Targets, replicas: range, by_cost: bool
) -> ServingEstimate:
    """The best that the layout can do. If it cannot meet the targets, this is its lightest load.

    A given concurrency is spread over the best count in `replicas`. An open one is raised as far as the
    targets allow, on the most replicas.
    """
    service = replica.service
    concurrency, deployment = service.concurrency, service.deployment
    if concurrency is None and not any(targets):
        return replica.estimate(replace(service, deployment=replace(deployment, dp=replicas[-1])), constants)
    if concurrency is None:
        requests = _loads(replica)
        counts = np.full(len(requests), replicas[-1])
    else:
        counts = _counts(min(replicas[-1], concurrency)) if len(replicas) > 1 else np.array(replicas)
        counts = counts[::-1]
        requests = -(-concurrency // counts)
    steady = steady_state(replica.costs, replica.load(requests), constants)
    total_s = total_latency(steady.ttft_s, steady.tpot_s, deployment.generate_len)
    meets = np.ones(len(requests), dtype=bool)
    for target_ms, time_s in zip(targets, (steady.ttft_s, steady.tpot_s, total_s), strict=True):
        meets &= time_s * 1e3 <= (target_ms or np.inf)
    # A queue makes every token cheaper. It is accepted only where a target bounds it, or it cannot be helped.
    if not (targets.ttft_ms or targets.total_ms):
        meets &= steady.queue_s <= steady.queue_s[0]
    served = requests * counts if concurrency is None else np.full(len(counts), concurrency)
    merit = steady.tokens_per_s * served / requests / (counts if by_cost else 1)
    best = int(np.argmax(np.where(meets, merit, 0)))
    chosen = replace(
        service, deployment=replace(deployment, dp=int(counts[best])), concurrency=int(served[best])
    )
    return replica.estimate(chosen, constants)


def order_deployments(
    estimates: Sequence[ServingEstimate], targets: Targets, by_cost: bool
) -> list[ServingEstimate]:
    """The best first. Of two that tie, that is the one with fewer devices in a replica."""
    queue_is_bounded = bool(targets.ttft_ms or targets.total_ms)

    def key(estimate: ServingEstimate) -> tuple[float, ...]:
        total, each = estimate.tokens_per_s, estimate.tokens_per_s / estimate.deployment.devices
        merits = (-each, -total) if by_cost else (-total, -each)
        return (estimate.queue_s > 0 and not queue_is_bounded, *merits, estimate.deployment.replica_devices)

    return sorted(estimates, key=key)


class Curve(NamedTuple):
    """One replica, from its lightest load to a full cache."""

    requests: list[int]
    ttft_s: list[float]
    tpot_s: list[float]
    tokens_per_device_s: list[float]


def load_curve(service: Service, constants: ServingConstants) -> Curve:
    replica = Replica(service)
    loads = _loads(replica)
    requests = np.unique([*loads[::3], loads[-1]])
    steady = steady_state(replica.costs, replica.load(requests), constants)
    each = steady.tokens_per_s / service.deployment.replica_devices
    return Curve(requests.tolist(), steady.ttft_s.tolist(), steady.tpot_s.tolist(), each.tolist())
