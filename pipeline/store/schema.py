"""Reads the documentation of the views out of a store."""

from typing import NamedTuple

from duckdb import DuckDBPyConnection


class Column(NamedTuple):
    name: str
    type: str
    meaning: str


class View(NamedTuple):
    name: str
    meaning: str
    columns: tuple[Column, ...]


_VIEWS = """
    SELECT view_name, coalesce(v.comment, ''),
        list([column_name, data_type, coalesce(c.comment, '')] ORDER BY column_index)
    FROM duckdb_views() AS v JOIN duckdb_columns() AS c ON c.table_oid = v.view_oid
    WHERE NOT v.internal AND v.schema_name = 'main'
    GROUP BY ALL ORDER BY view_name
"""


def describe_views(connection: DuckDBPyConnection) -> list[View]:
    rows = connection.execute(_VIEWS).fetchall()
    return [View(name, meaning, tuple(map(Column._make, columns))) for name, meaning, columns in rows]
