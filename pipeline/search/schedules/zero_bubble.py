"""Schedules that put off weight gradients to fill the pipeline's bubble, in the order that torch runs them.

ZB-1P and ZB-V are from Qi et al. (arXiv 2401.10241), and DualPipeV from DeepSeek and Sea AI Lab. A
micro-batch's activations are held until its weight gradients are done.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from pipeline.search.chain import Floats, Ints
from pipeline.search.schedules.base import Kind, Pass
from pipeline.search.schedules.one_f_one_b import held_in_groups
from pipeline.search.schedules.replay import Replayed
from pipeline.spec.result import Rejection

_KINDS: dict[str, Kind] = {"f": "forward", "b": "backward", "i": "input", "w": "weight"}


def _numbered(order: Iterable[tuple[Kind, int]]) -> Iterator[Pass]:
    """Each chunk takes its micro-batches in turn. A whole backward pass stands for both its parts."""
    done: Counter[tuple[Kind, int]] = Counter()
    for kind, chunk in order:
        whole = 0 if kind == "forward" else done["backward", chunk]
        yield Pass(kind, done[kind, chunk] + (done["input", chunk] if kind == "backward" else whole), chunk)
        done[kind, chunk] += 1


class ZeroBubble(Replayed):
    """Torch's InterleavedZeroBubble. Rank r runs its weight gradients r passes late."""

    family = "zb-1p"

    def group(self, micro_batches: int) -> int:
        return micro_batches // max(1, micro_batches // self.pp)

    def rejections(self, micro_batches: int) -> Iterator[Rejection]:
        yield from super().rejections(micro_batches)
        if micro_batches % (rounds := max(1, micro_batches // self.pp)):
            detail = f"zb-1p cannot cut {micro_batches} micro-batches into {rounds} equal rounds"
            yield Rejection("schedule", f"{detail}; a multiple of pp {self.pp} works")

    def passes(self, micro_batches: int, rank: int) -> list[Pass]:
        group, vpp, total = self.group(micro_batches), self.vpp, micro_batches * self.vpp
        batches = [index // (group * vpp) * group + index % group for index in range(total)]
        up = [index // group % vpp * self.pp + rank for index in range(total)]
        down = [(vpp - 1) * self.pp + 2 * rank - chunk for chunk in up]
        ahead = min((vpp - 1) * group + self.pp - 1 - rank, total)
        order = [Pass("forward", batches[index], up[index]) for index in range(ahead)]
        for index in range(total + rank):
            if index + ahead < total:
                order.append(Pass("forward", batches[index + ahead], up[index + ahead]))
            if index < total:
                order.append(Pass("input", batches[index], down[index]))
            if index >= rank:
                order.append(Pass("weight", batches[index - rank], down[index - rank]))
        return order

    def in_flight(self, micro_batches: Ints) -> Floats:
        def held(count: int) -> Floats:
            # A later rank warms up less, but its weight gradients are later by as much.
            group = self.group(count)
            leads = ((self.vpp - 1) * group + self.pp,) * self.pp
            return held_in_groups(leads, self.vpp, group, min(count, 3 * group))

        distinct, which = np.unique(micro_batches, return_inverse=True)
        return np.stack([held(count) for count in distinct.tolist()])[which]


class VShaped(Replayed):
    """Rank r holds chunks r and 2 pp - 1 - r, so the first rank has both the embedding and the head."""

    @abstractmethod
    def letters(self, micro_batches: int, rank: int) -> str:
        """A letter for each pass, as in `_KINDS`: a capital on the rank's first chunk, else on its second."""

    def by_rank(self, values: Floats) -> Floats:
        return values[:, self.chunks]

    def hops(self, round_robin: Floats) -> Floats:
        down = round_robin[:, : self.pp - 1]
        return np.hstack([down, np.zeros((len(down), 1)), down[:, ::-1]])

    def rejections(self, micro_batches: int) -> Iterator[Rejection]:
        yield from super().rejections(micro_batches)
        if self.vpp != 2:
            yield Rejection(
                "schedule", f"{self.family} has two chunks on each rank, so vpp is 2, not {self.vpp}"
            )

    def passes(self, micro_batches: int, rank: int) -> list[Pass]:
        first, second = self.chunks[:, rank].tolist()
        meaning = {letter: (kind, second) for letter, kind in _KINDS.items()}
        meaning |= {letter.upper(): (kind, first) for letter, kind in _KINDS.items()}
        order = _numbered(map(meaning.__getitem__, self.letters(micro_batches, rank)))
        return [each for each in order if each.micro_batch < micro_batches]

    def in_flight(self, micro_batches: Ints) -> Floats:
        # By then every rank has been through its steady state.
        distinct, which = np.unique(np.minimum(micro_batches, 2 * self.pp + 1), return_inverse=True)
        peaks = [[_peaks(self, count, rank) for rank in range(self.pp)] for count in distinct.tolist()]
        moments = max(len(each) for ranks in peaks for each in ranks)
        padded = [[(each * moments)[:moments] for each in ranks] for ranks in peaks]
        return np.array(padded, dtype=np.float64)[which]


@lru_cache(maxsize=4096)
def _peaks(schedule: VShaped, micro_batches: int, rank: int) -> list[tuple[int, int]]:
    """The micro-batches in a rank's two chunks, at the moments that no other moment exceeds in both."""
    letters = np.frombuffer(schedule.letters(micro_batches, rank).encode(), dtype=np.uint8)

    def count(*these: str) -> Ints:
        return np.asarray(np.minimum(np.cumsum(sum(letters == ord(each) for each in these)), micro_batches))

    first, second = count("F") - count("B", "W"), count("f") - count("b", "w")
    peaks: list[tuple[int, int]] = []
    for moment in sorted(set(zip(first.tolist(), second.tolist(), strict=True)), reverse=True):
        if not peaks or moment[1] > peaks[-1][1]:
            peaks.append(moment)
    return peaks


class ZeroBubbleV(VShaped):
    family = "zb-v"

    def letters(self, micro_batches: int, rank: int) -> str:
        """A shorter step keeps the order of 2 pp - 1 micro-batches, without those that it lacks."""
        later = self.pp - rank - 1
        warm_up = "F" * (2 * later + 1) + "fF" * rank + "fiw" * (later + 1)
        steady = "FIWfiw" * (max(micro_batches, 2 * self.pp - 1) - self.pp - later)
        cool_down = "IWfiw" * later + "Ii" * rank + "IW" * (later + 1) + "w" * rank + "W" * rank
        return warm_up + steady + cool_down


class DualPipeV(VShaped):
    """In the steady state a forward pass is paired with the other chunk's backward pass.

    The pair takes the sum of their times: it hides only expert traffic, and that is in the blocks' costs.
    """

    family = "dualpipev"

    def rejections(self, micro_batches: int) -> Iterator[Rejection]:
        yield from super().rejections(micro_batches)
        if micro_batches < (least := 2 * self.pp - 1):
            detail = f"dualpipev needs at least {least} micro-batches at pp {self.pp}, not {micro_batches}"
            yield Rejection("schedule", detail)

    def letters(self, micro_batches: int, rank: int) -> str:
        later = self.pp - rank - 1
        warm_up = "FF" * later + "Ff" * (rank + 1) + "iwf" * later
        steady = "FbfB" * (micro_batches - self.pp - later) + "bfB" * later
        # The second half of these is split. Their weight gradients then follow, oldest first.
        whole, split = ("bB" * (rank + 1))[: rank + 1], ("iI" * (rank + 1))[rank + 1 :]
        put_off = (split + "I" * later).replace("i", "w").replace("I", "W")
        return warm_up + steady + whole + split + "".join(f"{w}I" for w in put_off[:later]) + put_off[later:]
