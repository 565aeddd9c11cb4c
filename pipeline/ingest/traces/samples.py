"""Timings of single kernels and collectives, from which a cluster's rates and links are estimated."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import cast, get_args

import numpy as np

from pipeline.ingest.traces.classes import collective_class
from pipeline.ingest.traces.events import KERNEL, OPERATOR, Columns, Events, Ints, look_up
from pipeline.ingest.traces.shapes import Collective, Shape
from pipeline.spec.profile import LinkOp, LinkSample
from pipeline.spec.rates import KernelSample
from pipeline.spec.trace import LARGE_MESSAGE_BYTES

_MOST_SHAPES = 200
_LEAST_SIDE = 32
_FILLING_FLOPS = 2e10
"""Without one kernel this large, the samples do not show the rate of a full device."""
_WAITED_BELOW = 0.6
"""A message with less than this share of a smaller one's bandwidth must have waited for a rank."""


def kernel_samples(events: Events, device: Columns | None) -> tuple[KernelSample, ...]:
    """The median time of each shape, for the shapes that take the most time. On a CPU `device` is None."""
    every = events.columns
    operators = every.where((every.kind == OPERATOR) & (every.detail >= 0))
    time_us = operators.end_us - operators.start_us
    if device is not None:
        kernels = device.where(device.kind == KERNEL)
        owner = _shaped_operator(every, operators, kernels)
        time_us = np.bincount(owner + 1, kernels.end_us - kernels.start_us, time_us.size + 1)[1:].astype(
            float
        )
    times: dict[int, list[float]] = defaultdict(list)
    for shape, one_us in zip(operators.detail.tolist(), time_us.tolist(), strict=True):
        # A sliver of a matrix runs a kernel of its own, and says nothing of the device's rate.
        if one_us > 0 and min(events.details[shape][3:]) >= _LEAST_SIDE:
            times[shape].append(one_us)
    leading = sorted(times, key=lambda shape: -sum(times[shape]))[:_MOST_SHAPES]
    found = sorted(
        KernelSample(*cast(Shape, events.details[shape]), round(float(np.median(times[shape])), 3))
        for shape in leading
    )
    if device is None:
        return tuple(found)
    # A GPU runs fp32 products in TF32 or not, by a switch that the trace does not show.
    filling = {sample[:2] for sample in found if sample.work >= _FILLING_FLOPS and sample.dtype != "fp32"}
    return tuple(sample for sample in found if sample[:2] in filling)


def _shaped_operator(every: Columns, shaped: Columns, kernels: Columns) -> Ints:
    """For each kernel, the place among `shaped` of the operator that launched it, or -1.

    A kernel names its innermost operator, and attention's shapes are on one further out.
    """
    operators = every.where(every.kind == OPERATOR)
    launcher = look_up(kernels.external, operators.external)
    if not shaped.kind.size:
        return np.full(launcher.size, -1, np.int64)
    place = np.searchsorted(shaped.start_us, operators.start_us[launcher], "right") - 1
    within = (operators.end_us[launcher] <= shaped.end_us[place]) & (
        operators.thread[launcher] == shaped.thread[place]
    )
    return np.where((launcher >= 0) & within, place, -1)


def link_samples(events: Events, device: Columns, devices_per_node: int) -> tuple[LinkSample, ...]:
    """The quickest call of each size: a collective's kernel also runs while it waits for the last rank."""
    calls = device.where(device.detail >= 0)
    quickest_us = np.full(len(events.details), np.inf)
    np.minimum.at(quickest_us, calls.detail, calls.end_us - calls.start_us)
    found = []
    for call, time_us in zip(events.details, quickest_us.tolist(), strict=True):
        if not isinstance(call, Collective) or not call.bytes or call.ranks < 2 or not 0 < time_us < np.inf:
            continue
        op, nodes = collective_class(call.name), _nodes(call, devices_per_node)
        # A send's kernel may carry several messages, and its group is not the pair that talks.
        if nodes and op in get_args(LinkOp) and op != "send_recv" and "coalesced" not in call.name:
            found.append(LinkSample(cast(LinkOp, op), call.ranks, nodes, call.bytes, round(time_us, 3)))
    return tuple(without_waits(found))


def _nodes(call: Collective, devices_per_node: int) -> int | None:
    members = [int(rank) for rank in re.findall(r"\d{1,7}", call.members)]
    if len(members) < 2 or members[1] <= members[0] or call.ranks > 2**20:
        return None
    if len(members) < call.ranks:
        members = list(
            range(members[0], members[0] + call.ranks * (members[1] - members[0]), members[1] - members[0])
        )
    return len({rank // devices_per_node for rank in members})


def without_waits(samples: Iterable[LinkSample]) -> Iterator[LinkSample]:
    """Drops the sizes at which even the quickest call waited, and the links seen with small messages only."""
    links: dict[tuple[str, int, int], dict[int, LinkSample]] = defaultdict(dict)
    for sample in sorted(samples, key=lambda sample: -sample.time_us):
        links[sample.op, sample.ranks, sample.nodes][sample.bytes] = sample
    for _, by_size in sorted(links.items()):
        own = sorted(by_size.values())
        kept = [
            one
            for place, one in enumerate(own)
            if all(one.time_us <= 1.5 * larger.time_us for larger in own[place:])
            and all(
                one.bytes / one.time_us >= _WAITED_BELOW * less.bytes / less.time_us for less in own[:place]
            )
        ]
        if kept and kept[-1].bytes >= LARGE_MESSAGE_BYTES:
            yield from kept
