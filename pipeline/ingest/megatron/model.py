"""The model that Megatron's arguments describe, also in the dialects of DeepSpeed and MindSpeed."""

import re
from typing import Literal

from pipeline.ingest.megatron.arguments import Arguments
from pipeline.ingest.megatron.mixers import pattern_stages, with_mixers
from pipeline.ingest.megatron.unmodelled import model_warnings, refused_features, spec_name
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS, check_limit
from pipeline.spec.model import Experts, LatentAttention, Model, Window

_TOKENIZER_VOCAB = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}
"""Tokenizer types whose name settles the size of the vocabulary."""
_HYBRID_SPECS = ("mamba_layer_specs", "hybrid_layer_specs", "mamba_spec")


def read_layers(args: Arguments) -> int:
    """Real decoder layers: --num-layers also counts MindSpeed's no-op layers."""
    return len(real_layers(args))


def read_slots(args: Arguments) -> int:
    """A hybrid pattern outranks --num-layers."""
    return len("".join(pattern_stages(args) or ())) or args.need("num_layers", "encoder_num_layers")


def real_layers(args: Arguments) -> list[int]:
    """The positions, among those that --num-layers counts, that hold a real layer."""
    slots = read_slots(args)
    check_limit(f"{args.places.get('num_layers', args.origin)}: the model", slots, MAX_BLOCKS, "layers")
    noop = {int(index) for index in re.findall(r"\d{1,9}", args.text("noop_layers") or "")}
    if noop and (max(noop) >= slots or len(noop) == slots):
        raise args.error(("noop_layers",), f"must name some of the {slots} layers, counted from 0.")
    return [index for index in range(slots) if index not in noop]


def read_vocab(args: Arguments) -> int | None:
    """None where only the tokenizer's own files could tell."""
    stated = args.number("padded_vocab_size", "pad_vocab_size_to", "vocab_size")
    if stated:
        return stated
    default = "GPT2BPETokenizer" if args.has("merge_file") else ""
    return _TOKENIZER_VOCAB.get(args.text("tokenizer_type") or default)


def read_model(args: Arguments, name: str, vocab: int | None = None) -> Model:
    """`vocab` stands in where the arguments do not state one."""
    for flag, feature in refused_features(args).items():
        raise args.error((flag,), f"gives the model {feature}, which is not read from flags.")
    hidden, heads = args.need("hidden_size"), args.need("num_attention_heads")
    vocab = vocab or read_vocab(args)
    if vocab is None:
        raise InputError(f"{args.origin}: --vocab-size is not given, and the tokenizer's files are not read.")
    gated = args.is_on("swiglu", "geglu", "quick_geglu", "gelu_tanh", "glu_activation")
    ffn_hidden = args.number("ffn_hidden_size") or (
        int(4 * hidden * 2 / 3 / 64) * 64 if args.is_on("swiglu") else 4 * hidden
    )
    mla = _latent_attention(args)
    bias = args.is_on("add_bias_linear", default=not args.is_on("disable_bias_linear"))
    position = _position(args)
    experts, window = _experts(args, ffn_hidden), _window(args)
    head_dim = args.number("kv_channels") or hidden // heads
    layers, kv_heads = read_layers(args), heads if mla else _kv_heads(args, heads)
    if heads % kv_heads:
        raise args.error(("num_query_groups", "num_key_value_heads"), f"does not divide the {heads} heads.")
    has_streams = args.is_on("enable_mhc_connections", "enable_hyper_connections")
    model = Model(
        name=name,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=mla.qk_nope_head_dim + mla.qk_rope_head_dim if mla else head_dim,
        ffn_hidden=ffn_hidden,
        gated_mlp=gated,
        vocab=vocab,
        tied_embeddings=not args.is_on("untie_embeddings_and_output_weights"),
        experts=experts,
        mla=mla,
        mtp_layers=args.number("mtp_num_layers", "num_nextn_predict_layers", least=0) or 0,
        window=window,
        position=position,
        max_positions=args.number("max_position_embeddings") or 0,
        norm="rmsnorm" if (args.text("normalization") or "").lower() == "rmsnorm" else "layernorm",
        norms_per_layer=2
        + args.is_on("post_norm", "post_self_attn_layernorm")
        + args.is_on("post_norm", "post_mlp_layernorm"),
        final_norm=not args.is_on("no_post_layer_norm"),
        qk_norm="head" if args.is_on("qk_layernorm") and not mla else "none",
        embedding_norm=args.is_on("embed_layernorm"),
        qkv_bias=bias or args.is_on("add_qkv_bias"),
        output_bias=bias or args.is_on("add_dense_bias"),
        mlp_bias=bias,
        head_bias=args.is_on("add_output_layer_bias"),
        attention_sinks=args.text("softmax_type") == "learnable",
        attention_gate=args.is_on("attention_output_gate", "use_gated_attention")
        or spec_name(args) == "qwen3_next_spec",
        hidden_dropout=_drops(args, "hidden_dropout"),
        attention_dropout=_drops(args, "attention_dropout"),
        residual_streams=args.number("mhc_num_residual_streams") or 4 if has_streams else 1,
        warnings=model_warnings(args),
    )
    if spec_name(args) in _HYBRID_SPECS and not pattern_stages(args):
        raise args.error(("spec",), "builds a hybrid model. Give its layers with --hybrid-layer-pattern.")
    return with_mixers(args, model, real_layers(args))


def has_experts(args: Arguments) -> bool:
    """Megatron-DeepSpeed dumps a dense model as one expert."""
    return (args.number("num_experts", least=0) or 0) > 1


def _kv_heads(args: Arguments, heads: int) -> int:
    if args.is_on("multi_query_attention") or args.text("attention_head_type") == "multiquery":
        return 1
    # Without its switch, --num-query-groups is ignored.
    if args.is_on("group_query_attention"):
        return args.number("num_query_groups") or 1
    return args.number("num_key_value_heads") or heads


def _drops(args: Arguments, name: str) -> bool:
    return not re.fullmatch(r"0*\.?0*", args.text(name) or "0.1")


def _position(args: Arguments) -> Literal["rope", "learned", "alibi", "none"]:
    kind = (args.text("position_embedding_type") or "").lower()
    if args.is_on("use_rotary_position_embeddings") or re.search("rope|rotary|yarn", kind):
        return "rope"
    return "alibi" if "alibi" in kind else "none" if kind == "none" else "learned"


def _latent_attention(args: Arguments) -> LatentAttention | None:
    if not args.is_on("multi_latent_attention", "multi_head_latent_attention"):
        return None
    return LatentAttention(
        kv_lora_rank=args.number("kv_lora_rank") or 32,
        qk_nope_head_dim=args.number("qk_nope_head_dim", "qk_head_dim") or 128,
        qk_rope_head_dim=args.number("qk_rope_head_dim", "qk_pos_emb_head_dim") or 64,
        v_head_dim=args.number("v_head_dim") or 128,
        q_lora_rank=args.number("q_lora_rank", least=0) or 0,
    )


def _experts(args: Arguments, dense_ffn_hidden: int) -> Experts | None:
    if not has_experts(args):
        return None
    ffn_hidden = args.number("moe_intermediate_size", "moe_ffn_hidden_size") or dense_ffn_hidden
    shared = args.number("n_shared_experts", "num_shared_experts", least=0) or 0
    shared_ffn_hidden = args.number("moe_shared_expert_intermediate_size", least=0) or shared * ffn_hidden
    count, top_k = args.need("num_experts"), args.number("moe_router_topk", "topk") or 2
    zero_count = args.number("num_zero_experts", least=0) or 0
    if top_k > count + zero_count:
        raise args.error(("moe_router_topk", "topk"), f"is {top_k}, but there are only {count} experts.")
    return Experts(
        count=count,
        top_k=top_k,
        ffn_hidden=ffn_hidden,
        shared_ffn_hidden=shared_ffn_hidden,
        dense_layers=_dense_layers(args),
        shared_gate=args.is_on("moe_shared_expert_gate", "shared_expert_gate"),
        latent=args.number("moe_latent_size") or 0,
        zero_count=zero_count,
    )


def _dense_layers(args: Arguments) -> tuple[int, ...]:
    slots = real_layers(args)
    pattern = args.numbers("moe_layer_freq") or [1]
    if interval := args.number("expert_interval"):
        is_moe = [(slot + 1) % interval == 0 for slot in slots]
    elif len(pattern) == 1:
        is_moe = [slot % max(pattern[0], 1) == 0 for slot in slots]
    elif len(pattern) > slots[-1]:
        is_moe = [pattern[slot] > 0 for slot in slots]
    else:
        raise args.error(("moe_layer_freq",), f"lists {len(pattern)} layers, but the model has {len(slots)}.")
    first_dense = args.number("first_k_dense_replace", least=-1) or 0
    return tuple(index for index, slot in enumerate(slots) if slot < first_dense or not is_moe[index])


def _window(args: Arguments) -> Window | None:
    if size := args.number("interleave_sliding_window", least=0):
        return Window(size, tuple(index for index, slot in enumerate(real_layers(args)) if slot % 2))
    sizes = (
        [args.number("sliding_window") or 0] if args.has("sliding_window") else args.numbers("window_size")
    )
    if not sizes or sizes[0] <= 0:
        return None
    layers = range(read_layers(args))
    skips = args.numbers("window_attn_skip_freq") or []
    if len(skips) == 1:
        return Window(sizes[0], tuple(index for index in layers if (index + 1) % max(skips[0], 1) == 0))
    return Window(
        sizes[0], tuple(index for index, windowed in zip(layers, skips, strict=False) if not windowed)
    )
