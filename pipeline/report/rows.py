"""The rows of a query as a table, as CSV or as JSON."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO, Any

from pipeline.report.terminal import WIDTH, print_table, say

TABLE_ROWS = 1000
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
# Long text may fold down to this width before a table is cut into several.
_FOLDED_WIDTH = 40

Row = Sequence[Any]


def json_value(value: Any) -> Any:
    """What JSON can hold. NaN and infinities become null, times ISO 8601, and intervals seconds."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [json_value(each) for each in value]
    if isinstance(value, dict):
        return {str(key): json_value(each) for key, each in value.items()}
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, date | time):
        return value.isoformat()
    return value.hex() if isinstance(value, bytes) else str(value)


def write_json(file: IO[str], columns: Sequence[str], rows: Iterable[Row]) -> None:
    file.write("[")
    for index, row in enumerate(rows):
        file.write(
            (",\n" if index else "") + json.dumps(dict(zip(columns, map(json_value, row), strict=True)))
        )
    file.write("]\n")


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading the text as a formula."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float | Decimal):
        return value
    plain = json_value(value)
    return spreadsheet_text(plain) if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Row]) -> None:
    minimal = csv.writer(file, lineterminator="\n")
    # Where spreadsheets split at semicolons or tabs, a formula could start after one in an unquoted cell.
    quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    minimal.writerow(map(spreadsheet_text, columns))
    for row in rows:
        cells = [_csv_cell(value) for value in row]
        splits = any(isinstance(cell, str) and not set(";\t\r").isdisjoint(cell) for cell in cells)
        (quoting if splits else minimal).writerow(cells)


def _table_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, date):
        return str(value).partition(".")[0]
    plain = json_value(value)
    return (
        "-" if plain is None else plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    )


def print_rows(columns: Sequence[str], rows: Sequence[Row]) -> None:
    """One table if that fits the width; else several with numbered rows, or a list for a single row."""
    cells = [[_table_cell(value) for value in row] for row in rows]
    is_text = [
        not all(row[index] is None or isinstance(row[index], int | float | Decimal) for row in rows)
        for index in range(len(columns))
    ]
    widths = [max([len(name), *(len(row[index]) for row in cells)]) for index, name in enumerate(columns)]
    folded = [
        min(width, _FOLDED_WIDTH) if text else width for width, text in zip(widths, is_text, strict=True)
    ]
    if len(_panels(folded, WIDTH)) == 1:
        print_table(columns, cells, [index for index, text in enumerate(is_text) if text])
    elif len(rows) == 1:
        print_table(("column", "value"), zip(columns, cells[0], strict=True), (0, 1))
    else:
        for panel in _panels(folded, WIDTH - len(f"{TABLE_ROWS} ")):
            print_table(
                ["#", *(columns[index] for index in panel)],
                ([number, *(row[index] for index in panel)] for number, row in enumerate(cells, 1)),
                [place for place, index in enumerate(panel, 1) if is_text[index]],
            )
            say()


def _panels(widths: Sequence[int], room: int) -> list[list[int]]:
    """Deal the columns, in order, into groups that each fit the room."""
    panels: list[list[int]] = [[]]
    for index, width in enumerate(widths):
        if panels[-1] and sum(widths[other] + 1 for other in panels[-1]) + width > room:
            panels.append([])
        panels[-1].append(index)
    return panels
