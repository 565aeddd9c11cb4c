"""The rules for families whose layers differ in their mixer: hybrids, sparse and compressed attention."""

from collections.abc import Callable
from typing import Any

from pipeline.ingest.hf.keys import Config
from pipeline.ingest.hf.rules import all_heads, by_layer, routed_experts
from pipeline.spec.errors import InputError
from pipeline.spec.mixers import Compression, DeltaNet, Indexer, Mamba, Mixer
from pipeline.spec.model import Experts, Window, pattern_fields

Fields = dict[str, Any]

_ATTENTION: dict[Any, Mixer] = {"full_attention": "attention", "attention": "attention"}
_SLIDES = {"sliding_attention": True, "full_attention": False}


def _mixer_fields(mixers: tuple[Mixer, ...], mixer: Mixer, **parts: Callable[[], Any]) -> Fields:
    """The sizes are read even if no layer has `mixer`, so that their keys count as understood."""
    sizes = {name: read() for name, read in parts.items()}
    return {"mixers": mixers, **(sizes if mixer in mixers else {})}


def delta_net(config: Config) -> Fields:
    interval = config.size("full_attention_interval", 4)
    mixers = by_layer(
        config,
        "layer_types",
        {**_ATTENTION, "linear_attention": "delta_net"},
        lambda layer: "delta_net" if (layer + 1) % interval else "attention",
    )
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    return _mixer_fields(
        mixers, "delta_net", delta_net=lambda: DeltaNet(*(config.size(f"linear_{key}") for key in keys))
    )


def _mamba(config: Config, head_dim: int, bias: bool) -> Mamba:
    return Mamba(
        heads=config.size("mamba_num_heads"),
        head_dim=head_dim,
        state=config.size("ssm_state_size"),
        groups=config.size("n_groups"),
        conv_kernel=config.size("conv_kernel", 4),
        chunk=config.size("chunk_size"),
        conv_bias=config.flag("use_conv_bias", True),
        bias=bias,
    )


def _nemotron_pattern(config: Config, list_key: str, text_key: str) -> str:
    letters = {"mamba": "M", "linear_attention": "M", "mlp": "-", "moe": "E"} | dict.fromkeys(_ATTENTION, "*")
    name, text = config.find(text_key)
    if listed := config.choices(list_key, letters):
        return "".join(listed)
    if not isinstance(text, str) or set(text) - set(letters.values()):
        raise InputError(f"{name} must be a string of M, *, - and E, one for each layer, not {text!r}.")
    return text


def nemotron_h(config: Config) -> Fields:
    pattern = _nemotron_pattern(config, "layers_block_type", "hybrid_override_pattern")
    if config.size("num_hidden_layers", len(pattern) or 1) != len(pattern):
        raise InputError(
            f"The layer pattern has {len(pattern)} layers, but the config states {config.layers}."
        )
    mtp_pattern = _nemotron_pattern(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern")
    last_part = pattern.replace("M", "").replace("*", "")[-1:] or "-"
    if config.size("num_nextn_predict_layers", 0) and mtp_pattern != f"*{last_part}":
        raise InputError(f"MTP layers of the pattern {mtp_pattern!r} are not modelled; only *{last_part} is.")
    if "E" in pattern:
        config.refuse("mlp_bias", "biases beside experts")
    experts = Experts(
        config.size("num_experts"),
        config.size("num_experts_per_tok"),
        config.size("moe_intermediate_size"),
        config.size("moe_shared_expert_intermediate_size", 0),
        latent=config.size("moe_latent_size", 0),
    )
    fields = pattern_fields(pattern, experts)
    head_dim, bias = config.size("mamba_head_dim"), config.flag("use_bias")
    return fields | _mixer_fields(fields["mixers"], "mamba", mamba=lambda: _mamba(config, head_dim, bias))


def mamba_beside_mlp(config: Config) -> Fields:
    """Bamba and Granite 4: every layer has a feed-forward part, whatever its mixer."""
    attending = config.items("attn_layer_indices")
    mixers = by_layer(
        config,
        "layer_types",
        {**_ATTENTION, "mamba": "mamba", "linear_attention": "mamba"},
        lambda layer: "attention" if layer in attending else "mamba",
    )
    head_dim = config.size("mamba_expand", 2) * config.size("hidden_size") // config.size("mamba_num_heads")
    if config.find("mamba_head_dim")[1] != "auto":
        head_dim = config.size("mamba_head_dim", head_dim)
    return _mixer_fields(
        mixers, "mamba", mamba=lambda: _mamba(config, head_dim, config.flag("mamba_proj_bias"))
    )


def granite_hybrid(config: Config) -> Fields:
    shared, width = config.size("shared_intermediate_size"), config.size("intermediate_size")
    count, top_k = config.size("num_experts", 0), config.size("num_experts_per_tok", 0)
    experts = Experts(count, top_k, width, shared) if count else None
    position = "rope" if config.find("position_embedding_type")[1] == "rope" else "none"
    return {**mamba_beside_mlp(config), "experts": experts, "ffn_hidden": shared, "position": position}


def _indexer(config: Config) -> Indexer:
    return Indexer(*(config.size(key) for key in ("index_n_heads", "index_head_dim", "index_topk")))


def sparse_attention(config: Config) -> Fields:
    by_layer(config, "layer_types", dict.fromkeys(("indexed_attention", "deepseek_sparse_attention")), str)
    kinds: dict[Any, Mixer] = {"full": "sparse", "F": "sparse", "shared": "shared_index", "S": "shared_index"}
    period, offset = config.size("index_topk_freq", 1), config.size("index_skip_topk_offset", 0)
    pattern = by_layer(
        config,
        "index_topk_pattern",
        kinds,
        lambda layer: "shared_index" if max(layer - offset + 1, 0) % period else "sparse",
    )
    return {
        "mixers": by_layer(config, "indexer_types", kinds, pattern.__getitem__),
        "indexer": _indexer(config),
    }


def block_sparse_attention(config: Config) -> Fields:
    """MiniMax-M3. Its own config nests the sizes, and transformers' spells them out."""
    nested = config.section("sparse_attention_config", {}, required=False)
    sizes = {"index_n_heads": "num_index_heads", "index_head_dim": "index_dim",
             "index_topk_blocks": "topk_blocks",
             "index_block_size": "block_size"}  # fmt: skip
    heads, head_dim, blocks, block = (
        nested.size(f"sparse_{own}", config.size(key)) for key, own in sizes.items()
    )
    sparse = nested.choices("sparse_attention_freq", {0: False, 1: True})
    kinds = _ATTENTION | dict.fromkeys(("indexed_attention", "minimax_m3_sparse"), "sparse")
    mixers = by_layer(
        config, "layer_types", kinds, lambda i: "sparse" if any(sparse[i : i + 1]) else "attention"
    )
    return _mixer_fields(mixers, "sparse", indexer=lambda: Indexer(heads, head_dim, blocks * block, block))


def compressed_attention(config: Config) -> Fields:
    rates = config.section("compress_rates", {}, required=False)
    ratio = config.size("compress_rate_hca", rates.size("heavily_compressed_attention", 128))
    sparse_ratio = config.size("compress_rate_csa", rates.size("compressed_sparse_attention", 4))
    by_ratio = by_layer(
        config,
        "compress_ratios",
        {0: "attention", 4: "compressed_sparse", 128: "compressed"},
        lambda layer: "compressed_sparse" if layer > 2 and layer % 2 else "compressed",
    )
    kinds = {"sliding_attention": "attention", "heavily_compressed_attention": "compressed",
             "compressed_sparse_attention": "compressed_sparse"}  # fmt: skip
    # A hash layer looks its experts up by token, but still runs the router for their weights.
    by_layer(config, "mlp_layer_types", dict.fromkeys(("moe", "hash_moe")), str)
    q_rank, groups, rank = (config.size(key) for key in ("q_lora_rank", "o_groups", "o_lora_rank"))
    width = config.size("moe_intermediate_size")
    return {
        **_mixer_fields(
            by_layer(config, "layer_types", kinds, by_ratio.__getitem__),
            "compressed_sparse",
            indexer=lambda: _indexer(config),
        ),
        "compression": Compression(q_rank, groups, rank, ratio, sparse_ratio),
        "window": Window(config.size("sliding_window")),
        "experts": routed_experts(config, width, lambda layer: False),
        "ffn_hidden": width,
    }


def _window(size: int, slides: tuple[bool, ...], **more: Any) -> Window | None:
    full = tuple(index for index, windowed in enumerate(slides) if not windowed)
    return Window(size, full, **more) if size and any(slides) else None


def llama4(config: Config) -> Fields:
    interval, step = config.size("no_rope_layer_interval", 4), config.size("interleave_moe_layer_step", 1)
    # Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
    rotates = by_layer(config, "no_rope_layers", {0: False, 1: True}, lambda i: (i + 1) % interval > 0)
    chunked = by_layer(
        config, "layer_types", {"chunked_attention": True, "full_attention": False}, rotates.__getitem__
    )
    listed = config.find("moe_layers")[1] is not None
    sparse = config.items("moe_layers") if listed else range(step - 1, config.layers, step)
    width = config.size("intermediate_size")
    return {
        "window": _window(config.size("attention_chunk_size", 0), chunked, chunked=True),
        "experts": routed_experts(config, width, lambda layer: layer not in sparse, width=width),
    }


def mimo_windows(config: Config) -> Fields:
    pattern = by_layer(
        config, "hybrid_layer_pattern", {0: False, 1: True}, lambda i: i > 0 and (i + 1) % 6 > 0
    )
    window = _window(
        config.size("sliding_window_size", config.size("sliding_window")),
        by_layer(config, "layer_types", _SLIDES, pattern.__getitem__),
        kv_heads=config.size("swa_num_key_value_heads", 2 * config.size("num_key_value_heads")),
        sinks=config.flag("add_swa_attention_sink_bias", True),
    )
    return {"window": window}


def _gemma4_full_heads(config: Config, full_layers: list[int]) -> tuple[int, int]:
    """The KV heads and their size in the layers without a window."""
    kv_heads, head_dim = config.size("num_key_value_heads"), config.size("head_dim")
    own_kv_heads = config.size("num_global_key_value_heads", kv_heads)
    stated = (
        own_kv_heads if config.flag("attention_k_eq_v") else kv_heads,
        config.size("global_head_dim", 512),
    )
    if "per_layer_config" not in config.values:
        return stated
    changes = config.section("per_layer_config", {}, required=False)
    layers = {name.lstrip("0") or "0": changes.section(name, {}) for name in changes.values}
    found = {
        (one.size("num_key_value_heads", kv_heads), one.size("head_dim", head_dim)) for one in layers.values()
    }
    if len(found) > 1 or (found and set(layers) != set(map(str, full_layers))):
        raise InputError(
            "per_layer_config is modelled only where it gives all full-attention layers one shape."
        )
    return found.pop() if found else (kv_heads, head_dim)


def gemma4(config: Config) -> Fields:
    if config.find("use_bidirectional_attention")[1] not in (None, False, "vision"):
        raise InputError(
            "use_bidirectional_attention is set, and attention without a causal mask is not modelled."
        )
    layers, width = config.layers, config.size("intermediate_size")
    slides = (*by_layer(config, "layer_types", _SLIDES, lambda layer: (layer + 1) % 6 > 0)[:-1], False)
    kv_heads, head_dim = _gemma4_full_heads(config, [i for i in range(layers) if not slides[i]])
    own = {
        "kv_heads": config.size("num_key_value_heads", all_heads(config)),
        "head_dim": config.size("head_dim"),
    }
    experts = None
    if config.flag("enable_moe_block"):
        expert_width = config.size("moe_intermediate_size", config.size("expert_intermediate_size", 0))
        experts = Experts(
            config.size("num_experts"), config.size("top_k_experts"), expert_width, width, normed=True
        )
    sharing, doubled = min(layers, config.size("num_kv_shared_layers", 0)), config.flag("use_double_wide_mlp")
    if experts and sharing and doubled:
        raise InputError("use_double_wide_mlp is not modelled beside experts.")
    input_dim, input_vocab = (
        config.size("hidden_size_per_layer_input", 0),
        config.size("vocab_size_per_layer_input"),
    )
    return {
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "window": _window(config.size("sliding_window"), slides, **own),
        "experts": experts,
        "mixers": ("attention",) * (layers - sharing) + ("shared_kv",) * sharing,
        "shared_kv_ffn_hidden": 2 * width if sharing and doubled else 0,
        "layer_input_dim": input_dim,
        "layer_input_vocab": input_vocab if input_dim else 0,
    }


def longcat(config: Config) -> Fields:
    """transformers also saves `num_hidden_layers`, which counts each layer's two attentions."""
    layers = config.size("num_layers", config.size("num_hidden_layers", 0) // 2)
    experts = Experts(
        config.size("num_experts"),
        config.size("moe_topk"),
        config.size("expert_ffn_hidden_size"),
        zero_count=config.size("zero_expert_num", 0),
        router_bias=config.flag("router_bias"),
        shortcut=True,
    )
    return {"layers": layers, "experts": experts}
