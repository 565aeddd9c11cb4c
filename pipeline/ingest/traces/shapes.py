"""What a trace recorded with record_shapes says of a matrix product, of attention and of a collective."""

import re
from math import prod
from typing import Any, NamedTuple

from pipeline.spec.rates import Kernel

_FIRST_MATRIX = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_ATTENTION = re.compile(
    r"aten::_scaled_dot_product_(?:flash|cudnn|efficient)_attention(?:_for_cpu)?(_backward)?"
)
_CAUSAL_AT = {"flash": 4, "cudnn": 6, "efficient": 6}
"""Where is_causal stands among the forward operator's arguments."""
_DTYPES = {
    **{"c10::BFloat16": "bf16", "c10::Half": "fp16", "float": "fp32"},
    **{"c10::Float8_e4m3fn": "fp8", "c10::Float8_e5m2": "fp8", "c10::Float8_e4m3fnuz": "fp8"},
}
_ELEMENT_BYTES = {
    **dict.fromkeys(("Double", "Long"), 8),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("BFloat16", "Half", "Short"), 2),
    **dict.fromkeys(("Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2"), 1),
}
_LARGEST = 2**40


class Shape(NamedTuple):
    """The first fields of a KernelSample."""

    kernel: Kernel
    dtype: str
    products: int
    m: int
    k: int
    n: int


class Collective(NamedTuple):
    name: str
    members: str
    """As '[0, 1, 2, 3]'. Kineto leaves out the middle of a long list."""
    description: str
    ranks: int
    bytes: int
    """The whole buffer, as nccl-tests counts it; 0 if it is unknown, or split unevenly."""


def count_of(value: Any) -> int:
    """0 for what is no positive count. A tool that rewrote the trace may have made 12 into 12.0 or "12"."""
    try:
        return int(value) if 0 < int(value) < _LARGEST else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def has_shape(name: str) -> bool:
    return name in _FIRST_MATRIX or name.startswith("aten::_scaled_dot_product_")


def shape_of(name: str, args: dict[str, Any]) -> Shape | None:
    """None where the work cannot be told from the shapes, as for attention that is masked or not causal."""
    try:
        shape = _product(name, args) if name in _FIRST_MATRIX else _attention(name, args)
        if shape is None:
            return None
        shape = Shape(shape.kernel, shape.dtype, *map(count_of, shape[2:]))
        return shape if all(shape[2:]) else None
    except (IndexError, KeyError, TypeError, ValueError):
        return None


def _product(name: str, args: dict[str, Any]) -> Shape | None:
    first, dims, types = _FIRST_MATRIX[name], args["Input Dims"], args["Input type"]
    *batch, m, k = dims[first]
    dtype = _DTYPES[types[first]]
    # Scales that are not plain floats belong to a block format, which runs at another rate.
    if name == "aten::_scaled_mm" and types[2] != "float":
        return None
    return Shape("matmul", dtype, prod(map(count_of, batch)), m, k, dims[first + 1][-1])


def _attention(name: str, args: dict[str, Any]) -> Shape | None:
    match, values = _ATTENTION.fullmatch(name), args["Concrete Inputs"]
    if not match:
        return None
    backward = bool(match[1])
    # The backward operators have no other switch.
    causal = "True" in values if backward else values[_CAUSAL_AT[name.split("_")[4]]] == "True"
    (batch, heads, length, head_dim), keys, value = args["Input Dims"][backward : backward + 3]
    if not causal or keys[2] != length:
        return None
    kernel: Kernel = "attention_backward" if backward else "attention"
    return Shape(
        kernel, _DTYPES[args["Input type"][0]], count_of(batch) * count_of(heads), length, head_dim, value[3]
    )


def collective_of(args: dict[str, Any]) -> Collective:
    sizes = [args.get(key) for key in ("Group size", "In msg nelems", "Out msg nelems")]
    ranks, *elements = map(count_of, sizes)
    is_even = str(args.get("In split size", "[]")) == "[]"
    return Collective(
        str(args["Collective name"]),
        re.sub(r"[^\d,. \[\]]", "", str(args.get("Process Group Ranks", ""))[:400]),
        str(args.get("Process Group Description", "")),
        ranks,
        max(elements) * _ELEMENT_BYTES.get(str(args.get("dtype")), 0) * is_even,
    )
