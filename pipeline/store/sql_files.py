"""The .sql files that ship with the package: migrations, views and named queries."""

from itertools import takewhile
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
SQL_FOLDER = _PACKAGE / "sql" if (_PACKAGE / "sql").is_dir() else _PACKAGE.parent / "sql"


def sql_files(kind: str) -> list[Path]:
    return sorted((SQL_FOLDER / kind).glob("*.sql"))


def leading_comment(text: str) -> list[str]:
    """The comment lines that open a file, without their dashes."""
    return [line[2:].strip() for line in takewhile(lambda line: line.startswith("--"), text.splitlines())]


def quoted(text: str) -> str:
    """A string literal, for the few statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"
