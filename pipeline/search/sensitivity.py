"""What the best plan would do under loads that vary in a real run: uneven routing, and more images."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.search.cost import price
from pipeline.spec.curves import BlockPoint
from pipeline.spec.problem import Problem
from pipeline.spec.profile import IMAGE_ROLES
from pipeline.spec.result import Candidate
from pipeline.spec.units import GIB

_HEAVIER = 1.3
_PER_IMAGE = (
    "forward_us",
    "backward_us",
    "activation_bytes",
    "selective_us",
    "selective_bytes",
    "overlap_us",
    "weight_gradient_us",
)


def sensitivities(problem: Problem, best: Candidate) -> Iterator[str]:
    layout, job = best.strategy.layout, problem.job
    towers = {block.name for block in problem.profile.blocks if block.role in IMAGE_ROLES}
    even_routing = layout.ep > 1 and job.imbalance == 1
    if not (towers or even_routing):
        return
    # An estimate has thousands of points, and this plan reads few of them.
    dense = layout.sharding.dense
    points = tuple(point for point in problem.curves.blocks if point.sharding.dense == dense)
    problem = replace(problem, curves=replace(problem.curves, blocks=points))
    if even_routing:
        uneven = replace(problem, job=replace(job, imbalance=_HEAVIER))
        yield f"At --imbalance {_HEAVIER}, {_outcome(uneven, best)}."
    if towers:
        points = tuple(_with_more_images(point) if point.block in towers else point for point in points)
        loaded = replace(problem, curves=replace(problem.curves, blocks=points))
        yield f"With {_HEAVIER - 1:.0%} more images, {_outcome(loaded, best)}."


def _with_more_images(point: BlockPoint) -> BlockPoint:
    """Images do not attend to each other, so their costs add up."""
    if point.cost is None:
        return point
    grown = {name: value * _HEAVIER for name in _PER_IMAGE if (value := getattr(point.cost, name))}
    return point._replace(cost=point.cost._replace(**grown))


def _outcome(problem: Problem, best: Candidate) -> str:
    again = price(problem, best.strategy)
    longer = again.step_time_s / max(best.step_time_s, 1e-12) - 1
    fit = "" if again.fits else ", over the limit"
    return f"the plan takes {longer:.1%} longer and needs {again.peak_memory_bytes / GIB:.1f} GiB{fit}"
