"""The variants of a layout: overlap, dispatcher, expert overlap, recompute by module and offload.

Their product is hundreds a layout, so a search tries them in rounds. Overlap and the quickest dispatcher
never add time, so every layout starts with them. Offload and recompute by module never save time, so they are
tried only where memory holds a layout back that could otherwise lead.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, product
from math import gcd

from pipeline.frameworks.registry import launchable
from pipeline.search import legality
from pipeline.search.cost_model import CostModel
from pipeline.spec.problem import Space
from pipeline.spec.profile import Sharding
from pipeline.spec.result import RejectedLayout, Rejection
from pipeline.spec.strategy import Layout

_MODULE_SETS = (
    "layernorm",
    "mla_up_proj",
    "moe_act",
    "layernorm,moe_act",
    "layernorm,mla_up_proj,moe_act",
    "mla_up_proj,mlp",
    "mlp",
    "moe",
    "layernorm,mla_up_proj,mlp,moe",
)
"""The cheap modules alone and together, as published recipes use them, and then the feed-forward parts."""
_OFFLOADED_SHARES = (0.55, 0.75)


class Variants:
    def __init__(self, model: CostModel, space: Space) -> None:
        self._model, self._space, self._problem = model, space, model.problem
        self._dispatchers = cache(self._by_speed)
        self._must_recompute = space.recompute not in ("auto", "per-stage", "none", "selective", "0")
        self._can_overlap_tp = launchable(model.problem.job.target).can_overlap_tp(model.problem)
        self._state_offloads = ("optimizer", *["parameters"] * model.problem.runtime.offloads_gradients)
        profile = self._problem.profile
        idle = {
            "mlp": not any(block.role == "layer" for block in profile.blocks),
            # Transformer Engine fuses the norms of a plain dense layer into its matrices.
            "layernorm": profile.shape and not (profile.shape.experts or profile.shape.mla),
        }
        self._module_sets = [modules for modules in _MODULE_SETS if not idle.get(modules)]

    def leading(self, layout: Layout) -> Iterator[Layout | RejectedLayout]:
        """Each pinned variant, with the open axes at their quickest. Expert overlap costs memory, so both."""
        space, is_open = self._space, self._space.overlap is not False
        overlaps = (True, False) if space.overlap is None else (space.overlap,)
        dispatchers = self._dispatchers(layout.sharding, layout.micro_batch) if is_open else (None,)
        for dp_shard, modules, offload, ep_overlap, pinned in product(
            self._shard_sizes(layout),
            (layout.selective and space.recompute_modules) or ("",),
            space.offload or ("none",),
            space.ep_overlap or ((False, True) if is_open and layout.ep > 1 else (False,)),
            space.dispatcher or (None,),
        ):
            for overlap, dispatcher in product(overlaps, (pinned,) if pinned else dispatchers):
                tried = layout._replace(
                    overlap=overlap,
                    tp_overlap=False if layout.tp > 1 and not self._can_overlap_tp else layout.tp_overlap,
                    dispatcher=dispatcher,
                    ep_overlap=ep_overlap,
                    recompute_modules=modules,
                    offload=offload,
                    dp_shard=None if dp_shard == layout.dp else dp_shard,
                )
                if (rejection := self._rejection(tried)) is None:
                    yield tried
                    break
            else:
                if rejection and (space.ep_overlap or not ep_overlap):
                    yield RejectedLayout(tried, *rejection)

    def _shard_sizes(self, layout: Layout) -> Sequence[int]:
        """All replicas, and for HSDP those of one NVLink domain, which spares the network their weights."""
        framework = launchable(self._problem.job.target)
        is_open = framework.has_dp_shard and framework.searches_dp_shard
        if self._space.dp_shard or layout.zero < 2 or not is_open:
            return self._space.dp_shard or (layout.dp,)
        within = gcd(layout.dp, max(self._problem.job.domain // (layout.tp * layout.cp), 1))
        return (layout.dp, within) if 1 < within < layout.dp else (layout.dp,)

    def fastest(self, grid: Layout) -> tuple[Layout, Layout]:
        """No variant computes a block faster than both of these, which need not be legal.

        They differ in expert overlap, which costs time where the host is the limit.
        """
        space, is_open = self._space, self._space.overlap is not False
        tried = self._dispatchers(grid.sharding, grid.micro_batch) if is_open or space.dispatcher else (None,)
        usable = (name for name in tried if name is None or self.is_legal(grid._replace(dispatcher=name)))
        plain = grid._replace(overlap=is_open, dispatcher=next(usable))
        return plain, plain._replace(ep_overlap=any(space.ep_overlap or [is_open]) and grid.ep > 1)

    def leanest(self, grid: Layout, zero: int) -> Layout:
        """No variant of the grid holds less training state. It need not be legal either."""
        offloads = self._space.offload or self._state_offloads * (self._space.overlap is not False)
        return grid._replace(
            zero=zero,
            offload=max(
                offloads, key=lambda what: (what == "parameters", what == "optimizer"), default="none"
            ),
        )

    def shards_first(self, layout: Layout) -> bool:
        """Whether ZeRO 1 is still to be had, which frees memory at less cost than any variant."""
        return layout.zero == 0 and layout.dp * layout.cp > 1 and 1 in (self._space.zero or (1,))

    # Most of the following are ruled out by their bounds, so `is_legal` is asked only of the others.

    def leaner(self, layout: Layout) -> Iterator[Layout]:
        """With each offload, and without HybridEP's buffer, which only a graph of the whole step demands."""
        is_open = not self._space.dispatcher and self._problem.job.training.cuda_graphs != "full"
        if layout.dispatcher == "hybridep" and is_open:
            others = self._dispatchers(layout.sharding, layout.micro_batch)
            yield layout._replace(dispatcher="deepep" if "deepep" in others else None)
        if not self._space.offload:
            yield from (layout._replace(offload=what) for what in (*self._state_offloads, "activations"))
            if layout.pp == 1:  # Plain `activations` is half of the layers there.
                counts = (int(share * self._model.chain.layers) for share in _OFFLOADED_SHARES)
                yield from (layout._replace(offload=f"activations:{count}-layers") for count in counts)

    def may_recompute_modules(self, layout: Layout) -> bool:
        space = self._space
        is_open = not space.recompute_modules and space.recompute in ("auto", "per-stage", "selective")
        return is_open and layout.selective == (space.recompute == "selective")

    def recomputing_modules(self, layout: Layout) -> Iterator[Layout]:
        if self.may_recompute_modules(layout):
            yield from (layout._replace(selective=True, recompute_modules=m) for m in self._module_sets)

    def recomputing_most(self, layout: Layout) -> Layout:
        return layout._replace(selective=True, recompute_modules=_MODULE_SETS[-1])

    def plainer(self, layout: Layout) -> Iterator[Layout]:
        """Slower, but easier to launch, and sometimes leaner."""
        space = self._space
        # FSDP overlaps its traffic whatever the switch says.
        overlaps = {layout.overlap, False} if space.overlap is None and layout.zero < 2 else {layout.overlap}
        dispatchers = [layout.dispatcher] if space.dispatcher else dict.fromkeys([layout.dispatcher, None])
        changes = product(sorted(overlaps), dispatchers)
        yield from (layout._replace(overlap=on, dispatcher=name) for on, name in changes)

    def is_legal(self, layout: Layout) -> bool:
        return self._rejection(layout) is None

    def _rejection(self, layout: Layout) -> Rejection | None:
        problem, model = self._problem, self._model
        is_usual = (
            not (layout.recompute_modules or layout.dispatcher or layout.ep_overlap or layout.dp_shard)
            and layout.offload == "none"
        )
        rejections = chain(
            () if is_usual else legality.option_rejections(problem, layout, model.has_experts),
            () if is_usual else model.lacks(layout),
            legality.zero_rejections(problem.job.target, layout.pp, layout.zero, True)
            if layout.overlap
            else (),
            legality.layout_rejections(problem, layout),
        )
        found = next(rejections, None)
        return found or (legality.recompute_rejection(problem, layout) if self._must_recompute else None)

    def _by_speed(self, sharding: Sharding, micro_batch: int) -> tuple[str | None, ...]:
        """None is the all-to-all, or whatever the profile was measured with. Slower ones are left out."""
        point = self._model.point(sharding, micro_batch)
        if isinstance(point, Rejection) or sharding.ep * sharding.etp == 1:
            return (None,)
        routed = [cost for cost in point.costs if cost.expert_weight_bytes]
        # No published run checks the all-gather's price beside ep, so there it must be pinned.
        names = ("deepep", "hybridep", *["allgather"] * (sharding.ep == 1))
        times_us = {
            name: sum(getattr(cost, f"{name}_us") for cost in routed)
            for name in names
            if all(getattr(cost, f"{name}_us") is not None for cost in routed)
        }
        usual_us = sum(cost.forward_us + cost.backward_us for cost in routed)
        return (
            *sorted((name for name in times_us if times_us[name] < usual_us), key=times_us.__getitem__),
            None,
        )
