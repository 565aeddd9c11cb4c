"""Reads users' text files, however they were saved, and refuses those past a size limit."""

import codecs
import json
import re
import sys
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DOCUMENT_BYTES, MAX_LOG_BYTES, check_limit
from pipeline.spec.units import KIB, MIB

HEAD_BYTES = 256 * KIB
MAX_LINE_CHARACTERS = MIB
UNDECODED = re.compile("[\udc80-\udcff]")
"""What a byte that is not UTF-8 becomes. Only text that is really used is refused for holding one."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ARCHIVES = {b"PK\x03\x04": "a zip file or a workbook", b"\x1f\x8b": "compressed with gzip"}
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_FENCE = re.compile(r"\A\s*```\w*[ \t]*(\n.*)```\s*\Z", re.DOTALL)


def detect_encoding(head: bytes) -> str:
    """The codec for a file that starts with these bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Mostly-ASCII UTF-16 without a mark has a NUL in every other byte.
    pairs = len(head) // 2
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > pairs / 2 and min(even, odd) < pairs / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


@contextmanager
def open_bytes(path: Path, limit: int) -> Iterator[IO[bytes]]:
    """Open a regular file of at most `limit` bytes. A failure to read it is an InputError."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder, but a file is needed.")
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save its content to a file and give that.")
        check_limit(str(path), size, limit, "bytes")
        file = path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    with file:
        yield file


def read_bytes(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    with open_bytes(path, limit) as file:
        return file.read()


@contextmanager
def open_text(path: Path, limit: int) -> Iterator[IO[str]]:
    """A stream of text whose lines end in a plain newline."""
    with open_bytes(path, limit) as file:
        head = file.read(4 * KIB)
        for magic, kind in _ARCHIVES.items():
            if head.startswith(magic):
                raise InputError(f"{path} is {kind}, not text. Unpack it, or save it as CSV or plain text.")
        file.seek(0)
        encoding = detect_encoding(head)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        with TextIOWrapper(file, encoding, errors) as stream:
            yield stream


def read_text(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """A whole file, in UTF-8, UTF-16 or UTF-32, with plain newlines and composed accents."""
    with open_text(path, limit) as stream:
        text = stream.read()
    if bad := UNDECODED.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.")
    return unicodedata.normalize("NFC", text)


def read_head(path: Path, size: int = HEAD_BYTES) -> str:
    """The start of a file of any size, to recognise its format by."""
    with open_text(path, sys.maxsize) as stream:
        return without_colours(UNDECODED.sub("\ufffd", stream.read(size)))


def read_tail(path: Path) -> str:
    """The last few hundred characters of a file of any size."""
    with open_bytes(path, sys.maxsize) as file:
        head = file.read(4 * KIB)
        # The mark at the start gives UTF-16 and UTF-32 their byte order, and their characters stay aligned.
        file.seek(max(len(head), (file.seek(0, 2) - KIB) // 4 * 4))
        return (head + file.read()).decode(detect_encoding(head), "replace")[-200:]


def read_lines(path: Path, limit: int = MAX_LOG_BYTES) -> Iterator[tuple[int, str]]:
    """Stream a log as (line number, text without colours or newline). Overlong lines come in pieces."""
    number = 1
    with open_text(path, limit) as stream:
        while line := stream.readline(MAX_LINE_CHARACTERS):
            text = line if line.isascii() else UNDECODED.sub("\ufffd", line).replace("\ufeff", "")
            yield number, without_colours(text.rstrip("\n"))
            number += line[-1] == "\n"


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def read_json(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    """A JSON file that holds one object."""
    text = _read_document(path, limit)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        is_cut = text.lstrip().startswith("{") and text.count("{") > text.count("}")
        cause = (
            "The file ends early: it looks cut short. Copy or download it again."
            if is_cut
            else "JSON allows no comments and no comma after the last item."
        )
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise InputError(f"{place}: not valid JSON ({error.msg}). {cause}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply, or holds a number too long to read.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold one JSON object, in braces.")
    return document


def read_toml(path: Path) -> dict[str, Any]:
    text = _read_document(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} nests too deeply to read.") from None


def _read_document(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    text = read_text(path, limit)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    fenced = _FENCE.match(text)
    return fenced[1] if fenced else text
