"""Turns events into pieces of work, each with its class, its term and the moment at which it was launched."""

import re
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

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
    """1, but 0 for the other pieces of an operator that calls others."""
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
    launches, operators = every.kind == LAUNCH, every.kind == OPERATOR
    launched_us = device.start_us
    if launches.any():
        launched_us = np.append(every.start_us[launches], np.nan)[
            look_up(device.correlation, every.correlation[launches])
        ]
    named = by_name(events, lambda name: _index(classes.kernel_class(name))).astype(np.int8)
    # A kernel whose name says nothing takes the class of the operator that launched it.
    of_operator = np.append(named[every.name[operators]], np.int8(-1))[
        look_up(device.external, every.external[operators])
    ]
    of_operator[(of_operator < 0) | (of_operator >= FIRST_COLLECTIVE)] = _index("elementwise")
    found = np.where(named[device.name] < 0, of_operator, named[device.name])
    found[(found == _index("matmul")) & (of_operator == _index("experts"))] = _index("experts")
    # NCCL runs an all-to-all as sends and receives.
    stated = [
        _index(classes.collective_class(d.name)) if isinstance(d, Collective) else -1 for d in events.details
    ]
    of_call = np.array([*stated, -1], np.int8)[device.detail]
    found = np.where((of_call >= 0) & (of_call != _index(COLLECTIVES[-1])), of_call, found)
    found[device.kind == COPY] = COPIES_INDEX
    calls = (device.kind == KERNEL).astype(np.int8)
    work = Work(device.name, device.start_us, device.end_us, found, launched_us, calls, device.detail, found)
    is_step = by_name(events, lambda name: bool(STEP_NAME.fullmatch(name)) or name.startswith("nccl:")) > 0
    frames = _own_time(every, (every.kind == ANNOTATION) & ~is_step[every.name])
    return _with_terms(
        events, _joined(work, frames._replace(kernel_class=np.full(frames.name.size, IDLE_INDEX, np.int8)))
    )


def cpu_work(events: Events) -> Work:
    """Each moment of a thread belongs to its innermost operator."""
    every = events.columns
    is_step = by_name(events, lambda name: bool(STEP_NAME.fullmatch(name))) > 0
    host = (every.kind >= OPERATOR) & ~is_step[every.name]
    # gloo's events last until the transfer ends, so they do not nest in the operator that began them.
    is_gloo = (by_name(events, lambda name: name.startswith("gloo:")) > 0)[every.name]
    transfers = every.where(host & is_gloo)
    work = _joined(
        _own_time(every, host & ~is_gloo), _host_work(transfers.name, transfers.start_us, transfers.end_us)
    )
    annotations = set(np.unique(every.name[every.kind == ANNOTATION]).tolist())
    named = [_index(classes.operator_class(name, n in annotations)) for n, name in enumerate(events.names)]
    return _with_terms(events, work._replace(kernel_class=np.array(named, np.int8)[work.name]))


def _own_time(every: Columns, chosen: Mask) -> Work:
    """The pieces of each chosen event in which none of the events nested in it runs."""
    places = np.flatnonzero(chosen)
    places = places[np.argsort(every.thread[places], kind="stable")]
    owners, edges = array("i"), array("d")
    starts, ends, threads = (column.data for column in (every.start_us, every.end_us, every.thread))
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

    thread = None
    for index in places.data:
        if threads[index] != thread:
            advance(np.inf)
        thread = threads[index]
        advance(starts[index])
        open_events.append(index)
    advance(np.inf)
    owner = np.frombuffer(owners, np.intc)
    pieces = _host_work(every.name[owner], *np.frombuffer(edges).reshape(-1, 2).T)
    # Of an event's pieces, one counts as its call.
    counted = np.empty(every.kind.size, np.intc)
    counted[owner] = np.arange(owner.size, dtype=np.intc)
    return pieces._replace(calls=(counted[owner] == np.arange(owner.size, dtype=np.intc)).astype(np.int8))


def _host_work(name: Ints, start_us: Floats, end_us: Floats) -> Work:
    none = np.full(name.size, -1, np.int8)
    return Work(name, start_us, end_us, none, start_us, -none, none, none)


def _joined(first: Work, second: Work) -> Work:
    order = np.argsort(np.concatenate((first.start_us, second.start_us)), kind="stable").astype(np.intc)
    # The host's work is launched as it starts, and one column for both saves memory.
    joined: dict[tuple[int, int], Any] = {}
    for pair in zip(first, second, strict=True):
        if (key := (id(pair[0]), id(pair[1]))) not in joined:
            joined[key] = np.concatenate(pair)[order]
    return Work(*(joined[id(one), id(other)] for one, other in zip(first, second, strict=True)))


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
    backward = in_backward.astype(np.int8)
    term = np.select(
        [
            found == _index("optimizer"),
            computes,
            layer_traffic | ((found == COPIES_INDEX) & ~in_optimizer),
            (found >= FIRST_COLLECTIVE) & (found <= _index("all_gather")),
        ],
        [np.int8(OPTIMIZER), FORWARD + backward, FORWARD_TRAFFIC + backward, np.int8(GRADIENT_SYNC)],
        np.int8(OTHER),
    )
    return work._replace(kernel_class=found, term=term)
