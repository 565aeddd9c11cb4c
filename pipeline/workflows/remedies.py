"""Advice that another search or price has checked: what would fit, and what FP8 would gain."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from pipeline.frameworks.registry import launchable
from pipeline.planning.options import PlanRequest
from pipeline.search.cost import price
from pipeline.search.legality import check_strategy
from pipeline.search.search import anything_fits
from pipeline.spec.errors import InputError
from pipeline.spec.option import option_name
from pipeline.spec.problem import Problem, Space
from pipeline.spec.result import Candidate
from pipeline.store.store import Store
from pipeline.workflows.resolve import Resolved, resolve

_MOST_DOUBLINGS = 6
_SIZES_BETWEEN = 8
_WORTH_SAYING = 0.03


def what_would_fit(store: Store, request: PlanRequest, problem: Problem, space: Space) -> list[str]:
    def fits(**changes: Any) -> bool:
        try:
            changed = replace(request, **changes)
            return anything_fits(resolve(store, changed).problem, changed.space())
        except InputError:
            return False

    nodes = problem.job.nodes
    doubled = (nodes * 2**times for times in range(1, _MOST_DOUBLINGS + 1))
    # A pinned dp fixes the number of devices.
    enough = next((size for size in doubled if fits(nodes=size, dp=None)), None)
    found = []
    if enough:
        step = max(enough // 2 // _SIZES_BETWEEN, 1)
        between = range(enough // 2 + step, enough, step)
        fewest = next((size for size in between if fits(nodes=size, dp=None)), enough)
        found.append(f"--nodes {fewest} ({'the fewest' if step == 1 else f'the fewest, in steps of {step}'})")
    found += [words for words, changes in _options(request, problem, space) if fits(nodes=nodes, **changes)]
    if not found:
        return [f"What fits: no option tried, and no cluster up to {nodes * 2**_MOST_DOUBLINGS:,} nodes."]
    return [f"What fits, each checked by a search: {'; or '.join(found)}."]


def _options(request: PlanRequest, problem: Problem, space: Space) -> Iterator[tuple[str, dict[str, Any]]]:
    pinned = [axis.name for axis in fields(Space) if axis.default == () and getattr(space, axis.name)]
    pinned += ["recompute"] * (space.recompute not in ("auto", "per-stage"))
    pinned = [axis for axis in pinned if getattr(request, axis, None) is not None]
    if pinned:
        yield f"leaving out {', '.join(map(option_name, pinned))}", dict.fromkeys(pinned)
    if request.memory_limit is not None:
        yield "leaving out --memory-limit", {"memory_limit": None}
    if request.profile is None:
        training = problem.job.training
        if not training.fused_cross_entropy:
            yield "--fused-cross-entropy", {"fused_cross_entropy": True}
        if training.lora_rank:
            yield "--qlora, which changes training", {"qlora": True}
        elif training.optimizer in (None, "adam"):
            yield "--optimizer adam-bf16, which changes training", {"optimizer": "adam-bf16"}


def fp8_gain(store: Store, request: PlanRequest, resolved: Resolved, chosen: Candidate) -> list[str]:
    """The same plan is priced again. A search in FP8 may find a better one."""
    if request.profile or request.precision or resolved.problem.job.training.precision not in (None, "bf16"):
        return []
    if (gain := _gain(store, replace(request, precision="fp8"), resolved, chosen)) is None:
        return []
    if gain < _WORTH_SAYING:
        return ["--precision fp8 would gain little or nothing with this plan."]
    return [f"--precision fp8 would give about {gain:.0%} more tokens a second, but changes the arithmetic."]


def compile_gain(store: Store, request: PlanRequest, resolved: Resolved, chosen: Candidate) -> list[str]:
    job = resolved.problem.job
    is_open = job.training.compile is None and launchable(job.target).kernels.eager and not request.profile
    gain = _gain(store, replace(request, compile=True), resolved, chosen) if is_open else None
    return (
        [f"--compile would give about {gain:.0%} more tokens a second."]
        if gain and gain >= _WORTH_SAYING
        else []
    )


def _gain(store: Store, changed: PlanRequest, resolved: Resolved, chosen: Candidate) -> float | None:
    """In throughput, of the same plan. None if the device or the target lacks what was changed."""
    layout = chosen.strategy.layout
    point: dict[str, Any] = {**layout.sharding._asdict(), "micro_batch": layout.micro_batch}
    try:
        problem = resolve(store, replace(changed, **point), device=resolved.device).problem
        other = price(problem, chosen.strategy)
    except InputError:
        return None
    return None if check_strategy(problem, chosen.strategy) else chosen.step_time_s / other.step_time_s - 1
