"""A model's blocks, arranged for splitting: layers move between chunks, all else is pinned to an end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pipeline.spec.profile import LAYER_ROLES, LEADING_ROLES, Block

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


class Chain:
    """`kinds` has each block name once, with its total count. The kinds of layer come first."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        totals: dict[str, Block] = {}
        for block in sorted(blocks, key=lambda block: block.role not in LAYER_ROLES):
            earlier = totals[block.name].count if block.name in totals else 0
            totals[block.name] = replace(block, count=earlier + block.count)
        self.kinds = tuple(totals.values())
        self.counts = np.array([kind.count for kind in self.kinds])
        self.layer_kinds = sum(kind.role in LAYER_ROLES for kind in self.kinds)
        index = {name: position for position, name in enumerate(totals)}
        runs = [block for block in blocks if block.role in LAYER_ROLES]
        order = np.repeat([index[block.name] for block in runs], [block.count for block in runs])
        self.layers = len(order)
        self._order, self.windows = order, cache(self._find_windows)
        self._before = np.zeros((self.layer_kinds, self.layers + 1), dtype=np.int64)
        self._before[:, 1:] = np.cumsum(order == np.arange(self.layer_kinds)[:, None], axis=1)

    def pinned(self, chunks: int) -> Floats:
        """[chunk, kind]: how many blocks of each kind that is not a layer."""
        counts = np.zeros((chunks, len(self.kinds)))
        for index, kind in enumerate(self.kinds[self.layer_kinds :], self.layer_kinds):
            counts[0 if kind.role in LEADING_ROLES else -1, index] = kind.count
        return counts

    def among(self, kind: int, start: Ints, layers: Ints) -> Ints:
        """How many of the `layers` layers from `start` on are of this kind."""
        if self.layer_kinds == 1:
            return layers
        before = self._before[kind]
        return np.asarray(before.take(start + layers, mode="clip") - before.take(start, mode="clip"))

    def _find_windows(self, width: int) -> tuple[Ints, Ints]:
        """The starts whose next `width` layers differ in kind, and for each start, which is like it."""
        kinds = self._order.astype(np.int32).tobytes()
        starts: dict[bytes, int] = {}
        alike = []
        for start in range(self.layers + 1):
            window = kinds[4 * start : 4 * (start + width)]
            # Near the end only the layers that exist must agree.
            known = next((other for other in starts if other.startswith(window)), window)
            starts.setdefault(known, start)
            alike.append(list(starts).index(known))
        return np.array(list(starts.values())), np.array(alike)

    def first(self, role: str) -> int | None:
        return next((index for index, kind in enumerate(self.kinds) if kind.role == role), None)


def starts_of(splits: Ints) -> Ints:
    """The first layer of each chunk. Chunks run along axis 1."""
    return np.asarray(np.cumsum(splits, axis=1) - splits)


def level_split(layers: int, chunks: int) -> tuple[int, ...]:
    """As even as can be. The ends also hold the embedding and the head, so they get a spare layer last."""
    each, spare = divmod(layers, chunks)
    return tuple(each + (chunks - 1 - spare <= chunk < chunks - 1) for chunk in range(chunks))
