"""Reads a problem's curves, and turns layouts into the cost terms that pricing and the search use."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pipeline.curves.blocks import BlockCurves, Reading, image_lengths, text_lengths
from pipeline.frameworks.registry import launchable
from pipeline.search import terms
from pipeline.search.chain import Chain, Floats
from pipeline.search.columns import Blocks, Grids, Replicas, layout_columns
from pipeline.search.layout_costs import CostTerm, LayoutCosts, totals_of
from pipeline.search.schedules.registry import schedule_of
from pipeline.search.state_terms import state_bytes
from pipeline.search.traffic import Group, Traffic
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Block, BlockCost, Label, Sharding, weakest
from pipeline.spec.result import Rejection
from pipeline.spec.strategy import Layout

VERSION = 2
"""Stored with each search. Raise it with any change that moves a prediction."""
_ROWS_AT_ONCE = 2048
"""Keeps the arrays of cost terms in the processor's cache."""


class Point(NamedTuple):
    """Every kind of block at one sharding and micro-batch size."""

    costs: tuple[BlockCost, ...]
    values: Floats
    label: Label
    send_bytes: float
    dense_gradient_bytes: float
    expert_gradient_bytes: float
    has_selective: bool


_Grid = tuple[int, ...]
grid_of: Callable[[Layout], _Grid] = attrgetter(*Sharding._fields, "pp", "dp", "micro_batch")
_links_of: Callable[[Layout], _Grid] = attrgetter(*Sharding._fields, "pp", "dp", "micro_batch", "dp_shard")
_choices_of = attrgetter(
    *Sharding._fields, "micro_batch", "selective", "recompute_modules", "ep_overlap", "dispatcher", "offload"
)


class _Terms(NamedTuple):
    """One row per layout."""

    blocks: Floats
    micro_batches: Floats
    sent_bytes: Floats
    overlap: Floats


class Evidence(NamedTuple):
    block_label: Label
    link_label: Label
    notes: list[str]


class CostModel:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.chain = Chain(problem.profile.blocks)
        if not self.chain.layers:
            raise InputError(f"The profile {problem.profile.name} has no block of role layer or moe_layer.")
        moe = [kind.name for kind in self.chain.kinds if kind.role == "moe_layer"]
        points = problem.curves.blocks
        self.curves = BlockCurves(points, moe, image_lengths(problem.profile.blocks, points))
        self.has_experts = any(kind.name in self.curves.expert_blocks for kind in self.chain.kinds)
        self.traffic = Traffic(problem)
        self.point = cache(self._point)
        self._tied_s_per_byte = cache(self.traffic.tied_s_per_byte)
        self.evidence = cache(self._evidence)
        self._lacking: dict[tuple[object, ...], list[Rejection]] = {}
        self._shared: dict[_Grid, tuple[Point, Floats]] = {}

    def reading(self, block: Block, sharding: Sharding, micro_batch: int) -> Reading | Rejection:
        """One block as the cost model sees it."""
        job = self.problem.job
        found = self.curves.at(block.name, sharding, micro_batch, job.seq_len, job.extrapolate)
        if isinstance(found, Rejection) or block.name not in self.curves.expert_blocks:
            return found
        # Where the profile does not single out the experts, the safe side is that they are the whole block.
        cost = found.cost
        whole = {
            "expert_weight_bytes": cost.weight_bytes,
            "expert_us": cost.forward_us + cost.backward_us,
            "expert_activation_bytes": cost.activation_bytes,
        }
        missing = {name: value for name, value in whole.items() if getattr(cost, name) is None}
        return found._replace(cost=cost._replace(**missing)) if missing else found

    def _point(self, sharding: Sharding, micro_batch: int) -> Point | Rejection:
        readings = []
        for kind in self.chain.kinds:
            found = self.reading(kind, sharding, micro_batch)
            if isinstance(found, Rejection):
                return found
            readings.append(found)
        costs = tuple(reading.cost for reading in readings)
        weight, gradient, _ = state_bytes(self.problem.profile.dtype, self.problem.runtime)
        dense = expert = 0.0
        # These sizes choose the links' rates. They stay whole under LoRA: ZeRO 3 gathers every weight.
        for kind, cost in zip(self.chain.kinds, costs, strict=True):
            routed_bytes, count = cost.expert_weight_bytes or 0, kind.count * (not kind.frozen)
            dense += count * (cost.weight_bytes - routed_bytes) * gradient / weight
            expert += count * routed_bytes * gradient / weight
        layers = costs[: self.chain.layer_kinds]
        return Point(
            costs,
            np.array(costs, dtype=np.float64),
            weakest(*{reading.label for reading in readings}),
            max(cost.output_bytes for cost in layers),
            dense,
            expert,
            all(cost.selective_us is not None and cost.selective_bytes is not None for cost in layers),
        )

    def point_of(self, layout: Layout) -> Point:
        found = self.point(layout.sharding, layout.micro_batch)
        if isinstance(found, Rejection):
            raise InputError(f"Cannot price {layout.describe()}: {found.detail}. {self.coverage()}")
        return found

    def lacks(self, layout: Layout) -> list[Rejection]:
        """The layout's choices that the profile has no figures for."""
        key = (*_choices_of(layout), layout.pp > 1)
        if key not in self._lacking:
            self._lacking[key] = list(self._lacks(layout))
        return self._lacking[key]

    def _lacks(self, layout: Layout) -> Iterator[Rejection]:
        costs = list(self.point_of(layout).costs[: self.chain.layer_kinds])
        routed = [cost for cost in costs if cost.expert_weight_bytes and layout.ep * layout.etp > 1]
        needs = [
            (f"recompute of {name}", f"{terms.MODULE_FIGURES[name]}_us", costs) for name in layout.modules
        ]
        needs += [("ep overlap", "ep_overlap_us", routed)] * layout.ep_overlap
        needs += [("offload by module", "moe_act_bytes", costs)] * bool(layout.offloaded_modules)
        if layout.dispatcher not in (None, "alltoall"):
            needs.append((f"the dispatcher {layout.dispatcher}", f"{layout.dispatcher}_us", routed))
        for choice, figure, among in needs:
            if any(getattr(cost, figure) is None for cost in among):
                yield Rejection(
                    "unmeasured", f"the profile has no {figure}, which {choice} needs; an estimate has"
                )

    def layer_shardings(self) -> list[Sharding]:
        """The shardings that the layers have samples at. Where there are experts, those layers decide."""
        names = [kind.name for kind in self.chain.kinds[: self.chain.layer_kinds]]
        known = self.curves.shardings([name for name in names if name in self.curves.expert_blocks] or names)
        if self.has_experts:
            return known
        return sorted({sharding.dense for sharding in known})

    def layer_micro_batches(self) -> list[int]:
        names = {kind.name for kind in self.chain.kinds[: self.chain.layer_kinds]}
        return sorted({p.micro_batch for p in self.problem.curves.blocks if p.cost and p.block in names})

    def coverage(self) -> str:
        """What the profile does have, for a message about what it lacks."""
        shardings, problem = self.layer_shardings(), self.problem
        axes = {axis: sorted({getattr(s, axis) for s in shardings}) for axis in ("tp", "cp", "ep")}
        axes = {axis: sizes for axis, sizes in axes.items() if axis == "tp" or sizes != [1]}
        axes["micro-batch"] = self.layer_micro_batches()
        axes["sequence"] = text_lengths(problem.profile.blocks, problem.curves.blocks)
        listed = "; ".join(f"{axis} {','.join(map(str, sizes))}" for axis, sizes in axes.items())
        return f"The profile's layers have samples at {listed}."

    def groups(self, layout: Layout, point: Point) -> tuple[Group, Group]:
        """The data-parallel groups of dense weights and of routed experts."""
        expert_dp = layout.expert_dp if point.expert_gradient_bytes else 1
        return (
            self.traffic.group(layout.dp * layout.cp, layout.pp, point.dense_gradient_bytes),
            self.traffic.group(expert_dp, layout.pp, point.expert_gradient_bytes),
        )

    def _point_and_rates(self, layout: Layout) -> tuple[Point, Floats]:
        """Layouts that differ only in vpp, ZeRO stage, recompute and overlap share their curves and links."""
        key = _links_of(layout)
        if key not in self._shared:
            point = self.point_of(layout)
            copies = layout.dp // (layout.dp_shard or layout.dp)
            rates = np.array([self.traffic.rates(group, copies) for group in self.groups(layout, point)])
            self._shared[key] = point, rates
        return self._shared[key]

    def _evidence(self, layout: Layout) -> Evidence:
        point = self.point_of(layout)
        link_label, notes = self.traffic.evidence(layout, self.groups(layout, point), point.send_bytes)
        # With one stage and one replica, all the traffic lies inside the blocks' times.
        return Evidence(point.label, link_label or point.label, notes)

    def costs(self, layouts: Sequence[Layout], values: Floats | None = None) -> LayoutCosts:
        """The layouts share pp, vpp and schedule. `values`, [layout, kind, BlockCost], replaces curves."""
        return self._with_sends(layouts[0], self._terms(layouts, values))

    def costs_by_group(self, groups: Sequence[Sequence[Layout]]) -> list[LayoutCosts]:
        """As `costs` for each group. NumPy's cost per call is paid once for many small groups."""
        if not groups:
            return []
        ends = np.cumsum([len(group) for group in groups])[:-1]
        columns = (np.split(column, ends) for column in self._many_terms(list(chain.from_iterable(groups))))
        return [
            self._with_sends(group[0], _Terms(*own)) for group, *own in zip(groups, *columns, strict=True)
        ]

    def totals(self, layouts: Sequence[Layout]) -> Floats:
        """[layout, kind, Total], for layouts of any pp and vpp."""
        return totals_of(self._many_terms(layouts).blocks)

    def _many_terms(self, layouts: Sequence[Layout]) -> _Terms:
        starts = range(0, len(layouts), _ROWS_AT_ONCE)
        parts = [self._terms(layouts[start : start + _ROWS_AT_ONCE]) for start in starts]
        return _Terms(*map(np.concatenate, zip(*parts, strict=True)))

    def _terms(self, layouts: Sequence[Layout], values: Floats | None = None) -> _Terms:
        distinct: dict[_Grid, int] = {}
        which = np.array([distinct.setdefault(grid, len(distinct)) for grid in map(_links_of, layouts)])
        firsts = np.unique(which, return_index=True)[1].tolist()
        points, shared_rates = zip(*(self._point_and_rates(layouts[row]) for row in firsts), strict=True)
        rates = np.array(shared_rates)[which]
        dense, expert = (Replicas(*rates[:, grid].T[:, :, None]) for grid in (0, 1))
        tied = np.array([self._tied_s_per_byte(layouts[row].pp) for row in firsts])
        grids = Grids(dense, expert, tied[which, None])
        values = np.array([point.values for point in points])[which] if values is None else values
        blocks = Blocks(*(values[..., BlockCost._fields.index(name)] for name in Blocks._fields))
        columns = layout_columns(layouts, self.chain.layers)
        micro_batches = self.problem.job.global_batch // (columns.dp * columns.micro_batch)
        block_terms = terms.block_terms(self.problem, self.chain, blocks, columns, grids, micro_batches)
        sent = terms.sent_bytes(self.problem.runtime, self.chain, blocks, columns)
        return _Terms(block_terms, micro_batches[:, 0], sent, columns.overlap)

    def _with_sends(self, first: Layout, rows: _Terms) -> LayoutCosts:
        schedule = schedule_of(first)
        if schedule.replayed and not launchable(self.problem.job.target).defers_weight_gradients:
            rows.blocks[..., CostTerm.WEIGHT_GRADIENT_S] = 0
        hop_s = schedule.hops(self.traffic.hop_s(first.pp, first.vpp, rows.sent_bytes, rows.overlap))
        send_s = np.zeros((len(hop_s), first.chunks))
        send_s[:, :-1] += hop_s
        send_s[:, 1:] += hop_s
        return LayoutCosts(self.chain, schedule, rows.micro_batches.astype(np.int64), rows.blocks, send_s)
