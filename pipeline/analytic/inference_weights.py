"""How wide a deployment's weights are, and what they are multiplied in."""

from typing import Any, NamedTuple

from pipeline.analytic.parameters import count_parameters
from pipeline.analytic.table import Op, share
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.inference import Deployment
from pipeline.spec.model import Model
from pipeline.spec.quantization import (
    FORMATS,
    KV_BYTES,
    Quantization,
    kv_dtype_named,
    usual_quantization,
    weight_dtype_named,
)
from pipeline.spec.units import DTYPE_ALIASES, DTYPE_BYTES

_MXFP4_TILE = (128, 256)
"""vLLM's Marlin kernel pads an expert's inner and outer width to multiples of these."""


_FP8_BLOCK = 128
PEAK_OF = {"fp8-block": "fp8", "mxfp8": "fp8", "nvfp4": "fp4"}
_MATRIX_OF = {
    "attention_projections": "attention",
    "indexer": "attention",
    "expert_projections": "shared_experts",
}
_FLAT_BYTES = {**DTYPE_BYTES, "fp8": 1, "int8": 1}


class Widths(NamedTuple):
    """What the user or a measured run says of the number formats. None leaves it to the checkpoint."""

    dtype: str | None = None
    bytes_per_param: float | None = None
    weight_dtype: str | None = None
    kv_dtype: str | None = None
    kv_bytes: float | None = None


def choose_formats(
    device: Device, model: Model, checkpoint: Quantization | None, given: Widths, engine: str = ""
) -> dict[str, Any]:
    """The fields of a `Deployment` that say how its weights and its cache are stored."""
    dtype, bytes_per_param = _flat_widths(device, given.dtype, given.bytes_per_param)
    quantization = checkpoint
    if given.weight_dtype:
        name = weight_dtype_named(given.weight_dtype)
        if name in DTYPE_BYTES:
            quantization, dtype = None, name if name in dict(device.peaks) else device.default_dtype
        elif not checkpoint or checkpoint.dtype != name:
            quantization = usual_quantization(name, model)
    elif checkpoint and (given.dtype or given.bytes_per_param):
        # A bare width names the checkpoint's own format where it can, and replaces it otherwise.
        quantization = checkpoint if 8 * bytes_per_param == FORMATS[checkpoint.dtype].bits else None
    if quantization or given.weight_dtype:
        dtype = dtype if dtype in DTYPE_BYTES else device.default_dtype
        bytes_per_param = DTYPE_BYTES[dtype]
    kv_dtype = kv_dtype_named(given.kv_dtype) if given.kv_dtype else None
    if kv_dtype is None and given.kv_bytes is None:
        kv_dtype = _checkpoint_kv_dtype(quantization, engine) or device.default_dtype
    return {
        "dtype": dtype,
        "bytes_per_param": bytes_per_param,
        "quantization": quantization,
        "kv_dtype": kv_dtype,
        "kv_bytes": KV_BYTES[kv_dtype] if kv_dtype else given.kv_bytes,
    }


def _flat_widths(device: Device, dtype: str | None, bytes_per_param: float | None) -> tuple[str, float]:
    """Each follows the other. Narrow weights alone are widened before they are multiplied."""
    if dtype is None:
        is_wide = bytes_per_param == DTYPE_BYTES["fp32"] and "fp32" in dict(device.peaks)
        dtype = "fp32" if is_wide else device.default_dtype
    chosen = DTYPE_ALIASES.get(dtype.strip().lower(), dtype.strip().lower())
    if chosen not in _FLAT_BYTES:
        raise InputError(
            f"Unknown dtype {dtype!r}. Use one of {', '.join(_FLAT_BYTES)}. A checkpoint's format, such as "
            "nvfp4, is a weight dtype."
        )
    return chosen, bytes_per_param or _FLAT_BYTES[chosen]


def _checkpoint_kv_dtype(quantization: Quantization | None, engine: str) -> str | None:
    if quantization is None or not quantization.is_assumed:
        return quantization.kv_dtype if quantization else None
    # NVIDIA's ModelOpt makes the NVFP4 checkpoints, and the FP8 ones for TensorRT-LLM. They ask for FP8.
    is_modelopt = quantization.dtype == "nvfp4" or (quantization.dtype == "fp8" and "tensorrt-llm" in engine)
    return "fp8" if is_modelopt else None


class Product(NamedTuple):
    """The part of an operation's layers that is multiplied in one way."""

    share: float
    dtype: str
    is_widened: bool = False
    """The weights are stored narrower than they are multiplied."""


def matrix_of_part(part: str) -> str:
    return _MATRIX_OF.get(part, part)


def _quantized_share(deployment: Deployment, op: Op) -> float:
    if deployment.quantization is None or op.kind != "matmul":
        return 0.0
    matrix = op.name if op.name == "attention_output" else matrix_of_part(op.part)
    return deployment.quantization.share(matrix)


def weight_width(deployment: Deployment, op: Op) -> float:
    """Bytes for each of an operation's parameters, as a mean over its layers."""
    quantization, narrow = deployment.quantization, _quantized_share(deployment, op)
    if quantization is None or not narrow:
        return deployment.bytes_per_param
    quantization = quantization.format_of(op.part)
    width, experts = quantization.bytes_per_weight, deployment.model.experts
    if quantization.dtype == "mxfp4" and experts and op.part == "routed_experts":
        inner = share(experts.ffn_hidden, deployment.stage_devices // deployment.ep)
        for size, tile in zip((inner, deployment.model.hidden), _MXFP4_TILE, strict=True):
            width *= share(size, tile) * tile / size
    return narrow * width + (1 - narrow) * deployment.bytes_per_param


def matmul_dtype(deployment: Deployment, matrix: str = "") -> str:
    """Of the quantised matrices. Without units for their format, the device widens them."""
    quantization = deployment.quantization.format_of(matrix) if deployment.quantization else None
    wanted = quantization.matmul_dtype if quantization else None
    if quantization is None or wanted is None:
        return deployment.dtype
    # Scales for every 16 or 32 weights came with the FP4 units.
    needed = "fp4" if quantization.dtype.startswith(("mx", "nv")) else PEAK_OF.get(wanted, wanted)
    return wanted if needed in dict(deployment.device.peaks) else deployment.dtype


def products(deployment: Deployment, op: Op) -> list[Product]:
    narrow, dtype = _quantized_share(deployment, op), matmul_dtype(deployment, op.part)
    is_flat_narrow = deployment.bytes_per_param < 2 and deployment.dtype in ("bf16", "fp16")
    both = (
        Product(narrow, dtype, dtype == deployment.dtype),
        Product(1 - narrow, deployment.dtype, is_flat_narrow),
    )
    return [product for product in both if product.share]


def cuts_scale_blocks(deployment: Deployment) -> bool:
    """vLLM and SGLang refuse to load an expert whose split falls inside a block that shares one FP8 scale."""
    quantization, experts = deployment.quantization, deployment.model.experts
    if not (quantization and experts) or quantization.format_of("routed_experts").matmul_dtype != "fp8-block":
        return False
    splits = (
        (experts.ffn_hidden, deployment.stage_devices // deployment.ep),
        (experts.shared_ffn_hidden, deployment.tp),
    )
    return any(ranks > 1 and width % (ranks * _FP8_BLOCK) for width, ranks in splits)


def least_weight_bytes(deployment: Deployment) -> float:
    """A quick lower bound on one replica's weights."""
    quantization = deployment.quantization
    width = (
        quantization.format_of("routed_experts").bytes_per_weight
        if quantization
        else deployment.bytes_per_param
    )
    return count_parameters(deployment.model).total * width
