"""One pass over a Megatron training log."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.ingest.logs.timings import NUMBER, Printed, Timings, chunks_of, line_start
from pipeline.ingest.megatron.bridge import STEP_TIME, SUMMARY
from pipeline.ingest.megatron.dump import parse_dump
from pipeline.ingest.megatron.parameters import logged_parameters
from pipeline.ingest.text import UNDECODED, without_colours
from pipeline.spec.limits import MAX_DOCUMENT_BYTES

_DUMP_START = "--- arguments ---"
_STEP = re.compile(
    rf"elapsed time per iteration \((ms|s)\):\s*+({NUMBER})(?=[\s|/\x1b])"
    r"(?:[^\n]{0,400}?global batch size:\s*+(\d{1,12})\s)?"
)
_ITERATION = re.compile(r"iteration\s+(\d{1,12})\s*/")
# Reports made while a checkpoint is saved are left out: they are not the training step's.
_MEMORY = re.compile(
    r"iterations\)? memory \(MB\)[^\n\[]{0,80}?"
    r"max allocated:\s*+(\d{1,12}(?:\.\d*)?)\s(?:[^\n\[]{0,80}?max reserved:\s*+(\d{1,12}(?:\.\d*)?))?"
)
_VOCAB = re.compile(r"padded vocab \(size: \d+\) with \d+ dummy tokens \(new size: (\d{1,12})\)")
_WORLD = re.compile(r"using world size: (\d{1,12})")
_STARTS = re.compile(rf"\[before the start of training step\]|{re.escape(SUMMARY)}")
"""They show a restart where the dump is missing."""


@dataclass
class Launch:
    """What a log says of one set of arguments, over all the restarts that used them."""

    arguments: dict[str, str]
    timings: Timings = field(default_factory=Timings)
    rank_0_timings: Timings = field(default_factory=Timings)
    """Megatron-Bridge's coarser ones, for a log that lacks the last rank's output."""
    allocated_mib: float = 0.0
    reserved_mib: float = 0.0
    parameters: dict[int, int] = field(default_factory=dict)
    """As `logged_parameters` gives them."""


class _Scanner:
    def __init__(self, identity: tuple[str, ...]) -> None:
        self.identity = identity
        self.launches: dict[tuple[str | None, ...], Launch] = {}
        self.current = Launch({})
        self.dump: list[str] | None = None
        self.last_dump = ("", self.current)
        self.world_size: str | None = None

    def feed(self, chunk: str) -> None:
        at = 0
        while at < len(chunk):
            if self.dump is None:
                start = chunk.find(_DUMP_START, at)
                stop = len(chunk) if start < 0 else start + len(_DUMP_START)
                self._read_progress(chunk[at:stop])
                self.dump = None if start < 0 else []
            else:
                stop = self._read_dump(self.dump, chunk, at)
            at = stop

    def _read_dump(self, parts: list[str], chunk: str, at: int) -> int:
        stop = chunk.find("--- end of arguments", at)
        # The closing line can be lost among other ranks' output; a finished step closes the dump too.
        step = chunk.find("elapsed time per iteration", at, len(chunk) if stop < 0 else stop)
        if step >= 0:
            stop = max(at, chunk.rfind("\n", at, step))
        parts.append(chunk[at:] if stop < 0 else chunk[at:stop])
        if stop >= 0 or sum(map(len, parts)) > MAX_DOCUMENT_BYTES:
            self.close_dump()
        return len(chunk) if stop < 0 else stop

    def close_dump(self) -> None:
        if self.dump is None:
            return
        text, self.dump = "".join(self.dump), None
        if text != self.last_dump[0]:
            arguments = parse_dump(UNDECODED.sub("\ufffd", without_colours(text)))
            if self.world_size:
                arguments.setdefault("world_size", self.world_size)
            key = tuple(arguments.get(name) for name in self.identity)
            self.last_dump = text, self.launches.setdefault(key, Launch(dict(sorted(arguments.items()))))
        self.current = self.last_dump[1]
        self.current.timings.restart()
        self._read_progress(text)

    def _read_progress(self, text: str) -> None:
        launch = self.current
        pieces = [text] if self.launches else _STARTS.split(text)
        for index, piece in enumerate(pieces):
            if index:
                launch.timings.restart()
                launch.rank_0_timings.restart()
            launch.timings.read(piece, _steps(piece))
            if not self.launches and not len(launch.timings):
                coarse = (Printed(each.start(), None, float(each[1])) for each in STEP_TIME.finditer(piece))
                launch.rank_0_timings.read(piece, coarse)
        for allocated, reserved in _MEMORY.findall(text):
            launch.allocated_mib = max(launch.allocated_mib, float(allocated))
            launch.reserved_mib = max(launch.reserved_mib, float(reserved or 0))
        if "number of parameters" in text:
            launch.parameters |= logged_parameters(text)
        if vocab := _VOCAB.search(text):
            launch.arguments["padded_vocab_size"] = vocab[1]
        if world := _WORLD.search(text):
            self.world_size = world[1]


def _steps(text: str) -> Iterator[Printed]:
    for step in _STEP.finditer(text):
        at = line_start(text, step.start())
        numbered = _ITERATION.search(text, at, step.start())
        unit, figure, batch = step.groups()
        time_s = float(figure) / (1 if unit == "s" else 1000)
        yield Printed(at, int(numbered[1]) if numbered else None, time_s, int(batch or 0))


def has_log_marks(head: str) -> bool:
    return any(mark in head for mark in (_DUMP_START, "elapsed time per iteration", "using world size:"))


def scan_log(path: Path, identity: tuple[str, ...]) -> list[Launch]:
    """One launch for each set of values that the `identity` arguments take, in order of appearance.

    A log without any dump gives one launch without arguments.
    """
    scanner = _Scanner(identity)
    for chunk in chunks_of(path):
        scanner.feed(chunk)
    scanner.close_dump()
    return list(scanner.launches.values()) or [scanner.current]
