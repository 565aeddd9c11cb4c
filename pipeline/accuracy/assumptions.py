"""Fills in what a run does not state, and says what was assumed."""

from bisect import bisect_left
from typing import TypeVar

from pipeline.accuracy.frameworks import MEGATRON_CORE, Framework
from pipeline.search.chain import level_split
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS, MAX_DEVICES, check_limit
from pipeline.spec.model import Experts, LatentAttention, Model
from pipeline.spec.run import RunSetup, Widths
from pipeline.spec.strategy import Layout, Strategy

Value = TypeVar("Value")

_GPT_VOCAB = 51_200
_LLAMA_2_VOCAB = 32_000
_LLAMA_3_VOCAB = 128_256
"""Grouped KV heads and large vocabularies came in together."""


class Assumed(dict[str, str]):
    """By column, what stood in for its empty cell."""

    def fill(self, column: str, stated: Value | None, default: Value, rule: str | None = None) -> Value:
        """`rule` describes a default that differs from run to run."""
        if stated is not None:
            return stated
        self[column] = rule or str(int(default) if isinstance(default, bool) else default)
        return default


def need(column: str, stated: Value | None) -> Value:
    if stated is None:
        raise InputError(f"{column} is not stated, and it has no default.")
    return stated


def assume_model(widths: Widths, framework: Framework, assumed: Assumed) -> Model:
    """A gated MLP is taken to mean a Llama, and a plain one a GPT with its biases, norms and dropout."""
    if not (widths.layers and widths.hidden and widths.heads):
        raise InputError(
            "The model's shape is not stated: give layers, hidden and heads, --model or --profile."
        )
    hidden, heads = widths.hidden, widths.heads
    looks_gated = widths.ffn_hidden not in (None, 4 * hidden) or bool(widths.experts)
    gated = assumed.fill("gated_mlp", widths.gated_mlp, looks_gated, "1 unless the MLP is 4 x hidden wide")
    usual_ffn = hidden * 8 // 3 // 64 * 64 if gated else 4 * hidden
    ffn_hidden = assumed.fill("ffn_hidden", widths.ffn_hidden, usual_ffn, "4 x hidden (8/3 if gated)")
    mla = _latent_attention(widths, assumed)
    head_dim = widths.head_dim or max(hidden // heads, 1)
    usual_vocab = _LLAMA_2_VOCAB if widths.kv_heads in (None, heads) and not mla else _LLAMA_3_VOCAB
    dropout = framework.dropout and not gated
    return Model(
        name=f"L{widths.layers}-h{hidden}",
        layers=widths.layers,
        hidden=hidden,
        heads=heads,
        kv_heads=assumed.fill("kv_heads", widths.kv_heads, heads, "as many as heads"),
        head_dim=mla.qk_nope_head_dim + mla.qk_rope_head_dim if mla else head_dim,
        ffn_hidden=ffn_hidden,
        gated_mlp=gated,
        vocab=assumed.fill("vocab", widths.vocab, usual_vocab if gated else _GPT_VOCAB),
        tied_embeddings=assumed.fill("tied_embeddings", widths.tied_embeddings, not gated),
        experts=_experts(widths, ffn_hidden, assumed),
        mla=mla,
        position="rope" if gated else "learned",
        norm="rmsnorm" if gated else "layernorm",
        qkv_bias=not gated,
        output_bias=not gated,
        mlp_bias=not gated,
        hidden_dropout=dropout,
        attention_dropout=dropout,
    )


def _latent_attention(widths: Widths, assumed: Assumed) -> LatentAttention | None:
    if not widths.kv_lora_rank:
        return None
    return LatentAttention(
        kv_lora_rank=widths.kv_lora_rank,
        qk_nope_head_dim=assumed.fill("qk_nope_head_dim", widths.qk_nope_head_dim, 128),
        qk_rope_head_dim=assumed.fill("qk_rope_head_dim", widths.qk_rope_head_dim, 64),
        v_head_dim=assumed.fill("v_head_dim", widths.v_head_dim, 128),
        q_lora_rank=widths.q_lora_rank or 0,
    )


def _experts(widths: Widths, ffn_hidden: int, assumed: Assumed) -> Experts | None:
    if not widths.experts or widths.experts == 1:
        return None
    return Experts(
        count=widths.experts,
        top_k=assumed.fill("top_k", widths.top_k, 2),
        ffn_hidden=assumed.fill("expert_ffn_hidden", widths.expert_ffn_hidden, ffn_hidden, "ffn_hidden"),
        shared_ffn_hidden=widths.shared_expert_ffn_hidden or 0,
        dense_layers=tuple(range(min(widths.dense_layers or 0, MAX_BLOCKS))),
    )


def assume_layout(setup: RunSetup, framework: Framework, assumed: Assumed) -> Layout:
    """A degree of parallelism that is not stated is 1, and a switch is off. Neither is worth a mention."""
    tp, cp, ep, pp, vpp = (size or 1 for size in (setup.tp, setup.cp, setup.ep, setup.pp, setup.vpp))
    devices = setup.devices or tp * cp * pp * need("devices", setup.dp)
    check_limit("The run", devices, MAX_DEVICES, "devices")
    check_limit("The pipeline", pp * vpp, MAX_BLOCKS, "chunks")
    dp, rest = divmod(devices, tp * cp * pp)
    if rest or setup.dp not in (None, dp):
        raise InputError(f"tp {tp} x cp {cp} x pp {pp} x dp {setup.dp or 'any'} is not {devices} devices.")
    etp = setup.etp or tp
    if ep > 1 and tp > 1:
        # Current recipes leave experts whole, and so must any run whose experts would not fit its stage.
        whole = framework is MEGATRON_CORE or devices % (tp * ep * pp) > 0
        etp = assumed.fill("etp", setup.etp, 1 if whole else tp, "1" if whole else "tp")
    if devices % (etp * ep * pp):
        raise InputError(f"etp {etp} x ep {ep} x pp {pp} does not divide {devices} devices.")
    micro_batch = assumed.fill("micro_batch", setup.micro_batch, 1)
    if need("global_batch", setup.global_batch) % (dp * micro_batch):
        raise InputError(
            f"dp {dp} x micro_batch {micro_batch} does not divide the batch of {setup.global_batch}."
        )
    return Layout(
        tp=tp,
        sp=tp > 1 and assumed.fill("sp", setup.sp, ep > 1),
        cp=cp,
        ep=ep,
        etp=etp,
        pp=pp,
        vpp=vpp if pp > 1 else 1,
        dp=dp,
        micro_batch=micro_batch,
        zero=assumed.fill("zero", setup.zero, 0) if dp * cp > 1 else setup.zero or 0,
        selective=assumed.fill("recompute", setup.recompute, "none") == "selective",
        overlap=assumed.fill("overlap", setup.overlap, False),
    )


def assume_strategy(
    setup: RunSetup, layout: Layout, layers: int, head_in_layers: float | None, assumed: Assumed
) -> Strategy:
    """Given the head's cost as a number of layers, a split that is not stated balances cost."""
    pp, chunks = layout.pp, layout.pp * layout.vpp
    split = setup.layers_per_stage
    if split is None and head_in_layers is not None and chunks == pp > 1:
        split = assumed.fill("layers_per_stage", None, _by_cost(layers, head_in_layers, pp), "even by FLOPs")
    elif split is None:
        split = level_split(layers, chunks)
        if layers % chunks:
            assumed["layers_per_stage"] = "even, with the end stages shorter"
    elif len(split) == pp:
        by_stage = [level_split(count, layout.vpp) for count in split]
        split = tuple(count for lap in zip(*by_stage, strict=True) for count in lap)
    if len(split) != chunks or sum(split) != layers:
        raise InputError(
            f"layers_per_stage puts {sum(split)} layers in {len(split)} parts, "
            f"but there are {layers} layers and {chunks} chunks."
        )
    return Strategy(layout, split, _recompute_counts(setup.recompute, pp, split))


def _by_cost(layers: int, head_in_layers: float, pp: int) -> tuple[int, ...]:
    """A stage ends with the layer that takes the running cost to its share of the whole."""
    ends = [0]
    for stage in range(1, pp):
        share = (layers + head_in_layers) * stage / pp
        ends.append(min(max(-int(-share // 1), ends[-1] + 1), layers))
    return tuple(end - start for start, end in zip(ends, [*ends[1:], layers], strict=True))


def _recompute_counts(recompute: str | None, pp: int, split: tuple[int, ...]) -> tuple[int, ...]:
    """One number is Megatron's count for every chunk; a list gives the layers rerun on each rank."""
    most = max(split)
    if recompute is None or recompute in ("none", "selective", "full"):
        return (most * (recompute == "full"),) * pp
    given = [int(count) for count in recompute.split(",")]
    if len(given) == 1:
        return (min(given[0], most),) * pp
    if len(given) != pp:
        raise InputError(f"recompute lists {len(given)} counts, but pp is {pp}.")
    return tuple(
        bisect_left(range(most), rerun, key=lambda count: sum(min(count, size) for size in split[stage::pp]))
        for stage, rerun in enumerate(given)
    )
