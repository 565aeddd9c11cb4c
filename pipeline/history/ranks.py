"""The rank that the others wait for.

A collective ends at the same moment on all its ranks, so the last to come spends the least time in it.
That needs no common clock. Ranks are compared step by step, since their files start at different points.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt
from statistics import fmean, stdev
from typing import NamedTuple

from pipeline.spec.trace import COLLECTIVES, Trace

_NOTABLE = 0.02
"""Of the step time."""
_STANDARD_ERRORS = 1.5


class Awaited(NamedTuple):
    rank: int
    wait_s: float
    """How much longer the other ranks of a group spend in its collectives, in a step."""
    late_steps: int
    steps: int
    traced_ranks: int
    world_size: int | None
    kernel_class: str
    excess_s: float
    """The class in which it spends more than the others, and how much more."""
    kernel: str | None
    """The kernel that accounts for much of that, if one does."""


def awaited_rank(traces: Sequence[Trace]) -> Awaited | None:
    """None if there is one rank only, or if no rank is notably late."""
    steps = set.intersection(*({step.step for step in trace.steps} for trace in traces))
    groups: dict[tuple[int, str], dict[int, float]] = defaultdict(dict)
    for trace in traces:
        for step, members, time_s in trace.groups:
            if step in steps:
                groups[step, members][trace.rank] = time_s
    leads: dict[int, dict[int, list[float]]] = defaultdict(lambda: {step: [] for step in steps})
    for (step, _), times_s in groups.items():
        total_s = sum(times_s.values())
        for rank, time_s in times_s.items() if len(times_s) > 1 else ():
            leads[rank][step].append((total_s - time_s) / (len(times_s) - 1) - time_s)
    if not leads:
        return None
    # A slow rank's partner is late in its other groups too, but it has waited in the one that they share.
    rank = max(leads, key=lambda rank: sum(map(sum, leads[rank].values())))
    waits_s = [min(sum(own), max(own, default=0.0)) for own in leads[rank].values()]
    late = next(trace for trace in traces if trace.rank == rank)
    floor_s = _NOTABLE * fmean(step.step_time_s for step in late.steps)
    error_s = stdev(waits_s) / sqrt(len(waits_s)) if len(waits_s) > 1 else 0.0
    if fmean(waits_s) <= max(floor_s, _STANDARD_ERRORS * error_s):
        return None
    counts = sum(wait_s > floor_s for wait_s in waits_s), len(steps), len(traces), late.world_size
    return Awaited(rank, fmean(waits_s), *counts, *_cause(traces, rank, steps))


def _cause(traces: Sequence[Trace], rank: int, steps: set[int]) -> tuple[str, float, str | None]:
    classes_s: dict[str, float] = defaultdict(float)
    kernels_s: dict[tuple[str, str], float] = defaultdict(float)
    for trace in traces:
        weight = (1 if trace.rank == rank else -1 / (len(traces) - 1)) / len(steps)
        for row in trace.classes:
            if row.step in steps and row.kernel_class not in COLLECTIVES:
                classes_s[row.kernel_class] += weight * row.exposed_s
        for step, kernel_class, kernel, _, time_s in trace.kernels:
            kernels_s[kernel_class, kernel] += weight * time_s * (step in steps)
    found = max(classes_s, key=lambda name: classes_s[name])
    own = {kernel: excess_s for (name, kernel), excess_s in kernels_s.items() if name == found}
    leading = max(own, key=lambda kernel: own[kernel], default=None)
    return found, classes_s[found], leading if leading and own[leading] > classes_s[found] / 3 else None
