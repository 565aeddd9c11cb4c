"""Merges bundles into a store. The result does not depend on their order, or on how often each comes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
from duckdb import DuckDBPyConnection

from pipeline.store.bundle_files import damaged_bundle, unpack_bundle
from pipeline.store.deletion import drop_unused_curves
from pipeline.store.failures import first_line, is_full, using_scratch
from pipeline.store.kinds import CURVE_TABLES, KINDS, Kind, among, curves_in_use
from pipeline.store.labels import describe_changes
from pipeline.store.migrations import migrate_tables
from pipeline.store.rows import column_types, content_id, select_ids, select_records, to_json
from pipeline.store.scratch import scratch_folder
from pipeline.store.sql_files import quoted
from pipeline.store.store import Store, connect

_BOOKKEEPING = ("stored_at", "labelled_at", "position", *CURVE_TABLES.values())


class Merged(NamedTuple):
    """What became of one kind of item in one bundle."""

    kind: str
    added: int
    already_stored: int
    relabelled: Mapping[str, tuple[str, ...]]
    """By id, the labels that the bundle's copy changed."""


def import_bundles(store: Store, paths: Sequence[Path]) -> list[list[Merged]]:
    """Import all of them or none. Each is first loaded, checked and migrated in a scratch store."""
    with ExitStack() as stack:
        with using_scratch():
            scratch = stack.enter_context(scratch_folder())
            staged = [_stage(path, scratch / str(number)) for number, path in enumerate(paths)]
        with store.write() as connection:
            merged = []
            for number, file in enumerate(staged):
                source = f"bundle_{number}"
                connection.execute(f"ATTACH {quoted(str(file))} AS {source} (READ_ONLY)")
                merged.append([_merge(connection, source, kind) for kind in KINDS])
                _merge_curves(connection, source)
            drop_unused_curves(connection)
    return merged


def _stage(path: Path, folder: Path) -> Path:
    folder.mkdir()
    store_format = unpack_bundle(path, folder)
    file = folder / "staged.duckdb"
    with closing(connect(file)) as connection:
        migrate_tables(connection, up_to=store_format)
        query = (
            "SELECT table_name FROM duckdb_tables() WHERE schema_name = 'raw' AND table_name <> 'migrations'"
        )
        tables = select_ids(connection, query)
        if differing := set(tables) ^ {parquet.stem for parquet in folder.glob("*.parquet")}:
            raise damaged_bundle(path, f"its list of files is wrong about {min(differing)}.parquet")
        for table in tables:
            columns = ", ".join(f'"{name}"' for name in column_types(connection, f"raw.{table}"))
            try:
                load = f"INSERT INTO raw.{table} SELECT {columns} FROM read_parquet(?)"
                connection.execute(load, [str(folder / f"{table}.parquet")])
            except duckdb.Error as error:
                if is_full(error):
                    raise
                raise damaged_bundle(
                    path, f"{table}.parquet cannot be loaded ({first_line(error)})"
                ) from None
        migrate_tables(connection)
        for fault, query in _checks():
            if ids := select_ids(connection, query):
                raise damaged_bundle(path, f"{ids[0]} {fault}")
        connection.execute("CHECKPOINT")  # Closing would do it too, but hide a failure.
    return file


def _checks() -> Iterator[tuple[str, str]]:
    """Faults that hashes cannot show, as where the exporting store was edited, with a query for their ids."""
    yield "lacks its profile", "SELECT search_id FROM raw.searches ANTI JOIN raw.profiles USING (profile_id)"
    no_points = quoted(content_id([]))
    for table, key in CURVE_TABLES.items():
        found = f"SELECT {key} FROM raw.{table} UNION SELECT {no_points}"
        yield f"is missing from {table}", f"({curves_in_use(key)}) EXCEPT ({found})"
    yield (
        "has the wrong number of stages",
        """
        SELECT search_id FROM (SELECT search_id, sum(pp) AS expected FROM raw.candidates GROUP BY ALL)
        LEFT JOIN (SELECT search_id, count(*) AS found FROM raw.stages GROUP BY ALL) USING (search_id)
        WHERE expected IS DISTINCT FROM found
        """,
    )
    for kind in KINDS:
        for part, count in kind.parts.items():
            if count:
                counted = f"SELECT {kind.key}, count(*) AS found FROM raw.{part} GROUP BY ALL"
                yield (
                    f"has the wrong number of {part}",
                    f"SELECT {kind.key} FROM raw.{kind.table} LEFT JOIN ({counted}) USING ({kind.key}) "
                    f"WHERE {count} <> coalesce(found, 0)",
                )


def _merge(connection: DuckDBPyConnection, source: str, kind: Kind) -> Merged:
    offered = select_ids(connection, f"SELECT {kind.key} FROM {source}.raw.{kind.table}")
    new = sorted(set(offered) - set(select_ids(connection, f"SELECT {kind.key} FROM raw.{kind.table}")))
    relabelled = _reconcile(connection, source, kind) if len(new) < len(offered) else {}
    for table in (kind.table, *kind.parts) if new else ():
        connection.execute(
            f"INSERT INTO raw.{table} BY NAME FROM {source}.raw.{table} WHERE {among(kind.key, '?')}", [new]
        )
    return Merged(kind.name, len(new), len(offered) - len(new), relabelled)


def _reconcile(connection: DuckDBPyConnection, source: str, kind: Kind) -> dict[str, tuple[str, ...]]:
    """Of two copies of an item, keep the earlier `stored_at` and all else of the one with precedence.

    What only one copy has read from the item's file is kept either way.
    """
    key, table, offered = kind.key, f"raw.{kind.table}", f"{source}.raw.{kind.table}"
    stored = {record[key]: record for record in select_records(connection, f"FROM {table}")}
    taken, changes = [], {}
    for theirs in select_records(connection, f"FROM {offered}"):
        if ours := stored.get(theirs[key]):
            winner, loser = sorted((ours, theirs), key=_precedence, reverse=True)
            merged = winner | {name: loser[name] for name in kind.read_later if winner[name] is None}
            changes[ours[key]] = describe_changes(_labels(ours), _labels(merged))
            taken += [ours[key]] * (winner is theirs)
    update = (
        f"UPDATE {table} AS ours SET {{}} FROM {offered} AS theirs WHERE ours.{key} = theirs.{key} AND {{}}"
    )
    connection.execute(update.format("stored_at = theirs.stored_at", "theirs.stored_at < ours.stored_at"))
    if taken:
        names = (name for name in column_types(connection, table) if name not in (key, "stored_at"))
        columns = ", ".join(
            f'"{name}" = coalesce(theirs."{name}", ours."{name}")'
            if name in kind.read_later
            else f'"{name}" = theirs."{name}"'
            for name in names
        )
        connection.execute(update.format(columns, among(f"ours.{key}", "?")), [taken])
    if kind.read_later:
        columns = ", ".join(f"{name} = coalesce(ours.{name}, theirs.{name})" for name in kind.read_later)
        connection.execute(update.format(columns, "true"))
        _reconcile_parts(connection, source, kind, set(stored) - set(taken), set(stored))
    return {item: change for item, change in changes.items() if change}


def _reconcile_parts(
    connection: DuckDBPyConnection, source: str, kind: Kind, kept: set[str], stored: set[str]
) -> None:
    """Take the bundle's parts of the `stored` items, unless our copy is `kept` and has its own."""
    for part in kind.parts:
        ours, theirs = (
            set(select_ids(connection, f"SELECT DISTINCT {kind.key} FROM {schema}.{part}"))
            for schema in ("raw", f"{source}.raw")
        )
        if ids := sorted((theirs & stored) - (ours & kept)):
            chosen = among(kind.key, "?")
            connection.execute(f"DELETE FROM raw.{part} WHERE {chosen}", [ids])
            connection.execute(
                f"INSERT INTO raw.{part} BY NAME FROM {source}.raw.{part} WHERE {chosen}", [ids]
            )


def _precedence(record: Mapping[str, Any]) -> tuple[object, ...]:
    """The copy labelled last wins, then the one stored first. The rest only makes a tie impossible."""
    return record.get("labelled_at") or datetime.min, datetime.max - record["stored_at"], to_json(record)


def _labels(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _BOOKKEEPING}


def _merge_curves(connection: DuckDBPyConnection, source: str) -> None:
    for table, key in CURVE_TABLES.items():
        if lacking := select_ids(connection, f"({curves_in_use(key)}) EXCEPT SELECT {key} FROM raw.{table}"):
            connection.execute(
                f"INSERT INTO raw.{table} BY NAME FROM {source}.raw.{table} WHERE {among(key, '?')}",
                [lacking],
            )
