"""The layouts of a space: the legal ones, and the others with their reason."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product

from pipeline.frameworks.registry import launchable
from pipeline.search import legality
from pipeline.search.cost_model import CostModel, Point
from pipeline.search.placement import leaves_its_node
from pipeline.search.split.listed import first_last_splits
from pipeline.search.variants import Variants
from pipeline.spec.checks import divisors
from pipeline.spec.problem import Space
from pipeline.spec.profile import Sharding
from pipeline.spec.result import RejectedLayout, Rejection
from pipeline.spec.schedule import INTERLEAVED, ONE_F_ONE_B, V_SCHEDULES, family_of, name_of
from pipeline.spec.strategy import Layout

ADVISED_AGAINST = "advised_against"
DEFAULT_VPP = (1, 2, 3, 4, 5, 6, 8)
_EXTRAPOLATE_UP_TO = 4
"""Times the largest measured micro-batch."""


class Layouts:
    """A rule that fails early is recorded once, not again for every value of the axes that follow it."""

    def __init__(self, model: CostModel, space: Space) -> None:
        self._model, self._space, self._problem = model, space, model.problem
        self._framework, self.variants = launchable(model.problem.job.target), Variants(model, space)
        self.grids: list[Layout] = []
        """Each legal sharding with a micro-batch size and a pp. `of` spells out its layouts."""
        self.rejections: list[RejectedLayout] = []
        self._zero_stages = cache(self._find_zero_stages)
        self._chunk_rejection = cache(self._find_chunk_rejection)
        self.pipelines = cache(self._pipelines)
        self._sizes = self._micro_batches()
        for sharding in self._shardings():
            self._add_sharding(sharding)

    def _shardings(self) -> list[Sharding]:
        model, space = self._model, self._space
        pins = {axis: getattr(space, axis) for axis in Sharding._fields if axis != "etp" or model.has_experts}
        chosen = [sharding for sharding in model.layer_shardings() if _matches(sharding, pins)]
        # A pinned value without samples is tried too, so that the answer says why it is missing.
        for axis in ("tp", "cp", "ep", "etp"):
            for value in pins.get(axis, ()):
                if all(getattr(sharding, axis) != value for sharding in chosen):
                    chosen.append(self._asked(**{axis: value}))
        return list(dict.fromkeys(chosen or [self._asked()]))

    def _asked(self, **given: int) -> Sharding:
        space = self._space
        tp, cp, ep = (given.get(axis) or min(getattr(space, axis), default=1) for axis in ("tp", "cp", "ep"))
        sp = tp > 1 and all(space.sp) and bool(space.sp or self._model.has_experts)
        return Sharding(tp, sp, cp, ep, given.get("etp") or min(space.etp, default=tp))

    def _micro_batches(self) -> Sequence[int]:
        if self._space.micro_batch:
            return self._space.micro_batch
        job = self._problem.job
        measured = {point.micro_batch for point in self._problem.curves.blocks} or {1}
        low, high = (
            (1, _EXTRAPOLATE_UP_TO * max(measured)) if job.extrapolate else (min(measured), max(measured))
        )
        return sorted(measured | {size for size in divisors(job.global_batch) if low <= size <= high})

    def _rejected(self, layout: Layout, rejections: Iterable[Rejection]) -> bool:
        for rejection in rejections:
            self.rejections.append(RejectedLayout(layout, rejection.reason, rejection.detail))
            return True
        return False

    def _add_sharding(self, sharding: Sharding) -> None:
        problem, space, has_experts = self._problem, self._space, self._model.has_experts
        replicas = max(problem.job.devices // (sharding.tp * sharding.cp), 1)
        whole = Layout(**sharding._asdict(), dp=replicas, overlap=bool(space.overlap))
        if self._rejected(whole, legality.sharding_rejections(problem, sharding, has_experts)):
            return
        if self._rejected(whole, self._placement_rejections(sharding)):
            return
        for size in self._sizes:
            point = self._model.point(sharding, size)
            if isinstance(point, Rejection):
                self._rejected(whole._replace(micro_batch=size), [point])
                continue
            for pp in space.pp or divisors(replicas):
                layout = whole._replace(pp=pp, dp=max(replicas // pp, 1), micro_batch=size)
                wanted = (not space.dp or layout.dp in space.dp) and (
                    space.pp or pp <= self._model.chain.layers + 2
                )
                if wanted and not self._rejected(
                    layout, legality.grid_rejections(problem, layout, has_experts)
                ):
                    self._add_grid(layout, point)

    def _placement_rejections(self, sharding: Sharding) -> Iterator[Rejection]:
        """A block's times hold its own traffic, so they say nothing of a group that now spans more nodes."""
        job, profiled = self._problem.job, self._problem.profile.devices_per_node
        for width, pinned in (
            (sharding.tp * sharding.cp, self._space.tp),
            (sharding.etp * sharding.ep, self._space.ep),
        ):
            if (
                profiled
                and not pinned
                and leaves_its_node(width, profiled, job.devices, job.devices_per_node)
            ):
                yield Rejection(
                    "placement", f"a group of {width} was profiled in one node and would span more"
                )

    def _add_grid(self, grid: Layout, point: Point) -> None:
        if self._space.recompute == "selective" and not point.has_selective:
            detail = "the profile has no selective_us and selective_bytes for its layers"
            self._rejected(grid._replace(selective=True), [Rejection("unmeasured", detail)])
            return
        for zero, rejection in self._zero_stages(grid.pp, grid.dp * grid.cp > 1)[1]:
            self._rejected(grid._replace(zero=zero), [rejection])
        self.grids.append(grid)

    def highest_zero(self, grid: Layout) -> int:
        return max(self._zero_stages(grid.pp, grid.dp * grid.cp > 1)[0], default=0)

    def of(self, grid: Layout, pipelines: Iterable[tuple[str, int]]) -> Iterator[Layout]:
        """The grid's legal layouts under these schedules and sizes of vpp, each as its leading variants."""
        space, zeros = self._space, self._zero_stages(grid.pp, grid.dp * grid.cp > 1)[0]
        open_choice = self._model.point_of(grid).has_selective and space.recompute in ("auto", "per-stage")
        selective = (False, True) if open_choice else (space.recompute == "selective",)
        for plain, zero, choice in product(self._scheduled(grid, pipelines), zeros, selective):
            layout = plain._replace(zero=zero, selective=choice)
            is_pinned = layout.zero < 2 and space.ep  # Without FSDP, the advice is about the experts.
            if (
                space.advised
                and not is_pinned
                and (advice := self._framework.advice_against(self._problem, layout))
            ):
                self.rejections.append(RejectedLayout(layout, ADVISED_AGAINST, advice))
                continue
            for each in self.variants.leading(layout):
                if isinstance(each, RejectedLayout):
                    self.rejections.append(each)
                else:
                    yield each

    def _scheduled(self, grid: Layout, pipelines: Iterable[tuple[str, int]]) -> Iterator[Layout]:
        failed = set()
        for schedule, vpp in pipelines:
            if schedule not in failed:
                plain = grid._replace(vpp=vpp, schedule=schedule)
                rejections = self._chunk_rejection(grid.pp, vpp)
                if not self._rejected(
                    plain, rejections or legality.schedule_rejections(self._problem, plain)
                ):
                    yield plain
                elif vpp > 1 and not self._space.vpp:
                    failed.add(schedule)

    def _pipelines(self, pp: int) -> list[tuple[str, int]]:
        """Each schedule and vpp to try. What is pinned is tried even if it must fail."""
        space, target = self._space, self._problem.job.target
        pinned = set(map(family_of, space.schedule))
        many = pp > 1 and (legality.can_interleave(target) or INTERLEAVED in space.schedule)
        usual = [vpp for vpp in DEFAULT_VPP if vpp == 1 or (many and not self._chunk_rejection(pp, vpp))]
        found = []
        for schedule in sorted(pinned) or (legality.schedules(target) if pp > 1 else [ONE_F_ONE_B]):
            sizes = space.vpp or usual
            if schedule in V_SCHEDULES:
                sizes = [2] if 2 in sizes else (space.vpp or [2]) if pinned else []
            elif pinned and schedule == ONE_F_ONE_B:
                named = [vpp for vpp in sizes if name_of(schedule, vpp) in space.schedule]
                sizes = named or [vpp for vpp in space.vpp if vpp > 1] or [2]
            found += [(schedule, vpp) for vpp in sizes]
        return found

    def _find_zero_stages(self, pp: int, has_replicas: bool) -> tuple[list[int], list[tuple[int, Rejection]]]:
        """The ZeRO stages to try, and the rejections worth recording."""
        space, target = self._space, self._problem.job.target
        zeros, rejected = [], []
        # With nothing to shard over, every stage is the same plan.
        for zero in (space.zero or ((0, 1, 2, 3) if has_replicas else (self._framework.zero,)))[
            : None if has_replicas else 1
        ]:
            rejection = next(legality.zero_rejections(target, pp, zero, bool(space.overlap)), None)
            if rejection is None:
                zeros.append(zero)
            elif space.zero or zero == 0:
                rejected.append((zero, rejection))
        return zeros, rejected

    def _find_chunk_rejection(self, pp: int, vpp: int) -> list[Rejection]:
        layers, rule = self._model.chain.layers, legality.split_rule(self._problem, pp, vpp)
        if pp * vpp > layers + 2 or sum(rule.least_layers(pp * vpp)) > layers:
            return [Rejection("layers", f"{layers} layers cannot fill {pp * vpp} chunks")]
        uneven = rule.form == "even" and layers % (pp * vpp)
        if uneven or (
            rule.form == "first_last" and pp > 1 and not len(first_last_splits(layers, pp, vpp, layers))
        ):
            return [
                Rejection(
                    legality.TARGET, f"{self._problem.job.target} cannot cut {layers} layers in {pp * vpp}"
                )
            ]
        return []


def _matches(sharding: Sharding, pins: Mapping[str, Sequence[int]]) -> bool:
    """Sequence parallelism does nothing at tp 1, so asking for it does not rule tp 1 out."""
    return all(
        not pin or getattr(sharding, axis) in pin or (axis == "sp" and sharding.tp == 1)
        for axis, pin in pins.items()
    )
