"""Every layout of a space: the legal ones, and the others with their reason."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product

from pipeline.curves.blocks import Gap
from pipeline.search import legality
from pipeline.search.cost_model import CostModel, Point
from pipeline.search.legality import Refusal
from pipeline.search.placement import leaves_its_node
from pipeline.search.split.listed import first_last_splits
from pipeline.spec.checks import divisors
from pipeline.spec.problem import Space
from pipeline.spec.profile import Setting
from pipeline.spec.result import Rejection
from pipeline.spec.strategy import Layout

DEFAULT_VPP = (1, 2, 3, 4, 5, 6, 8)
_EXTRAPOLATE_UP_TO = 4
"""Times the largest measured micro-batch."""


class Layouts:
    """A rule that fails early is recorded once, not again for every value of the axes that follow it."""

    def __init__(self, model: CostModel, space: Space) -> None:
        self._model, self._space, self._problem = model, space, model.problem
        self.legal: dict[tuple[int, int], list[Layout]] = defaultdict(list)
        """By pp and vpp."""
        self.rejections: list[Rejection] = []
        self._shardings = cache(self._sharding_options)
        self._chunk_refusal = cache(self._find_chunk_refusal)
        self._sizes = self._micro_batches()
        for setting in self._settings():
            self._add_setting(setting)

    def _settings(self) -> list[Setting]:
        model, space = self._model, self._space
        pins = {axis: getattr(space, axis) for axis in Setting._fields if axis != "etp" or model.has_experts}
        chosen = [setting for setting in model.layer_settings() if _matches(setting, pins)]
        # A pinned value without samples is tried too, so that the answer says why it is missing.
        for axis in ("tp", "cp", "ep", "etp"):
            for value in pins.get(axis, ()):
                if all(getattr(setting, axis) != value for setting in chosen):
                    chosen.append(self._asked(**{axis: value}))
        return list(dict.fromkeys(chosen or [self._asked()]))

    def _asked(self, **given: int) -> Setting:
        space = self._space
        tp, cp, ep = (given.get(axis) or min(getattr(space, axis), default=1) for axis in ("tp", "cp", "ep"))
        sp = tp > 1 and all(space.sp) and bool(space.sp or self._model.has_experts)
        return Setting(tp, sp, cp, ep, given.get("etp") or min(space.etp, default=tp))

    def _micro_batches(self) -> Sequence[int]:
        if self._space.micro_batch:
            return self._space.micro_batch
        job = self._problem.job
        measured = {point.micro_batch for point in self._problem.curves.blocks} or {1}
        low, high = (
            (1, _EXTRAPOLATE_UP_TO * max(measured)) if job.extrapolate else (min(measured), max(measured))
        )
        return sorted(measured | {size for size in divisors(job.global_batch) if low <= size <= high})

    def _refused(self, layout: Layout, refusals: Iterable[Refusal | Gap]) -> bool:
        for refusal in refusals:
            self.rejections.append(Rejection(layout, *refusal))
            return True
        return False

    def _add_setting(self, setting: Setting) -> None:
        problem, space, has_experts = self._problem, self._space, self._model.has_experts
        replicas = max(problem.job.devices // (setting.tp * setting.cp), 1)
        whole = Layout(*setting, dp=replicas, overlap=space.overlap)
        if self._refused(whole, legality.setting_refusals(problem, setting, has_experts)):
            return
        if self._refused(whole, self._placement_refusals(setting)):
            return
        for size in self._sizes:
            point = self._model.point(setting, size)
            if isinstance(point, Gap):
                self._refused(whole._replace(micro_batch=size), [point])
                continue
            for pp in space.pp or divisors(replicas):
                layout = Layout(*setting, pp, 1, max(replicas // pp, 1), size, 0, False, space.overlap)
                wanted = (not space.dp or layout.dp in space.dp) and (
                    space.pp or pp <= self._model.chain.layers + 2
                )
                if wanted and not self._refused(layout, legality.grid_refusals(problem, layout, has_experts)):
                    self._add_pipeline(layout, point)

    def _placement_refusals(self, setting: Setting) -> Iterator[Refusal]:
        """A block's times hold its own traffic, so they say nothing of a group that now spans more nodes."""
        job, profiled = self._problem.job, self._problem.profile.devices_per_node
        for width, pinned in (
            (setting.tp * setting.cp, self._space.tp),
            (setting.etp * setting.ep, self._space.ep),
        ):
            if (
                profiled
                and not pinned
                and leaves_its_node(width, profiled, job.devices, job.devices_per_node)
            ):
                yield Refusal("placement", f"a group of {width} was profiled in one node and would span more")

    def _add_pipeline(self, layout: Layout, point: Point) -> None:
        space, pp = self._space, layout.pp
        if space.recompute == "selective" and not point.has_selective:
            detail = "the profile has no selective_us and selective_bytes for its layers"
            self._refused(layout._replace(selective=True), [Gap("unmeasured", detail)])
            return
        open_choice = point.has_selective and space.recompute in ("auto", "per-stage")
        selective = (False, True) if open_choice else (space.recompute == "selective",)
        zeros, refused = self._shardings(pp, layout.dp * layout.cp > 1)
        for zero, refusal in refused:
            self._refused(layout._replace(zero=zero), [refusal])
        for vpp in space.vpp or self._default_vpp(pp):
            head = (*layout[:6], vpp, *layout[7:9])
            plain = Layout._make((*head, 0, False, space.overlap))
            if self._refused(
                plain, self._chunk_refusal(pp, vpp) or legality.interleaving_refusals(self._problem, plain)
            ):
                if vpp > 1 and not space.vpp:
                    return
                continue
            for choice in product(zeros, selective):
                self.legal[pp, vpp].append(Layout._make((*head, *choice, space.overlap)))

    def _default_vpp(self, pp: int) -> Sequence[int]:
        if pp == 1 or not legality.can_interleave(self._problem.job.target):
            return (1,)
        return [vpp for vpp in DEFAULT_VPP if vpp == 1 or not self._chunk_refusal(pp, vpp)]

    def _sharding_options(self, pp: int, has_replicas: bool) -> tuple[list[int], list[tuple[int, Refusal]]]:
        """The ZeRO stages to try, and the refusals worth recording."""
        space, target = self._space, self._problem.job.target
        zeros, refused = [], []
        # With nothing to shard over, every stage is the same plan.
        for zero in (space.zero or (0, 1, 2, 3))[: None if has_replicas else 1]:
            refusal = next(legality.sharding_refusals(target, pp, zero, space.overlap), None)
            if refusal is None:
                zeros.append(zero)
            elif space.zero or zero == 0:
                refused.append((zero, refusal))
        return zeros, refused

    def _find_chunk_refusal(self, pp: int, vpp: int) -> list[Refusal]:
        layers, rule = self._model.chain.layers, legality.split_rule(self._problem, pp, vpp)
        if pp * vpp > layers + 2 or sum(rule.least_layers(pp * vpp)) > layers:
            return [Refusal("layers", f"{layers} layers cannot fill {pp * vpp} chunks")]
        uneven = rule.form == "even" and layers % (pp * vpp)
        if uneven or (
            rule.form == "first_last" and pp > 1 and not len(first_last_splits(layers, pp, vpp, layers))
        ):
            return [
                Refusal(
                    legality.TARGET, f"{self._problem.job.target} cannot cut {layers} layers in {pp * vpp}"
                )
            ]
        return []


def _matches(setting: Setting, pins: Mapping[str, Sequence[int]]) -> bool:
    """Sequence parallelism does nothing at tp 1, so asking for it does not rule tp 1 out."""
    return all(
        not pin or getattr(setting, axis) in pin or (axis == "sp" and setting.tp == 1)
        for axis, pin in pins.items()
    )
