"""The queries in sql/queries. A file opens with what it answers, then one line for each parameter:

-- $name = default: What it means.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.spec.errors import InputError, did_you_mean
from pipeline.store.sql_files import leading_comment, sql_files

_PARAMETER = re.compile(r"\$(\w+)(?: = (\S+))?: (.+)")


class Parameter(NamedTuple):
    name: str
    default: str | None
    meaning: str


@dataclass(frozen=True)
class NamedQuery:
    name: str
    answers: str
    parameters: tuple[Parameter, ...]
    sql: str

    def with_defaults(self, given: Mapping[str, str]) -> dict[str, str | None]:
        values = {parameter.name: parameter.default for parameter in self.parameters}
        for name in given:
            if name not in values:
                raise InputError(
                    f"The query {self.name} has no parameter {name!r}.{did_you_mean(name, values)} "
                    f"It takes {', '.join(values)}."
                )
        return {**values, **given}


def named_queries() -> list[NamedQuery]:
    return [_read(file) for file in sql_files("queries")]


def find_named_query(name: str) -> NamedQuery:
    queries = {query.name: query for query in named_queries()}
    query = queries.get(name.lower().replace("-", "_"))
    if query is None:
        raise InputError(
            f"No query is named {name!r}.{did_you_mean(name, queries)} List them with stagewise sql --list."
        )
    return query


def _read(file: Path) -> NamedQuery:
    sql = file.read_text(encoding="utf-8")
    lines = leading_comment(sql)
    parameters = tuple(Parameter(*match.groups()) for match in map(_PARAMETER.fullmatch, lines) if match)
    return NamedQuery(
        file.stem, " ".join(line for line in lines if not line.startswith("$")), parameters, sql
    )
