"""Shows a model's trends: in the terminal, as JSON and as a page."""

from typing import Any

from pipeline.curves.blocks import describe_sharding
from pipeline.history.trends import CostRow, Trends, both_passes_us
from pipeline.report.html.page import bullets, card, chart, page, table
from pipeline.report.plots.changes import block_trend_figure, throughput_trend_figure
from pipeline.report.table import Table
from pipeline.report.terminal import duration, percent, print_notes, print_table, say, short_id

_TERMINAL_BLOCKS = 3
_JOB = "The job is devices / global batch / sequence length; a change is since the last row with that job."


def _point(trends: Trends) -> str:
    return (
        f"{describe_sharding(trends.sharding)}, micro-batch {trends.micro_batch}, sequence {trends.seq_len}"
    )


def _where(*names: str | None) -> str:
    return " / ".join(name or "-" for name in names)


def _costs_table(trends: Trends, most_blocks: int | None = None) -> Table:
    """Where not all blocks have room, those that take most of the model's time."""
    times_us: dict[str, float] = {}
    for row in trends.costs:
        for block in row.profile.info.blocks:
            if reading := row.blocks.get(block.name):
                times_us[block.name] = times_us.get(block.name, 0.0) + block.count * both_passes_us(reading)
    costliest = sorted(times_us, key=lambda name: -times_us[name])[:most_blocks]
    names = [name for name in times_us if name in costliest]

    def cells(row: CostRow) -> tuple[object, ...]:
        info = row.profile.info
        return (
            row.profile.dated_at[:10],
            info.name + ("" if row.label in (None, "measured") else f" ({row.label})"),
            _where(info.cluster, info.device, info.framework_version),
            *(
                f"{both_passes_us(row.blocks[name]) / 1e3:.4g}" if name in row.blocks else None
                for name in names
            ),
            None if row.model_us is None else f"{row.model_us / 1e3:,.1f}",
            percent(row.change, "+"),
        )

    headers = ("date", "profile", "cluster / device / version", *names, "model", "change")
    return Table(headers, [cells(row) for row in trends.costs], (1, 2))


def _throughput_table(trends: Trends) -> Table:
    rows: list[tuple[object, ...]] = [
        (
            short_id(row.search_id),
            row.profile,
            _where(row.cluster, row.device, row.framework_version),
            row.job,
            duration(row.step_time_s),
            f"{row.tokens_per_device_s:,.0f}",
            percent(row.change, "+"),
        )
        for row in trends.throughputs
    ]
    return Table(
        ("search", "profile", "cluster / device / version", "job", "step", "tok/s/dev", "change"),
        rows,
        (1, 2),
    )


def print_trends(trends: Trends) -> None:
    say(f"{trends.model}: forward + backward per block in ms, at {_point(trends)}\n")
    print_table(*_costs_table(trends, _TERMINAL_BLOCKS))
    if trends.throughputs:
        say(f"\nBest predicted throughput. {_JOB}\n")
        print_table(*_throughput_table(trends))
    print_notes(trends.notes)


def trends_html(trends: Trends) -> str:
    costs = chart(block_trend_figure(trends), "block-trend"), table(*_costs_table(trends))
    throughputs = (
        chart(throughput_trend_figure(trends), "throughput-trend"),
        table(*_throughput_table(trends)),
    )
    return page(
        f"Trends of {trends.model}",
        f"{len(trends.costs):,} profiles, oldest first",
        card("Block costs", f"Forward + backward in ms, at {_point(trends)}.", *costs),
        card("Best predicted throughput", _JOB, *throughputs) if trends.throughputs else None,
        card("Notes", None, bullets(trends.notes)) if trends.notes else None,
    )


def trends_json(trends: Trends) -> dict[str, Any]:
    def costs(row: CostRow) -> dict[str, Any]:
        info = row.profile.info
        blocks = [
            {
                "block": name,
                "forward_us": found.cost.forward_us,
                "backward_us": found.cost.backward_us,
                "label": found.label,
            }
            for name, found in row.blocks.items()
        ]
        return {
            "profile_id": row.profile.profile_id,
            "profile": info.name,
            "dated_at": row.profile.dated_at,
            "cluster": info.cluster,
            "device": info.device,
            "framework_version": info.framework_version,
            "blocks": blocks,
            "model_us": row.model_us,
            "change": row.change,
        }

    return {
        "model": trends.model,
        "point": trends.sharding._asdict() | {"micro_batch": trends.micro_batch, "seq_len": trends.seq_len},
        "profiles": [costs(row) for row in trends.costs],
        "throughput": [row._asdict() for row in trends.throughputs],
        "notes": list(trends.notes),
    }
