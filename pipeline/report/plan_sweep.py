"""The best plan on each of several devices and cluster sizes, and which of them to choose."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.report.plan_json import run_figures
from pipeline.report.plan_words import about, deadline_words, duration_words, layout_words, spread_words
from pipeline.report.terminal import print_table, say, short_id
from pipeline.spec.result import Search


class Size(NamedTuple):
    """One cluster of a sweep. The device is None where a profile gives it."""

    device: str | None
    nodes: int


Outcomes = Mapping[Size, Search | str]
"""A text in place of a search says why that cluster has none."""
Row = dict[str, Any]


def sweep_rows(outcomes: Outcomes) -> list[Row]:
    """Each row has its search's fastest plan. Scaling is against that device's smallest cluster that fits."""
    rows: list[Row] = []
    smallest: dict[str | None, float] = {}
    for size, outcome in outcomes.items():
        search = None if isinstance(outcome, str) else outcome
        best = next(iter(search.result.candidates), None) if search else None
        rate = best.tokens_per_device_s if best else None
        chosen = search.result.recommended if search else None
        rows.append(
            {
                "device": search.problem.profile.device if search else size.device,
                "nodes": size.nodes,
                "devices": search and search.problem.job.devices,
                "search_id": search and search.search_id,
                "strategy": best and best.strategy.describe(),
                "recommended_rank": chosen and chosen.rank,
                "step_time_s": best and best.step_time_s,
                "tokens_per_device_s": rate,
                "mfu": best and best.mfu,
                "scaling_efficiency": rate and rate / smallest.setdefault(size.device, rate),
                **run_figures(search, best),
                "reason": None if best else "nothing fits" if search else outcome,
            }
        )
    cheapest = cheapest_row(rows)
    return [row | {"cheapest": row is cheapest} for row in rows]


def cheapest_row(rows: list[Row]) -> Row | None:
    """Of those that meet the deadline, if there is one. Without prices, by device-hours."""
    possible = [row for row in rows if row["days"] is not None and row["meets_deadline"] is not False]
    return min(possible, key=lambda row: (row["cost"] or row["device_hours"], row["days"]), default=None)


def sweep_notes(outcomes: Outcomes) -> list[str]:
    """Each note once. Of notes that differ only in their figures, that of the last cluster stands."""
    places: dict[str, list[Size]] = {}
    texts: dict[str, str] = {}
    for size, outcome in outcomes.items():
        for note in (outcome,) if isinstance(outcome, str) else outcome.result.notes:
            kind = note if note.startswith("Warning") else "".join(filter(str.isalpha, note))
            if texts.get(kind) != note:
                places[kind] = []
            texts[kind] = note
            places[kind].append(size)
    searched = [size for size, outcome in outcomes.items() if not isinstance(outcome, str)]
    return [_with_place(note, places[kind], searched) for kind, note in texts.items()]


def _with_place(note: str, sizes: list[Size], searched: list[Size]) -> str:
    """It names the devices and the sizes only where the note is not about all of them."""
    devices, nodes = (sorted({getattr(size, part) or 0 for size in sizes}) for part in Size._fields)
    some_devices = len(devices) < len({size.device for size in searched}) and str(devices[0]) not in note
    some_nodes = nodes != sorted({size.nodes for size in searched})
    place = [*map(str, devices * some_devices), *[f"--nodes {','.join(map(str, nodes))}"] * some_nodes]
    return f"{note.removesuffix('.')} ({', '.join(place)})." if place else note


def sweep_table(outcomes: Outcomes) -> tuple[list[str], list[list[str]]]:
    rows, deadline = sweep_rows(outcomes), _deadline_days(outcomes)
    timed = any(row["days"] is not None for row in rows)
    several = len({size.device for size in outcomes}) > 1
    cells = [_cells(row, outcome, deadline) for row, outcome in zip(rows, outcomes.values(), strict=True)]
    hidden = {"device": not several, "fastest plan": timed and several, "MFU": timed, "scaling": timed}
    headers = [name for name in max(cells, key=len) if not hidden.get(name)]
    return headers, [[row.get(name, "") for name in headers] for row in cells]


def _deadline_days(outcomes: Outcomes) -> float | None:
    budget = next(each.budget for each in outcomes.values() if not isinstance(each, str))
    return budget.deadline_days if budget else None


def print_sweep(outcomes: Outcomes) -> None:
    headers, rows = sweep_table(outcomes)
    say(sweep_verdict(outcomes))
    say()
    flush = [n for n, name in enumerate(headers) if name in ("device", "fastest plan", "deadline")]
    print_table([f"{name} " for name in headers], [[f"{cell} " for cell in row] for row in rows], (), flush)
    say()
    searches, timed = [each for each in outcomes.values() if not isinstance(each, str)], "days" in headers
    estimated = searches[0].problem.profile.source == "estimated"
    basis = "Estimated, not measured." if estimated else f"Predicted from {searches[0].problem.profile.name}."
    goodput = searches[0].budget and searches[0].budget.goodput
    lost = "No time is lost to restarts (--goodput)" if goodput == 1 else f"Goodput is {goodput or 1:.0%}"
    say(
        f"{basis} "
        + (f"{lost}. Ranges are in brackets." if timed else "Scaling is against the smallest cluster.")
    )


def next_after_sweep(outcomes: Outcomes) -> str:
    rows = [row for row in sweep_rows(outcomes) if row["strategy"]]
    if not rows:
        return "Next: stagewise sql --named rejection_reasons"
    pick = next((row for row in rows if row["cheapest"]), min(rows, key=lambda row: row["step_time_s"]))
    return f"Next: stagewise show {short_id(pick['search_id'])}:{pick['recommended_rank']}"


def _cluster_words(row: Row) -> str:
    return f"{row['nodes']} node{'s' * (row['nodes'] > 1)}" + (
        f" of {row['device']}" if row["device"] else ""
    )


def sweep_verdict(outcomes: Outcomes) -> str:
    fitting, deadline_days = (
        [row for row in sweep_rows(outcomes) if row["strategy"]],
        _deadline_days(outcomes),
    )
    pick = next((row for row in fitting if row["cheapest"]), None)
    if not fitting:
        return "Nothing fits on any of these clusters."
    if pick is None and deadline_days:
        quickest = min(fitting, key=lambda row: row["days"])
        takes = f"On {_cluster_words(quickest)} it takes {duration_words(quickest)}."
        return f"None meets the deadline of {deadline_days:.3g} days. {takes}"
    if pick is None:
        quickest, leanest = (
            min(fitting, key=lambda row: row["step_time_s"]),
            max(fitting, key=lambda row: row["tokens_per_device_s"]),
        )
        return f"Fastest: {_cluster_words(quickest)}. Most tokens a device: {_cluster_words(leanest)}."
    within = f" within {deadline_days:.3g} days" if deadline_days else ""
    spent = (
        f"a cost of {spread_words(pick, 'cost')}"
        if pick["cost"]
        else f"{about(pick['device_hours'], 2)} device-hours"
    )
    least = "Cheapest" if pick["cost"] else "Fewest device-hours"
    verdict = f"{least}{within}: {_cluster_words(pick)}\nabout {duration_words(pick)} and {spent}"
    if not deadline_days or pick["days_high"] <= deadline_days:
        return verdict
    safe = cheapest_row([row for row in fitting if row["days_high"] <= deadline_days])
    instead = (
        f"Over its whole range, {_cluster_words(safe)} would meet it." if safe else "So may every other."
    )
    return f"{verdict}\nIt may miss the deadline. {instead}"


def _cells(row: Row, outcome: Search | str, deadline_days: float | None) -> dict[str, str]:
    cells = {"device": row["device"] or "-", "nodes": str(row["nodes"])}
    if isinstance(outcome, str) or not outcome.result.candidates:
        return cells | {
            "tokens/s": "no layout" if isinstance(outcome, str) else "no fit",
            "search": short_id(row["search_id"] or "-"),
        }
    cells |= {
        "fastest plan": layout_words(outcome.result.candidates[0].strategy.layout),
        "tokens/s": about(row["tokens_per_device_s"]),
        "MFU": "-" if row["mfu"] is None else f"{row['mfu']:.0%}",
        "scaling": f"{row['scaling_efficiency']:.0%}",
    }
    if row["days"] is not None:
        cells |= {"days": spread_words(row, "days"), "device-hours": _short(row["device_hours"])}
    if row["cost"] is not None:
        cells["cost"] = f"{_short(row['cost'])} ({_short(row['cost_low'])} to {_short(row['cost_high'])})"
    if deadline_days:
        cells["deadline"] = deadline_words(row, deadline_days)
    return cells | {"search": short_id(row["search_id"])}


def _short(value: float) -> str:
    scale, suffix = next(
        ((scale, suffix) for scale, suffix in ((1e6, "M"), (1e3, "k")) if value >= scale), (1, "")
    )
    return about(value / scale, 2) + suffix
