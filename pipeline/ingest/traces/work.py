"""Turns events into pieces of work, each with its class, its term and the moment at which it was launched."""

import re
from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.ingest.traces import classes
from pipeline.ingest.traces.events import (
    ANNOTATION,
    COPY,
    KERNEL,
    LAUNCH,
    OPERATOR,
    Columns,
    Events,
    Floats,
    Ints,
    Mask,
    look_up,
)
from pipeline.ingest.traces.intervals import inside
from pipeline.ingest.traces.shapes import Collective
from pipeline.spec.trace import CLASSES, COLLECTIVES, COMPUTE_CLASSES, COPIES, IDLE

STEP_NAME = re.compile(r"ProfilerStep#(\d{1,12})")
FORWARD, BACKWARD, OPTIMIZER, FORWARD_TRAFFIC, BACKWARD_TRAFFIC, GRADIENT_SYNC, OTHER = range(7)
"""The terms, in the order in which they claim time that overlaps."""
FIRST_COLLECTIVE = len(COMPUTE_CLASSES)
COPIES_INDEX, IDLE_INDEX = CLASSES.index(COPIES), CLASSES.index(IDLE)


class Work(NamedTuple):
    """In the order of the starts. Pieces in the class idle are what the host was in meanwhile."""

    name: Ints
    start_us: Floats
    end_us: Floats
    kernel_class: Ints
    """An index into CLASSES."""
    launched_us: Floats
    """NaN if the trace began too late to see it."""
    calls: Ints
    """1, but 0 for the later pieces of an operator that calls others."""
    collective: Ints
    """An index into the details, or -1."""
    term: Ints

    def where(self, chosen: Mask | Ints) -> "Work":
        return Work(*(column[chosen] for column in self))  # type: ignore[arg-type]

    @property
    def is_collective(self) -> Mask:
        return (self.kernel_class >= FIRST_COLLECTIVE) & (self.kernel_class < COPIES_INDEX)


def by_name(events: Events, judge: Callable[[str], object]) -> Ints:
    """`judge` of each distinct name, to be indexed by a column of names."""
    return np.array([judge(name) for name in events.names], np.int64)


def _index(kernel_class: str | None) -> int:
    return -1 if kernel_class is None else CLASSES.index(kernel_class)


def device_work(events: Events, device: Columns) -> Work:
    every = events.columns
    launches, operators = every.where(every.kind == LAUNCH), every.where(every.kind == OPERATOR)
    launch = look_up(device.correlation, launches.correlation)
    launched_us = np.append(launches.start_us, np.nan)[launch] if launches.kind.size else device.start_us
    named = by_name(events, lambda name: _index(classes.kernel_class(name)))
    # A kernel whose name says nothing takes the class of the operator that launched it.
    of_operator = np.append(named[operators.name], -1)[look_up(device.external, operators.external)]
    of_operator[(of_operator < 0) | (of_operator >= FIRST_COLLECTIVE)] = _index("elementwise")
    found = np.where(named[device.name] < 0, of_operator, named[device.name])
    found[(found == _index("matmul")) & (of_operator == _index("experts"))] = _index("experts")
    # NCCL runs an all-to-all as sends and receives.
    stated = [
        _index(classes.collective_class(d.name)) if isinstance(d, Collective) else -1 for d in events.details
    ]
    of_call = np.array([*stated, -1])[device.detail]
    found = np.where((of_call >= 0) & (of_call != _index(COLLECTIVES[-1])), of_call, found)
    found[device.kind == COPY] = COPIES_INDEX
    calls = (device.kind == KERNEL).astype(np.int64)
    work = Work(device.name, device.start_us, device.end_us, found, launched_us, calls, device.detail, found)
    is_step = by_name(events, lambda name: bool(STEP_NAME.fullmatch(name)) or name.startswith("nccl:")) > 0
    frames = _own_time(every.where((every.kind == ANNOTATION) & ~is_step[every.name]))
    return _with_terms(
        events, _joined(work, frames._replace(kernel_class=np.full(frames.name.size, IDLE_INDEX)))
    )


def cpu_work(events: Events) -> Work:
    """Each moment of a thread belongs to its innermost operator."""
    every = events.columns
    is_step = by_name(events, lambda name: bool(STEP_NAME.fullmatch(name))) > 0
    host = every.where((every.kind >= OPERATOR) & ~is_step[every.name])
    # gloo's events last until the transfer ends, so they do not nest in the operator that began them.
    is_gloo = (by_name(events, lambda name: name.startswith("gloo:")) > 0)[host.name]
    transfers, none = host.where(is_gloo), np.full(int(is_gloo.sum()), -1)
    whole = Work(
        transfers.name, transfers.start_us, transfers.end_us, none, transfers.start_us, -none, none, none
    )
    work = _joined(_own_time(host.where(~is_gloo)), whole)
    annotations = set(host.name[host.kind == ANNOTATION].tolist())
    named = [_index(classes.operator_class(name, n in annotations)) for n, name in enumerate(events.names)]
    return _with_terms(events, work._replace(kernel_class=np.array(named, np.int64)[work.name]))


def _own_time(host: Columns) -> Work:
    """The pieces of each event in which none of the events nested in it runs."""
    host = host.where(np.argsort(host.thread, kind="stable"))
    owners, edges = array("q"), array("d")
    starts, ends, threads = (column.data for column in (host.start_us, host.end_us, host.thread))
    open_events: list[int] = []
    now = -np.inf

    def advance(until: float) -> None:
        nonlocal now
        while open_events:
            end = ends[open_events[-1]]
            if (stop := min(end, until)) > now:
                owners.append(open_events[-1])
                edges.extend((now, stop))
                now = stop
            if end > until:
                break
            open_events.pop()
        now = until

    for index, start in enumerate(starts):
        if index and threads[index] != threads[index - 1]:
            advance(np.inf)
        advance(start)
        open_events.append(index)
    advance(np.inf)
    owner, (start_us, end_us) = np.array(owners, np.int64), np.frombuffer(edges).reshape(-1, 2).T
    calls, none = np.zeros(owner.size, np.int64), np.full(owner.size, -1)
    calls[np.unique(owner, return_index=True)[1]] = 1
    return Work(host.name[owner], start_us, end_us, none, start_us, calls, none, none)


def _joined(first: Work, second: Work) -> Work:
    order = np.argsort(np.concatenate((first.start_us, second.start_us)), kind="stable")
    return Work(*(np.concatenate(pair)[order] for pair in zip(first, second, strict=True)))


def _with_terms(events: Events, work: Work) -> Work:
    every = events.columns

    def launched_in(prefix: str) -> Mask:
        chosen = (by_name(events, lambda name: name.startswith(prefix)) > 0)[every.name] & (
            every.kind >= OPERATOR
        )
        return inside(work.launched_us, every.start_us[chosen], every.end_us[chosen])

    found, computes = work.kernel_class, work.kernel_class < FIRST_COLLECTIVE
    in_optimizer, in_backward = (
        launched_in("Optimizer.step"),
        launched_in("autograd::engine::evaluate_function"),
    )
    found[computes & in_optimizer] = _index("optimizer")
    of_layers = [isinstance(d, Collective) and classes.is_layer_group(d.description) for d in events.details]
    layer_traffic = np.array([*of_layers, False])[work.collective] | (found == _index("all_to_all"))
    term = np.select(
        [
            found == _index("optimizer"),
            computes,
            layer_traffic | ((found == COPIES_INDEX) & ~in_optimizer),
            (found >= FIRST_COLLECTIVE) & (found <= _index("all_gather")),
        ],
        [OPTIMIZER, FORWARD + in_backward, FORWARD_TRAFFIC + in_backward, GRADIENT_SYNC],
        OTHER,
    )
    return work._replace(kernel_class=found, term=term)
