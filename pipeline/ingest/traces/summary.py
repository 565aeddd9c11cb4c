"""Adds up a trace's work by step, class, kernel and process group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipeline.ingest.traces import work as terms
from pipeline.ingest.traces.classes import lasting_name
from pipeline.ingest.traces.events import OPERATOR, Events, Floats, Ints
from pipeline.ingest.traces.intervals import covered, uncovered, union
from pipeline.ingest.traces.shapes import Collective
from pipeline.ingest.traces.work import COPIES_INDEX, FIRST_COLLECTIVE, IDLE_INDEX, STEP_NAME, Work
from pipeline.spec.trace import CLASSES, IDLE, ClassTime, GroupTime, KernelTime, Totals, TraceStep

LEADING_KERNELS = 300
_S_PER_US = 1e-6


class Window(NamedTuple):
    """A step, on the host's clock."""

    step: int
    start_us: float
    end_us: float


class Summary(NamedTuple):
    whole: Totals
    steps: list[TraceStep]
    classes: list[ClassTime]
    kernels: list[KernelTime]
    groups: list[GroupTime]


def step_windows(events: Events) -> list[Window]:
    every = events.columns
    numbers = terms.by_name(events, lambda name: int(m[1]) if (m := STEP_NAME.fullmatch(name)) else -1)
    steps = every.where((numbers[every.name] >= 0) & (every.kind >= OPERATOR))
    found = map(Window, numbers[steps.name].tolist(), steps.start_us.tolist(), steps.end_us.tolist())
    return sorted({window.step: window for window in found}.values(), key=lambda window: window.start_us)


def summarise(events: Events, work: Work, windows: list[Window], on_device: bool) -> Summary:
    """Without windows, all the work is one step, numbered 0."""
    is_busy = work.kernel_class != IDLE_INDEX
    busy_us = union(work.start_us[is_busy], work.end_us[is_busy])
    low_us, high_us = float(busy_us[0][0]), float(busy_us[1][-1])
    steps = _by_step(work, windows) if windows else [(Window(0, low_us, high_us), work)]
    if windows and not on_device:
        low_us, high_us = min(low_us, windows[0].start_us), max(high_us, windows[-1].end_us)
    summary = Summary(
        _totals(work, _exposed_s(work, work.kernel_class, IDLE_INDEX), high_us - low_us), [], [], [], []
    )
    names = [lasting_name(name) for name in events.names]
    for window, pieces in steps:
        own = pieces.where(pieces.kernel_class != IDLE_INDEX)
        if not own.name.size:
            continue
        summary.kernels.extend(_kernel_times(pieces, window.step, names, busy_us))
        if on_device:
            first_us = float(own.start_us[0])
            span_us, waited_us = float(own.end_us.max()) - first_us, _waited_us(first_us, window, busy_us)
        else:
            end_us = max(window.end_us, float(own.start_us[-1]))
            own = own._replace(end_us=np.minimum(own.end_us, end_us))
            span_us, waited_us = end_us - window.start_us, 0.0
        _add_step(summary, window, own, span_us, waited_us)
        summary.groups.extend(_group_times(events, own, window.step))
    return summary._replace(kernels=_leading(summary.kernels))


def _by_step(work: Work, windows: list[Window]) -> Iterable[tuple[Window, Work]]:
    """Work that was launched before the first step, or before the trace began, belongs to no step."""
    order = np.argsort(work.launched_us, kind="stable")
    moments = [*(window.start_us for window in windows), np.nextafter(windows[-1].end_us, np.inf)]
    edges = np.searchsorted(work.launched_us, moments, sorter=order).tolist()
    for window, (first, last) in zip(windows, pairwise(edges), strict=True):
        yield window, work.where(np.sort(order[first:last]))


def _waited_us(first_us: float, window: Window, busy_us: tuple[Floats, Floats]) -> float:
    """The device's free time before a step's first work: since its last work, or since the step began."""
    place = int(np.searchsorted(busy_us[0], first_us, "right")) - 1
    if busy_us[0][place] < first_us:
        return 0.0
    return max(first_us - (float(busy_us[1][place - 1]) if place else window.start_us), 0.0)


def _exposed_s(work: Work, rank: Ints, ranks: int) -> Floats:
    """For each rank, the time in which its work runs and none of a lower rank does."""
    so_far = np.zeros(ranks + 1)
    for most in np.unique(rank[rank < ranks]).tolist():
        so_far[most + 1 :] = covered(work.start_us[rank <= most], work.end_us[rank <= most])
    return np.diff(so_far) * _S_PER_US


def _totals(work: Work, exposed_s: Floats, span_us: float) -> Totals:
    comm, span_s = work.is_collective, span_us * _S_PER_US
    return Totals(
        kernels=int(work.calls.sum(where=work.kernel_class != IDLE_INDEX)),
        span_s=span_s,
        compute_s=float(exposed_s[:FIRST_COLLECTIVE].sum()),
        comm_s=covered(work.start_us[comm], work.end_us[comm]) * _S_PER_US,
        exposed_comm_s=float(exposed_s[FIRST_COLLECTIVE:COPIES_INDEX].sum()),
        exposed_copies_s=float(exposed_s[COPIES_INDEX]),
        idle_s=max(span_s - float(exposed_s.sum()), 0.0),
    )


def _add_step(summary: Summary, window: Window, work: Work, span_us: float, waited_us: float) -> None:
    exposed_s = _exposed_s(work, work.kernel_class, IDLE_INDEX)
    totals, term_s = _totals(work, exposed_s, span_us), _exposed_s(work, work.term, terms.OTHER).tolist()
    summary.steps.append(
        TraceStep(
            window.step,
            host_s=(window.end_us - window.start_us) * _S_PER_US,
            step_time_s=(span_us + waited_us) * _S_PER_US,
            totals=totals,
            forward_s=term_s[terms.FORWARD] + term_s[terms.FORWARD_TRAFFIC],
            backward_s=term_s[terms.BACKWARD] + term_s[terms.BACKWARD_TRAFFIC],
            optimizer_s=term_s[terms.OPTIMIZER],
            gradient_sync_s=term_s[terms.GRADIENT_SYNC],
        )
    )
    for index in np.unique(work.kernel_class).tolist():
        own = work.kernel_class == index
        calls = int(
            own.sum() if index == COPIES_INDEX and not work.calls[own].any() else work.calls[own].sum()
        )
        time_s = covered(work.start_us[own], work.end_us[own]) * _S_PER_US
        summary.classes.append(ClassTime(window.step, CLASSES[index], calls, time_s, float(exposed_s[index])))
    idle_s = totals.idle_s + waited_us * _S_PER_US
    summary.classes.append(ClassTime(window.step, IDLE, 0, idle_s, idle_s))


def _kernel_times(
    work: Work, step: int, names: list[str], busy_us: tuple[Floats, Floats]
) -> Iterator[KernelTime]:
    time_us, on_host = work.end_us - work.start_us, work.kernel_class == IDLE_INDEX
    time_us[on_host] = uncovered(work.start_us[on_host], work.end_us[on_host], *busy_us)
    keys = work.name.astype(np.int64) * len(CLASSES) + work.kernel_class
    kernels = np.unique(keys)
    kernel = np.searchsorted(kernels, keys)
    calls = np.bincount(kernel, np.maximum(work.calls, work.kernel_class == COPIES_INDEX))
    sums: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(2))
    for key, figures in zip(
        kernels.tolist(), np.column_stack((calls, np.bincount(kernel, time_us))), strict=True
    ):
        name, class_index = divmod(key, len(CLASSES))
        sums[CLASSES[class_index], names[name]] += figures
    for (kernel_class, lasting), (count, total_us) in sorted(sums.items()):
        yield KernelTime(step, kernel_class, lasting, int(count), max(float(total_us), 0.0) * _S_PER_US)


def _leading(rows: list[KernelTime]) -> list[KernelTime]:
    totals_s: dict[tuple[str, str], float] = defaultdict(float)
    for row in rows:
        totals_s[row.kernel_class, row.kernel] += row.time_s
    leading = set(sorted(totals_s, key=lambda key: -totals_s[key])[:LEADING_KERNELS])
    return [row for row in rows if (row.kernel_class, row.kernel) in leading]


def _group_times(events: Events, work: Work, step: int) -> Iterator[GroupTime]:
    comm = work.where(work.is_collective)
    details: dict[str, list[int]] = defaultdict(list)
    for index in np.unique(comm.collective).tolist():
        detail = events.details[index] if index >= 0 else None
        details[detail.members if isinstance(detail, Collective) else ""].append(index)
    for members, indices in sorted(details.items()):
        own = np.isin(comm.collective, indices)
        yield GroupTime(step, members, covered(comm.start_us[own], comm.end_us[own]) * _S_PER_US)
