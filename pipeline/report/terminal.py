"""Printing. Results go to stdout and everything else to stderr; users' text is never read as markup."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence

from pipeline.spec.units import GIB

WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def _wrapped(text: str) -> str:
    lines = _CONTROL.sub("?", text).split("\n")
    return "\n".join(
        textwrap.fill(line, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        for line in lines
    )


def say(text: str = "") -> None:
    """Print a sentence of the result."""
    print(_wrapped(text), flush=True)


def notice(text: str) -> None:
    """Print progress, a warning or an assumption."""
    print(_wrapped(text), file=sys.stderr, flush=True)


def print_notes(notes: Iterable[str]) -> None:
    """Print the caveats of a result, as a list."""
    for note in notes:
        notice(f"- {note}")


def print_warnings(notes: Iterable[str]) -> list[str]:
    """Before a result. Returns the other notes, which follow it."""
    listed = list(notes)
    for warning in filter(is_warning, listed):
        notice(warning)
    return [note for note in listed if not is_warning(note)]


def is_warning(note: str) -> bool:
    return note.startswith("Warning")


def print_json(document: object) -> None:
    print(json.dumps(document, allow_nan=False, default=str), flush=True)


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    left: Collection[int] = (0,),
    flush: Collection[int] = (),
) -> None:
    """Columns align right, but for those whose index is in `left`, which may fold, or in `flush`."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 0))
    for index, header in enumerate(headers):
        is_text = index in left
        table.add_column(
            Text(header),
            justify="left" if is_text or index in flush else "right",
            overflow="fold",
            no_wrap=not is_text,
        )
    for row in rows:
        table.add_row(*(Text("-" if cell is None else _CONTROL.sub("?", str(cell))) for cell in row))
    width = max(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH
    Console(width=width, highlight=False).print(table)


def short_id(item_id: str) -> str:
    """Enough of an id to find its item again."""
    return item_id[:8]


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f}"


def percent(share: float | None, sign: str = "") -> str | None:
    """None stays None, which a table shows as a dash. With `sign` '+', a rise gets its plus."""
    return None if share is None else f"{share:{sign}.1%}"


def duration(seconds: float) -> str:
    """A time with its unit, to about four digits."""
    if abs(seconds) >= 1:
        return f"{seconds:.3f} s" if abs(seconds) < 100 else f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.4g} ms"
