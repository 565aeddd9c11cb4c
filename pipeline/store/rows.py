"""Moves rows between Python and DuckDB."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from duckdb import DuckDBPyConnection

from pipeline.store.sql_files import quoted

ID_LENGTH = 16


def _plain(value: Any) -> Any:
    """What JSON lacks: NumPy's numbers and arrays, other mappings, and times and paths as text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


def to_json(value: object) -> str:
    return json.dumps(value, default=_plain, separators=(",", ":"), check_circular=False)


def content_id(value: object) -> str:
    """An id that is the same in every store for the same JSON-like value."""
    text = json.dumps(value, default=_plain, separators=(",", ":"), sort_keys=True)
    return sha256(text.encode()).hexdigest()[:ID_LENGTH]


def utc_now() -> datetime:
    """Now, as a TIMESTAMP column holds it."""
    return datetime.now(UTC).replace(tzinfo=None)


def column_types(connection: DuckDBPyConnection, table: str) -> dict[str, str]:
    return {name: str(kind) for name, kind, *_ in connection.execute(f"FROM {table} LIMIT 0").description}


def insert_columns(
    connection: DuckDBPyConnection, table: str, columns: Mapping[str, Sequence[Any]], **shared: object
) -> None:
    """Insert equally long columns, with the `shared` values on every row.

    Each column travels as one JSON array: hundreds of times quicker than `executemany`, and unlike a data
    frame it costs no import.
    """
    types = column_types(connection, table)
    selected = [f'? AS "{name}"' for name in shared] + [
        f'unnest(from_json_strict(?, {quoted(json.dumps([types[name]]))})) AS "{name}"' for name in columns
    ]
    connection.execute(
        f"INSERT INTO {table} BY NAME SELECT {', '.join(selected)}",
        [*shared.values(), *map(to_json, columns.values())],
    )


def insert_records(connection: DuckDBPyConnection, table: str, records: Sequence[Mapping[str, Any]]) -> None:
    """Insert dicts that have the same keys. Lists, maps, structs and JSON are given as Python values."""
    if records:
        insert_columns(connection, table, {name: [record[name] for record in records] for name in records[0]})


def insert_list(
    connection: DuckDBPyConnection,
    table: str,
    names: Sequence[str],
    rows: Iterable[Sequence[Any]],
    **owner: str,
) -> None:
    """Store the rows of one owner, such as `search_id=...`, keeping their order in `position`."""
    if columns := list(zip(*rows, strict=True)):
        positions = list(range(len(columns[0])))
        insert_columns(connection, table, dict(zip(names, columns, strict=True), position=positions), **owner)


def select_list(
    connection: DuckDBPyConnection, table: str, names: Sequence[str], **owner: object
) -> list[tuple[Any, ...]]:
    """The rows that `insert_list` stored."""
    selected = ", ".join(f'"{name}"' for name in names)
    condition = " AND ".join(f"{name} = ?" for name in owner)
    query = f"SELECT {selected} FROM {table} WHERE {condition} ORDER BY position"
    return connection.execute(query, list(owner.values())).fetchall()


def select_records(
    connection: DuckDBPyConnection, query: str, parameters: Sequence[object] = ()
) -> list[dict[str, Any]]:
    result = connection.execute(query, list(parameters))
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def has_row(connection: DuckDBPyConnection, table: str, column: str, value: str) -> bool:
    return bool(connection.execute(f"SELECT 1 FROM {table} WHERE {column} = ? LIMIT 1", [value]).fetchall())


def update_record(connection: DuckDBPyConnection, table: str, values: Mapping[str, Any], **key: str) -> None:
    """Set columns of the row with that key. Values are given as to `insert_records`."""
    types = column_types(connection, table)
    changes = ", ".join(
        f'"{name}" = from_json_strict(?, {quoted(json.dumps([types[name]]))})[1]' for name in values
    )
    condition = " AND ".join(f"{name} = ?" for name in key)
    parameters = [*(to_json([value]) for value in values.values()), *key.values()]
    connection.execute(f"UPDATE {table} SET {changes} WHERE {condition}", parameters)


def select_ids(
    connection: DuckDBPyConnection, query: str, parameters: Sequence[object] | Mapping[str, object] = ()
) -> list[str]:
    """The distinct values of a one-column query, sorted, without NULL."""
    return sorted(
        {value for (value,) in connection.execute(query, parameters).fetchall() if value is not None}
    )
