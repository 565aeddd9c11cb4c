"""The best of a list of splits, where there are few: a target's fixed forms, or a small model."""

from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np

from pipeline.search.chain import Ints, starts_of
from pipeline.search.load import fitted_load, step_s_if_fits
from pipeline.search.split.task import ROUNDING, Task

FEW = 600
"""Up to this many interleaved splits, trying all is as quick as building a good one."""


def count_splits(layers: int, least: Ints) -> int:
    return comb(layers - int(least.sum()) + len(least) - 1, len(least) - 1)


@lru_cache(maxsize=256)
def every_split(layers: int, least: tuple[int, ...]) -> Ints:
    places = layers - sum(least) + len(least) - 1
    cuts = np.array([(-1, *cut, places) for cut in combinations(range(places), len(least) - 1)])
    return np.asarray(np.diff(cuts) - 1 + least)


@lru_cache(maxsize=256)
def first_last_splits(layers: int, pp: int, vpp: int, width: int) -> Ints:
    """Equal chunks on each rank, and equal ranks between the first and the last."""
    per_round, most = (0 if layers % vpp else layers // vpp), width // vpp
    rounds = [
        (first, *[middle] * (pp - 2), last)
        for middle in range(1, most + 1 if pp > 2 else 2)
        for first in range(1, most + 1)
        if 1 <= (last := per_round - first - middle * (pp - 2)) <= most
    ]
    return np.array([sizes * vpp for sizes in rounds], dtype=np.int64).reshape(-1, pp * vpp)


def even_splits(layers: int, chunks: int) -> Ints:
    return np.full((0 if layers % chunks else 1, chunks), layers // chunks)


def split_listed(task: Task, splits: Ints) -> Ints:
    """`splits` is [option, chunk]. Less memory breaks a tie."""
    if len(splits) < 2:
        return np.tile(splits if len(splits) else np.zeros_like(task.least), (len(task.costs), 1))
    options = splits.T[None]
    load, _ = fitted_load(task.costs, starts_of(options), options, task.recompute, task.limit_bytes)
    step_s = step_s_if_fits(task.costs, load, task.limit_bytes)
    fastest = step_s <= step_s.min(axis=1, keepdims=True) * (1 + ROUNDING)
    return np.asarray(splits[np.where(fastest, load.memory_bytes.max(axis=1), np.inf).argmin(axis=1)])
