"""Chooses the plan to launch among those that tie for the fastest, and the plans worth showing beside it."""

from collections.abc import Callable, Hashable, Sequence

from pipeline.spec.result import Candidate
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.strategy import Layout, Strategy

_ROOMY_SHARE = 0.92
"""Of the memory limit. Above it, a plan that is at risk yields to any tie that is not."""
_DEEP_PIPELINE = 16
_WORTH_OF_EFFORT = 0.005
"""The share of a step that is given up to save one point of effort."""
_EFFORT_AT_LIMIT = 20
"""The points that a plan is charged for having no memory to spare."""


def launch_effort(strategy: Strategy) -> int:
    """A rough count of what must be installed, converted or watched to launch a plan."""
    layout = strategy.layout
    efforts = (
        (4, layout.offload != "none"),  # It needs host memory, and competes for the host link.
        (4, strategy.shared_recompute_count is None),  # Each stage needs its own flags.
        (3, layout.zero > 1),  # FSDP has its own checkpoint format.
        (2, layout.tp > 1 and not layout.sp),  # Few run this, so it is the less tested path.
        (8, layout.pp > 1 and layout.zero > 1),  # FSDP alone is the usual path, and needs no split.
        (2, layout.pp > _DEEP_PIPELINE),
        (1, layout.dispatcher not in (None, "alltoall")),
        (1, layout.ep_overlap),
        (2, layout.schedule != ONE_F_ONE_B),
        (1, len(set(strategy.layers_per_chunk)) > 1),
        (1, layout.cp > 1),
        (1, layout.pp > 1),
        (1, strategy.recompute != "none"),
    )
    return sum(effort for effort, applies in efforts if applies)


def recommended_rank(candidates: Sequence[Candidate], limit_bytes: int, memory_error: float) -> int:
    """Among the ties, the fastest once effort and tight memory are charged."""
    safe_bytes = limit_bytes / (1 + memory_error)

    def crowded(candidate: Candidate) -> bool:
        return candidate.peak_memory_bytes > _ROOMY_SHARE * limit_bytes

    def charged_s(candidate: Candidate) -> float:
        # The charge grows from zero, so a simple plan does not lose by being barely within a wide error.
        risk = candidate.at_risk and (candidate.peak_memory_bytes - safe_bytes) / (limit_bytes - safe_bytes)
        effort = launch_effort(candidate.strategy) + crowded(candidate) + _EFFORT_AT_LIMIT * risk
        return candidate.step_time_s * (1 + _WORTH_OF_EFFORT * effort)

    ties = [each for each in candidates if each.rank == 1 or each.tie]
    if not all(each.at_risk for each in ties):
        ties = [each for each in ties if not (each.at_risk and crowded(each))]
    return min(ties, key=charged_s).rank


def grid_of(layout: Layout) -> Hashable:
    return layout.zero > 1, layout.tp, layout.cp, layout.ep, layout.pp


def _kind_of(layout: Layout) -> Hashable:
    return layout.zero > 1, layout.pp > 1


def _widths_of(layout: Layout) -> Hashable:
    return layout.zero > 1, layout.tp, layout.cp > 1, layout.ep


def best_of_families(candidates: Sequence[Candidate], most: int) -> list[Candidate]:
    """The recommended plan, the fastest, a safe one, and then the best of ever finer families; by rank."""
    chosen = [each for each in candidates if each.recommended or each.rank == 1]
    if all(each.at_risk for each in chosen):
        chosen += [each for each in candidates if not each.at_risk][:1]
    families: tuple[Callable[[Layout], Hashable], ...] = (_kind_of, _widths_of, grid_of)
    for family_of in families:
        seen = {family_of(each.strategy.layout) for each in chosen}
        for each in candidates:
            if len(chosen) < most and (family := family_of(each.strategy.layout)) not in seen:
                seen.add(family)
                chosen.append(each)
    return sorted(chosen, key=lambda each: each.rank)
