"""A change in step time, with its causes: between two priced plans, or between two measured runs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.history.attribution import Change, attribute, by_term, merged
from pipeline.history.series import Series
from pipeline.search.cost import price
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Job, Problem
from pipeline.spec.result import Candidate
from pipeline.spec.run import MeasuredRun
from pipeline.spec.strategy import Strategy

UNEXPLAINED = "unexplained"
CHANGE_OF = "change of "
"""Starts the name of a cause that moves every term at once: another plan or job."""
_COUNTED_TOKENS_ERROR = 0.01
"""A log's own count of tokens comes from timestamps, or from batches of uneven length."""


class Plan(NamedTuple):
    problem: Problem
    strategy: Strategy


@dataclass(frozen=True)
class StepChange:
    before_s: float
    after_s: float
    changes: tuple[Change, ...]
    """They sum to `total_s`. The largest, in either direction, comes first."""
    plans: tuple[Candidate, Candidate] | None
    """What the cost model makes of each side. None for runs that it cannot price."""
    noise_s: float = 0.0
    """The part of the total that lies within the spread of the repeats."""
    work_ratio: float = 1.0
    """Tokens per device and step, after over before. It is 1 unless the jobs differ."""

    @property
    def total_s(self) -> float:
        return self.after_s - self.before_s

    @property
    def slowdown(self) -> float:
        """The rise in device time per token, which for one job is the rise in step time."""
        return self.after_s / self.before_s / self.work_ratio - 1

    @property
    def real_slowdown(self) -> float:
        """As `slowdown`, without the noise."""
        return (self.after_s - self.noise_s) / self.before_s / self.work_ratio - 1


def _tokens_per_device(job: Job) -> float:
    return job.global_batch * job.seq_len / job.devices


def priced_change(before: Plan, after: Plan, series: Sequence[Series]) -> StepChange:
    """`series` compares the two problems' curves, and tells which causes are noise."""
    plans = price(*before), price(*after)
    causes = merged(_causes(before, after), plans[0].step_time_s)
    changes = tuple(change._replace(within_spread=_is_noise(change, series)) for change in causes)
    return StepChange(
        plans[0].step_time_s,
        plans[1].step_time_s,
        changes,
        plans,
        noise_s=sum(change.change_s for change in changes if change.within_spread),
        work_ratio=_tokens_per_device(after.problem.job) / _tokens_per_device(before.problem.job),
    )


def observed_change(before_s: float, after_s: float, predicted: StepChange | None) -> StepChange:
    """A change known from elsewhere, such as a clock. What the prediction does not cover is unexplained."""
    known = predicted or StepChange(0.0, 0.0, (), None)
    rest = merged([Change(UNEXPLAINED, "unexplained", after_s - before_s - known.total_s)], before_s)
    changes = sorted((*known.changes, *rest), key=lambda change: -abs(change.change_s))
    return replace(known, before_s=before_s, after_s=after_s, changes=tuple(changes))


def measured_change(
    before: MeasuredRun, after: MeasuredRun, predicted: StepChange | None
) -> StepChange | None:
    """None unless both runs have a step time. Here the noise is that of the runs' own steps."""
    if not (before.measured.step_time_s and after.measured.step_time_s):
        return None
    step = observed_change(before.measured.step_time_s, after.measured.step_time_s, predicted)
    spread_s = (before.measured.step_spread_s or 0.0) + (after.measured.step_spread_s or 0.0)
    changes = (
        change._replace(within_spread=abs(change.change_s) <= spread_s)
        if change.block == UNEXPLAINED
        else change
        for change in step.changes
    )
    noise_s = step.total_s if abs(step.total_s) <= spread_s else 0.0
    return replace(step, changes=tuple(changes), noise_s=noise_s, work_ratio=work_ratio(before, after))


def work_ratio(before: MeasuredRun, after: MeasuredRun) -> float:
    """Tokens per device and step, after over before. What either run does not state is taken to be equal."""

    def ratio(name: str) -> float | None:
        old, new = getattr(before.setup, name), getattr(after.setup, name)
        return new / old if old and new else None

    batch, length, devices = map(ratio, ("global_batch", "seq_len", "devices"))
    counted = before.measured.step_tokens, after.measured.step_tokens
    if (
        None in (batch, length, devices)
        and counted[0]
        and counted[1]
        and before.setup.framework == after.setup.framework
    ):
        tokens = counted[1] / counted[0] / (1 if before.setup.framework == "torchtitan" else devices or 1)
        return tokens if abs(tokens - 1) > _COUNTED_TOKENS_ERROR else 1.0
    return (batch or 1) * (length or 1) / (devices or 1)


def _size(job: Job) -> tuple[float, ...]:
    return job.nodes, job.devices_per_node, job.global_batch, job.seq_len, job.imbalance


def _causes(before: Plan, after: Plan) -> list[Change]:
    """Hold one side's job and plan while the profile changes; the rest is due to the job and the plan."""
    old, new = before.problem, after.problem
    others = ["job"] * (_size(old.job) != _size(new.job)) + ["plan"] * (before.strategy != after.strategy)
    cause = CHANGE_OF + " and ".join(others)
    if old.profile.layers == new.profile.layers:
        # Either profile may lack the points of the other side's plan.
        with suppress(InputError):
            middle = Plan(replace(new, job=_reaching(old.job, new.job)), before.strategy)
            return attribute(old, middle.problem, middle.strategy) + by_term(cause, middle, after)
        with suppress(InputError):
            middle = Plan(replace(old, job=_reaching(new.job, old.job)), after.strategy)
            return by_term(cause, before, middle) + attribute(middle.problem, new, middle.strategy)
    # An estimate made for one run holds only that run's point, yet two of them are the same profile.
    same_estimate = old.profile == new.profile and old.profile.source == "estimated"
    return by_term(
        cause if same_estimate and others else CHANGE_OF + ", ".join(["profile", *others]), before, after
    )


def _reaching(job: Job, own: Job) -> Job:
    return replace(job, extrapolate=job.extrapolate or own.extrapolate)


def _is_noise(change: Change, series: Sequence[Series]) -> bool:
    """Noise is a change in something timed that moved that way nowhere beyond its spread."""
    quantity = "forward" if change.term == "recompute" else change.term
    behind = [s for s in series if s.name == change.block and (s.kind == "link" or s.quantity == quantity)]
    real = any(shift.change * change.change_s > 0 for each in behind for shift in each.real_shifts)
    # Without repeats, a point that goes against a real trend is as likely a real difference as noise.
    return not real and any(s.verdict == "within_spread" or (s.has_repeats and s.real_shifts) for s in behind)
