"""Writes chosen items, with all that they depend on, as Parquet."""

from pathlib import Path

from duckdb import DuckDBPyConnection

from pipeline.store.failures import writing_to
from pipeline.store.kinds import CURVE_OWNERS, CURVE_TABLES, KINDS, PROFILES, SEARCHES, Kind, Selection, among
from pipeline.store.rows import column_types, select_ids
from pipeline.store.sql_files import quoted
from pipeline.store.store import Store


def everything(store: Store) -> Selection:
    with store.read() as connection:
        return {kind: select_ids(connection, f"SELECT {kind.key} FROM raw.{kind.table}") for kind in KINDS}


def with_dependencies(
    store: Store, profile_ids: list[str], search_ids: list[str], clusters: list[str]
) -> Selection:
    """The profiles and searches, the items that go with them, and every profile that any of those names."""
    with store.read() as connection:
        chosen = {SEARCHES: sorted(set(search_ids))}
        chosen[PROFILES] = sorted({*profile_ids, *_values(connection, SEARCHES, "profile_id", search_ids)})
        clusters = clusters + [
            name for kind, ids in chosen.items() for name in _values(connection, kind, "cluster", ids)
        ]
        lists = {"profiles": chosen[PROFILES], "searches": chosen[SEARCHES], "clusters": clusters}
        named = set(chosen[PROFILES])
        for kind in KINDS:
            if kind not in chosen:
                used = {name: values for name, values in lists.items() if f"${name}" in kind.goes_with}
                query = f"SELECT {kind.key} FROM raw.{kind.table} WHERE {kind.goes_with}"
                chosen[kind] = select_ids(connection, query, used)
                if "profile_id" in column_types(connection, f"raw.{kind.table}"):
                    named.update(_values(connection, kind, "profile_id", chosen[kind]))
        chosen[PROFILES] = _values(connection, PROFILES, "profile_id", sorted(named))
    return {kind: chosen[kind] for kind in KINDS}


def _values(connection: DuckDBPyConnection, kind: Kind, column: str, ids: list[str]) -> list[str]:
    return select_ids(
        connection, f"SELECT {column} FROM raw.{kind.table} WHERE {among(kind.key, '?')}", [ids]
    )


def write_tables(store: Store, selection: Selection, folder: Path, target: Path) -> None:
    """Fill the folder that will become `target`. Empty tables get a file too: a missing one is damage."""
    with store.read() as connection:
        tables = [(table, kind.key, selection[kind]) for kind in KINDS for table in (kind.table, *kind.parts)]
        for table, key in CURVE_TABLES.items():
            ids = [
                each for owner in CURVE_OWNERS for each in _values(connection, owner, key, selection[owner])
            ]
            tables.append((table, key, ids))
        for table, key, ids in tables:
            file = folder / f"{table}.parquet"
            with writing_to(target):
                connection.execute(
                    f"COPY (FROM raw.{table} WHERE {among(key, '?')}) TO {quoted(str(file))} "
                    "(FORMAT parquet, COMPRESSION zstd)",
                    [ids],
                )
