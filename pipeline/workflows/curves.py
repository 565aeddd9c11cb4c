"""Picks points of a stored profile's curves, and reads between them."""

from collections.abc import Callable
from dataclasses import replace

from pipeline.curves.blocks import BlockCurves
from pipeline.spec.curves import BlockPoint, Curves
from pipeline.spec.errors import InputError
from pipeline.spec.result import Rejection


def select_points(curves: Curves, block: str | None, tp: int | None) -> Curves:
    names = {point.block for point in curves.blocks}
    if not names:
        raise InputError(
            "This profile times kernels, not blocks. Read it with stagewise sql 'FROM kernel_samples'."
        )
    if block is not None and block not in names:
        raise InputError(f"The profile has no block {block!r}. It has {', '.join(sorted(names))}.")
    points = [point for point in curves.blocks if block in (None, point.block)]
    sizes = sorted({point.sharding.tp for point in points})
    if tp is not None and tp not in sizes:
        raise InputError(f"The profile has no samples at tp {tp}. It has tp {', '.join(map(str, sizes))}.")
    return replace(curves, blocks=tuple(point for point in points if tp in (None, point.sharding.tp)))


def read_points(
    curves: Curves,
    micro_batch: int | None,
    seq_len: int | None,
    extrapolate: bool,
    notify: Callable[[str], None],
) -> Curves:
    """Each curve at this micro-batch or length, as a search reads it. Such a point has no repeats."""
    stored = {point[:4]: point for point in curves.blocks}
    places = dict.fromkeys(
        (point.block, point.sharding, micro_batch or point.micro_batch, seq_len or point.seq_len)
        for point in curves.blocks
    )
    reader, points, gaps = BlockCurves(curves.blocks), [], []
    for place in places:
        if place in stored:
            points.append(stored[place])
        elif isinstance(reading := reader.at(*place, extrapolate), Rejection):
            gaps.append(reading.detail)
        else:
            spreads = reading.forward_spread_us, reading.backward_spread_us
            points.append(BlockPoint(*place, reading.cost, 0, *spreads, reading.label))
    if not points:
        raise InputError(f"No curve reaches that point: {gaps[0]}.")
    if gaps:
        notify(f"{len(gaps):,} points cannot be read. The first: {gaps[0]}.")
    return replace(curves, blocks=tuple(points))
