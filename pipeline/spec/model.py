"""One description of a model's architecture, whatever file or preset it came from."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pipeline.spec.checks import check_fields
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.limits import MAX_BLOCKS, check_limit
from pipeline.spec.profile import Block, Role
from pipeline.spec.vision import Images, Vision


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    ffn_hidden: int
    shared_ffn_hidden: int = 0
    """All shared experts together."""
    dense_layers: tuple[int, ...] = ()
    """The layers, counted from 0, that have a plain MLP instead."""
    shared_gate: bool = False
    router_bias: bool = False

    def __post_init__(self) -> None:
        check_fields(self, "experts.")
        if self.top_k > self.count:
            raise InputError(f"A token cannot be routed to {self.top_k} of {self.count} experts.")


@dataclass(frozen=True)
class LatentAttention:
    """MLA. A `q_lora_rank` of 0 projects the queries directly."""

    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    q_lora_rank: int = 0

    def __post_init__(self) -> None:
        check_fields(self, "mla.")


@dataclass(frozen=True)
class Window:
    """Sliding-window attention, in all layers but `full_layers` (counted from 0)."""

    size: int
    full_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_fields(self, "window.")


class LayerKind(NamedTuple):
    moe: bool
    window: int | None


@dataclass(frozen=True)
class Model:
    """A decoder-only transformer. The defaults describe a Llama."""

    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    """Of queries and keys. With MLA, the sum of the parts with and without rotation."""
    ffn_hidden: int
    gated_mlp: bool
    vocab: int
    tied_embeddings: bool
    experts: Experts | None = None
    mla: LatentAttention | None = None
    mtp_layers: int = 0
    window: Window | None = None
    vision: Vision | None = None
    family: str = ""
    """The Hugging Face `model_type`, where there is one."""
    position: Literal["rope", "learned", "alibi"] = "rope"
    max_positions: int = 0
    """0 where unknown. It is a hard limit only for learned positions."""
    extra_positions: int = 0
    """Rows of a learned position table beyond `max_positions`."""
    norm: Literal["rmsnorm", "layernorm", "layernorm_no_bias", "no_weights"] = "rmsnorm"
    norms_per_layer: int = 2
    qk_norm: Literal["none", "head", "full"] = "none"
    """Queries and keys are normed head by head with shared weights, or over all heads at once."""
    embedding_norm: bool = False
    final_norm: bool = True
    embedding_dim: int = 0
    """The width of the token table where it is not `hidden`; two matrices then map between them."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    attention_sinks: bool = False
    hidden_dropout: bool = False
    attention_dropout: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        check_limit(f"The model {self.name}", self.layers + self.mtp_layers, MAX_BLOCKS, "layers")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} KV heads do not divide {self.heads} attention heads.")
        if self.mla and self.head_dim != self.mla.qk_nope_head_dim + self.mla.qk_rope_head_dim:
            raise InputError(f"With MLA, head_dim ({self.head_dim}) is qk_nope_head_dim + qk_rope_head_dim.")

    @property
    def v_head_dim(self) -> int:
        return self.mla.v_head_dim if self.mla else self.head_dim

    @cached_property
    def layer_names(self) -> tuple[str, ...]:
        """Each decoder layer's block name. Windowed layers get their own only beside full ones."""
        dense = set(self.experts.dense_layers if self.experts else range(self.layers))
        full = set(self.window.full_layers if self.window else ())
        return tuple(
            ("window_" if full and index not in full else "") + ("layer" if index in dense else "moe_layer")
            for index in range(self.layers)
        )

    def layer_kind(self, name: str) -> LayerKind:
        """What a decoder block is made of. An MTP block wraps a layer like the last one."""
        name = self.layer_names[-1] if name == "mtp" else name
        window = self.window
        windowed = window is not None and (name.startswith("window_") or not window.full_layers)
        return LayerKind(name.endswith("moe_layer"), window.size if window and windowed else None)

    def has_experts(self, block: Block) -> bool:
        return block.role == "moe_layer" or (block.role == "mtp" and self.layer_kind("mtp").moe)

    def blocks(self, images: Images | None = None) -> tuple[Block, ...]:
        """The blocks in order. The vision tower and its projector are there only with `images`."""
        blocks = list(self.vision.blocks(images.trained)) if self.vision and images else []
        blocks.append(Block("embedding", "embedding", 1))
        for name, run in groupby(self.layer_names):
            role: Role = "moe_layer" if self.layer_kind(name).moe else "layer"
            blocks.append(Block(name, role, len(list(run))))
        if self.mtp_layers:
            blocks.append(Block("mtp", "mtp", self.mtp_layers))
        return (*blocks, Block("final_norm", "final_norm", 1), Block("head", "head", 1))


def distinct_blocks(blocks: Iterable[Block]) -> list[Block]:
    """Each name once, in order, with the count of all its runs."""
    merged: dict[str, Block] = {}
    for block in blocks:
        earlier = merged[block.name].count if block.name in merged else 0
        merged[block.name] = replace(block, count=earlier + block.count)
    return list(merged.values())


_PARTS: dict[str, type] = {"experts": Experts, "mla": LatentAttention, "window": Window, "vision": Vision}


def model_to_dict(model: Model) -> dict[str, Any]:
    """Plain JSON values. Defaults are left out, so that a field added later changes no stored hash."""
    return _to_dict(model)


def model_from_dict(values: Mapping[str, Any]) -> Model:
    model: Model = _from_dict(Model, values, "the model's shape")
    return model


def _to_dict(part: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in fields(part):
        value = getattr(part, field.name)
        if is_dataclass(value):
            values[field.name] = _to_dict(value)
        elif value != field.default:
            values[field.name] = list(value) if isinstance(value, tuple) else value
    return values


def _from_dict(kind: type, values: object, place: str) -> Any:
    if not isinstance(values, Mapping):
        raise InputError(f"Expected keys and values for {place}, but found {values!r}.")
    known = {field.name: field for field in fields(kind)}
    for key in values:
        if key not in known:
            raise InputError(f"Unknown key {key!r} in {place}.{did_you_mean(str(key), known)}")
    missing = [name for name, field in known.items() if field.default is MISSING and name not in values]
    if missing:
        raise InputError(f"Missing from {place}: {', '.join(missing)}.")
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
    for key, part in _PARTS.items():
        if kind is Model and arguments.get(key) is not None:
            arguments[key] = _from_dict(part, arguments[key], key)
    return kind(**arguments)
