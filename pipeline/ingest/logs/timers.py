"""Megatron's timers, which follow a step's line in one of the forms of megatron/core/timers.py."""

import re
from array import array
from collections.abc import Callable

import numpy as np

from pipeline.ingest.logs.pauses import Pauses
from pipeline.spec.limits import MAX_TIMERS
from pipeline.spec.steps import PauseKind, Timer

_MS = r"(\d{1,12}\.\d{1,9})"
_NAME = r"([A-Za-z][\w/-]{0,79})"
# "    optimizer ......: (2.40, 2.46)", or with --timing-log-option max one figure.
_OVER_RANKS = re.compile(rf"\.: (?:\({_MS},\s*{_MS}\)|{_MS}(?=[\s\x1b]))")
# "time (ms) | forward-compute: 175.98 | optimizer: 113.44", from before 2023.
_ONE_LINE = re.compile(r"time \(ms\)( \| [^\n]{0,4000})\n")
_IN_LINE = re.compile(rf"\| {_NAME}: {_MS}")
# With --timing-log-option all: "  optimizer:", and under it "     rank  3: 2.40" for each rank.
_EACH_RANK_TITLE = "times across ranks (ms)"
_EACH_RANK = re.compile(rf"  (?:{_NAME}:| +rank +(\d{{1,7}}): {_MS})[ \t]*(?=[\n\x1b])")
_IS_NAME = re.compile(_NAME).fullmatch
_PAUSES: dict[str, PauseKind] = {
    "save-checkpoint": "checkpoint",
    "save-checkpoint-non-persistent": "checkpoint",
    "evaluate": "evaluation",
}
_NOT_OF_A_STEP = ("-setup", "load-checkpoint", "load-pretrained-checkpoint", "_microstep")


class _Values:
    def __init__(self) -> None:
        self.index, self.rank = array("i"), array("i")
        self.least_s, self.most_s = array("d"), array("d")

    def add(self, index: int, least_s: float, most_s: float, rank: int) -> None:
        """A timing's timer comes again for each rank that is listed, or that prints it."""
        if not self.index or self.index[-1] != index:
            self.index.append(index)
            self.least_s.append(least_s)
            self.most_s.append(most_s)
            self.rank.append(rank)
            return
        self.least_s[-1] = min(self.least_s[-1], least_s)
        if most_s > self.most_s[-1]:
            self.most_s[-1], self.rank[-1] = most_s, rank


class Timers:
    def __init__(self) -> None:
        self._values: dict[str, _Values] = {}
        self._lists_ranks = False
        self._listed = ""

    def read(self, text: str, last_before: Callable[[int], int], pauses: Pauses) -> None:
        """`last_before` gives the index of the timing that a place in the text follows."""

        def add(name: str, at: int, least_ms: float, most_ms: float, rank: int = -1) -> None:
            index = last_before(at)
            if name in _PAUSES:
                if rank <= 0:
                    pauses.add_timed(_PAUSES[name], index, most_ms / 1e3)
            elif index >= 0 and (values := self._values.get(name) or self._new(name)):
                values.add(index, least_ms / 1e3, most_ms / 1e3, rank)

        for match in _OVER_RANKS.finditer(text):
            at = match.start()
            words = text[max(0, at - 100) : at].rstrip(".").rsplit(None, 1)
            least, most, only = match.groups()
            add(words[-1] if words else "", at, float(least or "nan"), float(most or only))
        for line in _ONE_LINE.finditer(text):
            for name, only in _IN_LINE.findall(line[1]):
                add(name, line.start(), np.nan, float(only))
        self._lists_ranks |= _EACH_RANK_TITLE in text
        for match in _EACH_RANK.finditer(text) if self._lists_ranks else ():
            if match[1]:
                self._listed = match[1]
            else:
                add(self._listed, match.start(), float(match[3]), float(match[3]), int(match[2]))

    def _new(self, name: str) -> _Values | None:
        if not _IS_NAME(name) or name.endswith(_NOT_OF_A_STEP) or len(self._values) >= MAX_TIMERS:
            return None
        return self._values.setdefault(name, _Values())

    def columns(self) -> dict[str, Timer]:
        return {
            name: Timer(
                np.asarray(each.index),
                np.asarray(each.least_s),
                np.asarray(each.most_s),
                np.asarray(each.rank),
            )
            for name, each in self._values.items()
        }
