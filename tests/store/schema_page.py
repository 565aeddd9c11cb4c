"""Writes docs/schema.md from a store's own comments: `python -m tests.store.schema_page`."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.store.named_queries import named_queries
from pipeline.store.schema import describe_views
from pipeline.store.store import Store

PAGE = Path(__file__).resolve().parents[2] / "docs" / "schema.md"
INTRODUCTION = """\
# Schema

The views and named queries of the store. [The store and SQL](sql.md) shows how to use them. Later releases
keep these views and columns, and may add more. Tables in the schema `raw` are private and may change.
A column's name ends in its unit, and times of day are in UTC.

`python -m tests.store.schema_page` generates this page from the comments in a store.
"""


def _cell(text):
    return text.replace("|", "\\|")


def _type(text):
    """Without what varies between DuckDB versions."""
    return re.sub(r"STRUCT\((.*)\)", lambda fields: f"STRUCT({fields[1].replace(chr(34), '')})", text)


def render(views):
    lines = [INTRODUCTION, " · ".join(f"[{view.name}](#{view.name})" for view in views)]
    for view in views:
        lines += ["", f"## {view.name}", "", view.meaning, "", "| column | type | meaning |", "|---|---|---|"]
        lines += [f"| `{name}` | {_type(kind)} | {_cell(meaning)} |" for name, kind, meaning in view.columns]
    lines += ["", "## Named queries", "", "Run one with `stagewise sql --named NAME --param KEY=VALUE`."]
    for query in named_queries():
        lines += ["", f"### {query.name}", "", query.answers, ""]
        for name, default, meaning in query.parameters:
            lines.append(f"- `{name}`: {meaning}" + (f" Default: `{default}`." if default else ""))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with TemporaryDirectory() as home, Store(home).write() as connection:
        PAGE.write_text(render(describe_views(connection)), encoding="utf-8")
