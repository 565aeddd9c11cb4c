"""Adds up a trace's work by step, class, kernel and process group."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.ingest.traces import work as terms
from pipeline.ingest.traces.classes import lasting_name
from pipeline.ingest.traces.events import OPERATOR, Events, Floats, Ints, Numbered
from pipeline.ingest.traces.intervals import covered, uncovered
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
    busy = work.where(is_busy)
    low_us, high_us = float(busy.start_us[0]), float(busy.end_us.max())
    time_us = work.end_us - work.start_us
    time_us[~is_busy] = uncovered(work.start_us[~is_busy], work.end_us[~is_busy], busy.start_us, busy.end_us)
    if windows:
        owner = np.searchsorted([window.start_us for window in windows], work.launched_us, "right") - 1
        owner[~(work.launched_us <= windows[-1].end_us)] = -1
    else:
        windows, owner = [Window(0, low_us, high_us)], np.zeros(work.name.size, np.int64)
    if not on_device:
        low_us, high_us = min(low_us, windows[0].start_us), max(high_us, windows[-1].end_us)
    kernels = list(_kernel_times(events, work, time_us, owner, windows))
    summary = Summary(
        _totals(busy, _exposed_s(busy, busy.kernel_class, IDLE_INDEX), high_us - low_us), [], [], kernels, []
    )
    owner, reach_us = owner[is_busy], np.maximum.accumulate(busy.end_us)
    order = np.argsort(owner, kind="stable")
    edges = np.searchsorted(owner[order], np.arange(len(windows) + 1))
    for index, window in enumerate(windows):
        places = order[edges[index] : edges[index + 1]]
        if not places.size:
            continue
        own = busy.where(places)
        if on_device:
            span_us = float(own.end_us.max() - own.start_us[0])
            # The device is free once the work before has ended; before the first work, once the step began.
            free_us = float(reach_us[places[0] - 1]) if places[0] else window.start_us
            waited_us = max(float(own.start_us[0]) - free_us, 0.0)
        else:
            own = own._replace(
                end_us=np.clip(own.end_us, own.start_us, None).clip(max=max(window.end_us, own.start_us[-1]))
            )
            span_us, waited_us = max(window.end_us, float(own.start_us[-1])) - window.start_us, 0.0
        _add_step(summary, window, own, span_us, waited_us)
        summary.groups.extend(_group_times(events, own, window.step))
    return summary


def _exposed_s(work: Work, rank: Ints, ranks: int) -> Floats:
    """For each rank, the time in which its work runs and none of a lower rank does."""
    so_far = np.zeros(ranks + 1)
    for most in np.unique(rank[rank < ranks]).tolist():
        so_far[most + 1 :] = covered(work.start_us[rank <= most], work.end_us[rank <= most])
    return np.diff(so_far) * _S_PER_US


def _totals(work: Work, exposed_s: Floats, span_us: float) -> Totals:
    comm, span_s = work.is_collective, span_us * _S_PER_US
    return Totals(
        kernels=int(work.calls.sum()),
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
    events: Events, work: Work, time_us: Floats, owner: Ints, windows: list[Window]
) -> Iterator[KernelTime]:
    lasting = Numbered[str]()
    name = terms.by_name(events, lambda text: lasting[lasting_name(text)])[work.name]
    names, owned = list(lasting), owner >= 0
    kernels, kernel = np.unique((name * len(CLASSES) + work.kernel_class)[owned], return_inverse=True)
    leading = np.isin(
        kernel, np.argsort(-np.bincount(kernel, time_us[owned]), kind="stable")[:LEADING_KERNELS]
    )
    cells, cell = np.unique((owner[owned] * kernels.size + kernel)[leading], return_inverse=True)
    calls = np.bincount(cell, np.maximum(work.calls, work.kernel_class == COPIES_INDEX)[owned][leading])
    for key, count, total_us in zip(
        cells.tolist(), calls, np.bincount(cell, time_us[owned][leading]), strict=True
    ):
        step, which = divmod(key, kernels.size)
        name_index, class_index = divmod(int(kernels[which]), len(CLASSES))
        yield KernelTime(
            windows[step].step,
            CLASSES[class_index],
            names[name_index],
            int(count),
            max(float(total_us), 0.0) * _S_PER_US,
        )


def _group_times(events: Events, work: Work, step: int) -> Iterator[GroupTime]:
    comm = work.where(work.is_collective)
    details: dict[str, list[int]] = defaultdict(list)
    for index in np.unique(comm.collective).tolist():
        detail = events.details[index] if index >= 0 else None
        details[detail.members if isinstance(detail, Collective) else ""].append(index)
    for members, indices in sorted(details.items()):
        own = np.isin(comm.collective, indices)
        yield GroupTime(step, members, covered(comm.start_us[own], comm.end_us[own]) * _S_PER_US)
