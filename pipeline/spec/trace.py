"""What a profiler trace of one rank comes to: time by step, by kernel class and by kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.spec.profile import LinkSample
from pipeline.spec.rates import KernelSample

COMPUTE_CLASSES = ("matmul", "attention", "experts", "optimizer", "elementwise")
COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send_recv", "other_collective")
COPIES, IDLE = "copies", "idle"
CLASSES = (*COMPUTE_CLASSES, *COLLECTIVES, COPIES, IDLE)
"""Where kernels overlap, the time is exposed for the class that comes first here."""

LARGE_MESSAGE_BYTES = 2**22
"""Below this a collective shows latency, and little of bandwidth."""

_SAME_JOB_S = 300
"""Ranks start their profilers at the same step, so this only has to allow for their hosts' clocks."""


class Totals(NamedTuple):
    """Times are unions of kernel intervals: span = compute + exposed comm + exposed copies + idle."""

    kernels: int
    span_s: float
    compute_s: float
    comm_s: float
    exposed_comm_s: float
    exposed_copies_s: float
    idle_s: float


class TraceStep(NamedTuple):
    """A step owns the device work that was launched during it."""

    step: int
    host_s: float
    step_time_s: float
    """The span, and the time before it in which the device had nothing to do."""
    totals: Totals
    forward_s: float
    backward_s: float
    optimizer_s: float
    gradient_sync_s: float
    """These four are exposed times, cut as the cost model cuts a step. The rest is sends and idle time."""


class ClassTime(NamedTuple):
    step: int
    kernel_class: str
    calls: int
    time_s: float
    exposed_s: float
    """Over the classes, these sum to the step time."""


class KernelTime(NamedTuple):
    """In the class idle, `kernel` names what the host was in while nothing ran."""

    step: int
    kernel_class: str
    kernel: str
    calls: int
    time_s: float


class GroupTime(NamedTuple):
    """The time in one group's collectives, waiting included."""

    step: int
    members: str
    """The group's ranks as the trace lists them; empty if it does not."""
    time_s: float


@dataclass(frozen=True)
class Trace:
    """One file. The files of one job share a name."""

    name: str
    origin: str
    rank: int
    world_size: int | None
    started_s: float
    """Since 1970, if the trace says when its clock started."""
    whole: Totals
    steps: tuple[TraceStep, ...]
    classes: tuple[ClassTime, ...]
    kernels: tuple[KernelTime, ...]
    groups: tuple[GroupTime, ...] = ()
    on_device: bool = True
    """False for a trace without device kernels, whose operators stand in for them."""
    names_groups: bool = False
    """It tells the layers' own traffic (tp, cp, ep) from the gradients'."""
    device: str | None = None
    libraries: Mapping[str, str] = field(default_factory=dict)
    kernel_samples: tuple[KernelSample, ...] = ()
    link_samples: tuple[LinkSample, ...] = ()
    model: str | None = None
    cluster: str | None = None
    framework: str | None = None
    framework_version: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TracedJob:
    """The traces of one job's ranks, in order."""

    traces: tuple[Trace, ...]
    trace_ids: tuple[str, ...] = ()
    search_id: str | None = None
    candidate_rank: int | None = None
    """With `search_id`, the plan that the job carried out."""

    @property
    def name(self) -> str:
        return self.traces[0].name


def is_same_job(one: Trace, other: Trace) -> bool:
    """Whether two traces are of different ranks in the same steps of one job."""
    steps = [{step.step for step in trace.steps} for trace in (one, other)]
    return (
        one.rank != other.rank
        and one.world_size == other.world_size
        and bool(steps[0] & steps[1])
        and abs(one.started_s - other.started_s) < _SAME_JOB_S
    )
