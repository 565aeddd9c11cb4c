"""A profile's cost curves, as tables and as rows for JSON and CSV."""

from itertools import groupby
from typing import Any

from pipeline.report.terminal import print_notes, print_table, say
from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.spec.profile import BlockCost, ProfileInfo, weakest
from pipeline.spec.units import MIB, describe_size

MOST_ROWS = 200


def block_row(point: BlockPoint) -> dict[str, Any]:
    """The keys are columns of the view `cost_curves`."""
    own = {
        name: value for name, value in point._asdict().items() if name not in ("block", "sharding", "cost")
    }
    cost = point.cost._asdict() if point.cost else dict.fromkeys(BlockCost._fields)
    return {
        "block": point.block,
        **point.sharding._asdict(),
        **own,
        "status": "ok" if point.cost else "oom",
        **cost,
    }


def link_row(point: LinkPoint) -> dict[str, Any]:
    return point._asdict()


def curves_json(profile_id: str, info: ProfileInfo, curves: Curves) -> dict[str, Any]:
    return {
        "profile_id": profile_id,
        "name": info.name,
        "blocks": [block_row(point) for point in curves.blocks],
        "links": [link_row(point) for point in curves.links],
        "notes": info.notes,
    }


def print_curves(profile_id: str, info: ProfileInfo, curves: Curves, link_points: bool) -> None:
    where = f" on {info.device}" if info.device else ""
    say(f"Profile {info.name} ({profile_id}): {info.model}, {info.dtype}{where}, {info.source}.")
    if link_points:
        _print_link_points(curves.links)
    else:
        _print_blocks(info, curves.blocks)
        _print_links(curves.links)
    print_notes(info.notes)


def _print_blocks(info: ProfileInfo, points: tuple[BlockPoint, ...]) -> None:
    order = list(dict.fromkeys(block.name for block in info.blocks))
    shown = sorted(points, key=lambda point: order.index(point.block))
    if len(shown) > MOST_ROWS:  # Some of each block, not all of the first.
        blocks = [list(run) for _, run in groupby(shown, key=lambda point: point.block)]
        shown = [point for run in blocks for point in run[: max(1, MOST_ROWS // len(blocks))]]
    say("\nPer device and micro-batch (mb): the median of n repeats, with their spread.")
    headers = (
        "block",
        "sharding",
        "mb",
        "seq",
        "forward ms",
        "backward ms",
        "act. MiB",
        "weight MiB",
        "n",
        "label",
    )
    print_table(headers, map(_block_cells, shown), left=(0, 1, 9))
    if len(shown) < len(points):
        say(f"{len(shown):,} of {len(points):,} points. Narrow them with --block or --tp; --json has all.")


def _block_cells(point: BlockPoint) -> tuple[object, ...]:
    place = (point.block, point.sharding.describe(), point.micro_batch, point.seq_len)
    if point.cost is None:
        return (*place, None, None, None, None, 0, "failed")
    return (
        *place,
        _with_spread(point.cost.forward_us / 1e3, point.forward_spread_us / 1e3),
        _with_spread(point.cost.backward_us / 1e3, point.backward_spread_us / 1e3),
        f"{point.cost.activation_bytes / MIB:,.1f}",
        f"{point.cost.weight_bytes / MIB:,.1f}",
        point.repeats or None,
        point.label,
    )


def _print_links(points: tuple[LinkPoint, ...]) -> None:
    if not points:
        say("\nIt has no links. Ingest nccl-tests output with --cluster, and search on that cluster.")
        return
    rows = []
    for group, run in groupby(points, key=lambda point: (point.op, point.ranks, point.nodes)):
        curve = list(run)
        sizes = f"{describe_size(curve[0].bytes)} to {describe_size(curve[-1].bytes)}"
        label = weakest(*(point.label for point in curve))
        rows.append((*group, len(curve), sizes, f"{curve[0].time_us:,.1f}", _rate(curve[-1]), label))
    say("\nLinks; --links lists each point. GB/s is the buffer's bytes over the time.")
    headers = ("op", "ranks", "nodes", "points", "sizes", "us at smallest", "GB/s at largest", "label")
    print_table(headers, rows, left=(0, 7))


def _print_link_points(points: tuple[LinkPoint, ...]) -> None:
    rows = (
        (
            p.op,
            p.ranks,
            p.nodes,
            describe_size(p.bytes),
            _with_spread(p.time_us, p.spread_us),
            _rate(p),
            p.repeats,
            p.label,
        )
        for p in points
    )
    print_table(("op", "ranks", "nodes", "size", "time us", "GB/s", "n", "label"), rows, left=(0, 7))


def _with_spread(value: float, spread: float) -> str:
    return f"{value:,.3f}" + (f" ±{spread / value:.1%}" if spread and value else "")


def _rate(point: LinkPoint) -> str:
    return f"{point.bytes / point.time_us / 1e3:,.1f}"
