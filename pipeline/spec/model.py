"""One description of a model's architecture, whatever file or preset it came from.

A model is a sequence of layers, each a mixer and a feed-forward part: `Model.stack`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, groupby, islice
from typing import Any, Literal, NamedTuple, get_args

from pipeline.spec.checks import check_fields
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS, check_limit
from pipeline.spec.mixers import MIXER_PARTS, RECURRENT, Compression, DeltaNet, Indexer, Mamba, Mixer
from pipeline.spec.profile import Block
from pipeline.spec.vision import Images, Vision

FeedForward = Literal["mlp", "experts", "none"]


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
    latent: int = 0
    """Where not 0, tokens are projected to this width before they travel to the routed experts."""
    zero_count: int = 0
    """Further choices of the router, which return a token unchanged."""
    shortcut: bool = False
    """The experts run beside two attentions and two plain MLPs, all in one layer (LongCat)."""
    normed: bool = False
    """The router, routed and shared experts have norms of their own, and each expert a scale (Gemma 4)."""

    def __post_init__(self) -> None:
        check_fields(self, "experts.")
        if self.top_k > self.choices:
            raise InputError(f"A token cannot be routed to {self.top_k} of {self.count} experts.")

    @property
    def choices(self) -> int:
        return self.count + self.zero_count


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
    chunked: bool = False
    """The sequence is cut into pieces of `size` that do not see each other. The full layers then have no
    rotary positions (Llama 4)."""
    kv_heads: int = 0
    head_dim: int = 0
    """Of the windowed layers, where they differ from the model's."""
    sinks: bool = False
    """Only the windowed layers have attention sinks."""

    def __post_init__(self) -> None:
        check_fields(self, "window.")


class Layer(NamedTuple):
    """What one decoder layer is made of. The sizes of its parts are the model's."""

    mixer: Mixer
    feed_forward: FeedForward
    window: int | None = None

    @property
    def moe(self) -> bool:
        return self.feed_forward == "experts"

    @property
    def attends(self) -> bool:
        """Whether its mixer is some kind of softmax attention."""
        return self.mixer not in (*RECURRENT, "none")


class Heads(NamedTuple):
    """The attention heads of one layer."""

    query: int
    kv: int
    dim: int
    value_dim: int


@dataclass(frozen=True)
class Model:
    """A decoder-only model. The defaults describe a Llama."""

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
    position: Literal["rope", "learned", "alibi", "none"] = "rope"
    max_positions: int = 0
    """0 where unknown. It is a hard limit only for learned positions."""
    extra_positions: int = 0
    """Rows of a learned position table beyond `max_positions`."""
    norm: Literal["rmsnorm", "layernorm", "layernorm_no_bias", "no_weights"] = "rmsnorm"
    norms_per_layer: int = 2
    qk_norm: Literal["none", "head", "full", "no_weights"] = "none"
    """Queries and keys are normed head by head (with shared weights or none), or over all heads at once."""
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
    mixers: tuple[Mixer, ...] = ()
    """Each layer's mixer, as a pattern that repeats. Without one, every layer has attention."""
    one_part_layers: bool = False
    """A layer with a mixer has no feed-forward part; those whose mixer is `none` have only that."""
    delta_net: DeltaNet | None = None
    mamba: Mamba | None = None
    indexer: Indexer | None = None
    compression: Compression | None = None
    attention_gate: bool = False
    """A further projection of the input, as wide as the queries, gates the output of attention."""
    value_head_dim: int = 0
    """Where values are not as wide as keys, without MLA."""
    value_norm: bool = False
    keys_as_values: bool = False
    """Layers without a window have one projection for keys and values (Gemma 4)."""
    residual_streams: int = 1
    """Copies of the residual stream, mixed by hyper-connections (DeepSeek-V4)."""
    shared_kv_ffn_hidden: int = 0
    """The MLP's width in `shared_kv` layers, where it differs."""
    layer_input_dim: int = 0
    layer_input_vocab: int = 0
    """A second token table, which gives each layer an input of its own (the small Gemma 4 models)."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """What its source said that is not modelled. Results repeat them; they are no part of its identity."""

    def __post_init__(self) -> None:
        check_fields(self)
        check_limit(f"The model {self.name}", self.layers + self.mtp_layers, MAX_BLOCKS, "layers")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.kv_heads} KV heads do not divide {self.heads} attention heads.")
        if self.mla and self.head_dim != self.mla.qk_nope_head_dim + self.mla.qk_rope_head_dim:
            raise InputError(f"With MLA, head_dim ({self.head_dim}) is qk_nope_head_dim + qk_rope_head_dim.")
        self._check_mixers()
        # One spelling for each model, so that equal models have equal hashes.
        object.__setattr__(self, "mixers", _shortest_pattern(self.mixers, self.layers))

    def _check_mixers(self) -> None:
        if not isinstance(self.mixers, tuple):
            raise InputError(f"mixers must be a list, not {self.mixers!r}.")
        for mixer in self.mixers:
            if mixer not in get_args(Mixer):
                raise InputError(
                    f"Each of mixers must be one of {', '.join(get_args(Mixer))}, not {mixer!r}."
                )
            for part in MIXER_PARTS.get(mixer, ()):
                if getattr(self, part) is None:
                    raise InputError(f"The model has {mixer} layers, but no sizes under {part}.")
        if self.compression and self.heads % self.compression.output_groups:
            raise InputError(
                f"{self.compression.output_groups} output groups do not divide {self.heads} heads."
            )
        if self.window and self.heads % (self.window.kv_heads or 1):
            raise InputError(
                f"The window's {self.window.kv_heads} KV heads do not divide {self.heads} heads."
            )
        if self.compression and not self.window:
            raise InputError("Compressed attention needs the size of its window.")

    @property
    def v_head_dim(self) -> int:
        return self.mla.v_head_dim if self.mla else self.value_head_dim or self.head_dim

    def ring_fails(self, seq_len: int) -> bool:
        """Transformer Engine's ring attention takes neither a sliding window nor attention sinks."""
        return self.attention_sinks or (self.window is not None and self.window.size < seq_len)

    def splits_heads(self, ranks: int) -> bool:
        """Whether that many ranks, tp x cp, can share out the heads, as all-to-all cp does."""
        return self.kv_heads % ranks == 0

    def cp_by_heads(self, cp_type: str | None, seq_len: int, ranks: int) -> bool:
        """Whether cp is all-to-all: where that is asked for or needed, and tp x cp `ranks` can do it."""
        return (cp_type == "all_to_all" or self.ring_fails(seq_len)) and self.splits_heads(ranks)

    @cached_property
    def stack(self) -> tuple[Layer, ...]:
        """The decoder layers, in order."""
        dense = set(self.experts.dense_layers if self.experts else range(self.layers))
        full = set(self.window.full_layers if self.window else ())
        layers = []
        for index, mixer in zip(range(self.layers), cycle(self.mixers or _ALL_ATTENTION)):
            layer = Layer(mixer, "mlp" if index in dense else "experts")
            if self.one_part_layers and mixer != "none":
                layer = layer._replace(feed_forward="none")
            if self.window and layer.attends and index not in full:
                layer = layer._replace(window=self.window.size)
            layers.append(layer)
        return tuple(layers)

    @cached_property
    def mtp_layer(self) -> Layer:
        """The layer in an MTP block. It is like the last one, but always has attention and both parts."""
        attending = next(
            (layer for layer in reversed(self.stack) if layer.attends), Layer("attention", "mlp")
        )
        parts = [layer.feed_forward for layer in self.stack if layer.feed_forward != "none"]
        mixer: Mixer = "sparse" if attending.mixer in ("sparse", "shared_index") else "attention"
        return Layer(mixer, parts[-1] if parts else "mlp", attending.window)

    @cached_property
    def has_plain_mlp(self) -> bool:
        shortcut = self.experts is not None and self.experts.shortcut
        return shortcut or any(layer.feed_forward == "mlp" for layer in self.stack)

    def heads_of(self, layer: Layer) -> Heads:
        window = self.window if layer.window else None
        kv_heads, head_dim = (window.kv_heads, window.head_dim) if window else (0, 0)
        return Heads(
            self.heads, kv_heads or self.kv_heads, head_dim or self.head_dim, head_dim or self.v_head_dim
        )

    def _block_name(self, layer: Layer) -> str:
        """Windowed layers get their own name only beside full ones."""
        words = ["window"] if layer.window and self.window and self.window.full_layers else []
        if layer.mixer == "none":
            words += [] if layer.moe and self.one_part_layers else [layer.feed_forward]
        elif layer.mixer != "attention" or self.one_part_layers:
            words.append(layer.mixer)
        return "_".join([*words, "moe_layer" if layer.moe else "layer"])

    @cached_property
    def layer_names(self) -> tuple[str, ...]:
        """Each decoder layer's block name."""
        names = {layer: self._block_name(layer) for layer in set(self.stack)}
        return tuple(names[layer] for layer in self.stack)

    @cached_property
    def _layers_by_name(self) -> dict[str, Layer]:
        return {**dict(zip(self.layer_names, self.stack, strict=True)), "mtp": self.mtp_layer}

    def layer_kind(self, name: str) -> Layer:
        """What a decoder block or the MTP block is made of. A name of another tool's stands for the last."""
        return self._layers_by_name.get(name, self.stack[-1])

    def has_experts(self, block: Block) -> bool:
        return block.role == "moe_layer" or (block.role == "mtp" and self.layer_kind("mtp").moe)

    def blocks(self, images: Images | None = None) -> tuple[Block, ...]:
        """The blocks in order. The vision tower and its projector are there only with `images`."""
        blocks = list(self.vision.blocks(images.trained)) if self.vision and images else []
        blocks.append(Block("embedding", "embedding", 1))
        for name, run in groupby(self.layer_names):
            blocks.append(Block(name, "moe_layer" if self.layer_kind(name).moe else "layer", len(list(run))))
        if self.mtp_layers:
            blocks.append(Block("mtp", "mtp", self.mtp_layers))
        return (*blocks, Block("final_norm", "final_norm", 1), Block("head", "head", 1))


_ALL_ATTENTION: tuple[Mixer, ...] = ("attention",)


def _shortest_pattern(mixers: tuple[Mixer, ...], layers: int) -> tuple[Mixer, ...]:
    whole = tuple(islice(cycle(mixers), layers))
    period = next((n for n in range(1, len(whole)) if whole[n:] == whole[:-n]), len(whole))
    return () if whole[:period] == _ALL_ATTENTION else whole[:period]


PATTERN_LETTERS = {
    "M": Layer("mamba", "none"),
    "G": Layer("delta_net", "none"),
    "*": Layer("attention", "none"),
    "-": Layer("none", "mlp"),
    "E": Layer("none", "experts"),
}
"""The letters of Megatron's hybrid layer pattern."""


def pattern_fields(pattern: str, experts: Experts | None) -> dict[str, Any]:
    """The fields of `Model` that a hybrid layer pattern such as `M-M*E` settles."""
    check_limit("The layer pattern", len(pattern), MAX_BLOCKS, "layers")
    if not pattern or set(pattern) - set(PATTERN_LETTERS):
        raise InputError(
            f"The layer pattern {pattern!r} may hold only M (Mamba), G (gated delta net), * (attention), "
            "- (MLP) and E (experts), one for each layer."
        )
    if "E" in pattern and experts is None:
        raise InputError(
            f"The layer pattern {pattern!r} has expert layers (E), but the model has no experts."
        )
    dense = tuple(index for index, letter in enumerate(pattern) if letter == "-")
    return {
        "layers": len(pattern),
        "mixers": tuple(PATTERN_LETTERS[letter].mixer for letter in pattern),
        "one_part_layers": True,
        "experts": replace(experts, dense_layers=dense) if experts and "E" in pattern else None,
    }


def layer_pattern(model: Model) -> str | None:
    """The model's layers as a hybrid layer pattern; None if a layer has no letter."""
    letters = {layer: letter for letter, layer in PATTERN_LETTERS.items()}
    found = [letters.get(layer._replace(window=None), "") for layer in model.stack]
    return "".join(found) if all(found) else None


def distinct_blocks(blocks: Iterable[Block]) -> list[Block]:
    """Each name once, in order, with the count of all its runs."""
    merged: dict[str, Block] = {}
    for block in blocks:
        earlier = merged[block.name].count if block.name in merged else 0
        merged[block.name] = replace(block, count=earlier + block.count)
    return list(merged.values())
