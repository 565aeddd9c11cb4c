"""Writes docs/schema.md from a store's own comments: `python -m tests.store.schema_page`."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.store.named_queries import named_queries
from pipeline.store.schema import describe_views
from pipeline.store.store import Store

PAGE = Path(__file__).resolve().parents[2] / "docs" / "schema.md"
INTRODUCTION = """\
# Schema

This page lists the store's views and named queries; [The store and SQL](sql.md) shows how to use them.
Later releases keep these views and columns, and may add more. The tables in the schema `raw` are private.
A column's name ends in its unit, and times of day are in UTC. To see a view's types and order, run:

```sh
stagewise sql "DESCRIBE candidates"
```

`python -m tests.store.schema_page` generates this page from the comments in `sql/`.
"""
COMMON_IN_VIEWS = 3


def _names(columns):
    return ", ".join(f"`{name}`" for name, _ in columns)


def _bullets(columns):
    by_meaning = defaultdict(list)
    for column in columns:
        by_meaning[column[1]].append(column)
    return [f"- {_names(alike)}: {meaning}" for meaning, alike in by_meaning.items()]


def render(views):
    """A column that means the same in several views is explained once."""
    columns = {view.name: [(each.name, each.meaning) for each in view.columns] for view in views}
    uses = Counter(column for own in columns.values() for column in own)
    common = [column for column, count in uses.items() if count >= COMMON_IN_VIEWS]
    lines = [INTRODUCTION, ", ".join(f"[{view.name}](#{view.name})" for view in views)]
    lines += ["", "## Common columns", "", *_bullets(common)]
    explained_in = dict.fromkeys(common, "Common columns")
    for view in views:
        lines += ["", f"## {view.name}", "", view.meaning, ""]
        groups = defaultdict(list)
        for column in columns[view.name]:
            groups[explained_in.get(column)].append(column)
            explained_in.setdefault(column, f"As in {view.name}")
        own = groups.pop(None, [])
        lines += [f"- {place}: {_names(group)}." for place, group in groups.items()] + _bullets(own)
    lines += ["", "## Named queries", "", "Run one with `stagewise sql --named NAME --param KEY=VALUE`.", ""]
    for query in named_queries():
        lines.append(f"- `{query.name}`: {query.answers}")
        filters = [each for each in query.parameters if re.fullmatch(r"Only this \w+\.", each.meaning)]
        if filters:
            lines.append(f"  - Filters: {', '.join(f'`{each.name}`' for each in filters)}.")
        for name, default, meaning in (each for each in query.parameters if each not in filters):
            lines.append(f"  - `{name}`: {meaning}" + (f" Default: `{default}`." if default else ""))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with TemporaryDirectory() as home, Store(home).write() as connection:
        PAGE.write_text(render(describe_views(connection)), encoding="utf-8")
