"""The leaner splits of the best layouts, and each candidate's place among the others."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np

from pipeline.search.pool import Found, Pool
from pipeline.search.recommend import recommended_rank
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate

LEANER_SPLITS = 4
_LEANER_BY = 0.99
"""A leaner split saves at least a hundredth of the memory."""


def with_leaner_splits(pool: Pool, best: Sequence[Found], how_many: int | None) -> list[tuple[Found, int]]:
    """Every plan with its number within its layout: 0 for the fastest, then ever leaner."""
    families = {found.position: [found] for found in best}
    latest = list(best[:how_many])
    for _ in range(LEANER_SPLITS):
        positions = np.array([found.position for found in latest], dtype=np.int64)
        latest = pool.solve(positions, np.floor([found.peak_bytes * _LEANER_BY for found in latest]) - 1)
        for found in latest:
            # A leaner split that is no slower leaves no reason to offer the heavier one.
            kept = [other for other in families[found.position] if other.step_s < found.step_s * (1 - 1e-11)]
            families[found.position] = [*kept, found]
    return [(found, number) for family in families.values() for number, found in enumerate(family)]


def ranked(candidates: Sequence[Candidate], leaner: Sequence[int], problem: Problem) -> tuple[Candidate, ...]:
    order = sorted(
        zip(candidates, leaner, strict=True),
        key=lambda pair: (pair[0].step_time_s, pair[0].peak_memory_bytes, pair[0].strategy.layout),
    )
    result, front = [], (0.0, inf)
    for rank, (candidate, number) in enumerate(order, start=1):
        point = (candidate.step_time_s, candidate.peak_memory_bytes)
        pareto = point[1] < front[1] or point == front
        front = point if pareto else front
        tie = rank > 1 and candidate.step_time_s <= order[0][0].step_time_s * (1 + problem.runtime.tie_error)
        result.append(replace(candidate, rank=rank, leaner=number, pareto=pareto, tie=tie))
    if result:
        index = recommended_rank(result, problem.job.memory_limit_bytes, problem.runtime.memory_error) - 1
        result[index] = replace(result[index], recommended=True)
    return tuple(result)
