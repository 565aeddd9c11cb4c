"""The variants of a layout: overlap, dispatcher, expert overlap, recompute by module and offload.

Their product is hundreds a layout, so a search tries them in rounds. Overlap and the quickest dispatcher
never add time, so every layout starts with them. Offload and recompute by module never save time, so they are
tried only where memory holds a layout back that could otherwise lead.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, product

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


class Variants:
    def __init__(self, model: CostModel, space: Space) -> None:
        self._model, self._space, self._problem = model, space, model.problem
        self._dispatchers = cache(self._by_speed)
        self._must_recompute = space.recompute not in ("auto", "per-stage", "none", "selective", "0")
        self._module_sets = [
            modules
            for modules in _MODULE_SETS
            # A model whose layers all have experts has no `mlp`.
            if "mlp" not in modules.split(",")[:1]
            or any(b.role == "layer" for b in self._problem.profile.blocks)
        ]

    def leading(self, layout: Layout) -> Iterator[Layout | RejectedLayout]:
        """Each pinned variant, with the open axes at their quickest. Expert overlap costs memory, so both."""
        space, is_open = self._space, self._space.overlap is not False
        overlaps = (True, False) if space.overlap is None else (space.overlap,)
        dispatchers = self._dispatchers(layout.sharding, layout.micro_batch) if is_open else (None,)
        for modules, offload, ep_overlap, pinned in product(
            (layout.selective and space.recompute_modules) or ("",),
            space.offload or ("none",),
            space.ep_overlap or ((False, True) if is_open and layout.ep > 1 else (False,)),
            space.dispatcher or (None,),
        ):
            for overlap, dispatcher in product(overlaps, (pinned,) if pinned else dispatchers):
                tried = layout._replace(
                    overlap=overlap,
                    dispatcher=dispatcher,
                    ep_overlap=ep_overlap,
                    recompute_modules=modules,
                    offload=offload,
                )
                if (rejection := self._rejection(tried)) is None:
                    yield tried
                    break
            else:
                if rejection and (space.ep_overlap or not ep_overlap):
                    yield RejectedLayout(tried, *rejection)

    def offloading(self, layout: Layout) -> Iterator[Layout]:
        if not self._space.offload:
            yield from self._legal([layout._replace(offload=what) for what in ("optimizer", "activations")])

    def recomputing_modules(self, layout: Layout) -> Iterator[Layout]:
        space = self._space
        if space.recompute_modules or space.recompute not in ("auto", "per-stage", "selective"):
            return
        if layout.selective == (space.recompute == "selective"):
            yield from self._legal(
                [layout._replace(selective=True, recompute_modules=m) for m in self._module_sets]
            )

    def plainer(self, layout: Layout) -> Iterator[Layout]:
        """Slower, but easier to launch, and sometimes leaner."""
        space = self._space
        # FSDP overlaps its traffic whatever the switch says.
        overlaps = {layout.overlap, False} if space.overlap is None and layout.zero < 2 else {layout.overlap}
        dispatchers = [layout.dispatcher] if space.dispatcher else dict.fromkeys([layout.dispatcher, None])
        changes = product(sorted(overlaps), dispatchers)
        yield from self._legal([layout._replace(overlap=on, dispatcher=name) for on, name in changes])

    def _legal(self, layouts: Sequence[Layout]) -> Iterator[Layout]:
        return (layout for layout in layouts if self._rejection(layout) is None)

    def _rejection(self, layout: Layout) -> Rejection | None:
        problem, model = self._problem, self._model
        is_usual = (
            not (layout.recompute_modules or layout.dispatcher or layout.ep_overlap)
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
        times_us = {
            name: sum(getattr(cost, f"{name}_us") for cost in routed)
            for name in ("allgather", "deepep", "hybridep")
            if all(getattr(cost, f"{name}_us") is not None for cost in routed)
        }
        usual_us = sum(cost.forward_us + cost.backward_us for cost in routed)
        return (
            *sorted((name for name in times_us if times_us[name] < usual_us), key=times_us.__getitem__),
            None,
        )
