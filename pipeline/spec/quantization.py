"""How a checkpoint stores its weights: the format, its scales, and the matrices that stay in 16 bits."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.units import DTYPE_ALIASES, DTYPE_BYTES


class WeightFormat(NamedTuple):
    bits: int
    group: int
    """How many weights share a scale, unless the checkpoint says otherwise."""
    scale_bits: int
    """Of one group, with its zero point."""
    matmul_dtype: str | None
    """The kernels that multiply it, as kernel rates name them. None where it is always widened first."""


FORMATS = {
    "fp8": WeightFormat(8, 128 * 128, 32, "fp8"),
    "mxfp8": WeightFormat(8, 32, 8, "mxfp8"),
    "int8": WeightFormat(8, 128 * 128, 32, "int8"),
    "mxfp4": WeightFormat(4, 32, 8, "mxfp8"),
    "nvfp4": WeightFormat(4, 16, 8, "nvfp4"),
    "int4": WeightFormat(4, 128, 20, None),
}
MATRICES = ("attention", "attention_output", "recurrent", "mlp", "shared_experts", "routed_experts")
KV_BYTES = {**DTYPE_BYTES, "fp8": 1, "int8": 1, "nvfp4": 0.5625}
_ALIASES = DTYPE_ALIASES | {
    **dict.fromkeys(("fp8e4m3", "fp8e5m2", "float8", "fp8block"), "fp8"),
    **dict.fromkeys(("awq", "gptq", "w4a16"), "int4"),
    "fp4": "nvfp4",
}


@dataclass(frozen=True)
class Quantization:
    dtype: str
    """A key of `FORMATS`."""
    bytes_per_weight: float
    """Of a quantised weight, with its share of the scales."""
    matmul_dtype: str | None
    shares: tuple[tuple[str, float], ...]
    """For each kind of matrix in `MATRICES`, the share that is quantised. The rest stays in 16 bits."""
    origin: str
    """Where all this was learnt, in words."""
    kv_dtype: str | None = None
    """What the checkpoint asks of the KV cache."""
    is_assumed: bool = False
    """No checkpoint was seen, so `shares` are those usual for the format."""
    expert_dtype: str | None = None
    """The routed experts' format, where it is not that of the other matrices."""

    def format_of(self, matrix: str) -> "Quantization":
        return in_format(self.expert_dtype) if self.expert_dtype and matrix == "routed_experts" else self

    def share(self, matrix: str) -> float:
        return next((share for name, share in self.shares if name == matrix), 0.0)


def in_format(dtype: str, group: int = 0, scale_bits: int = 0, weight_only: bool = False) -> Quantization:
    """With no matrix quantised yet. A size of 0 is the format's own."""
    usual = FORMATS[dtype]
    bits = usual.bits + (scale_bits or usual.scale_bits) / (group or usual.group)
    return Quantization(dtype, bits / 8, None if weight_only else usual.matmul_dtype, (), "")


def usual_quantization(dtype: str, model: Model) -> Quantization:
    """What checkpoints in this format mostly do, for a model whose own is not at hand."""
    found, matrices = in_format(dtype), set(MATRICES)
    if model.experts and dtype == "mxfp4":
        matrices = {"routed_experts"}
    elif model.experts and FORMATS[dtype].bits == 4 and (model.mla or model.delta_net):
        # Latent and linear attention lose too much at 4 bits, and weigh little beside the experts.
        matrices -= {"attention", "attention_output", "recurrent"}
    elif model.experts and dtype == "fp8":
        found = replace(found, matmul_dtype="fp8-block")
    return replace(
        found,
        shares=tuple((matrix, 1.0) for matrix in MATRICES if matrix in matrices),
        origin="what is usual for the format",
        is_assumed=True,
    )


def quantization_to_dict(quantization: Quantization) -> dict[str, Any]:
    return {**asdict(quantization), "shares": dict(quantization.shares)}


def quantization_from_dict(values: Mapping[str, Any]) -> Quantization:
    return Quantization(**{**values, "shares": tuple(values["shares"].items())})


def weight_dtype_named(text: str) -> str:
    return _named("weight dtype", text, (*DTYPE_BYTES, *FORMATS))


def kv_dtype_named(text: str) -> str:
    return _named("KV-cache dtype", text, tuple(KV_BYTES))


def _named(what: str, text: str, known: tuple[str, ...]) -> str:
    plain = re.sub(r"[-_\s]", "", text.lower())
    name = _ALIASES.get(plain, plain)
    if name not in known:
        raise InputError(f"Unknown {what} {text[:40]!r}. Use one of {', '.join(known)}.")
    return name
