"""The best plan at several cluster sizes, and what a whole training run would take."""

from collections.abc import Mapping
from typing import Any

from pipeline.report.terminal import print_table, say, short_id
from pipeline.spec.result import Search

_DAY_S = 86400


def budget(
    search: Search, tokens: float | None, price_per_device_hour: float | None
) -> dict[str, float | None]:
    """Of the best candidate, with no allowance for restarts, checkpoints or evaluation."""
    if tokens is None or not search.result.candidates:
        return {"days": None, "cost": None}
    device_s = tokens / search.result.candidates[0].tokens_per_device_s
    cost = None if price_per_device_hour is None else device_s / 3600 * price_per_device_hour
    return {"days": device_s / search.problem.job.devices / _DAY_S, "cost": cost}


def print_budget(figures: Mapping[str, float | None]) -> None:
    if figures["days"] is not None:
        cost = "" if figures["cost"] is None else f" and costs {figures['cost']:,.0f}"
        say(f"The whole run takes {figures['days']:,.1f} days{cost}, without restarts or checkpoints.")


def sweep_rows(
    outcomes: Mapping[int, Search | str], tokens: float | None, price: float | None
) -> list[dict[str, Any]]:
    """A text in place of a search says why that size has none."""
    rows, base = [], None
    for nodes, outcome in outcomes.items():
        search = None if isinstance(outcome, str) else outcome
        best = next(iter(search.result.candidates), None) if search else None
        base = base or best
        rows.append(
            {
                "nodes": nodes,
                "search_id": search and search.search_id,
                "strategy": best and best.strategy.describe(),
                "step_time_s": best and best.step_time_s,
                "tokens_per_device_s": best and best.tokens_per_device_s,
                "mfu": best and best.mfu,
                "scaling_efficiency": best.tokens_per_device_s / base.tokens_per_device_s
                if best and base
                else None,
                **(budget(search, tokens, price) if search else {"days": None, "cost": None}),
                "reason": None if best else "nothing fits" if search else outcome,
            }
        )
    return rows


def sweep_notes(outcomes: Mapping[int, Search | str]) -> list[str]:
    """Each note once, with the sizes that it is about unless that is all that were searched."""
    sizes: dict[str, list[int]] = {}
    for nodes, outcome in outcomes.items():
        for note in (outcome,) if isinstance(outcome, str) else outcome.result.notes:
            sizes.setdefault(note, []).append(nodes)
    searched = [nodes for nodes, outcome in outcomes.items() if not isinstance(outcome, str)]
    common = [note for note, where in sizes.items() if where == searched]
    return common + [
        f"--nodes {','.join(map(str, where))}: {note}" for note, where in sizes.items() if where != searched
    ]


def sweep_table(rows: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    formats = {
        "step_time_s": ("step s", ",.3f"),
        "tokens_per_device_s": ("tok/s/dev", ",.0f"),
        "mfu": ("MFU", ".1%"),
        "scaling_efficiency": ("scaling", ".1%"),
        "days": ("days", ",.1f"),
        "cost": ("cost", ",.0f"),
    }
    keys = [key for key in formats if any(row[key] is not None for row in rows)]
    table = [
        [
            row["nodes"],
            row["strategy"] or ("nothing fits" if row["search_id"] else "no legal layout"),
            *(None if row[key] is None else format(row[key], formats[key][1]) for key in keys),
            short_id(row["search_id"] or "-"),
        ]
        for row in rows
    ]
    return ["nodes", "best plan", *(formats[key][0] for key in keys), "search"], table


def print_sweep(rows: list[dict[str, Any]]) -> None:
    print_table(*sweep_table(rows), left=(1,))
    say("Scaling is the throughput of a device, against that in the smallest cluster that fits.")
