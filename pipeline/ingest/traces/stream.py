"""Walks a Chrome trace event by event, plain or gzipped, holding a few megabytes of it at a time.

The standard decoder is used piece by piece. Unlike the streaming parsers, it can be told to pass the control
characters and stray bytes that Kineto leaves in kernel names.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any, cast

from pipeline.ingest.text import HEAD_BYTES, detect_encoding, open_bytes
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_TRACE_BYTES, MAX_TRACE_EVENT_BYTES
from pipeline.spec.units import GIB, KIB, MIB

_PIECE = MIB
_BETWEEN = re.compile(r"[\s,:]*")
_LONGEST_NUMBER = 64
_CUT_SHORT = (
    "it looks cut short. Copy it again, or check that the job lived until the profiler had written it."
)
_decode = json.JSONDecoder(strict=False).raw_decode


@contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path, MAX_TRACE_BYTES) as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        source = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file
        try:
            encoding = detect_encoding(source.read(4 * KIB))
            source.seek(0)
            yield TextIOWrapper(source, encoding, "replace", newline="")
        except EOFError:
            raise InputError(f"{path} ends early: {_CUT_SHORT}") from None
        except (OSError, zlib.error) as error:
            raise InputError(f"{path} cannot be read ({error}). Copy it again.") from None


def is_trace(path: Path) -> bool:
    with _open(path) as stream:
        head = stream.read(16 * KIB).lstrip()
        if head.startswith("["):
            return re.search(r'"ph"\s*:', head) is not None
        if not head.startswith("{"):
            return False
        return (
            '"traceEvents"' in head or '"schemaVersion"' in head or '"traceEvents"' in stream.read(HEAD_BYTES)
        )


def events_of(path: Path, header: dict[str, Any]) -> Iterator[Any]:
    """The items of traceEvents. The other keys go into `header`, which is whole once they are used up."""
    with _open(path) as stream:
        cursor = _Cursor(path, stream)
        if cursor.take() == "[":
            yield from cursor.items()
            return
        while cursor.peek() != "}":
            key = cursor.value()
            if key == "traceEvents" and cursor.peek() == "[":
                cursor.take()
                yield from cursor.items()
            else:
                header[str(key)] = cursor.value()


class _Cursor:
    def __init__(self, path: Path, stream: IO[str]) -> None:
        self._path, self._stream = path, stream
        self._text, self._at = "", 0
        self._lines_before = self._read = 0

    def _more(self) -> bool:
        piece = self._stream.read(_PIECE)
        if not piece:
            return False
        self._read += len(piece)
        if self._read > MAX_TRACE_BYTES:
            raise InputError(
                f"{self._path} unpacks to more than the limit of {MAX_TRACE_BYTES // GIB} GiB. "
                "Record fewer steps, or leave out with_stack."
            )
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + piece, 0
        return True

    def peek(self) -> str:
        """The next character that is no space or separator."""
        while True:
            self._at = _BETWEEN.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._more():
                raise InputError(f"{self._path} ends early: {_CUT_SHORT}")

    def take(self) -> str:
        character = self.peek()
        self._at += 1
        return character

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_TRACE_EVENT_BYTES or not self._more():
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise InputError(
                    f"{self._path} nests too deeply, or holds a number too long to read."
                ) from None
            else:
                # A number that ends near the end of the text may go on in the next piece.
                if end < len(self._text) - _LONGEST_NUMBER or not self._more():
                    self._at = end
                    return value

    def items(self) -> Iterator[Any]:
        while self.peek() != "]":
            yield self.value()
        self.take()

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        place = f"{self._path}, line {self._lines_before + error.lineno:,}"
        if error.pos < len(self._text) - _LONGEST_NUMBER and not error.msg.startswith("Unterminated"):
            return InputError(
                f"{place}: not valid JSON ({error.msg}). Give the file as the profiler wrote it."
            )
        if len(self._text) - self._at > MAX_TRACE_EVENT_BYTES:
            return InputError(f"{place}: one event is past the limit of {MAX_TRACE_EVENT_BYTES // MIB} MiB.")
        return InputError(f"{place}: the file ends early: {_CUT_SHORT}")
