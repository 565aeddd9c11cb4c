"""One pass over a Megatron training log, in constant memory but for eight bytes a step.

Logs run to gigabytes and most lines do not matter, so whole chunks are searched for a few fixed phrases.
"""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.ingest.megatron.dump import parse_dump
from pipeline.ingest.megatron.parameters import logged_parameters
from pipeline.ingest.text import UNDECODED, open_text, without_colours
from pipeline.spec.limits import MAX_DOCUMENT_BYTES, MAX_LOG_BYTES
from pipeline.spec.units import MIB

WARM_UP_STEPS = 2

_DUMP_START = "--- arguments ---"
_STEP = re.compile(
    r"elapsed time per iteration \((ms|s)\):\s*+(\d{1,12}(?:\.\d+)?(?:[eE][+-]?\d\d?)?)(?=[\s|/\x1b])"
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
_OUT_OF_MEMORY = (
    "CUDA out of memory",
    "HIP out of memory",
    "PU out of memory",
    "error: out of memory",
    "OutOfMemoryError",
)


@dataclass
class Launch:
    """What a log says of one set of arguments, over all the restarts that used them."""

    arguments: dict[str, str]
    steady_ms: dict[int | None, "array[float]"] = field(default_factory=dict)
    """By global batch, since it may be ramped up."""
    warm_up_ms: float | None = None
    """The last timing that was left out as warm-up."""
    allocated_mib: float = 0.0
    reserved_mib: float = 0.0
    out_of_memory: bool = False
    starts: int = 0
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
        self.timings, self.iteration = 0, ""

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
        self.current.starts += 1
        self.current.out_of_memory = False
        self.timings, self.iteration = 0, ""
        self._read_progress(text)

    def _read_progress(self, text: str) -> None:
        launch = self.current
        for step in _STEP.finditer(text):
            self._add_step(text, step)
        for allocated, reserved in _MEMORY.findall(text):
            launch.allocated_mib = max(launch.allocated_mib, float(allocated))
            launch.reserved_mib = max(launch.reserved_mib, float(reserved or 0))
        if "number of parameters" in text:
            launch.parameters |= logged_parameters(text)
        if vocab := _VOCAB.search(text):
            launch.arguments["padded_vocab_size"] = vocab[1]
        if world := _WORLD.search(text):
            self.world_size = world[1]
        launch.out_of_memory |= any(phrase in text for phrase in _OUT_OF_MEMORY)

    def _add_step(self, text: str, step: re.Match[str]) -> None:
        line = text.rfind("\n", 0, step.start()) + 1
        numbered = _ITERATION.search(text, line, step.start())
        if numbered and numbered[1] == self.iteration:
            return  # Some launchers print each step twice.
        self.iteration = numbered[1] if numbered else ""
        unit, figure, batch = step.groups()
        time_ms = float(figure) * (1000 if unit == "s" else 1)
        self.timings += 1
        if self.timings <= WARM_UP_STEPS:
            self.current.warm_up_ms = time_ms
            return
        key = int(batch) if batch else None
        if key not in self.current.steady_ms:
            self.current.steady_ms[key] = array("d")
        self.current.steady_ms[key].append(time_ms)


def has_log_marks(head: str) -> bool:
    return any(mark in head for mark in (_DUMP_START, "elapsed time per iteration", "using world size:"))


def scan_log(path: Path, identity: tuple[str, ...]) -> list[Launch]:
    """One launch for each set of values that the `identity` arguments take, in order of appearance.

    A log without any dump gives one launch without arguments.
    """
    scanner = _Scanner(identity)
    for chunk in _chunks(path):
        scanner.feed(chunk)
    scanner.close_dump()
    return list(scanner.launches.values()) or [scanner.current]


def _chunks(path: Path) -> Iterator[str]:
    with open_text(path, MAX_LOG_BYTES) as stream:
        while chunk := stream.read(MIB):
            yield (chunk + stream.readline(MIB)).replace("\xa0", " ")
