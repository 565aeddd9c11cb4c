"""`sql` and `snapshot`."""

import signal
import sys
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.commands.options import Home, Json, parse_pairs
from pipeline.spec.errors import InputError

if TYPE_CHECKING:
    from pipeline.store.store import Store
    from pipeline.workflows.query import Question

_SPOOL_BYTES = 32 * 2**20


def sql(
    query: Annotated[
        str | None, typer.Argument(metavar="[QUERY]", help="One SELECT, or - to read it from stdin.")
    ] = None,
    named: Annotated[str | None, typer.Option("--named", metavar="NAME", help="Run a named query.")] = None,
    parameters: Annotated[
        list[str] | None, typer.Option("--param", metavar="KEY=VALUE", help="A value for the query's $KEY.")
    ] = None,
    list_named: Annotated[bool, typer.Option("--list", help="List the named queries.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV that is safe in a spreadsheet.")] = False,
    as_json: Json = False,
    home: Home = None,
) -> None:
    """Query the store, read-only. SHOW TABLES lists the views, and DESCRIBE a view's columns.

    Example: stagewise sql "SELECT rank, strategy, step_time_s FROM candidates ORDER BY rank LIMIT 5"
    """
    from pipeline.report.terminal import notice
    from pipeline.store.store import Store
    from pipeline.workflows.query import prepare

    if as_csv and as_json:
        raise InputError("Give --csv or --json, not both.")
    if list_named or (query is None and named is None):
        _list_named(as_json)
        return
    store = Store(home)
    text = _read_stdin() if query == "-" else query and _as_typed(query)
    question = prepare(store, text, named, parse_pairs(list(map(_as_typed, parameters or ())), "--param"))
    for note in question.notices:
        notice(note)
    # Nothing is being written, so Ctrl-C may end the process without waiting for DuckDB to stop.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if as_csv or as_json:
            _print_document(store, question, as_csv)
        else:
            _print_table(store, question)
    finally:
        signal.signal(signal.SIGINT, handler)


def _as_typed(argument: str) -> str:
    """In an ASCII locale, Python leaves the UTF-8 of an argument undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _read_stdin() -> str:
    from pipeline.ingest.text import detect_encoding
    from pipeline.spec.limits import MAX_DOCUMENT_BYTES

    data = sys.stdin.buffer.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"The query on stdin is over the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
    return data.decode(detect_encoding(data[:4096]), errors="surrogateescape")


def _list_named(as_json: bool) -> None:
    from pipeline.report.listing import named_query_json, print_named_queries
    from pipeline.report.terminal import print_json
    from pipeline.store.named_queries import named_queries

    if as_json:
        print_json([named_query_json(query) for query in named_queries()])
    else:
        print_named_queries(named_queries())


def _print_document(store: "Store", question: "Question", as_csv: bool) -> None:
    from shutil import copyfileobj
    from tempfile import SpooledTemporaryFile

    from pipeline.report.rows import write_csv, write_json

    # Spooled, so that a slow reader of stdout does not hold the store, and a failed query prints nothing.
    with SpooledTemporaryFile(_SPOOL_BYTES, "w+", encoding="utf-8", newline="") as spool:
        with question.open(store) as (columns, rows):
            (write_csv if as_csv else write_json)(spool, columns, rows)
        spool.seek(0)
        if isinstance(sys.stdout, TextIOWrapper):  # Data for programs is UTF-8 in any locale.
            sys.stdout.reconfigure(encoding="utf-8")
        copyfileobj(spool, sys.stdout)


def _print_table(store: "Store", question: "Question") -> None:
    from pipeline.report.rows import TABLE_ROWS, print_rows
    from pipeline.report.terminal import notice

    with question.open(store) as (columns, rows):
        first = list(islice(rows, TABLE_ROWS + 1))
    if not first:
        notice("No rows.")
        return
    print_rows(columns, first[:TABLE_ROWS])
    if len(first) > TABLE_ROWS:
        notice(f"Only the first {TABLE_ROWS:,} rows are shown. --csv and --json give all.")


def snapshot(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Default: snapshot.duckdb in the home.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: Json = False,
    home: Home = None,
) -> None:
    """Copy the store, for SQL clients, notebooks and backups.

    A client that keeps the store itself open blocks every ingest and search.

    Example: stagewise snapshot plans.duckdb
    """
    from pipeline.report.terminal import print_json, say
    from pipeline.store.store import Store
    from pipeline.workflows.snapshot import take_snapshot

    path = take_snapshot(Store(home), file, force)
    if as_json:
        print_json({"path": str(path), "bytes": path.stat().st_size})
    else:
        say(f"Wrote {path}\nIt opens in DuckDB 1.4 and later. Take another to see newer results.")
