"""Asks the store a question in SQL, or by the name of a query."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from pipeline.spec.errors import InputError
from pipeline.store.named_queries import find_named_query
from pipeline.store.names import match_profile, match_search
from pipeline.store.query import Rows, open_query
from pipeline.store.store import Store

_REFERENCES = {"search": match_search, "profile": match_profile}


class Question(NamedTuple):
    sql: str
    parameters: Mapping[str, str | None]
    notices: tuple[str, ...] = ()

    def open(self, store: Store) -> AbstractContextManager[Rows]:
        return open_query(store, self.sql, self.parameters)


def prepare(store: Store, sql: str | None, named: str | None, parameters: Mapping[str, str]) -> Question:
    """A named query gets its defaults, and ids for its `search` and `profile`, however they were named."""
    if sql is not None and named is None:
        return Question(sql, parameters)
    if sql is not None or named is None:
        raise InputError(
            "Give either a query or --named NAME. List the named ones with stagewise sql --list."
        )
    query = find_named_query(named)
    values = query.with_defaults(parameters)
    notices: list[str] = []
    for name, find in _REFERENCES.items():
        if (reference := values.get(name)) is not None:
            with store.read() as connection:
                match = find(connection, reference)
            values[name] = match.id
            notices += match.notices
    return Question(query.sql, values, tuple(notices))


def run_query(
    store: Store,
    sql: str | None = None,
    named: str | None = None,
    parameters: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """The rows of a read-only query, or of a named one, as dicts."""
    with prepare(store, sql, named, parameters or {}).open(store) as (columns, rows):
        return [dict(zip(columns, row, strict=True)) for row in rows]
