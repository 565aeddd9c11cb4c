"""The options of `infer`, checked and resolved into a deployment."""

import math
import re
from dataclasses import dataclass, fields, replace
from typing import Any

from pipeline.accuracy.inference_engines import engine_key
from pipeline.accuracy.inference_setup import default_memory_limit
from pipeline.analytic.inference_weights import Widths, choose_formats
from pipeline.analytic.shardings import tp_sizes
from pipeline.report.command_line import command_line, option_words
from pipeline.spec.checks import check_size
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.inference import EFFICIENCIES, Deployment, Targets
from pipeline.spec.limits import MAX_DEVICES, check_limit
from pipeline.spec.model import Model
from pipeline.spec.option import option_name
from pipeline.spec.quantization import Quantization
from pipeline.spec.units import parse_size_bytes

DEFAULT_BATCH = 2
DEFAULT_TP = 4
ASSUMED_PRICE = 2.0
DEFAULT_SERVING_ENGINE = "vllm"
OPEN_CONCURRENCY = "max"

MODES = ("inference", "training")
RANKINGS = ("throughput", "cost")
_COUNTS = (
    "batch",
    "seq_len",
    "generate_len",
    "tp",
    "pp",
    "dp",
    "sp",
    "devices",
    "devices_per_node",
    "top",
    "ep",
    "attention_dp",
    "max_batched_tokens",
)
_STATIC_ONLY = {
    "batch": "the engine forms its own batches",
    "sp": "engines serve without sequence parallelism",
    "zero": "engines do not shard weights over replicas",
    "kv_cache": "engines always keep a KV cache",
}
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
    kv_bytes: float | None = None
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
    rank_by: str | None = None
    top: int = 10
    concurrency: int | str | None = None
    """With it, batching is continuous: a count of requests in flight, or `OPEN_CONCURRENCY`."""
    ep: int | None = None
    attention_dp: int | None = None
    weight_dtype: str | None = None
    kv_dtype: str | None = None
    max_batched_tokens: int | None = None

    @property
    def is_continuous(self) -> bool:
        return self.concurrency is not None

    @property
    def fixed_concurrency(self) -> int | None:
        text = str(self.concurrency).strip().lower()
        if self.concurrency is None or text == OPEN_CONCURRENCY:
            return None
        if not re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}(,[0-9]{3}){1,4}", text) or not int(
            text.replace(",", "")
        ):
            raise InputError(
                f"--concurrency is a whole number of at least 1, or {OPEN_CONCURRENCY}; not "
                f"{self.concurrency!r:.40}."
            )
        return int(text.replace(",", ""))

    @property
    def engine_name(self) -> str | None:
        return self.engine or (DEFAULT_SERVING_ENGINE if self.is_continuous else None)

    @property
    def ranked_by(self) -> str:
        return self.rank_by or ("cost" if self.is_continuous else "throughput")

    @property
    def widths(self) -> Widths:
        return Widths(*(getattr(self, name) for name in Widths._fields))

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
        if name in request.given and (value := getattr(request, name)) not in allowed:
            raise InputError(
                f"{option_name(name)} must be one of {', '.join(map(str, allowed))}, not {value!r}."
            )
    check_limit("--devices", request.devices or 0, MAX_DEVICES, "devices")
    if request.devices and request.mode == "training":
        raise InputError(
            "--devices ranks deployments for inference. To rank training plans, use stagewise search."
        )
    _check_together(request)


def _check_together(request: InferRequest) -> None:
    given = request.given
    for first, second in (("weight_dtype", "bytes_per_param"), ("kv_dtype", "kv_bytes")):
        if first in given and second in given:
            raise InputError(
                f"{option_name(first)} and {option_name(second)} both set one width. Give one of them."
            )
    if request.mode == "training":
        for name in ("concurrency", "ep", "attention_dp", "weight_dtype"):
            if name in given:
                raise InputError(
                    f"{option_name(name)} is for serving. To price such training, use stagewise simulate."
                )
    if request.is_continuous:
        check_size("--concurrency", request.fixed_concurrency or 1)
        for name, why in _STATIC_ONLY.items():
            if name in given:
                option = option_words({name: given[name]})[0]
                raise InputError(
                    f"{option} is for a static batch, and with --concurrency {why}. Leave one out."
                )
    if request.sp > 1 and max(request.ep or 1, request.attention_dp or 1) > 1:
        raise InputError("--sp is not priced together with --ep or --attention-dp. Leave it out.")


def resolve_deployment(
    request: InferRequest, model: Model, device: Device, checkpoint: Quantization | None = None
) -> Deployment:
    """Where the layout is still to be ranked, this is the pattern that each one is made from."""
    device = replace(device, devices_per_node=request.devices_per_node or device.devices_per_node)
    # A group that the user does not size stays inside a node, and divides the heads.
    usual = [size for size in tp_sizes(model) if DEFAULT_TP % size == 0 and size <= device.devices_per_node]
    tp = request.tp or (request.sp if request.sp > 1 else max(usual))
    if max(request.ep or 1, request.attention_dp or 1) > 1:
        tp = request.tp or max(1, (request.ep or 1) // (request.attention_dp or request.ep or 1))
    attention_dp = request.attention_dp or max(1, (request.ep or 1) // tp)
    if request.sp not in (1, tp):
        sizes = f"1 (off) or {tp}" if tp > 1 else "1 unless --tp is above 1"
        raise InputError(
            f"Sequence parallelism runs over the tp group, so --sp must be {sizes}, not {request.sp}."
        )
    if request.memory_limit is None:
        limit_bytes = default_memory_limit(device)
    else:
        limit_bytes = parse_size_bytes(request.memory_limit, "--memory-limit")
    return Deployment(
        model=model,
        device=device,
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
        norm_bytes=request.norm_bytes,
        ep=request.ep or (tp * attention_dp if attention_dp > 1 else 1),
        attention_dp=attention_dp,
        **choose_formats(device, model, checkpoint, request.widths, engine_key(request.engine_name)),
    )
