"""Of the layouts that do not fit, the one that comes nearest."""

from collections.abc import Sequence

import numpy as np

from pipeline.search.cost_model import CostModel
from pipeline.search.pool import Found, Pool
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate, RejectedLayout
from pipeline.spec.units import MIB

_FIRST_STEP = 0.02


def nearest_miss(problem: Problem, recompute: str, rejections: Sequence[RejectedLayout]) -> Candidate | None:
    """From a stored search. Its `needed_bytes` are only lower bounds, which may be far too low."""
    if not (layouts := [each.layout for each in rejections if each.reason == "memory"]):
        return None
    pool = Pool(CostModel(problem), recompute)
    pool.extend(layouts)
    return pool.price([leanest(pool)])[0]


def leanest(pool: Pool) -> Found:
    """Raise the limit until something fits, then bisect. Every layout whose bound allows it takes part."""
    least_bytes = pool.least_bytes
    low, step = float(max(pool.limit_bytes, least_bytes.min())), _FIRST_STEP
    while not (fitting := pool.solve(np.flatnonzero(least_bytes <= low * (1 + step)), low * (1 + step))):
        low, step = low * (1 + step), 2 * step
        if low > 2.0**70:
            raise InputError("No split of the layers suits the target. Try another --target or --pp.")
    best = min(fitting, key=lambda found: found.peak_bytes)
    while best.peak_bytes > low + MIB / 2:
        trial = (low + best.peak_bytes) / 2
        if leaner := pool.solve(np.array([found.position for found in fitting]), trial):
            fitting, best = leaner, min(leaner, key=lambda found: found.peak_bytes)
        else:
            low = trial
    return best
