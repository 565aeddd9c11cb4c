"""Cost curves, stored once under a hash of their points."""

from collections.abc import Sequence
from typing import Any

from duckdb import DuckDBPyConnection

from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.store.profile_id import id_of_block_curves, id_of_link_curves
from pipeline.store.records import POINT_COLUMNS, flatten_sample, nest_sample
from pipeline.store.rows import has_row, insert_list, select_list


def insert_curves(connection: DuckDBPyConnection, curves: Curves) -> dict[str, str]:
    """Store the curves unless they are there. Returns the two columns by which an owner refers to them."""
    blocks = [flatten_sample(point) for point in curves.blocks]
    of_blocks = {"block_curves_id": id_of_block_curves(blocks)}
    of_links = {"link_curves_id": id_of_link_curves(curves.links)}
    _insert_once(connection, "raw.block_points", POINT_COLUMNS, blocks, of_blocks)
    _insert_once(connection, "raw.link_points", LinkPoint._fields, curves.links, of_links)
    return of_blocks | of_links


def _insert_once(
    connection: DuckDBPyConnection,
    table: str,
    names: Sequence[str],
    rows: Sequence[Sequence[Any]],
    owner: dict[str, str],
) -> None:
    ((key, curves_id),) = owner.items()
    if not has_row(connection, table, key, curves_id):
        insert_list(connection, table, names, rows, **owner)


def select_curves(connection: DuckDBPyConnection, block_curves_id: str, link_curves_id: str) -> Curves:
    blocks = select_list(connection, "raw.block_points", POINT_COLUMNS, block_curves_id=block_curves_id)
    links = select_list(connection, "raw.link_points", LinkPoint._fields, link_curves_id=link_curves_id)
    return Curves(
        tuple(BlockPoint._make(nest_sample(row)) for row in blocks), tuple(map(LinkPoint._make, links))
    )
