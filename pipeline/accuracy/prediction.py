"""Turns what a run launched into the cost model's inputs, and prices it as a search would."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pipeline.accuracy.assumptions import Assumed, assume_layout, assume_model, assume_strategy, need
from pipeline.accuracy.defaults import Constants, shipped_constants
from pipeline.accuracy.frameworks import Framework, framework_of
from pipeline.analytic.estimate import choose_dtype, choose_kernels, estimate_profile
from pipeline.analytic.links import estimate_links
from pipeline.search.cost import price
from pipeline.spec.curves import BlockPoint, Curves, LinkPoint
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import Kernels
from pipeline.spec.model import Model
from pipeline.spec.problem import NO_LIMIT_BYTES, Job, Problem
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.result import Candidate
from pipeline.spec.run import MemoryKind, RunSetup
from pipeline.spec.runtime import Runtime
from pipeline.spec.strategy import Layout, Strategy


class Basis(NamedTuple):
    """What a run is priced from: a stored profile with its curves, or else the device's spec sheet."""

    device: Device | None = None
    profile: ProfileInfo | None = None
    curves: Curves | None = None


class Case(NamedTuple):
    """A run as the cost model takes it."""

    problem: Problem
    strategy: Strategy
    assumed: dict[str, str]
    reported_stage: int | None = None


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

    def counter_bytes(self, kind: MemoryKind) -> float:
        """What that memory counter would show."""
        stage, runtime = self.case.reported_stage, self.case.problem.runtime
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


def build_case(setup: RunSetup, basis: Basis, constants: Constants | None = None) -> Case:
    """Raises InputError, with the reason, for a run that cannot be priced."""
    constants, assumed = constants or shipped_constants(), Assumed()
    name = setup.framework or (basis.profile.framework if basis.profile else None)
    framework = framework_of(assumed.fill("framework", name, "megatron-core"))
    layout = assume_layout(setup, framework, assumed)
    known = basis.profile.devices_per_node if basis.profile else None
    known = known or (basis.device.devices_per_node if basis.device else 8)
    per_node = assumed.fill("devices_per_node", setup.devices_per_node, known)
    nodes, spare = divmod(layout.devices, per_node)
    if nodes and spare:
        raise InputError(f"{layout.devices} devices do not fill nodes of {per_node}.")
    setup = setup._replace(devices=layout.devices, devices_per_node=per_node)
    if basis.profile and basis.curves:
        profile, curves = basis.profile, basis.curves
        _check_profile(setup, profile)
        lengths = {point.seq_len for point in curves.blocks}
        seq_len = need("seq_len", setup.seq_len or (lengths.pop() if len(lengths) == 1 else None))
    else:
        seq_len = need("seq_len", setup.seq_len)
        profile, curves = _estimate(setup, layout, basis, framework, constants, assumed)
    runtime = constants.runtime(basis.device, framework, profile.source)
    memory_bytes = profile.device_memory_bytes or (basis.device.memory_bytes if basis.device else None)
    job = Job(
        nodes=max(nodes, 1),
        devices_per_node=min(per_node, layout.devices),
        global_batch=need("global_batch", setup.global_batch),
        seq_len=seq_len,
        memory_limit_bytes=runtime.allocatable_bytes(memory_bytes) if memory_bytes else NO_LIMIT_BYTES,
        extrapolate=True,
    )
    head = _head_in_layers(profile.shape) if framework.split == "flops" and profile.shape else None
    strategy = assume_strategy(setup, layout, profile.layers, head, assumed)
    return Case(Problem(profile, curves, job, runtime), strategy, assumed, framework.reported_stage)


def _check_profile(setup: RunSetup, profile: ProfileInfo) -> None:
    stated = setup.shape or setup.widths
    hidden = profile.shape.hidden if profile.shape else None
    for name, ran, profiled in (("layers", stated.layers, profile.layers), ("hidden", stated.hidden, hidden)):
        if ran and profiled and ran != profiled:
            raise InputError(f"The run has {name} {ran}, but the profile {profile.name} has {profiled}.")


def _head_in_layers(model: Model) -> float:
    """As nanotron weighs them: it counts four attention matrices at full width."""
    return model.vocab / (4 * model.heads * model.head_dim + 3 * model.ffn_hidden)


def _estimate(
    setup: RunSetup,
    layout: Layout,
    basis: Basis,
    framework: Framework,
    constants: Constants,
    assumed: Assumed,
) -> tuple[ProfileInfo, Curves]:
    if basis.device is None:
        raise InputError("The device is not stated: give --device or --profile.")
    model = setup.shape or assume_model(setup.widths, framework, assumed)
    dtype = choose_dtype(basis.device, assumed.fill("dtype", setup.dtype, basis.device.default_dtype))
    efficiency = constants.efficiency(basis.device, framework)
    device = basis.device
    if layout.devices > need("devices_per_node", setup.devices_per_node):
        device = _with_network(device, setup, efficiency, constants.unstated_network(framework), assumed)
    profile = estimate_profile(
        model,
        device,
        need("seq_len", setup.seq_len),
        dtype=dtype,
        kernels=_kernels(setup, device, dtype, framework, assumed),
        shardings=[layout.sharding],
        micro_batches=[layout.micro_batch],
        devices_per_node=setup.devices_per_node,
        efficiency=efficiency,
        links=False,
    )
    # Each sample stands alone, so it is its own point on the curve.
    blocks = tuple(BlockPoint(*sample, 1, 0.0, 0.0, "estimated") for sample in profile.samples)
    return profile.info, Curves(blocks, _links(device, setup.devices_per_node, efficiency))


@lru_cache(maxsize=64)
def _links(device: Device, devices_per_node: int, efficiency: Efficiency) -> tuple[LinkPoint, ...]:
    samples = estimate_links(device, devices_per_node, efficiency)
    return tuple(sorted(LinkPoint(*sample[:5], 1, 0.0, "estimated") for sample in samples))


def _with_network(
    device: Device, setup: RunSetup, efficiency: Efficiency, unstated_share: float, assumed: Assumed
) -> Device:
    if setup.inter_node_gbit_per_node:
        node_bytes_per_s = setup.inter_node_gbit_per_node * 1e9 / 8
    elif setup.allreduce_gb_per_s:
        # A ring's bus bandwidth is what a whole node achieves over the network.
        node_bytes_per_s = setup.allreduce_gb_per_s * 1e9 / efficiency.inter_node
    elif device.inter_node_assumed:
        rate = device.inter_node_bytes_per_s * unstated_share
        assumed["inter_node_gbit_per_node"] = f"{rate * 8 / 1e9 * (setup.devices_per_node or 1):.0f}"
        return replace(device, inter_node_bytes_per_s=rate)
    else:
        return device
    rate = node_bytes_per_s / (setup.devices_per_node or 1)
    return replace(device, inter_node_bytes_per_s=rate, inter_node_assumed=False)


def _kernels(setup: RunSetup, device: Device, dtype: str, framework: Framework, assumed: Assumed) -> Kernels:
    usual = framework.kernels
    has_flash = usual.attention == choose_kernels(device, dtype, None).attention == "flash"
    flash = assumed.fill("flash_attention", setup.flash_attention, has_flash)
    cp_type = assumed.fill("cp_type", setup.cp_type, usual.cp_type) if (setup.cp or 1) > 1 else usual.cp_type
    if cp_type not in ("ring", "all_to_all"):
        raise InputError(f"cp_type {cp_type!r} is not modelled. Use ring or all_to_all.")
    fused = assumed.fill("fused_cross_entropy", setup.fused_cross_entropy, usual.fused_cross_entropy)
    kernels = usual._replace(
        attention="flash" if flash else "unfused",
        fused_cross_entropy=False,
        cp_type="ring" if cp_type == "ring" else "all_to_all",
    )
    return kernels.with_fused_loss(setup.cross_entropy_fusion_impl) if fused else kernels
