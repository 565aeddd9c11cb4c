"""The one CSV reader. It takes tables as spreadsheets save them, and its errors name the line and column."""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from pipeline.ingest.column_units import doubt_about, in_other_units, unit_of
from pipeline.ingest.numbers import Mark, decimal_mark, is_ambiguous, parse_number
from pipeline.ingest.text import (
    MAX_LINE_CHARACTERS,
    UNDECODED,
    open_text,
    read_head,
    read_tail,
    without_colours,
)
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.limits import MAX_LOG_BYTES, MAX_TABLE_ROWS

if TYPE_CHECKING:
    from _csv import Reader

Word = TypeVar("Word", bound=str)

DELIMITERS = (",", ";", "\t", "|")
MAX_NUMBER = 2**53
"""Up to here a float holds every whole number."""
_HEADER_LINES = 50
_SAMPLED_ROWS = 2000
_NO_VALUE = frozenset({"", "-", "na", "n/a", "null"})
_TOTALS = frozenset({"total", "totals", "grand total"})
_FLAGS = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


def keyword(text: str) -> str:
    """One spelling for a column name or a fixed word: 'Forward (us) ' and 'forward-us' give forward_us."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("μ", "u")
    return "_".join(re.findall(r"[^\W_]+", folded))


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: tuple[str, ...]

    def converted(self) -> dict[str, tuple[str, Fraction]]:
        """Names that the table has only in another unit, each with that column and the factor."""
        return {
            name: (column, factor)
            for column in reversed(self.columns)
            for name, factor in in_other_units(column).items()
            if name not in self.columns
        }


def find_header(
    head: str, wanted: Collection[str], aliases: Mapping[str, str] | None = None
) -> Header | None:
    """The line near the top that names the most `wanted` columns; None if none names any."""
    best, most = None, 0
    for number, line in enumerate(head.split("\n", _HEADER_LINES)[:_HEADER_LINES], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:20_000]], delimiter=delimiter, skipinitialspace=True), [])
            columns = tuple((aliases or {}).get(name, name) for name in map(keyword, cells))
            header = Header(number, delimiter, columns)
            if (found := len({*columns, *header.converted()}.intersection(wanted))) > most:
                best, most = header, found
    return best


def read_table(
    path: Path,
    required: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    *,
    may_be_empty: bool = False,
) -> "Table":
    """Open a table that must have the `required` columns. `aliases` maps other names to ours."""
    head = read_head(path)
    if not head.strip():
        raise InputError(f"{path} is empty.")
    header = find_header(head, required, aliases)
    if header is None:
        raise InputError(f"{path} has no header row. It needs the columns {', '.join(required)}.")
    named = [column for column in header.columns if column]
    if missing := [column for column in required if column not in (*named, *header.converted())]:
        near = did_you_mean(missing[0], set(named).difference(required))
        near += _unit_hint(missing[0]) if near else ""
        raise InputError(
            f"{path}, line {header.line}: missing column {', '.join(missing)}.{near} "
            f"The table needs {', '.join(required)}."
        )
    if twice := [column for column, count in Counter(named).items() if count > 1]:
        raise InputError(f"{path}, line {header.line}: column {twice[0]} comes twice. Remove or rename one.")
    return Table(path, header, may_be_empty)


def read_grid(path: Path) -> "Table":
    """Open a table without a header. Its columns are named 1, 2, 3 and so on."""
    head = read_head(path)
    delimiter = next((mark for mark in reversed(DELIMITERS) if mark in head), ",")
    width = max(line.count(delimiter) for line in head.split("\n")) + 1
    return Table(path, Header(0, delimiter, tuple(str(index + 1) for index in range(width))))


class Table:
    """Iterating streams the rows, without empty ones, comments, repeated headers and a last row of totals."""

    def __init__(self, path: Path, header: Header, may_be_empty: bool = False) -> None:
        _check_rows(path, header.line)
        self.path = path
        self.header = header
        self.may_be_empty = may_be_empty
        self.columns = {column: index for index, column in enumerate(header.columns) if column}
        self.total_line: int | None = None
        self.converted = header.converted()
        self.places = self.columns | {name: self.columns[own] for name, (own, _) in self.converted.items()}

    def __iter__(self) -> Iterator["Row"]:
        count = 0
        for line, cells in self._records():
            if any(cells[len(self.header.columns) :]):
                raise InputError(
                    f"{self.path}, line {line}: {len(cells)} cells under {len(self.header.columns)} columns. "
                    f"Put quotes around a value that holds {self.header.delimiter!r}."
                )
            if cells[0].casefold().rstrip(":") in _TOTALS and line == self._last_line:
                self.total_line = line
                break
            count += 1
            yield Row(self, line, cells)
        if not count and not self.may_be_empty:
            raise InputError(f"{self.path} has no rows of data.")

    def unused_notices(self, known: Collection[str]) -> list[str]:
        """With the `doubts`. A misspelt optional column would otherwise read as a value never stated."""
        absent = set(known).difference(self.places)
        used = {*known, *(own for name, (own, _) in self.converted.items() if name in known)}
        notices = []
        for column in (column for column in self.columns if column not in used):
            near = did_you_mean(column, absent)
            hints = (_unit_hint(name) for name in sorted(absent) if name in re.findall(r"\w+", near))
            notices.append(
                f"{self.path}: the column {column} is not used.{near}{next(filter(None, hints), '')}"
            )
        if self.total_line:
            notices.append(f"{self.path}, line {self.total_line}: the row of totals is left out.")
        return notices + self.doubts(known) + cut_short_notices(self.path)

    def doubts(self, known: Collection[str]) -> list[str]:
        """About the units of the `known` columns that were converted."""
        doubts = (doubt_about(own) for name, (own, _) in self.converted.items() if name in known)
        return [f"{self.path}: {doubt}" for doubt in doubts if doubt]

    def mark_for(self, column: str) -> Mark | None:
        """The decimal mark that this column's other numbers prove, or else most of the table's."""
        votes = self._votes[self.places[column]] or sum(self._votes, Counter[Mark]())
        return votes.most_common(1)[0][0] if votes else None

    @cached_property
    def _votes(self) -> list[Counter[Mark]]:
        votes = [Counter[Mark]() for _ in self.header.columns]
        for _, cells in islice(self._records(), _SAMPLED_ROWS):
            for counter, cell in zip(votes, cells, strict=False):
                if mark := decimal_mark(cell):
                    counter[mark] += 1
        return votes

    @cached_property
    def _last_line(self) -> int:
        return max(line for line, _ in self._records())

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        with open_text(self.path, MAX_LOG_BYTES) as stream:
            lines = iter(lambda: stream.readline(MAX_LINE_CHARACTERS), "")
            above = list(islice(lines, self.header.line))
            names = [cell.strip() for cell in next(self._reader(iter(above[-1:])), [])]
            reader, last = self._reader(lines), self.header.line
            try:
                for record in reader:
                    line, last = last + 1, self.header.line + reader.line_num
                    cells = [cell.strip(" \t\n\0\xa0\u3000\ufeff") for cell in record]
                    if any(cells) and cells != names and not cells[0].startswith(("# ", "```")):
                        yield line, cells
            except csv.Error as error:
                raise InputError(f"{self.path}, line {last + 1}: {error}. Is a quote left open?") from None

    def _reader(self, lines: Iterator[str]) -> "Reader":
        return csv.reader(lines, delimiter=self.header.delimiter, skipinitialspace=True)


class Row:
    """One row. A plain getter refuses an empty cell; its `optional_` twin gives None, also for no column."""

    __slots__ = ("cells", "line", "table")

    def __init__(self, table: Table, line: int, cells: list[str]) -> None:
        self.table, self.line, self.cells = table, line, cells

    def error(self, column: str | None, problem: str) -> InputError:
        column = self.table.converted[column][0] if column in self.table.converted else column
        place = f", column {column}" if column else ""
        return InputError(f"{self.table.path}, line {self.line}{place}: {problem}")

    def cell(self, column: str) -> str:
        """The cell as written, without surrounding spaces; empty if there is none."""
        index = self.table.places.get(column, len(self.cells))
        return self.cells[index] if index < len(self.cells) else ""

    @property
    def filled(self) -> list[str]:
        """The columns in which this row has something."""
        return [column for column in self.table.columns if self.cell(column)]

    def has(self, column: str) -> bool:
        return self.cell(column).lower() not in _NO_VALUE

    def text(self, column: str) -> str:
        text = self.cell(column)
        if not text:
            raise self.error(column, "the cell is empty. Fill it in, or remove the row.")
        if UNDECODED.search(text):
            raise self.error(column, "the text is not UTF-8. Save the file as CSV UTF-8.")
        return unicodedata.normalize("NFC", without_colours(text))

    def number(self, column: str, minimum: float = 0.0) -> float:
        """A finite number, at least `minimum`, in the unit that `column` names."""
        return self._number(column, minimum, is_whole=False)

    def _number(self, column: str, minimum: float, is_whole: bool) -> float:
        text = self.cell(column)
        plain = text.isdecimal() or (
            self.table.header.delimiter == "," and text.replace(".", "", 1).isdecimal()
        )
        value = float(text) if plain else self._written_number(column, is_whole)
        if value is None or not math.isfinite(value):
            raise self.error(column, f"{text[:40]!r} is not a finite number. Correct it, or remove the row.")
        if column in self.table.converted and abs(value) <= MAX_NUMBER:
            # Exactly, so that 1.1 ms gives the same number, and the same id, as 1100 us.
            value = float(Fraction(repr(value)) * self.table.converted[column][1])
        if value > MAX_NUMBER:
            raise self.error(column, f"{text[:40]} is too large. Correct it, or remove the row.")
        if value < minimum:
            problem = "is negative" if minimum == 0 else f"is less than {minimum:g}"
            raise self.error(column, f"{text} {problem}. Correct it, or remove the row.")
        return value

    def integer(self, column: str, minimum: int = 1) -> int:
        value = self._number(column, minimum, is_whole=column not in self.table.converted)
        if not value.is_integer():
            raise self.error(column, f"{self.cell(column)[:40]} is not a whole number. Correct it.")
        return int(value)

    def flag(self, column: str) -> bool:
        word = keyword(re.sub(r"[.,]0*$", "", self.text(column)))
        if word not in _FLAGS or self.cell(column).startswith("-"):
            raise self.error(column, f"{self.cell(column)[:40]!r} is neither 0 nor 1 (false or true).")
        return _FLAGS[word]

    def choice(self, column: str, words: Collection[Word]) -> Word:
        """One of `words`, in any letter case and with any separators."""
        given = keyword(self.text(column)).replace("_", "")
        for word in words:
            if keyword(word).replace("_", "") == given:
                return word
        raise self.error(column, f"{self.cell(column)[:40]!r} is not one of {', '.join(words)}.")

    def optional_text(self, column: str) -> str | None:
        return self.text(column) if self.cell(column) else None

    def optional_number(self, column: str, minimum: float = 0.0) -> float | None:
        return self.number(column, minimum) if self.has(column) else None

    def optional_integer(self, column: str, minimum: int = 1) -> int | None:
        return self.integer(column, minimum) if self.has(column) else None

    def optional_flag(self, column: str) -> bool | None:
        return self.flag(column) if self.has(column) else None

    def optional_choice(self, column: str, words: Collection[Word]) -> Word | None:
        return self.choice(column, words) if self.has(column) else None

    def _written_number(self, column: str, is_whole: bool) -> float | None:
        text = self.text(column)
        if not is_ambiguous(text):
            return parse_number(text)
        mark = self.table.mark_for(column)
        # A count cannot be 4.096. 4,000 could have a decimal comma, but not where commas part the cells.
        if is_whole and (not text.endswith("000") or (mark is None and self.table.header.delimiter == ",")):
            mark = "." if "," in text else mark or ","
        if mark is None and "," in text:
            raise self.error(
                column,
                f"{text} could be {text.replace(',', '')} or {text.replace(',', '.')}. Write one of those.",
            )
        return parse_number(text, mark or ".")


def cut_short_notices(path: Path) -> list[str]:
    """A cut inside the last number leaves a valid one. Its only trace is the missing end of the line."""
    tail = read_tail(path)
    if not re.search(r"[\d.,;|\t]\Z", tail):
        return []
    last = re.split(r"[\r\n]", tail)[-1][-30:]
    return [f"{path} has no line break after its last row, so it may be cut short. Check its end: {last!r}."]


def _unit_hint(column: str) -> str:
    """Renaming a column is not enough if its values are in another unit."""
    return f" The values of {column} are in {unit}." if (unit := unit_of(column)) else ""


def _check_rows(path: Path, header_lines: int) -> None:
    """Count lines before parsing any, so that a refusal comes at once."""
    lines = 0
    with open_text(path, MAX_LOG_BYTES) as stream:
        while chunk := stream.read(MAX_LINE_CHARACTERS):
            lines += chunk.count("\n")
            if lines + (chunk[-1] != "\n") > MAX_TABLE_ROWS + header_lines:
                raise InputError(
                    f"{path} has more rows than the limit of {MAX_TABLE_ROWS:,}. Split the file."
                )
