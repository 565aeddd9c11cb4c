"""Brings a store up to this release's format, one transaction per numbered file."""

import re
from pathlib import Path

from duckdb import CatalogException, DuckDBPyConnection

from pipeline.store.sql_files import leading_comment, quoted, sql_files

# In a view's file, a column is documented by the comment that ends its line.
_DOCUMENTED_COLUMN = re.compile(r'(\w+)"?,? +-- (.+)$', re.MULTILINE)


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


def migrate(connection: DuckDBPyConnection, up_to: int | None = None) -> None:
    """Apply the missing migrations. The last one also rebuilds the views, so changing a view takes one."""
    connection.execute(
        "CREATE SCHEMA IF NOT EXISTS raw;"
        "CREATE TABLE IF NOT EXISTS raw.migrations (version INTEGER NOT NULL, name VARCHAR NOT NULL)"
    )
    applied, latest = stored_version(connection) or 0, latest_version()
    for migration in sql_files("migrations"):
        version = _number(migration)
        if applied < version <= (up_to or latest):
            connection.begin()
            connection.execute(migration.read_text(encoding="utf-8"))
            connection.execute("INSERT INTO raw.migrations VALUES (?, ?)", [version, migration.stem])
            if version == latest:
                connection.execute(";\n".join(map(_view_statements, sql_files("views"))))
            connection.commit()


def _view_statements(file: Path) -> str:
    """Create the view that a file selects, with its documentation as comments that SQL clients show."""
    text = file.read_text(encoding="utf-8")
    view = f"main.{file.stem}"
    statements = [
        f"CREATE OR REPLACE VIEW {view} AS\n{text.strip().removesuffix(';')}\n",
        f"COMMENT ON VIEW {view} IS {quoted(' '.join(leading_comment(text)))}",
    ]
    for column, meaning in _DOCUMENTED_COLUMN.findall(text):
        statements.append(f'COMMENT ON COLUMN {view}."{column}" IS {quoted(meaning)}')
    return ";\n".join(statements)
