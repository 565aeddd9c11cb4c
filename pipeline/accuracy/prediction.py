"""States a measured run as a recipe, a cluster and a plan, which `planning` builds like any job."""

from dataclasses import replace
from typing import NamedTuple

from pipeline.accuracy.assumptions import assume_model, need, stated_plan
from pipeline.frameworks.base import Framework
from pipeline.planning.calibrated import Calibrator
from pipeline.planning.cluster import Cluster, StatedNetwork
from pipeline.planning.constants import Constants, shipped_constants
from pipeline.planning.estimate import Points
from pipeline.planning.links import NO_LINKS, Links
from pipeline.planning.problem import Built, Profiled, build_problem, framework_for
from pipeline.planning.profiled import check_shape
from pipeline.planning.strategy import build_strategy, shardings_in_order
from pipeline.search.cost import price
from pipeline.search.cost_model import CostModel
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.problem import NO_LIMIT_BYTES, Problem
from pipeline.spec.recipe import Assumed, Recipe, training_of
from pipeline.spec.result import Candidate
from pipeline.spec.run import MemoryKind, RunSetup
from pipeline.spec.runtime import Runtime
from pipeline.spec.strategy import Layout, Strategy


class Basis(NamedTuple):
    """What a run is priced from: a stored profile, or else the device's spec sheet."""

    device: Device | None = None
    profile: Profiled | None = None
    cluster: str | None = None
    links: Links = NO_LINKS
    """Those measured on the cluster."""
    preset: Model | None = None
    """The one that has the model's name. It serves where nothing states a shape."""


class Case(NamedTuple):
    """A run as the cost model takes it."""

    problem: Problem
    strategy: Strategy
    assumed: dict[str, str]
    framework: type[Framework]
    warnings: tuple[str, ...] = ()
    built: Built | None = None


class Prediction(NamedTuple):
    case: Case
    candidate: Candidate

    @property
    def step_time_s(self) -> float:
        return self.candidate.step_time_s

    @property
    def fits(self) -> bool | None:
        """None where the device's memory is not known."""
        known = self.case.problem.job.memory_limit_bytes != NO_LIMIT_BYTES
        return self.candidate.fits if known else None

    def counter_bytes(self, kind: MemoryKind, runtime: Runtime | None = None) -> float:
        """What that memory counter would show."""
        stage, runtime = self.case.framework.reported_stage, runtime or self.case.problem.runtime
        used = (
            self.candidate.peak_memory_bytes if stage is None else self.candidate.stages[stage].memory_bytes
        )
        if kind == "allocated":
            return used
        return runtime.reserved_bytes(used) + runtime.outside_torch_bytes * (kind == "nvidia-smi")


def predict(case: Case, runtime: Runtime | None = None) -> Prediction:
    """`runtime` replaces the case's own."""
    if runtime is not None:
        case = case._replace(problem=replace(case.problem, runtime=runtime))
    return Prediction(case, price(case.problem, case.strategy))


def build_case(
    setup: RunSetup,
    basis: Basis,
    constants: Constants | None = None,
    *,
    calibrator: Calibrator | None = None,
    limit_bytes: int | None = None,
) -> Case:
    """Raises InputError, with the reason, for a run that cannot be priced."""
    assumed, profile = Assumed(), basis.profile and _with_shape(basis.profile, setup, basis.preset)
    ran_on = Recipe(framework=setup.framework, framework_version=setup.framework_version)
    framework = framework_for(ran_on, profile.info if profile else None)
    assumed.fill(
        "framework", setup.framework or (profile.info.framework if profile else None), framework.name
    )
    stated = stated_plan(setup, framework, assumed)
    layout = Layout(**stated.axes)
    cluster = _cluster(setup, basis, layout.devices, limit_bytes, assumed)
    if setup.task == "lora" and not setup.lora_rank:  # As in NVIDIA's benchmarks, which seldom say.
        rank, targets = (
            assumed.fill("lora_rank", None, 16),
            assumed.fill("lora_targets", setup.lora_targets, "qkv"),
        )
        setup = setup._replace(lora_rank=rank, lora_targets=targets)
    lengths = {point.seq_len for point in profile.curves.blocks} if profile else set()
    recipe = Recipe(
        **training_of(setup),
        attention={None: None, True: "flash", False: "unfused"}[setup.flash_attention],
        seq_len=need("seq_len", setup.seq_len or (lengths.pop() if len(lengths) == 1 else None)),
        global_batch=need("global_batch", setup.global_batch),
    ).over(ran_on)
    recipe = replace(
        recipe,
        fp8_attention=setup.fp8_attention or setup.precision_detail == "fp8-attention",
        # Scales by row cost what scales by block do: a second cast, and a slower product.
        precision="fp8-block"
        if "rowwise" in (setup.precision_detail or "") and setup.precision
        else setup.precision,
        padded_experts=setup.moe_routing == "token-drop",
        imbalance=(constants or shipped_constants()).natural_imbalance
        if setup.moe_routing == "natural"
        else None,
    )
    if profile is None and basis.device:
        named = None if any(setup.widths) else basis.preset
        recipe = replace(recipe, model=setup.shape or named or assume_model(setup.widths, framework, assumed))
    has_experts = bool(recipe.model and recipe.model.experts)
    choices = shardings_in_order(
        layout.tp, setup.sp, layout.cp, layout.ep, stated.axes.get("etp"), has_experts, framework
    )
    priced_from = profile or Points.at(next(choices), layout.micro_batch)
    built = build_problem(
        recipe, cluster, priced_from, calibrator=calibrator, extrapolate=True, constants=constants
    )
    assumed |= _by_column(built.assumed, layout)
    strategy = build_strategy(CostModel(built.problem), stated, framework, assumed=assumed)
    chosen = strategy.layout
    if chosen.tp > 1:
        assumed.fill("sp", setup.sp, chosen.sp)
    if chosen.tp > 1 and chosen.ep > 1:
        assumed.fill("etp", setup.etp, chosen.etp, "tp" if chosen.etp == chosen.tp else None)
    return Case(built.problem, strategy, assumed, framework, built.warnings, built)


def _by_column(assumed: Assumed, layout: Layout) -> dict[str, str]:
    """A recipe's defaults as a runs file would state them, without those that do not apply."""
    columns = dict(assumed)
    if attention := columns.pop("attention", None):
        columns["flash_attention"] = str(int(attention == "flash"))
    if layout.cp == 1:
        columns.pop("cp_type", None)
    return columns


def _cluster(
    setup: RunSetup, basis: Basis, devices: int, limit_bytes: int | None, assumed: Assumed
) -> Cluster:
    usual = basis.profile.info.devices_per_node if basis.profile else None
    usual = usual or (basis.device.devices_per_node if basis.device else 8)
    per_node = assumed.fill("devices_per_node", setup.devices_per_node, usual)
    nodes, spare = divmod(devices, per_node)
    if nodes and spare:
        raise InputError(f"{devices} devices do not fill nodes of {per_node}.")
    device = basis.device
    if device and setup.nvlink_domain:
        if setup.nvlink_domain > per_node and setup.nvlink_domain % per_node:
            raise InputError(
                f"nvlink_domain {setup.nvlink_domain} is no whole number of nodes of {per_node}."
            )
        device = replace(
            device, nvlink_domain=setup.nvlink_domain if setup.nvlink_domain > per_node else None
        )
    return Cluster(
        device=device,
        nodes=max(nodes, 1),
        devices_per_node=per_node,
        devices=spare or None,
        name=basis.cluster,
        links=basis.links,
        network=StatedNetwork(setup.inter_node_gbit_per_node, setup.allreduce_gb_per_s),
        memory_limit_bytes=limit_bytes,
    )


def _with_shape(profile: Profiled, setup: RunSetup, preset: Model | None) -> Profiled:
    """The shape says whether the embedding is tied, which changes memory and traffic."""
    info = profile.info
    if info.shape is None and (shape := setup.shape or preset) and shape.layers == info.layers:
        info = replace(info, shape=shape)
    check_shape("The run", setup.shape or setup.widths, info)
    return profile._replace(info=info)
