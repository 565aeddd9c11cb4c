"""The options of `infer`, checked and resolved into a deployment."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from pipeline.analytic.inference import choose_widths
from pipeline.analytic.shardings import tp_sizes
from pipeline.frameworks.megatron import Megatron
from pipeline.planning.constants import shipped_constants
from pipeline.report.command_line import command_line
from pipeline.spec.checks import check_size
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.inference import EFFICIENCIES, Deployment, Targets
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.model import Model
from pipeline.spec.option import option_name
from pipeline.spec.units import parse_size_bytes

DEFAULT_BATCH = 2
DEFAULT_TP = 4
ASSUMED_PRICE = 2.0

MODES = ("inference", "training")
RANKINGS = ("throughput", "cost")
_COUNTS = ("batch", "seq_len", "generate_len", "tp", "pp", "dp", "sp", "devices", "devices_per_node", "top")
_RANGES = {
    **dict.fromkeys(("bytes_per_param", "norm_bytes", "kv_bytes"), (0.125, 8, "a width in bytes")),
    **dict.fromkeys(EFFICIENCIES, (0.001, 1, "a share of the peak")),
    **dict.fromkeys((f"max_{name}" for name in Targets._fields), (0.001, 1e12, "milliseconds")),
    "price": (0, 1e12, "the price of a device-hour"),
}


@dataclass(frozen=True)
class InferRequest:
    """The options of `stagewise infer`, by name. None leaves the choice to Stagewise."""

    model: str = "llama2-70b"
    device: str = "a100-sxm-80gb"
    mode: str = "inference"
    engine: str | None = None
    batch: int | None = None
    seq_len: int = 300
    generate_len: int = 40
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    sp: int = 1
    zero: int = 0
    kv_cache: bool = True
    dtype: str | None = None
    bytes_per_param: float | None = None
    norm_bytes: float = 2
    kv_bytes: float = 2
    flops_efficiency: float | None = None
    memory_efficiency: float | None = None
    intra_node_efficiency: float | None = None
    inter_node_efficiency: float | None = None
    calibration: str | None = None
    devices_per_node: int | None = None
    memory_limit: str | None = None
    price: float | None = None
    devices: int | None = None
    """A budget: with it, the layouts within it are ranked."""
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    max_total_ms: float | None = None
    rank_by: str = "throughput"
    top: int = 10

    @property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def command(self) -> str:
        return command_line("infer", {"model": self.model, "device": self.device, **self.given})

    @property
    def targets(self) -> Targets:
        return Targets(self.max_ttft_ms, self.max_tpot_ms, self.max_total_ms)

    @property
    def efficiencies(self) -> dict[str, float]:
        return {name: value for name, value in self.given.items() if name in EFFICIENCIES}

    @property
    def device_hour_price(self) -> float:
        return ASSUMED_PRICE if self.price is None else self.price


def check_request(request: InferRequest) -> None:
    for name, value in request.given.items():
        if name in _COUNTS:
            check_size(option_name(name), value)
        elif name in _RANGES:
            least, most, meaning = _RANGES[name]
            if not (isinstance(value, int | float) and math.isfinite(value) and least <= value <= most):
                raise InputError(
                    f"{option_name(name)} is {meaning}, from {least:g} to {most:g}, not {value!r}."
                )
    for name, allowed in (("mode", MODES), ("rank_by", RANKINGS), ("zero", (0, 1, 2, 3))):
        if (value := getattr(request, name)) not in allowed:
            raise InputError(
                f"{option_name(name)} must be one of {', '.join(map(str, allowed))}, not {value!r}."
            )
    check_limit("--devices", request.devices or 0, MAX_DEVICES, "devices")
    if request.devices and request.mode == "training":
        raise InputError(
            "--devices ranks deployments for inference. To rank training plans, use stagewise search."
        )


def resolve_deployment(request: InferRequest, model: Model, device: Device) -> Deployment:
    """Where the layout is still to be ranked, this is the pattern that each one is made from."""
    device = replace(device, devices_per_node=request.devices_per_node or device.devices_per_node)
    # A group that the user does not size stays inside a node, and divides the heads.
    usual = [size for size in tp_sizes(model) if DEFAULT_TP % size == 0 and size <= device.devices_per_node]
    tp = request.tp or (request.sp if request.sp > 1 else max(usual))
    if request.sp not in (1, tp):
        sizes = f"1 (off) or {tp}" if tp > 1 else "1 unless --tp is above 1"
        raise InputError(
            f"Sequence parallelism runs over the tp group, so --sp must be {sizes}, not {request.sp}."
        )
    dtype, bytes_per_param = choose_widths(device, request.dtype, request.bytes_per_param)
    if request.memory_limit is None:
        runtime = shipped_constants().runtime(device, Megatron, "estimated")
        limit_bytes = runtime.allocatable_bytes(device.memory_bytes)
    else:
        limit_bytes = parse_size_bytes(request.memory_limit, "--memory-limit")
    return Deployment(
        model=model,
        device=device,
        dtype=dtype,
        memory_limit_bytes=limit_bytes,
        batch=request.batch or DEFAULT_BATCH,
        seq_len=request.seq_len,
        generate_len=request.generate_len,
        tp=tp,
        pp=request.pp or 1,
        dp=request.dp or 1,
        sp=request.sp > 1,
        zero=request.zero,
        kv_cache=request.kv_cache,
        bytes_per_param=bytes_per_param,
        norm_bytes=request.norm_bytes,
        kv_bytes=request.kv_bytes,
    )
