"""A step time term by term, and the gap between two plans."""

from collections.abc import Iterable
from typing import Any

from pipeline.report.plan_json import candidate_json, job_json
from pipeline.report.terminal import duration, gib, print_table, say
from pipeline.spec.problem import Job, Problem
from pipeline.spec.result import Candidate


def decimals_for(step_time_s: float) -> int:
    """Enough to give a step in seconds at least four digits, down to a millisecond."""
    return 1 if step_time_s >= 100 else 3 + sum(step_time_s < bound for bound in (1, 0.1, 0.01))


def step_terms(job: Job, candidate: Candidate) -> dict[str, float]:
    """Seconds of a step as its slowest stage spends them. They sum to the step time."""
    layout = candidate.strategy.layout
    micro_batches = job.micro_batches(layout)
    slowest = max(candidate.stages, key=lambda stage: stage.time_s)
    return {
        "forward": micro_batches * slowest.forward_s,
        "backward": micro_batches * slowest.backward_s,
        "recompute": micro_batches * slowest.recompute_s,
        "send": micro_batches * slowest.send_s,
        "bubble": candidate.bubble_s,
        "gradient_sync": candidate.gradient_sync_s,
        "optimizer": candidate.optimizer_s,
    }


def explained_json(problem: Problem, candidate: Candidate, notes: Iterable[str]) -> dict[str, Any]:
    """A candidate on its own, as `simulate` and `show` print it."""
    terms = step_terms(problem.job, candidate)
    return {**candidate_json(candidate), **job_json(problem.job), "terms_s": terms, "notes": list(notes)}


def print_terms(job: Job, candidate: Candidate) -> None:
    terms = {**step_terms(job, candidate), "step": candidate.step_time_s}
    total_s, digits = candidate.step_time_s or 1.0, max(decimals_for(candidate.step_time_s), 3)
    rows = [
        (term.replace("_", " "), f"{time_s:.{digits}f}", f"{time_s / total_s:.1%}")
        for term, time_s in terms.items()
    ]
    print_table(["on the slowest stage", " seconds", " share"], rows)


def gap_json(job: Job, today: Candidate, best: Candidate | None) -> dict[str, Any]:
    if best is None:
        return {"current": candidate_json(today), "gap": None}
    before, after = step_terms(job, today), step_terms(job, best)
    terms = [{"term": term, "current_s": before[term], "best_s": after[term]} for term in before]
    return {
        "current": candidate_json(today),
        "gap": {"change_s": best.step_time_s - today.step_time_s, "terms": terms},
    }


def print_gap(job: Job, today: Candidate, chosen: Candidate | None, by_term: bool) -> None:
    fit = "" if today.fits else f", over the limit of {gib(job.memory_limit_bytes)} GiB"
    text = (
        f"Your script's plan, {today.strategy.describe()}, takes {duration(today.step_time_s)} a step "
        f"and {gib(today.peak_memory_bytes)} GiB{fit}."
    )
    if chosen is None:
        return say(text)
    if chosen.strategy == today.strategy:
        return say(f"{text} It is the recommended plan.")
    before, after = step_terms(job, today), step_terms(job, chosen)
    change = chosen.step_time_s / today.step_time_s - 1
    most = max(before, key=lambda term: (after[term] - before[term]) * change)
    why = f", mostly in {most.replace('_', ' ')}" * (abs(change) >= 0.005)
    say(f"{text} The recommended step is {abs(change):.0%} {'longer' if change > 0 else 'shorter'}{why}.")
    before["step"], after["step"] = today.step_time_s, chosen.step_time_s
    rows = [
        (
            term.replace("_", " "),
            f"{before[term]:.3f}",
            f"{after[term]:.3f}",
            f"{after[term] - before[term]:+.3f}",
        )
        for term in before
    ]
    return print_table(["seconds", " current", " recommended", " change"], rows) if by_term else None
