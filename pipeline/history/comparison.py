"""The result of comparing two things, and the regression gate on it."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.history.environment import Difference
from pipeline.history.logs import LogChange, log_regressions
from pipeline.history.profiles import is_negligible
from pipeline.history.series import ROUNDING, Series
from pipeline.history.step import StepChange
from pipeline.history.terms import Beside
from pipeline.history.traces import TraceChange
from pipeline.spec.curves import LinkPoint
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.result import Candidate

Kind = Literal["profiles", "searches", "runs", "traces", "clusters"]


class Side(NamedTuple):
    name: str
    id: str
    links: tuple[LinkPoint, ...] = ()
    problem: Problem | None = None
    """What its plan was priced with."""
    model: str | None = None
    device: str | None = None
    is_estimate: bool = False
    """Its times come from a spec sheet, and not from a measurement."""

    def of_profile(self, info: ProfileInfo) -> "Side":
        return self._replace(model=info.model, device=info.device, is_estimate=info.source == "estimated")


class Rematch(NamedTuple):
    """The best plan under the second profile, against the plan that was held."""

    best: Candidate | None
    """None if nothing fits."""
    best_before: Candidate | None
    """The same plan under the first profile. None if that cannot price it."""
    wins: bool
    """It is another plan, and either faster than the held one or the held one no longer fits."""
    gain_s: float
    tie: bool
    """The gain is too small for the cost model to vouch for."""


@dataclass(frozen=True)
class Comparison:
    kind: Kind
    before: Side
    after: Side
    environment: tuple[Difference, ...]
    series: tuple[Series, ...] = ()
    step: StepChange | None = None
    rematch: Rematch | None = None
    notes: tuple[str, ...] = ()
    logs: LogChange | None = None
    traces: TraceChange | None = None
    beside: tuple[Beside, ...] = ()
    """For each side that is linked to a plan, what was measured beside what was predicted."""
    against_plan: bool = False
    """The first side is the plan that the second carried out."""
    failure: str | None = None
    """How the second run ended, if it ran out of memory or failed; it follows the run's name."""


def rematch(
    held: Candidate, best: Candidate | None, best_before: Candidate | None, tie_error: float
) -> Rematch:
    gain_s = held.step_time_s - best.step_time_s if best else 0.0
    wins = best is not None and (gain_s > ROUNDING * held.step_time_s or not held.fits)
    return Rematch(
        best, best_before, wins, gain_s, wins and held.fits and gain_s < tie_error * held.step_time_s
    )


def parse_threshold(text: str) -> float:
    """Read '5%' as 0.05."""
    match = re.fullmatch(r"\s*\+?(\d{1,9}(?:[.,]\d*)?|\.\d+)\s*(%?)\s*", text)
    if not match:
        raise InputError(f"--fail-above {text!r} is not a percentage. Write it as --fail-above 5%.")
    number = float(match[1].replace(",", "."))
    if not match[2] and 0 < number < 1:
        raise InputError(f"--fail-above {text} could mean {number:g}% or {number * 100:g}%. Add the % sign.")
    return number / 100


def regressions(comparison: Comparison, threshold: float) -> list[str]:
    """A sentence for each thing that got slower by more than the threshold, and not from noise."""
    step, above = comparison.step, threshold + ROUNDING
    found = [f"it {comparison.failure}"] if comparison.failure else []
    if step and comparison.logs:
        return found + log_regressions(comparison.logs, step.work_ratio, threshold)
    if step:
        if min(step.slowdown, step.real_slowdown) > above:
            what = "the step time" if step.work_ratio == 1 else "device time per token"
            found.append(f"{what} rose by {step.slowdown:.1%}")
        if comparison.kind == "profiles" and step.plans and step.plans[0].fits > step.plans[1].fits:
            found.append("the plan no longer fits in memory")
        return found
    timed = [series for series in comparison.series if series.kind != "memory"]
    if found:
        return found
    if not timed or comparison.kind not in ("profiles", "clusters"):
        raise InputError(
            f"--fail-above has nothing to judge: {comparison.before.name} and {comparison.after.name} have "
            f"no times that can be compared. {' '.join(comparison.notes)}".strip()
        )
    return [
        f"{series.name} {series.quantity} rose by {rise.change:.1%} ({rise.where})"
        for series in timed
        if not is_negligible(series)
        # The widest scope that fails says the most.
        and (rise := next((shift for shift in series.real_shifts if shift.change > above), None))
    ]
