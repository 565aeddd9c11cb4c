"""Runs users' SQL: one query, on a read-only connection that can reach no other file."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import duckdb
from duckdb import DuckDBPyConnection, StatementType

from pipeline.ingest.text import UNDECODED
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.store.failures import is_damage
from pipeline.store.schema import describe_views
from pipeline.store.store import Store

# A read-only connection alone still lets COPY, ATTACH and read_csv at the file system, and
# enable_external_access makes exceptions for the files beside the store.
_LOCK_DOWN = """
    SET TimeZone = 'UTC';
    SET temp_directory = '';
    SET enable_external_access = false;
    SET disabled_filesystems = 'LocalFileSystem';
    SET lock_configuration = true
"""
_COMMENTS = r"(?:\s|--[^\n]*\n|/\*.*?\*/)*+"
_EXPLAIN = re.compile(rf"{_COMMENTS}explain\s+(?:analy[sz]e\s+)?", re.IGNORECASE | re.DOTALL)
_PIVOT = re.compile(rf"{_COMMENTS}(?:\(|(?:select|from|with|pivot)\b)", re.IGNORECASE | re.DOTALL)
_BATCH_ROWS = 10_000
_POLL_S = 0.1

Result = TypeVar("Result")


class Rows(NamedTuple):
    columns: tuple[str, ...]
    """Unique: a repeated name gets _1, _2 and so on."""
    rows: Iterator[tuple[Any, ...]]


@contextmanager
def open_query(store: Store, sql: str, parameters: Mapping[str, str | None]) -> Iterator[Rows]:
    """Stream a query's rows. Writers wait meanwhile, so do not wait for anything else inside it."""
    with store.read() as connection:
        if connection.execute("SELECT NOT current_setting('lock_configuration')").fetchall()[0][0]:
            connection.execute(_LOCK_DOWN)
        try:
            _check(connection, sql, parameters)
            _heeding_ctrl_c(connection, lambda: connection.execute(sql, dict(parameters)))
            yield Rows(_unique([column[0] for column in connection.description]), _rows(connection))
        except duckdb.PermissionException:
            raise InputError(
                "Queries cannot read or write files. Redirect --csv or --json to a file, or open a copy of "
                "the store in your own client: stagewise snapshot"
            ) from None
        except duckdb.Error as error:
            if is_damage(error):
                raise
            raise InputError(f"The query failed. {_explain(connection, error)}") from None


def _heeding_ctrl_c(connection: DuckDBPyConnection, work: Callable[[], Result]) -> Result:
    """DuckDB does not look for signals while the calling thread computes, so another thread calls it."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        try:
            # In short waits, since a library such as Polars can make a long one sleep through the signal.
            while not wait([future], _POLL_S).done:
                pass
        finally:
            while not future.done():
                connection.interrupt()
                wait([future], _POLL_S)
    return future.result()


def _check(connection: DuckDBPyConnection, sql: str, parameters: Mapping[str, str | None]) -> None:
    if any(UNDECODED.search(text) for text in (sql, *parameters.values()) if isinstance(text, str)):
        raise InputError("The query, or one of its parameters, is not valid UTF-8. Save it as UTF-8.")
    statements = connection.extract_statements(sql)
    if _PIVOT.match(sql) and _is_expanded_pivot(statements):
        statements = statements[-1:]
    if len(statements) != 1:
        raise InputError(f"Give one query; this text holds {len(statements)}.")
    if not _only_reads(connection, statements[0]):
        raise InputError(
            "stagewise sql is read-only: it runs SELECT, DESCRIBE, SHOW, SUMMARIZE and EXPLAIN. "
            "Change the store with stagewise label and stagewise delete."
        )
    used = {name.lower() for name in statements[0].named_parameters}
    given = {name.lower() for name in parameters}
    if missing := sorted(used - given):
        raise InputError(f"The query uses ${missing[0]}. Give it with --param {missing[0]}=VALUE.")
    if unused := sorted(given - used):
        raise InputError(f"--param {unused[0]} is given, but the query has no ${unused[0]}.")


def _is_expanded_pivot(statements: list[Any]) -> bool:
    """DuckDB 1.4.0 gives a PIVOT as statements without text: a CREATE TYPE a column, then the query."""
    return all(not each.query for each in statements) and all(
        each.type == StatementType.CREATE for each in statements[:-1]
    )


def _only_reads(connection: DuckDBPyConnection, statement: Any) -> bool:
    # EXPLAIN ANALYZE runs what it explains.
    if statement.type == StatementType.EXPLAIN and (prefix := _EXPLAIN.match(statement.query)):
        explained = connection.extract_statements(statement.query[prefix.end() :])
        return all(each.type == StatementType.SELECT for each in explained)
    if statement.type.name == "MULTI":  # By name, since not every DuckDB has it.
        return bool(_PIVOT.match(statement.query))
    return bool(statement.type == StatementType.SELECT)


def _rows(result: DuckDBPyConnection) -> Iterator[tuple[Any, ...]]:
    is_json = [str(column[1]) == "JSON" for column in result.description]
    while batch := _heeding_ctrl_c(result, lambda: result.fetchmany(_BATCH_ROWS)):
        if not any(is_json):
            yield from batch
            continue
        for row in batch:
            yield tuple(
                json.loads(cell) if parse and cell else cell for cell, parse in zip(row, is_json, strict=True)
            )


def _unique(names: list[str]) -> tuple[str, ...]:
    taken: dict[str, None] = {}
    for name in names:
        candidate, repeat = name, 0
        while candidate in taken:
            repeat += 1
            candidate = f"{name}_{repeat}"
        taken[candidate] = None
    return tuple(taken)


def _explain(connection: DuckDBPyConnection, error: duckdb.Error) -> str:
    """DuckDB's message, but for an unknown table, where it would suggest our private ones."""
    unknown = re.search(r'Table with name "?(.+?)"? does not exist', str(error))
    if not unknown:
        return str(error).strip()
    views = [view.name for view in describe_views(connection)]
    return f"There is no view {unknown[1]!r}.{did_you_mean(unknown[1], views)} The views: {', '.join(views)}."
