"""The rules by which a family reads a field of `Model` from its config."""

from collections.abc import Callable
from typing import Any

from pipeline.ingest.hf.keys import Config
from pipeline.spec.errors import InputError
from pipeline.spec.model import Experts, LatentAttention, Window

Rule = Callable[[Config], Any]


def flag(key: str, otherwise: bool = False) -> Rule:
    return lambda config: config.flag(key, otherwise)


def biases(rule: Rule | bool, mlp: bool = True) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias")[: 2 + mlp], rule)


def window_rule(slides: Callable[[Config, int], bool] = lambda config, layer: True, switch: str = "") -> Rule:
    """`slides` says which layers have the window, in a config without `layer_types`."""

    def read(config: Config) -> Window | None:
        size = config.size("sliding_window", 0) if not switch or config.flag(switch) else 0
        layers, kinds = range(config.layers), config.items("layer_types")
        if unknown := [kind for kind in kinds if kind not in ("sliding_attention", "full_attention")]:
            raise InputError(
                f"layer_types holds {unknown[0]!r}; only full and sliding attention are modelled."
            )
        if size and 0 < len(kinds) < len(layers):
            raise InputError(f"layer_types has {len(kinds)} entries for {len(layers)} layers.")
        full = tuple(
            i
            for i in layers
            if not (size and (kinds[i] == "sliding_attention" if kinds else slides(config, i)))
        )
        return Window(size, full) if len(full) < len(layers) else None

    return read


def full_every(period: int) -> Rule:
    """Every `period`th layer has full attention."""
    return window_rule(lambda config, layer: (layer + 1) % config.size("sliding_window_pattern", period) > 0)


def mixtral_experts(config: Config, router_bias: bool = False) -> Experts:
    count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    return Experts(count, top_k, config.size("intermediate_size"), router_bias=router_bias)


def _routed(config: Config, shared: int, dense: Callable[[int], bool], gate: bool = False) -> Experts | None:
    dense_layers = tuple(filter(dense, range(config.layers)))
    if not config.size("num_experts", 0) or len(dense_layers) == config.layers:
        return None
    count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    return Experts(count, top_k, config.size("moe_intermediate_size"), shared, dense_layers, gate)


def qwen_experts(config: Config, shared: bool = False) -> Experts | None:
    step, plain = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers")
    width = config.size("shared_expert_intermediate_size", 0) if shared else 0
    return _routed(config, width, lambda layer: layer in plain or (layer + 1) % step > 0, shared)


def deepseek_experts(config: Config) -> Experts | None:
    first, step = config.size("first_k_dense_replace", 0), config.size("moe_layer_freq", 1)
    shared = config.size("n_shared_experts", 0) * config.size("moe_intermediate_size", 0)
    if kinds := config.items("mlp_layer_types"):
        return _routed(config, shared, lambda layer: "dense" in kinds[layer : layer + 1])
    return _routed(config, shared, lambda layer: layer < first or layer % step > 0)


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
