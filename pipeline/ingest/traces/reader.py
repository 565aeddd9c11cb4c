"""Reads one trace, and sorts the traces of a call to `ingest` into jobs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.ingest.reader import Hints
from pipeline.ingest.traces.classes import is_layer_group
from pipeline.ingest.traces.events import COPY, KERNEL, Columns, Events, read_events
from pipeline.ingest.traces.samples import kernel_samples, link_samples
from pipeline.ingest.traces.shapes import Collective, count_of
from pipeline.ingest.traces.summary import Summary, step_windows, summarise
from pipeline.ingest.traces.work import IDLE_INDEX, cpu_work, device_work
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DEVICES
from pipeline.spec.trace import Trace, TracedJob, is_same_job

_RANK_IN_NAME = re.compile(r"[-_.]?rank[-_]?(\d{1,7})", re.IGNORECASE)
_ENDING = re.compile(r"(\.pt)?(\.trace)?(\.json)?(\.gz)?$", re.IGNORECASE)
_LIBRARIES = ("cuda_runtime_version", "cuda_driver_version", "hip_runtime_version", "nccl_version", "backend")


def read_trace(path: Path, hints: Hints) -> Trace:
    events = read_events(path)
    device = _device_events(path, events, hints)
    summary, start_us = _summary(path, events, device, hints)
    header, stem = events.header, _ENDING.sub("", path.name, count=1)
    group, cards = _stated(header, "distributedInfo", {}), _stated(header, "deviceProperties", [])
    in_name = _RANK_IN_NAME.search(stem)
    collectives = [each for each in events.details if isinstance(each, Collective)]
    # A rank that is shown only its own device cannot tell how many its node has.
    per_node = hints.devices_per_node or (len(cards) if len(cards) > 1 else None)
    if collectives and not per_node:
        hints.notify(f"For link samples from {path.name}, give --devices-per-node.")
    name = _stated(cards[0], "name", "") if cards and isinstance(cards[0], dict) else ""
    return Trace(
        name=stem,
        origin=path.name,
        rank=min(count_of(group.get("rank", in_name and in_name[1])), MAX_DEVICES),
        world_size=min(count_of(group.get("world_size")), MAX_DEVICES) or None,
        started_s=min(abs(_stated(header, "baseTimeNanoseconds", 0)), 2**63) / 1e9 + start_us / 1e6,
        whole=summary.whole,
        steps=tuple(summary.steps),
        classes=tuple(summary.classes),
        kernels=tuple(summary.kernels),
        groups=tuple(summary.groups),
        on_device=device is not None,
        names_groups=any(is_layer_group(each.description) for each in collectives),
        device="cpu" if device is None else _text(name) or None,
        libraries={
            key: _text(stated[key]) for stated in (header, group) for key in _LIBRARIES if key in stated
        },
        kernel_samples=kernel_samples(events, device),
        link_samples=link_samples(events, device, per_node) if device is not None and per_node else (),
    )


def _summary(path: Path, events: Events, device: Columns | None, hints: Hints) -> tuple[Summary, float]:
    """With the time at which the first work starts."""
    work = cpu_work(events) if device is None else device_work(events, device)
    if not (work.kernel_class != IDLE_INDEX).any():
        raise InputError(
            f"{path} holds no kernels and no operators. Record it with torch.profiler, and export it while "
            "its steps are still held: in on_trace_ready, or with repeat=1 in the schedule."
        )
    windows = step_windows(events)
    summary = summarise(events, work, windows, device is not None) if windows else None
    if not (summary and summary.steps):
        hints.notify(f"{path.name} marks no steps, so it counts as one. Give the profiler a schedule.")
        summary = summarise(events, work, [], device is not None)
    return summary, float(work.start_us[0])


def _stated(document: Mapping[str, Any], key: str, default: Any) -> Any:
    """The value, if it is of the default's type."""
    return document[key] if type(document.get(key)) is type(default) else default


def _text(value: object) -> str:
    return str(value)[:200].encode(errors="replace").decode()


def _device_events(path: Path, events: Events, hints: Hints) -> Columns | None:
    every = events.columns
    devices, kernels = np.unique(every.thread[every.kind == KERNEL], return_counts=True)
    if not devices.size:
        if events.header.get("deviceProperties"):
            hints.notify(
                f"{path.name} has no device kernels, so its times are those of the host's operators."
            )
        return None
    if devices.size > 1:
        hints.notify(f"{path.name} has kernels on {devices.size} devices. Only the busiest is read.")
    return every.where((every.kind <= COPY) & (every.thread == devices[kernels.argmax()]))


def jobs_of(
    read: Sequence[tuple[Path, Trace]], given_name: str | None = None
) -> list[tuple[Path, TracedJob]]:
    """Files of different ranks that cover the same steps at the same time are one job, under one name."""
    jobs: list[list[tuple[Path, Trace]]] = []
    for path, trace in read:

        def distance(
            job: list[tuple[Path, Trace]], path: Path = path, trace: Trace = trace
        ) -> tuple[object, ...]:
            other_path, other = job[0]
            return (
                other_path.parent != path.parent,
                _stem(other) != _stem(trace),
                abs(other.started_s - trace.started_s),
            )

        fitting = [job for job in jobs if all(is_same_job(trace, other) for _, other in job)]
        if fitting:
            min(fitting, key=distance).append((path, trace))
        else:
            jobs.append([(path, trace)])
    names = [_job_name(job) for job in jobs]
    if given_name:
        names = [f"{given_name}-{name}" for name in names] if jobs[1:] else [given_name]
    found = []
    for index, (job, name) in enumerate(zip(jobs, names, strict=True)):
        if names.count(name) > 1:
            name = f"{name}-{names[: index + 1].count(name)}"
        traces = sorted((replace(trace, name=name) for _, trace in job), key=lambda trace: trace.rank)
        found.append((job[0][0].parent if job[1:] else job[0][0], TracedJob(tuple(traces))))
    return found


def _stem(trace: Trace) -> str:
    return _RANK_IN_NAME.sub("", trace.name).strip("-_.")


def _job_name(job: Sequence[tuple[Path, Trace]]) -> str:
    """What the files' names share, if that says anything; else their folder's name."""
    stems = {_stem(trace) for _, trace in job}
    if len(stems) == 1 and not stems <= {"", "trace"}:
        return stems.pop()
    return job[0][0].resolve().parent.name or "trace"
