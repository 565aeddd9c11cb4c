"""Reduce repeats to the points that the curves pass through."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.spec.profile import BlockCost, BlockSample, Label, LinkSample, Profile, Sharding

_BLOCK_KEY = {
    "block": pl.String,
    "tp": pl.Int64,
    "sp": pl.Boolean,
    "cp": pl.Int64,
    "ep": pl.Int64,
    "etp": pl.Int64,
    "micro_batch": pl.Int64,
    "seq_len": pl.Int64,
}
_LINK_KEY = {"op": pl.String, "ranks": pl.Int64, "nodes": pl.Int64, "bytes": pl.Int64}


def derive_curves(profile: Profile) -> Curves:
    label: Label = "estimated" if profile.info.source == "estimated" else "measured"
    return Curves(_derive_blocks(profile.samples, label), derive_links(profile.links))


def _spread(column: str) -> pl.Expr:
    """Half the distance from the 10th to the 90th percentile: one stray repeat in many does not move it."""
    values = pl.col(column)
    return ((values.quantile(0.9, "linear") - values.quantile(0.1, "linear")) / 2).fill_null(0.0)


def _derive_blocks(samples: Sequence[BlockSample], label: Label) -> tuple[BlockPoint, ...]:
    failed = (None,) * len(BlockCost._fields)
    rows = [(s.block, *s.sharding, s.micro_batch, s.seq_len, *(s.cost or failed)) for s in samples]
    schema = {**_BLOCK_KEY, **dict.fromkeys(BlockCost._fields, pl.Float64)}
    points = (
        pl.DataFrame(rows, schema=schema, orient="row")
        # Sequence parallelism does nothing at tp 1, so both spellings are one point.
        .with_columns(pl.col("sp") & (pl.col("tp") > 1))
        .group_by(list(_BLOCK_KEY))
        .agg(
            repeats=pl.col("forward_us").count(),
            forward_spread_us=_spread("forward_us"),
            backward_spread_us=_spread("backward_us"),
            **{name: pl.col(name).median() for name in BlockCost._fields},
        )
        .sort(list(_BLOCK_KEY))
    )
    return tuple(_block_point(row, label) for row in points.rows())


def _block_point(row: tuple[Any, ...], label: Label) -> BlockPoint:
    block, tp, sp, cp, ep, etp, micro_batch, seq_len, repeats, forward, backward, *values = row
    sharding, cost = Sharding(tp, sp, cp, ep, etp), BlockCost(*values) if repeats else None
    return BlockPoint(block, sharding, micro_batch, seq_len, cost, repeats, forward, backward, label)


def derive_links(samples: Sequence[LinkSample]) -> tuple[LinkPoint, ...]:
    schema = {**_LINK_KEY, "time_us": pl.Float64, "assumed": pl.Boolean}
    points = (
        pl.DataFrame([tuple(sample) for sample in samples], schema=schema, orient="row")
        .filter(pl.col("bytes") > 0)
        # One curve never mixes the two kinds: any measurement displaces its assumed samples.
        .filter(~pl.col("assumed") | pl.col("assumed").all().over("op", "ranks", "nodes"))
        .group_by(list(_LINK_KEY))
        .agg(
            time_us=pl.col("time_us").median(),
            repeats=pl.len(),
            spread_us=_spread("time_us"),
            label=pl.when(pl.col("assumed").any()).then(pl.lit("estimated")).otherwise(pl.lit("measured")),
        )
        .sort(list(_LINK_KEY))
    )
    return tuple(LinkPoint(*row) for row in points.rows())
