"""A measured step beside the plan that it carried out, term by term."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pipeline.history.attribution import Change
from pipeline.history.pace import pace_of
from pipeline.history.step import StepChange
from pipeline.history.timers import is_communication, reading
from pipeline.spec.result import Candidate, Stage
from pipeline.spec.steps import StepLog
from pipeline.spec.trace import Trace

MEASURED_LESS_PREDICTED = "prediction"
_FORWARD, _BACKWARD, _SYNC, _OPTIMIZER = "forward", "backward", "gradient_sync", "optimizer"
_REST = "sends and waiting"


class TermTime(NamedTuple):
    term: str
    predicted_s: float
    measured_s: float


class Beside(NamedTuple):
    name: str
    plan: str
    """The candidate, as SEARCH:RANK, or a word for an estimate."""
    terms: tuple[TermTime, ...]
    """Each column sums to its step time."""

    @property
    def step(self) -> StepChange:
        changes = [Change(MEASURED_LESS_PREDICTED, term, got_s - due_s) for term, due_s, got_s in self.terms]
        totals = sum(each.predicted_s for each in self.terms), sum(each.measured_s for each in self.terms)
        return StepChange(*totals, tuple(sorted(changes, key=lambda each: -abs(each.change_s))), None)


def whole_step(plan: Candidate, measured_s: float) -> tuple[TermTime, ...]:
    return (TermTime("whole step", plan.step_time_s, measured_s),)


def _predicted_s(plan: Candidate, global_batch: int, stage: Stage) -> dict[str, float]:
    layout = plan.strategy.layout
    micro_batches = global_batch // (layout.dp * layout.micro_batch)
    return {
        _FORWARD: micro_batches * stage.forward_s,
        _BACKWARD: micro_batches * (stage.backward_s + stage.recompute_s),
        _SYNC: plan.gradient_sync_s,
        _OPTIMIZER: plan.optimizer_s,
    }


def _with_rest(terms: list[TermTime], plan: Candidate, step_s: float) -> tuple[TermTime, ...]:
    predicted_s = plan.step_time_s - sum(each.predicted_s for each in terms)
    return (*terms, TermTime(_REST, predicted_s, step_s - sum(each.measured_s for each in terms)))


def log_terms(plan: Candidate, global_batch: int, log: StepLog) -> tuple[TermTime, ...]:
    """In a pipeline the slowest rank is set beside the slowest stage; without one, the middle rank."""
    step_s = pace_of(log).mean_s
    read = {name: found for name, timer in log.timers.items() if (found := reading(timer, log.steady))}
    is_pipeline = plan.strategy.layout.pp > 1
    work_s = {name: each.most_s if is_pipeline else fmean(each) for name, each in read.items()}
    # The quickest rank is the one that did not wait.
    syncs_s = {
        name: each.least_s
        for name, each in read.items()
        if is_communication(name) and ("grads" in name or "params" in name)
    }
    due_s = _predicted_s(plan, global_batch, max(plan.stages, key=lambda stage: stage.time_s))
    if "forward-compute" in work_s and "backward-compute" in work_s:
        loading_s = work_s.get("batch-generator", 0.0)
        terms = [
            TermTime("data loading", 0.0, loading_s),
            TermTime(_FORWARD, due_s[_FORWARD], work_s["forward-compute"] - loading_s),
            TermTime(_BACKWARD, due_s[_BACKWARD], work_s["backward-compute"]),
        ]
    elif "forward-backward" in work_s:
        inner_s = sum(time_s for name, time_s in syncs_s.items() if "-grads-" in name)
        terms = [TermTime("forward and backward", plan.pipeline_time_s, work_s["forward-backward"] - inner_s)]
    else:
        return whole_step(plan, step_s)
    optimizer_s = max(work_s.get("optimizer", 0.0) - syncs_s.get("params-all-gather", 0.0), 0.0)
    terms += [
        TermTime(_SYNC, due_s[_SYNC], sum(syncs_s.values())),
        TermTime(_OPTIMIZER, due_s[_OPTIMIZER], optimizer_s),
    ]
    return _with_rest(terms, plan, step_s)


def trace_terms(plan: Candidate, global_batch: int, traces: Sequence[Trace]) -> tuple[TermTime, ...]:
    """The busiest of the traced ranks, beside its own stage. Pipeline stages are the outermost groups."""
    trace = max(traces, key=lambda each: fmean(step.totals.compute_s for step in each.steps))
    layout = plan.strategy.layout
    stage = min(trace.rank // (layout.tp * layout.cp * layout.dp), layout.pp - 1)
    terms = [
        TermTime(term, due_s, fmean(getattr(step, f"{term}_s") for step in trace.steps))
        for term, due_s in _predicted_s(plan, global_batch, plan.stages[stage]).items()
    ]
    if layout.tp * layout.cp > 1 and not trace.names_groups:
        # The layers' own collectives cannot be told from the gradients'.
        *joined, optimizer = terms
        sums = sum(each.predicted_s for each in joined), sum(each.measured_s for each in joined)
        terms = [TermTime("forward, backward and gradient sync", *sums), optimizer]
    return _with_rest(terms, plan, fmean(step.step_time_s for step in trace.steps))
