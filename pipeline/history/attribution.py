"""Why one plan's step time differs between two problems.

Subtracting two breakdowns would blame unchanged blocks whenever another stage becomes the slowest. So the
inputs are swapped from the first problem's values to the second's one at a time, and each is charged what
its swap costs. Where inputs interact the order matters, so the charge is the mean over an order and its
reverse. Both walks have the same ends: the charges sum to the whole change, and an equal input gets none.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.curves.blocks import Reading
from pipeline.history.blocks import renamed_like
from pipeline.history.profiles import link_name
from pipeline.search.chain import Floats
from pipeline.search.cost import price
from pipeline.search.cost_model import CostModel
from pipeline.search.explain import contributions
from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.spec.problem import Problem
from pipeline.spec.profile import LAYER_ROLES, LEADING_ROLES, BlockCost, ProfileInfo
from pipeline.spec.result import Term
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import DTYPE_BYTES

MAX_BLOCK_INPUTS = 64
"""Past this many changed inputs, the smallest are swapped together: each swap prices the whole plan."""
OTHER_BLOCKS = "other blocks"
CONSTANTS = "cost-model constants"
STRUCTURE = "dtype and model structure"

_TERMS_OF_FIELDS: dict[tuple[str, ...], tuple[Term, ...]] = {
    ("forward_us",): ("forward", "recompute"),
    ("backward_us", "weight_gradient_us"): ("backward",),
    (
        "selective_us",
        "layernorm_us",
        "moe_act_us",
        "mla_up_proj_us",
        "shared_experts_us",
        "feed_forward_us",
    ): ("recompute",),
    ("expert_us", "overlap_us", "ep_overlap_us", "allgather_us", "deepep_us", "hybridep_us"): (
        "forward",
        "backward",
    ),
    ("optimizer_us",): ("optimizer",),
    ("output_bytes",): ("send",),
    ("weight_bytes", "expert_weight_bytes"): (),
}
"""A change is charged to the terms that its input feeds; with none named, to those in which it shows."""
_ROUNDING = 1e-13
"""Of the step time: what sums of floats leave of a change that is really zero."""
_ABSENT = BlockCost(0.0, 0.0, 0.0, 0.0, 0.0)


class Change(NamedTuple):
    """One share of a change in step time. `block` is a block, a link, or another cause.

    `term` is a term of the cost model, a timer (with the timer around it as `block`), or a kernel class.
    """

    block: str
    term: str
    change_s: float
    within_spread: bool = False


class _Input(NamedTuple):
    """What one swap exchanges: fields of some blocks, one link, or the runtime's constants."""

    name: str
    terms: tuple[Term, ...] = ()
    blocks: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    is_link: bool = False


def layer_names(info: ProfileInfo) -> list[str]:
    return [block.name for block in info.blocks if block.role in LAYER_ROLES for _ in range(block.count)]


def attribute(before: Problem, after: Problem, strategy: Strategy) -> list[Change]:
    """Changes that sum to the difference in step time. The problems must agree on the job's size."""
    info, curves = renamed_like(before.profile, after.profile, after.curves)
    after = replace(after, profile=info, curves=curves)
    if layer_names(before.profile) != layer_names(info):
        return by_term(STRUCTURE, (before, strategy), (after, strategy))
    mix = _Mix(before, after, strategy.layout)
    inputs = mix.inputs()
    start, end = (_parts_s(mix.problem(swapped), strategy) for swapped in ((), inputs))
    charges = {each: np.zeros(3) for each in inputs}
    for order in (inputs, inputs[::-1]):
        between = (_parts_s(mix.problem(order[:count]), strategy) for count in range(1, len(order)))
        for each, step in zip(order, np.diff([start, *between, end], axis=0), strict=False):
            charges[each] += step / 2
    charges[_Input(STRUCTURE)] = start - _parts_s(before, strategy) + _parts_s(after, strategy) - end
    times_s: dict[tuple[str, Term], float] = defaultdict(float)
    for share in (*contributions(before, strategy), *contributions(after, strategy)):
        times_s[share.block, share.term] += share.time_s
    found = (
        change for each, parts in charges.items() for change in _to_terms(each, parts, times_s, strategy)
    )
    return merged(found, float(start.sum()))


def by_term(cause: str, before: tuple[Problem, Strategy], after: tuple[Problem, Strategy]) -> list[Change]:
    """The difference of two breakdowns, for a cause that changes everything at once, as a new plan does."""
    first, second = contributions(*before), contributions(*after)
    signed = [Change(cause, share.term, -share.time_s) for share in first]
    signed += [Change(cause, share.term, share.time_s) for share in second]
    return merged(signed, sum(share.time_s for share in first))


def merged(changes: Iterable[Change], step_time_s: float) -> list[Change]:
    """One change per block and term, the largest in either direction first, without rounding's leftovers."""
    sums: dict[tuple[str, str], float] = defaultdict(float)
    for change in changes:
        sums[change.block, change.term] += change.change_s
    floor_s = step_time_s * _ROUNDING
    kept = [Change(*key, change_s) for key, change_s in sums.items() if abs(change_s) > floor_s]
    return sorted(kept, key=lambda change: -abs(change.change_s))


def _parts_s(problem: Problem, strategy: Strategy) -> Floats:
    plan = price(problem, strategy)
    return np.array([plan.pipeline_time_s, plan.gradient_sync_s, plan.optimizer_s])


def _to_terms(
    swapped: _Input, parts_s: Floats, times_s: Mapping[tuple[str, Term], float], strategy: Strategy
) -> list[Change]:
    if not swapped.terms:
        shown: tuple[Term, ...] = ("send" if swapped.is_link else "unexplained", "gradient_sync", "optimizer")
        if swapped.is_link:
            # A link cannot slow the optimizer; it can only make another stage's the one that counts.
            parts_s = np.array([parts_s[0], parts_s[1:].sum(), 0.0])
        return [Change(swapped.name, *pair) for pair in zip(shown, parts_s.tolist(), strict=True)]
    # Selective recompute has its own input, so it is not the forward pass that it reruns.
    terms = swapped.terms[:1] if strategy.layout.selective and "recompute" in swapped.terms else swapped.terms
    weights = [sum(times_s.get((block, term), 0.0) for block in swapped.blocks) for term in terms]
    shares = [weight / sum(weights) for weight in weights] if any(weights) else [1.0]
    total_s = float(parts_s.sum())
    return [Change(swapped.name, term, total_s * share) for term, share in zip(terms, shares, strict=False)]


class _Mix:
    """Builds problems that take some inputs from `after` and the rest from `before`."""

    def __init__(self, before: Problem, after: Problem, layout: Layout) -> None:
        self._before, self._after, self._layout = before, after, layout
        own = {block.name for block in before.profile.blocks}
        extra = [block for block in after.profile.blocks if block.name not in own]
        leading = [block for block in extra if block.role in LEADING_ROLES]
        trailing = [block for block in extra if block.role not in LEADING_ROLES]
        trained = {b.name for each in (before, after) for b in each.profile.blocks if not b.frozen}
        blocks = (*leading, *before.profile.blocks, *trailing)
        self._info = replace(
            before.profile, blocks=tuple(replace(b, frozen=b.name not in trained) for b in blocks)
        )
        absent = {block.name: _ABSENT for block in self._info.blocks}
        self._old, self._new = absent | self._costs(before), absent | self._costs(after)

    def _costs(self, problem: Problem) -> dict[str, BlockCost]:
        """Each block at the plan's point, with its weights in the first problem's dtype."""
        model, layout, job = CostModel(problem), self._layout, problem.job
        width = DTYPE_BYTES[self._info.dtype] / DTYPE_BYTES[problem.profile.dtype]
        costs = {}
        for kind, cost in zip(model.chain.kinds, model.point_of(layout).costs, strict=True):
            # Where the cost model filled in the experts' time from both passes, it must do so for each mix.
            raw = model.curves.at(
                kind.name, layout.sharding, layout.micro_batch, job.seq_len, job.extrapolate
            )
            assert isinstance(raw, Reading)
            costs[kind.name] = cost._replace(
                expert_us=raw.cost.expert_us,
                weight_bytes=cost.weight_bytes * width,
                expert_weight_bytes=cost.expert_weight_bytes and cost.expert_weight_bytes * width,
            )
            if kind.frozen:
                # The other side may train it, so here its being frozen has to show in its figures.
                costs[kind.name] = _ABSENT._replace(
                    forward_us=cost.forward_us, output_bytes=cost.output_bytes
                )
        return costs

    def inputs(self) -> list[_Input]:
        """Those that differ."""
        links: list[dict[str, list[LinkPoint]]] = [defaultdict(list), defaultdict(list)]
        for side, problem in zip(links, (self._before, self._after), strict=True):
            for point in sorted(problem.curves.links):
                side[link_name(point)].append(point)
        names = [name for name in sorted({*links[0], *links[1]}) if links[0][name] != links[1][name]]
        constants = [_Input(CONSTANTS)] if self._before.runtime != self._after.runtime else []
        return [*self._block_inputs(), *(_Input(name, is_link=True) for name in names), *constants]

    def _block_inputs(self) -> list[_Input]:
        changed = [
            _Input(name, terms, (name,), fields)
            for name in self._old
            for fields, terms in _TERMS_OF_FIELDS.items()
            if any(getattr(self._old[name], field) != getattr(self._new[name], field) for field in fields)
        ]
        changed.sort(key=self._size_us, reverse=True)
        small = defaultdict(list)
        for each in changed[MAX_BLOCK_INPUTS:]:
            small[each.fields].append(each.name)
        together = [
            _Input(OTHER_BLOCKS, _TERMS_OF_FIELDS[key], tuple(names), key) for key, names in small.items()
        ]
        return changed[:MAX_BLOCK_INPUTS] + together

    def _size_us(self, each: _Input) -> float:
        old, new = (getattr(side[each.name], each.fields[0]) or 0.0 for side in (self._old, self._new))
        count = sum(block.count for block in self._info.blocks if block.name == each.name)
        return count * abs(new - old) if each.fields[0].endswith("_us") else 0.0

    def problem(self, swapped: Sequence[_Input]) -> Problem:
        before, after, layout = self._before, self._after, self._layout
        costs = dict(self._old)
        for each in swapped:
            for name in each.blocks:
                costs[name] = costs[name]._replace(**{f: getattr(self._new[name], f) for f in each.fields})
        where = (layout.sharding, layout.micro_batch, before.job.seq_len)
        blocks = tuple(
            BlockPoint(name, *where, cost, 1, 0.0, 0.0, "measured") for name, cost in costs.items()
        )
        new_links = {each.name for each in swapped if each.is_link}
        links = [point for point in before.curves.links if link_name(point) not in new_links]
        links += [point for point in after.curves.links if link_name(point) in new_links]
        runtime = after.runtime if _Input(CONSTANTS) in swapped else before.runtime
        return replace(before, profile=self._info, curves=Curves(blocks, tuple(links)), runtime=runtime)
