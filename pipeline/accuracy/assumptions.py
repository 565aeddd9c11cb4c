"""Fills in what a run does not state, and says what was assumed."""

from dataclasses import replace
from typing import Any, TypeVar

from pipeline.frameworks.base import Framework
from pipeline.planning.strategy import StatedPlan
from pipeline.search.chain import level_split
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS, MAX_DEVICES, check_limit
from pipeline.spec.mixers import Mamba
from pipeline.spec.model import Experts, LatentAttention, Model, Window, pattern_fields
from pipeline.spec.recipe import Assumed
from pipeline.spec.run import RunSetup, Widths
from pipeline.spec.schedule import INTERLEAVED, ONE_F_ONE_B, parse_schedule, ranks_by_chunk, usual_vpp
from pipeline.spec.strategy import Layout, parse_recompute

Value = TypeVar("Value")

_GPT_VOCAB = 51_200
_LLAMA_2_VOCAB = 32_000
_LLAMA_3_VOCAB = 128_256
"""Grouped KV heads and large vocabularies came in together."""


def need(column: str, stated: Value | None) -> Value:
    if stated is None:
        raise InputError(f"{column} is not stated, and it has no default.")
    return stated


def assume_model(widths: Widths, framework: type[Framework], assumed: Assumed) -> Model:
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
    odd_layers = tuple(range(1, min(widths.layers, MAX_BLOCKS), 2))
    model = Model(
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
        mtp_layers=widths.mtp_layers or 0,
        window=Window(widths.sliding_window, odd_layers) if widths.sliding_window else None,
        position="rope" if gated else "learned",
        norm="rmsnorm" if gated else "layernorm",
        qkv_bias=not gated,
        output_bias=not gated,
        mlp_bias=not gated,
        hidden_dropout=dropout,
        attention_dropout=dropout,
    )
    return _as_hybrid(model, widths, assumed) if widths.layer_pattern else model


def _as_hybrid(model: Model, widths: Widths, assumed: Assumed) -> Model:
    """As Nemotron-H: RMSNorm, and no biases or positions."""
    pattern, mamba = str(widths.layer_pattern).upper(), None
    if len(pattern) != model.layers or "G" in pattern:
        raise InputError(
            f"layer_pattern must have one of M, *, - and E for each of the {model.layers} layers. "
            "For other mixers, give --model."
        )
    if "M" in pattern:
        head_dim = assumed.fill("mamba_head_dim", widths.mamba_head_dim, 64)
        mamba = Mamba(
            heads=assumed.fill(
                "mamba_heads", widths.mamba_heads, 2 * model.hidden // head_dim, "twice hidden in all"
            ),
            head_dim=head_dim,
            state=assumed.fill("mamba_state", widths.mamba_state, 128),
            groups=assumed.fill("mamba_groups", widths.mamba_groups, 8),
        )
    plain: dict[str, Any] = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), False)
    return replace(
        model, **pattern_fields(pattern, model.experts), **plain, mamba=mamba, norm="rmsnorm", position="none"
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
        latent=widths.moe_latent or 0,
        dense_layers=tuple(range(min(widths.dense_layers or 0, MAX_BLOCKS))),
    )


def stated_plan(setup: RunSetup, framework: type[Framework], assumed: Assumed) -> StatedPlan:
    """A degree of parallelism that is not stated is 1, and a switch is off. Neither is worth a mention."""
    tp, cp, ep, pp = (size or 1 for size in (setup.tp, setup.cp, setup.ep, setup.pp))
    schedule = parse_schedule(setup.schedule) if setup.schedule and pp > 1 else ONE_F_ONE_B
    vpp = assumed.fill("vpp", setup.vpp, 2) if schedule == INTERLEAVED else setup.vpp or usual_vpp(schedule)
    devices = setup.devices or tp * cp * pp * need("devices", setup.dp)
    check_limit("The run", devices, MAX_DEVICES, "devices")
    check_limit("The pipeline", pp * vpp, MAX_BLOCKS, "chunks")
    dp, rest = divmod(devices, tp * cp * pp)
    if rest or setup.dp not in (None, dp):
        raise InputError(f"tp {tp} x cp {cp} x pp {pp} x dp {setup.dp or 'any'} is not {devices} devices.")
    if ep > tp * cp * dp and ep % (tp * cp * dp) == 0:
        # Published tables hold such slips. The run took place, so its experts lay on the stage's devices.
        ep = assumed.fill("ep", None, tp * cp * dp, "all of a stage's devices, as the stated ep is more")
    # The experts of a run that took place had room, so where the default etp leaves none, they were whole.
    etp = assumed.fill("etp", setup.etp, 1) if tp > 1 and devices % (tp * ep * pp) else setup.etp
    if devices % ((etp or tp) * ep * pp):
        raise InputError(f"etp {etp or tp} x ep {ep} x pp {pp} does not divide {devices} devices.")
    micro_batch = assumed.fill("micro_batch", setup.micro_batch, 1)
    if need("global_batch", setup.global_batch) % (dp * micro_batch):
        raise InputError(
            f"dp {dp} x micro_batch {micro_batch} does not divide the batch of {setup.global_batch}."
        )
    axes = {axis: value for axis in Layout._fields if (value := getattr(setup, axis, None)) is not None}
    axes |= {
        "tp": tp,
        "cp": cp,
        "ep": ep,
        **({"etp": etp} if etp else {}),
        "pp": pp,
        "vpp": vpp if pp > 1 else 1,
        "schedule": schedule,
        "dp": dp,
        "micro_batch": micro_batch,
        "zero": assumed.fill("zero", setup.zero, framework.zero)
        if dp * cp > 1
        else setup.zero or framework.zero,
    }
    if setup.recompute_modules == "per-op":
        # A framework without that policy reruns about an MLP's worth.
        axes["recompute_modules"] = "" if framework.kernels.per_op_recompute else "mlp,moe"
    recompute = parse_recompute(assumed.fill("recompute", setup.recompute, "none"))
    axes["overlap"] = assumed.fill("overlap", setup.overlap, framework.overlap)
    split = setup.layers_per_stage or ()
    if len(split) == pp:  # A runs file may give the layers of each rank, which its chunks then share.
        by_stage = [level_split(count, axes["vpp"]) for count in split]
        ranks = ranks_by_chunk(schedule, pp, axes["vpp"])
        split = tuple(by_stage[rank][chunk // pp] for chunk, rank in enumerate(ranks))
    return StatedPlan(axes, split, recompute, spell=str)
