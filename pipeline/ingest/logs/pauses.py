"""Checkpoints and evaluation: when they happened, what they cost, and which timings they made longer."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from pipeline.spec.steps import PHASES, STEADY, Counts, Pause, PauseKind, Seconds, log_interval

_MARKS: tuple[tuple[PauseKind, re.Pattern[str]], ...] = (
    ("checkpoint", re.compile(r"aving (?:the |a full )?checkpoint(?: at iteration\s+(\d{1,12}))?")),
    ("checkpoint", re.compile(r"saved checkpoint (?:at|from) iteration\s+(\d{1,12})")),
    ("evaluation", re.compile(r"validat(?:ion loss at iteration|e step:)\s*(\d{1,12})")),
)
_SPREADS, _LEAST_SHARE = 4, 0.02
"""A pause made a timing longer if that exceeds the others' median by so many spreads, and by this share."""


class Pauses:
    """Some versions stop the step's clock for a pause and some do not, so the timings themselves decide."""

    def __init__(self) -> None:
        self.timed: list[tuple[PauseKind, int, float]] = []
        """Pauses whose time the log gives, each with the index of the timing before it."""
        self._after_index: dict[PauseKind, set[int]] = defaultdict(set)
        self._after_step: dict[PauseKind, set[int]] = defaultdict(set)

    def add_timed(self, kind: PauseKind, index: int, time_s: float) -> None:
        if not self.timed or self.timed[-1] != (kind, index, time_s):
            self.timed.append((kind, index, time_s))
        self._after_index[kind].add(index)

    def read(self, text: str, last_before: Callable[[int], int]) -> None:
        for kind, mark in _MARKS:
            for match in mark.finditer(text):
                # Rank 0 prints these and the last rank the steps, so the order of the lines can be off.
                self._after_index[kind].add(last_before(match.start()))
                if match[1]:
                    self._after_step[kind].add(int(match[1]))

    def set_apart(
        self, step: Counts, time_s: Seconds, phase: Counts, every: Mapping[PauseKind, int]
    ) -> tuple[Pause, ...]:
        """Marks in `phase` the timings that a pause made longer. `every` holds the job's stated intervals."""
        interval = log_interval(step)
        kinds: tuple[PauseKind, ...] = ("checkpoint", "evaluation")
        follows = {kind: self._follows(kind, step, interval, every.get(kind)) for kind in kinds}
        plain_s = time_s[(phase == STEADY) & ~follows["checkpoint"] & ~follows["evaluation"]]
        costs_s: dict[tuple[PauseKind, int], float] = defaultdict(float)
        for kind, index, pause_s in self.timed:
            costs_s[kind, index] += pause_s
        if plain_s.size:
            usual_s = float(np.median(plain_s))
            margin_s = max(_SPREADS * float(np.median(np.abs(plain_s - usual_s))), _LEAST_SHARE * usual_s)
            for kind in kinds:
                longer = np.flatnonzero(follows[kind] & (phase == STEADY) & (time_s > usual_s + margin_s))
                phase[longer] = PHASES.index(kind)
                for index in longer.tolist():
                    excess_s = float(time_s[index] - usual_s) * interval
                    costs_s[kind, index - 1] = max(costs_s[kind, index - 1], excess_s)
        return tuple(
            Pause(kind, int(step[index]), round(cost_s, 6))
            for (kind, index), cost_s in sorted(costs_s.items())
            if index >= 0
        )

    def _follows(self, kind: PauseKind, step: Counts, interval: int, every: int | None) -> NDArray[np.bool_]:
        """Which timings cover the time just after such a pause."""
        follows = np.zeros(step.size + 1, np.bool_)
        follows[[index + 1 for index in self._after_index[kind]]] = True
        follows = follows[:-1]
        if after := sorted(self._after_step[kind]):
            follows |= np.searchsorted(after, step) > np.searchsorted(after, step - interval)
        if every:
            follows |= ((step - 1) % every < interval) & (step > every)
        return follows
