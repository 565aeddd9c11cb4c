"""What sets each family of text models apart from a Llama. Adding a family is one entry in FAMILIES.

The defaults are those of the family's config class in transformers, or of its own code where it has none.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pipeline.ingest.hf_config_keys import Config
from pipeline.spec.errors import InputError
from pipeline.spec.model import Experts, LatentAttention, Window

Rule = Callable[[Config], Any]


class Family(NamedTuple):
    fields: Mapping[str, Any]
    """Fields of `Model`: each a value, or a function of the config."""
    defaults: Mapping[str, Any] = {}
    """For keys that a config leaves out."""
    nested_defaults: Mapping[str, Any] = {}
    """The main sizes too, for a `text_config`: transformers leaves their defaults out of it."""
    refused: Mapping[str, str] = {}
    """Switches that `Model` cannot describe, and what each turns on."""

    def but(self, defaults: Mapping[str, Any] | None = None, **fields: Any) -> "Family":
        return self._replace(fields={**self.fields, **fields}, defaults={**self.defaults, **(defaults or {})})


def _flag(key: str, otherwise: bool = False) -> Rule:
    return lambda config: config.flag(key, otherwise)


def _biases(rule: Rule | bool, mlp: bool = True) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias")[: 2 + mlp], rule)


def _window(slides: Callable[[Config, int], bool] = lambda config, layer: True, switch: str = "") -> Rule:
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


def _every(period: int) -> Rule:
    """Every `period`th layer has full attention."""
    return _window(lambda config, layer: (layer + 1) % config.size("sliding_window_pattern", period) > 0)


def _mixtral_experts(config: Config, router_bias: bool = False) -> Experts:
    count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    return Experts(count, top_k, config.size("intermediate_size"), router_bias=router_bias)


def _routed(config: Config, shared: int, dense: Callable[[int], bool], gate: bool = False) -> Experts | None:
    dense_layers = tuple(filter(dense, range(config.layers)))
    if not config.size("num_experts", 0) or len(dense_layers) == config.layers:
        return None
    count, top_k = config.size("num_experts"), config.size("num_experts_per_tok")
    return Experts(count, top_k, config.size("moe_intermediate_size"), shared, dense_layers, gate)


def _qwen_experts(config: Config, shared: bool = False) -> Experts | None:
    step, plain = config.size("decoder_sparse_step", 1), config.items("mlp_only_layers")
    width = config.size("shared_expert_intermediate_size", 0) if shared else 0
    return _routed(config, width, lambda layer: layer in plain or (layer + 1) % step > 0, shared)


def _deepseek_experts(config: Config) -> Experts | None:
    first, step = config.size("first_k_dense_replace", 0), config.size("moe_layer_freq", 1)
    shared = config.size("n_shared_experts", 0) * config.size("moe_intermediate_size", 0)
    return _routed(config, shared, lambda layer: layer < first or layer % step > 0)


def _latent(config: Config) -> LatentAttention:
    sizes = {
        key: config.size(key)
        for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    }
    return LatentAttention(**sizes, q_lora_rank=config.size("q_lora_rank", 0))


def _heads(config: Config) -> int:
    return config.size("num_attention_heads")


def _falcon_kv_heads(config: Config) -> int:
    if config.flag("new_decoder_architecture"):
        return config.size("num_kv_heads", _heads(config))
    return 1 if config.flag("multi_query", True) else _heads(config)


def _falcon_norms(config: Config) -> int:
    usual = 2 if config.flag("new_decoder_architecture") else 1
    return config.size("num_ln_in_parallel_attn", usual) if config.flag("parallel_attn", True) else 2


def _opt_embedding_dim(config: Config) -> int:
    width = config.size("word_embed_proj_dim", 0)
    return 0 if width == config.size("hidden_size") else width


_TIED = {"tie_word_embeddings": True}
_ATTENTION_BIAS = _biases(_flag("attention_bias"), mlp=False)
_MTP = {"mtp_layers": lambda config: config.size("num_nextn_predict_layers", 0)}
_LLAMA_7B = {
    "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 11008,
    "vocab_size": 32000,
}  # fmt: skip

_PLAIN = Family({})
_BIASED = Family(_ATTENTION_BIAS)
_LLAMA = Family({**_ATTENTION_BIAS, "mlp_bias": _flag("mlp_bias")}, nested_defaults=_LLAMA_7B)
_MISTRAL = Family(
    {"window": _window()},
    {"num_key_value_heads": 8, "sliding_window": 4096},
    {**_LLAMA_7B, "intermediate_size": 14336},
)
_QWEN2 = Family(
    {
        "qkv_bias": True,
        "window": _window(lambda c, layer: layer >= c.size("max_window_layers", 0), "use_sliding_window"),
    },
    {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
)
_QWEN3 = _QWEN2.but({"head_dim": 128}, qk_norm="head", **_ATTENTION_BIAS)
_QWEN3_MOE = _QWEN3.but(
    {"head_dim": None, "num_key_value_heads": 4, "num_experts": 128},
    experts=_qwen_experts,
    window=_window(switch="use_sliding_window"),
)
_DEEPSEEK = Family(
    {**_ATTENTION_BIAS, **_MTP, "experts": _deepseek_experts}, refused={"mlp_bias": "biases beside experts"}
)
_DEEPSEEK_V2 = _DEEPSEEK.but(
    {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
     "v_head_dim": 128, "num_experts": 64, "n_shared_experts": 2},
    mla=_latent,
    kv_heads=_heads,
    head_dim=lambda config: config.size("qk_nope_head_dim") + config.size("qk_rope_head_dim"),
)  # fmt: skip
_DEEPSEEK_V3 = _DEEPSEEK_V2.but({"num_experts": 256, "n_shared_experts": 1, "first_k_dense_replace": 3})
_GEMMA = Family(
    _ATTENTION_BIAS,
    {**_TIED, "head_dim": 256, "num_key_value_heads": 16},
    refused={"use_bidirectional_attention": "attention without a causal mask"},
)
_GEMMA2 = _GEMMA.but({"num_key_value_heads": 4, "sliding_window": 4096}, norms_per_layer=4, window=_every(2))
_GEMMA3 = _GEMMA2.but({"max_position_embeddings": 131072}, qk_norm="head", window=_every(6))._replace(
    nested_defaults={"num_hidden_layers": 26, "hidden_size": 2304, "num_attention_heads": 8,
                     "intermediate_size": 9216, "vocab_size": 262208}
)  # fmt: skip
_GLM = Family({"qkv_bias": _flag("attention_bias", True)}, {"num_key_value_heads": 2, "head_dim": 128})
_OLMO2 = _BIASED.but(qk_norm="full")
# The models from before Llama: layer norms, biases, and a plain MLP that is four times as wide.
_GPT = Family(
    {
        "gated_mlp": False,
        "norm": "layernorm",
        "ffn_hidden": lambda config: config.size("intermediate_size", 4 * config.size("hidden_size")),
        **_biases(True),
    },
    refused={"add_cross_attention": "cross-attention", "qk_layernorm": "this norm of queries and keys"},
)
_GPT2 = _GPT.but(
    {**_TIED, "max_position_embeddings": 1024, "hidden_dropout": 0.1, "attention_dropout": 0.1},
    position="learned",
)
_FALCON = _GPT.but(
    _TIED,
    kv_heads=_falcon_kv_heads,
    norms_per_layer=_falcon_norms,
    position=lambda config: "alibi" if config.flag("alibi") else "rope",
    **_biases(_flag("bias")),
)

FAMILIES: dict[str, Family] = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": _MISTRAL.but({"sliding_window": None}, experts=_mixtral_experts),
    "granitemoe": _BIASED.but(experts=_mixtral_experts),
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2.but(
        {"num_key_value_heads": 16, "num_experts": 60, "shared_expert_intermediate_size": 5632},
        qkv_bias=_flag("qkv_bias", True),
        experts=lambda config: _qwen_experts(config, shared=True),
        window=_window(lambda c, i: i % 2 == 0 and i < c.size("max_window_layers", 0), "use_sliding_window"),
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "deepseek": _DEEPSEEK,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "gpt_oss": Family(
        {
            **_biases(_flag("attention_bias", True), mlp=False),
            "mlp_bias": True,
            "attention_sinks": True,
            "window": _every(2),
            "experts": lambda config: _mixtral_experts(config, router_bias=True),
        },
        {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "phi": _GPT.but(norms_per_layer=1, head_bias=True),
    "phi3": Family({"window": _window()}),
    "olmo": _BIASED.but(norm="no_weights"),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2.but({"sliding_window": 4096}, window=_every(4)),
    "olmoe": _OLMO2.but(experts=_mixtral_experts),
    "minimax_m2": Family(
        {"qk_norm": "full", "experts": _mixtral_experts}, {"num_key_value_heads": 8, "head_dim": 128}
    ),
    "cohere": Family(
        {**_ATTENTION_BIAS, "norm": "layernorm_no_bias", "norms_per_layer": 1},
        _TIED,
        refused={"use_qk_norm": "a norm with weights for each head"},
    ),
    "glm": _GLM,
    "glm4": _GLM.but(norms_per_layer=4),
    "glm4_moe": _DEEPSEEK.but(
        {"num_key_value_heads": 8, "num_experts": 128, "n_shared_experts": 1, "first_k_dense_replace": 1},
        output_bias=False,
        qk_norm=lambda config: "head" if config.flag("use_qk_norm") else "none",
    ),
    "chatglm": Family(
        {
            **_biases(_flag("add_bias_linear")),
            "qkv_bias": lambda config: config.flag("add_bias_linear") or config.flag("add_qkv_bias"),
            "kv_heads": lambda c: (
                c.size("multi_query_group_num") if c.flag("multi_query_attention") else _heads(c)
            ),
            "norm": lambda config: "rmsnorm" if config.flag("rmsnorm", True) else "layernorm",
            "final_norm": _flag("post_layer_norm", True),
            "vocab": lambda config: config.size("padded_vocab_size"),
        }
    ),
    "internlm": Family(_biases(_flag("bias", True), mlp=False)),
    "internlm2": Family(_biases(_flag("bias", True), mlp=False)),
    # Only the 7B model states a limit on positions; the 13B one uses ALiBi.
    "baichuan": _PLAIN.but(position=lambda c: "rope" if "max_position_embeddings" in c.values else "alibi"),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2.but(kv_heads=lambda c: 1 if c.flag("multi_query", True) else _heads(c)),
    "gpt_neox": _GPT.but(**_biases(_flag("attention_bias", True), mlp=False)),
    "gptj": _GPT.but(norms_per_layer=1, head_bias=True, **_biases(False, mlp=False)),
    "starcoder2": _GPT.but(
        {**_TIED, "num_key_value_heads": 2}, window=_window(), **_biases(_flag("use_bias", True))
    ),
    "opt": _GPT.but(
        {**_TIED, "max_position_embeddings": 2048, "hidden_dropout": 0.1},
        position="learned",
        extra_positions=2,
        ffn_hidden=lambda config: config.size("intermediate_size"),
        embedding_dim=_opt_embedding_dim,
        norm=lambda c: "layernorm" if c.flag("layer_norm_elementwise_affine", True) else "no_weights",
        final_norm=lambda c: c.flag("do_layer_norm_before", True) and not c.flag("_remove_final_layer_norm"),
        **_biases(_flag("enable_bias", True)),
    ),
    "bloom": _GPT.but(_TIED, position="alibi", embedding_norm=True),
    "falcon": _FALCON,
    "RefinedWebModel": _FALCON.but({"multi_query": False, "parallel_attn": False}),
    "RefinedWeb": _FALCON.but({"new_decoder_architecture": True}),
}
