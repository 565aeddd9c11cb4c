"""The rules by which a family reads a field of `Model` from its config."""

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.ingest.hf.keys import Config
from pipeline.spec.errors import InputError
from pipeline.spec.model import Experts, LatentAttention, Window

Rule = Callable[[Config], Any]


def flag(key: str, otherwise: bool = False) -> Rule:
    return lambda config: config.flag(key, otherwise)


def biases(rule: Rule | bool, mlp: bool = True) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias")[: 2 + mlp], rule)


def by_layer(
    config: Config, key: str, meanings: Mapping[Any, Any], otherwise: Callable[[int], Any]
) -> tuple[Any, ...]:
    """What the list under `key` says of each layer. Entries for MTP layers may follow, and are left out."""
    listed, layers = config.choices(key, meanings), config.layers
    if 0 < len(listed) < layers:
        raise InputError(f"{config.find(key)[0]} has {len(listed)} entries for {layers} layers.")
    return listed[:layers] or tuple(map(otherwise, range(layers)))


def window_rule(slides: Callable[[Config, int], bool] = lambda config, layer: True, switch: str = "") -> Rule:
    """`slides` says which layers have the window, in a config without `layer_types`."""

    def read(config: Config) -> Window | None:
        size, kinds = config.size("sliding_window", 0), {"sliding_attention": True, "full_attention": False}
        if (switch and not config.flag(switch)) or not size:
            config.choices("layer_types", kinds)
            return None
        windowed = by_layer(config, "layer_types", kinds, lambda layer: slides(config, layer))
        full = tuple(layer for layer, is_windowed in enumerate(windowed) if not is_windowed)
        return Window(size, full) if any(windowed) else None

    return read


def full_every(period: int) -> Rule:
    """Every `period`th layer has full attention."""
    return window_rule(lambda config, layer: (layer + 1) % config.size("sliding_window_pattern", period) > 0)


def mixtral_experts(config: Config, router_bias: bool = False) -> Experts:
    count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    return Experts(count, top_k, config.size("intermediate_size"), router_bias=router_bias)


def routed_experts(
    config: Config, shared: int, dense: Callable[[int], bool], gate: bool = False, width: int = 0
) -> Experts | None:
    dense_layers = tuple(filter(dense, range(config.layers)))
    if not config.size("num_experts", 0) or len(dense_layers) == config.layers:
        for key in ("num_experts_per_tok", "moe_intermediate_size"):
            config.find(key)
        return None
    count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    return Experts(count, top_k, width or config.size("moe_intermediate_size"), shared, dense_layers, gate)


def qwen_experts(config: Config, shared: bool = False) -> Experts | None:
    step, plain = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers")
    width = config.size("shared_expert_intermediate_size", 0) if shared else 0
    return routed_experts(config, width, lambda layer: layer in plain or (layer + 1) % step > 0, shared)


def dense_layer_rule(config: Config) -> Callable[[int], bool]:
    """By `mlp_layer_types`, else by a list under `moe_layer_freq`, else by DeepSeek's two numbers."""
    first = config.size("first_k_dense_replace", 0)
    if isinstance(config.find("moe_layer_freq")[1], list):
        dense = by_layer(config, "moe_layer_freq", {0: True, 1: False}, lambda layer: layer < first)
    else:
        step = config.size("moe_layer_freq", 1)
        dense = tuple(layer < first or layer % step > 0 for layer in range(config.layers))
    return by_layer(
        config, "mlp_layer_types", {"dense": True, "sparse": False}, dense.__getitem__
    ).__getitem__


def deepseek_experts(config: Config) -> Experts | None:
    shared = config.size("n_shared_experts", 0) * config.size("moe_intermediate_size", 0)
    return routed_experts(config, shared, dense_layer_rule(config))


def minimax_experts(config: Config) -> Experts | None:
    shared, width = config.size("shared_intermediate_size"), config.size("intermediate_size")
    return routed_experts(config, shared, dense_layer_rule(config), width=width)


def latent_attention(config: Config) -> LatentAttention:
    sizes = {
        key: config.size(key)
        for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    }
    return LatentAttention(**sizes, q_lora_rank=config.size("q_lora_rank", 0))


def all_heads(config: Config) -> int:
    return config.size("num_attention_heads")


def falcon_kv_heads(config: Config) -> int:
    if config.flag("new_decoder_architecture"):
        return config.size("num_kv_heads", all_heads(config))
    return 1 if config.flag("multi_query", True) else all_heads(config)


def falcon_norms(config: Config) -> int:
    usual = 2 if config.flag("new_decoder_architecture") else 1
    return config.size("num_ln_in_parallel_attn", usual) if config.flag("parallel_attn", True) else 2


def opt_embedding_dim(config: Config) -> int:
    width = config.size("word_embed_proj_dim", 0)
    return 0 if width == config.size("hidden_size") else width
