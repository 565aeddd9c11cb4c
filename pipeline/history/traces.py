"""Two traced jobs, class by class and kernel by kernel, against the noise between their steps."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from pipeline.history.attribution import Change
from pipeline.history.ranks import Awaited, awaited_rank
from pipeline.history.series import ROUNDING
from pipeline.history.step import StepChange
from pipeline.spec.steps import Seconds
from pipeline.spec.trace import CLASSES, COLLECTIVES, COMPUTE_CLASSES, Trace, is_same_job

Key = TypeVar("Key", bound=Hashable)

FAMILIES = ("compute", "communication", "other")
"""The `block` of a class's contribution."""

_NOTABLE = 0.002
"""Of the step time."""
_LONE_STEP_NOISE = 0.03
"""Stands in for the noise where neither side has two steps."""


class ClassChange(NamedTuple):
    """Means of one step."""

    kernel_class: str
    before_s: float
    after_s: float
    exposed_before_s: float
    exposed_after_s: float
    noise_s: float


class KernelChange(NamedTuple):
    kernel: str
    kernel_class: str
    verdict: Literal["appeared", "vanished", "slower", "faster"]
    before_s: float
    after_s: float
    calls_before: float
    calls_after: float


@dataclass(frozen=True)
class TraceChange:
    classes: tuple[ClassChange, ...]
    kernels: tuple[KernelChange, ...]
    """Those that changed by more than noise, the most first."""
    ranks: tuple[tuple[int, ...], tuple[int, ...]]
    """The ranks of each side whose mean is compared."""
    awaited: tuple[Awaited | None, Awaited | None]
    of_one_job: bool
    """The two sides are ranks of one job, and the second of `awaited` is about all of them."""


class _Side:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self.traces = traces
        self.steps = sorted({step.step for trace in traces for step in trace.steps})
        self._place = {step: place for place, step in enumerate(self.steps)}
        places = [self._place[step.step] for trace in traces for step in trace.steps]
        self._ranks = np.bincount(places)

    def by_step(self, rows: Callable[[Trace], Iterable[tuple[Key, int, float]]]) -> dict[Key, Seconds]:
        """Each key's value in each step, as the mean over the ranks. A key that is missing gives zeros."""
        sums: dict[Key, Seconds] = defaultdict(lambda: np.zeros(len(self.steps)))
        for trace in self.traces:
            for key, step, value in rows(trace):
                if (place := self._place.get(step)) is not None:
                    sums[key][place] += value / self._ranks[place]
        return sums


def compare_traces(before: Sequence[Trace], after: Sequence[Trace]) -> tuple[StepChange, TraceChange]:
    """With a slow rank, that rank alone is compared: on the others its fault only shows as waiting."""
    of_one_job = all(is_same_job(one, other) for one in before for other in after)
    awaited = (
        (None, awaited_rank([*before, *after])) if of_one_job else (awaited_rank(before), awaited_rank(after))
    )
    late = awaited[1] or awaited[0]
    wanted = {late.rank} if late and not of_one_job else {t.rank for t in before} & {t.rank for t in after}
    old, new = (_Side([t for t in side if t.rank in wanted] or side) for side in (before, after))
    paired = old.steps == new.steps
    totals = [side.by_step(lambda t: ((0, s.step, s.step_time_s) for s in t.steps))[0] for side in (old, new)]
    before_s, after_s = (float(each.mean()) for each in totals)
    classes = _classes(old, new, paired)
    changes = [
        Change(_family(each.kernel_class), each.kernel_class, change_s, abs(change_s) <= each.noise_s)
        for each in classes
        if abs(change_s := each.exposed_after_s - each.exposed_before_s) > ROUNDING * before_s
    ]
    is_noise = abs(after_s - before_s) <= _noise_s(totals[0], totals[1], paired)
    step = StepChange(
        before_s,
        after_s,
        tuple(sorted(changes, key=lambda change: -abs(change.change_s))),
        None,
        noise_s=(after_s - before_s) * is_noise,
    )
    ranks = tuple(t.rank for t in old.traces), tuple(t.rank for t in new.traces)
    return step, TraceChange(
        classes, _kernels(old, new, paired, _NOTABLE * before_s), ranks, awaited, of_one_job
    )


def _family(kernel_class: str) -> str:
    return FAMILIES[0 if kernel_class in COMPUTE_CLASSES else 1 if kernel_class in COLLECTIVES else 2]


def _noise_s(before: Seconds, after: Seconds, paired: bool) -> float:
    """The half-width of the 95% interval of the change in the mean (Student's t).

    Steps often differ by design, as when every second one updates the embeddings. Two traces of the same
    steps are therefore also compared step by step.
    """
    from scipy.special import stdtrit

    freedom = before.size + after.size - 2
    if not freedom:
        return _LONE_STEP_NOISE * float(before[0])
    pooled = sqrt((before.size * before.var() + after.size * after.var()) / freedom)
    noise_s = stdtrit(freedom, 0.975) * hypot(pooled / sqrt(before.size), pooled / sqrt(after.size))
    if paired:
        noise_s = min(
            noise_s, stdtrit(before.size - 1, 0.975) * (after - before).std(ddof=1) / sqrt(before.size)
        )
    return float(noise_s)


def _classes(old: _Side, new: _Side, paired: bool) -> tuple[ClassChange, ...]:
    whole = [
        side.by_step(lambda t: ((c.kernel_class, c.step, c.time_s) for c in t.classes)) for side in (old, new)
    ]
    exposed = [
        side.by_step(lambda t: ((c.kernel_class, c.step, c.exposed_s) for c in t.classes))
        for side in (old, new)
    ]
    return tuple(
        ClassChange._make(
            (
                name,
                *(float(side[name].mean()) for side in (*whole, *exposed)),
                _noise_s(exposed[0][name], exposed[1][name], paired),
            )
        )
        for name in CLASSES
        if name in whole[0] or name in whole[1]
    )


def _kernels(old: _Side, new: _Side, paired: bool, floor_s: float) -> tuple[KernelChange, ...]:
    times = [
        side.by_step(lambda t: (((k.kernel, k.kernel_class), k.step, k.time_s) for k in t.kernels))
        for side in (old, new)
    ]
    calls = [
        side.by_step(lambda t: (((k.kernel, k.kernel_class), k.step, k.calls) for k in t.kernels))
        for side in (old, new)
    ]
    found = []
    for key in sorted(times[0].keys() | times[1].keys()):
        had, has = key in times[0], key in times[1]
        before_s, after_s = float(times[0][key].mean()), float(times[1][key].mean())
        noise_s = _noise_s(times[0][key], times[1][key], paired) if had and has else 0.0
        if abs(after_s - before_s) > max(noise_s, floor_s):
            counts = float(calls[0][key].mean()), float(calls[1][key].mean())
            change = KernelChange(
                *key, "slower" if after_s > before_s else "faster", before_s, after_s, *counts
            )
            found.append(
                change if had and has else change._replace(verdict="appeared" if has else "vanished")
            )
    return tuple(sorted(found, key=lambda each: -abs(each.after_s - each.before_s)))
