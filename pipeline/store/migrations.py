"""Brings a store up to this release: its tables by numbered files, then its views.

A store's format is the number of the last file applied to it. A bundle's manifest records the same number.
"""

import re
from graphlib import TopologicalSorter
from hashlib import sha256
from pathlib import Path

from duckdb import CatalogException, DuckDBPyConnection

from pipeline.store.sql_files import leading_comment, quoted, sql_files

# In a view's file, a column is documented by the comment that ends its line.
_DOCUMENTED_COLUMN = re.compile(r'(\w+)"?,? +-- (.+)$', re.MULTILINE)
_READS_VIEW = re.compile(r"--.*|\b(?:FROM|JOIN)\s+(?:main\.)?(\w+)\b(?!\.)")
_VIEWS = 0
"""The row of raw.migrations with this version holds a hash of the files that the views were built from."""


def _number(migration: Path) -> int:
    return int(migration.name.partition("_")[0])


def latest_version() -> int:
    return _number(sql_files("migrations")[-1])


def stored_version(connection: DuckDBPyConnection) -> int | None:
    """The last migration applied; None if this database is not a store."""
    try:
        return int(
            connection.execute("SELECT coalesce(max(version), 0) FROM raw.migrations").fetchall()[0][0]
        )
    except CatalogException:
        return None


def has_current_views(connection: DuckDBPyConnection) -> bool:
    query = f"SELECT name FROM raw.migrations WHERE version = {_VIEWS}"
    return connection.execute(query).fetchall() == [(_views_hash(),)]


def migrate(connection: DuckDBPyConnection, documented: bool = True) -> None:
    """A kill leaves the store at the end of some step, and the next command goes on from there.

    The columns' comments take most of the time, so a store that is not kept need not be `documented`.
    """
    migrate_tables(connection)
    if not has_current_views(connection):
        connection.begin()
        connection.execute(";\n".join(_view_statements(file, documented) for file in _views_in_order()))
        connection.execute(f"DELETE FROM raw.migrations WHERE version = {_VIEWS}")
        connection.execute(f"INSERT INTO raw.migrations VALUES ({_VIEWS}, '{_views_hash()}')")
        connection.commit()


def migrate_tables(connection: DuckDBPyConnection, up_to: int | None = None) -> None:
    """One transaction a file: DuckDB cannot alter a table after changing its rows in the same one."""
    connection.execute(
        "CREATE SCHEMA IF NOT EXISTS raw;"
        "CREATE TABLE IF NOT EXISTS raw.migrations (version INTEGER NOT NULL, name VARCHAR NOT NULL)"
    )
    applied, last = stored_version(connection) or 0, up_to or latest_version()
    for migration in sql_files("migrations"):
        if applied < _number(migration) <= last:
            connection.begin()
            connection.execute(migration.read_text(encoding="utf-8"))
            connection.execute(
                f"INSERT INTO raw.migrations VALUES ({_number(migration)}, {quoted(migration.stem)})"
            )
            # A view that selects * has to be made again, even if its file is the same.
            connection.execute(f"DELETE FROM raw.migrations WHERE version = {_VIEWS}")
            connection.commit()


def _views_hash() -> str:
    texts = (f"{file.name}\n{file.read_text(encoding='utf-8')}" for file in sql_files("views"))
    return sha256("".join(texts).encode()).hexdigest()


def _views_in_order() -> list[Path]:
    """Each after the views that it reads."""
    files = {file.stem: file for file in sql_files("views")}
    reads = {
        name: sorted(files.keys() & set(_READS_VIEW.findall(file.read_text(encoding="utf-8"))) - {name})
        for name, file in files.items()
    }
    return [files[name] for name in TopologicalSorter(reads).static_order()]


def _view_statements(file: Path, documented: bool) -> str:
    """Create the view that a file selects, with its documentation as comments that SQL clients show."""
    text = file.read_text(encoding="utf-8")
    view = f"main.{file.stem}"
    statements = [
        f"CREATE OR REPLACE VIEW {view} AS\n{text.strip().removesuffix(';')}\n",
        f"COMMENT ON VIEW {view} IS {quoted(' '.join(leading_comment(text)))}",
    ]
    for column, meaning in _DOCUMENTED_COLUMN.findall(text) if documented else ():
        statements.append(f'COMMENT ON COLUMN {view}."{column}" IS {quoted(meaning)}')
    return ";\n".join(statements)
