"""Prints a comparison, for people and as JSON."""

from collections.abc import Sequence
from typing import Any

from pipeline.history.comparison import Comparison, Rematch
from pipeline.history.series import Series
from pipeline.report.comparison_text import (
    changes_table,
    conclusions,
    detail_tables,
    environment_table,
    evidence,
    plan_lines,
    series_table,
    subject,
    title,
)
from pipeline.report.measured_json import measured_json, side_json
from pipeline.report.plan_json import candidate_json
from pipeline.report.table import Table
from pipeline.report.terminal import notice, print_notes, print_table, say
from pipeline.spec.result import Candidate


def _print(table: Table) -> None:
    if table.rows:
        say()
        print_table(*table)


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    """Notes go to stderr: warnings before the result, and the others after it."""
    notes = dict.fromkeys(note for comparison in comparisons for note in comparison.notes)
    print_notes(note for note in notes if note.startswith("Warning"))
    for comparison in comparisons:
        if comparison is not comparisons[0]:
            say()
        _print_pair(comparison)
    print_notes(note for note in notes if not note.startswith("Warning"))


def print_gate(comparisons: Sequence[Comparison], failures: Sequence[list[str]], threshold: float) -> None:
    limit = f"{100 * threshold:g}%"
    for comparison, found in zip(comparisons, failures, strict=True):
        name = comparison.after.name
        if comparison.failure:
            notice(f"FAIL: {name} {'; '.join([comparison.failure, *found[1:]])}.")
        elif found:
            notice(f"FAIL: {name} is past the limit of {limit}: {'; '.join(found)}.")
        else:
            logs = comparison.logs
            apart = " Checkpoints and evaluation are not judged." if logs and logs.after.pauses else ""
            notice(f"Pass: beyond noise, {name} is not over {limit} slower.{apart}")


def _print_pair(comparison: Comparison) -> None:
    for sentence in conclusions(comparison):
        say(sentence)
    say()
    heading = ": ".join(filter(None, (subject([comparison]), title(comparison))))
    for line in filter(None, (heading, evidence([comparison]), *plan_lines(comparison))):
        say(line)
    if comparison.step and comparison.step.changes and not comparison.against_plan:
        _print(changes_table(comparison.step))
    for _, table in detail_tables(comparison):
        _print(table)
    changed = [series for series in comparison.series if series.verdict != "same"]
    _print(series_table(changed))
    if same := len(comparison.series) - len(changed):
        say(f"{same} {'other ' if changed else ''}figures of blocks and links are the same.")
    _print(environment_table(comparison, longest=160))


def comparisons_json(
    comparisons: Sequence[Comparison], failures: Sequence[list[str]] | None
) -> dict[str, Any]:
    """The first pair's keys, and every pair under `comparisons`. `failures` are the gate's, per pair."""
    documents = [
        _comparison_json(each) | {"regressions": None if failures is None else failures[index]}
        for index, each in enumerate(comparisons)
    ]
    return documents[0] | {"failed": any(failures or ()), "comparisons": documents}


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    step = comparison.step
    times = (step.before_s, step.after_s) if step else (None, None)
    plans = step.plans if step and step.plans else (None, None)
    sides = [
        {"name": side.name, "id": side.id, "step_time_s": time_s, "plan": _plan_json(plan)}
        | side_json(comparison, index)
        for index, (side, time_s, plan) in enumerate(
            zip((comparison.before, comparison.after), times, plans, strict=True)
        )
    ]
    return {
        "kind": comparison.kind,
        "before": sides[0],
        "after": sides[1],
        "total_change_s": step.total_s if step else None,
        "within_spread_s": step.noise_s if step else None,
        "contributions": [change._asdict() for change in step.changes] if step else [],
        "best_plan": _rematch_json(comparison.rematch) if comparison.rematch else None,
        "environment": [difference._asdict() for difference in comparison.environment],
        "blocks": [_series_json(each) for each in comparison.series if each.kind in ("block", "memory")],
        "kernels": [_series_json(each) for each in comparison.series if each.kind == "kernel"],
        "links": [_series_json(each) for each in comparison.series if each.kind == "link"],
        **measured_json(comparison),
        "notes": list(comparison.notes),
    }


def _plan_json(plan: Candidate | None) -> dict[str, Any] | None:
    return candidate_json(plan) if plan else None


def _rematch_json(match: Rematch) -> dict[str, Any]:
    return {
        "another_wins": match.wins,
        "gain_s": match.gain_s,
        "tie": match.tie,
        "after": _plan_json(match.best),
        "before": _plan_json(match.best_before),
    }


def _series_json(series: Series) -> dict[str, Any]:
    names = (
        {"link": series.name}
        if series.kind == "link"
        else {"kernel": series.name, "dtype": series.quantity}
        if series.kind == "kernel"
        else {"block": series.name, "quantity": series.quantity}
    )
    return names | {
        "ratio": 1 + series.overall.change,
        "spread": series.overall.spread if series.has_repeats else None,
        "verdict": series.verdict,
        "points": len(series.points),
        "points_on_curves": sum(point.on_curve for point in series.points),
        "most_telling": {"where": series.telling.where, "ratio": 1 + series.telling.change},
    }
