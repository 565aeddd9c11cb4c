"""Cost curves, stored once under a hash of their points."""

from collections.abc import Sequence
from typing import Any

from duckdb import DuckDBPyConnection

from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.store.records import POINT_COLUMNS, canonical, flatten_sample, nest_sample
from pipeline.store.rows import content_id, has_row, insert_list, select_list


def insert_curves(connection: DuckDBPyConnection, curves: Curves) -> dict[str, str]:
    """Store the curves unless they are there. Returns the two columns by which an owner refers to them."""
    blocks = [flatten_sample(point) for point in curves.blocks]
    return {
        **_insert_once(connection, "raw.block_points", "block_curves_id", POINT_COLUMNS, blocks),
        **_insert_once(connection, "raw.link_points", "link_curves_id", LinkPoint._fields, curves.links),
    }


def _insert_once(
    connection: DuckDBPyConnection, table: str, key: str, names: Sequence[str], rows: Sequence[Sequence[Any]]
) -> dict[str, str]:
    owner = {key: content_id([canonical(row) for row in rows])}
    if not has_row(connection, table, key, owner[key]):
        insert_list(connection, table, names, rows, **owner)
    return owner


def select_curves(connection: DuckDBPyConnection, block_curves_id: str, link_curves_id: str) -> Curves:
    blocks = select_list(connection, "raw.block_points", POINT_COLUMNS, block_curves_id=block_curves_id)
    links = select_list(connection, "raw.link_points", LinkPoint._fields, link_curves_id=link_curves_id)
    return Curves(
        tuple(BlockPoint._make(nest_sample(row)) for row in blocks), tuple(map(LinkPoint._make, links))
    )
