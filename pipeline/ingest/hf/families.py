"""What sets each family of text models apart from a Llama. Adding a family is one entry in FAMILIES.

The defaults are those of the family's config class in transformers, or of its own code where it has none.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.ingest.hf.rules import (
    all_heads,
    biases,
    deepseek_experts,
    falcon_kv_heads,
    falcon_norms,
    flag,
    full_every,
    latent_attention,
    mixtral_experts,
    opt_embedding_dim,
    qwen_experts,
    window_rule,
)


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


_TIED = {"tie_word_embeddings": True}
_ATTENTION_BIAS = biases(flag("attention_bias"), mlp=False)
_MTP = {"mtp_layers": lambda config: config.size("num_nextn_predict_layers", 0)}
_LLAMA_7B = {
    "num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 11008,
    "vocab_size": 32000,
}  # fmt: skip

_BIASED = Family(_ATTENTION_BIAS)
_LLAMA = Family({**_ATTENTION_BIAS, "mlp_bias": flag("mlp_bias")}, nested_defaults=_LLAMA_7B)
_MISTRAL = Family(
    {"window": window_rule()},
    {"num_key_value_heads": 8, "sliding_window": 4096},
    {**_LLAMA_7B, "intermediate_size": 14336},
)
_QWEN2 = Family(
    {
        "qkv_bias": True,
        "window": window_rule(lambda c, layer: layer >= c.size("max_window_layers", 0), "use_sliding_window"),
    },
    {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
)
_QWEN3 = _QWEN2.but({"head_dim": 128}, qk_norm="head", **_ATTENTION_BIAS)
_QWEN3_MOE = _QWEN3.but(
    {"head_dim": None, "num_key_value_heads": 4, "num_experts": 128},
    experts=qwen_experts,
    window=window_rule(switch="use_sliding_window"),
)
_DEEPSEEK = Family(
    {**_ATTENTION_BIAS, **_MTP, "experts": deepseek_experts}, refused={"mlp_bias": "biases beside experts"}
)
_DEEPSEEK_V2 = _DEEPSEEK.but(
    {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
     "v_head_dim": 128, "num_experts": 64, "n_shared_experts": 2},
    mla=latent_attention,
    kv_heads=all_heads,
    head_dim=lambda config: config.size("qk_nope_head_dim") + config.size("qk_rope_head_dim"),
)  # fmt: skip
_DEEPSEEK_V3 = _DEEPSEEK_V2.but({"num_experts": 256, "n_shared_experts": 1, "first_k_dense_replace": 3})
_GEMMA = Family(
    _ATTENTION_BIAS,
    {**_TIED, "head_dim": 256, "num_key_value_heads": 16},
    refused={"use_bidirectional_attention": "attention without a causal mask"},
)
_GEMMA2 = _GEMMA.but(
    {"num_key_value_heads": 4, "sliding_window": 4096}, norms_per_layer=4, window=full_every(2)
)
_GEMMA3 = _GEMMA2.but({"max_position_embeddings": 131072}, qk_norm="head", window=full_every(6))._replace(
    nested_defaults={"num_hidden_layers": 26, "hidden_size": 2304, "num_attention_heads": 8,
                     "intermediate_size": 9216, "vocab_size": 262208}
)  # fmt: skip
_GLM = Family({"qkv_bias": flag("attention_bias", True)}, {"num_key_value_heads": 2, "head_dim": 128})
_OLMO2 = _BIASED.but(qk_norm="full")
# The models from before Llama: layer norms, biases, and a plain MLP that is four times as wide.
_GPT = Family(
    {
        "gated_mlp": False,
        "norm": "layernorm",
        "ffn_hidden": lambda config: config.size("intermediate_size", 4 * config.size("hidden_size")),
        **biases(True),
    },
    refused={"add_cross_attention": "cross-attention", "qk_layernorm": "this norm of queries and keys"},
)
_GPT2 = _GPT.but(
    {**_TIED, "max_position_embeddings": 1024, "hidden_dropout": 0.1, "attention_dropout": 0.1},
    position="learned",
)
_FALCON = _GPT.but(
    _TIED,
    kv_heads=falcon_kv_heads,
    norms_per_layer=falcon_norms,
    position=lambda config: "alibi" if config.flag("alibi") else "rope",
    **biases(flag("bias")),
)

FAMILIES: dict[str, Family] = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "smollm3": _LLAMA.but({**_TIED, "num_key_value_heads": 4})._replace(
        refused={"use_sliding_window": "this family's windows"}
    ),
    "seed_oss": _LLAMA.but(
        {"num_key_value_heads": 8, "head_dim": 128, "attention_bias": True},
        output_bias=flag("attention_out_bias"),
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": _MISTRAL.but({"sliding_window": None}, experts=mixtral_experts),
    "granitemoe": _BIASED.but(experts=mixtral_experts),
    "qwen2": _QWEN2,
    "qwen2_moe": _QWEN2.but(
        {"num_key_value_heads": 16, "num_experts": 60, "shared_expert_intermediate_size": 5632},
        qkv_bias=flag("qkv_bias", True),
        experts=lambda config: qwen_experts(config, shared=True),
        window=window_rule(
            lambda c, i: i % 2 == 0 and i < c.size("max_window_layers", 0), "use_sliding_window"
        ),
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "deepseek": _DEEPSEEK,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "gpt_oss": Family(
        {
            **biases(flag("attention_bias", True), mlp=False),
            "mlp_bias": True,
            "attention_sinks": True,
            "window": full_every(2),
            "experts": lambda config: mixtral_experts(config, router_bias=True),
        },
        {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "phi": _GPT.but(norms_per_layer=1, head_bias=True),
    "phi3": Family({"window": window_rule()}),
    "olmo": _BIASED.but(norm="no_weights"),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2.but({"sliding_window": 4096}, window=full_every(4)),
    "olmoe": _OLMO2.but(experts=mixtral_experts),
    "minimax_m2": Family(
        {"qk_norm": "full", "experts": mixtral_experts}, {"num_key_value_heads": 8, "head_dim": 128}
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
    "glm4_moe_lite": _DEEPSEEK_V2.but(
        {
            "q_lora_rank": 768,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "n_shared_experts": 1,
            "first_k_dense_replace": 1,
        },
    ),
    "chatglm": Family(
        {
            **biases(flag("add_bias_linear")),
            "qkv_bias": lambda config: config.flag("add_bias_linear") or config.flag("add_qkv_bias"),
            "kv_heads": lambda c: (
                c.size("multi_query_group_num") if c.flag("multi_query_attention") else all_heads(c)
            ),
            "norm": lambda config: "rmsnorm" if config.flag("rmsnorm", True) else "layernorm",
            "final_norm": flag("post_layer_norm", True),
            "vocab": lambda config: config.size("padded_vocab_size"),
        }
    ),
    "internlm": Family(biases(flag("bias", True), mlp=False)),
    "internlm2": Family(biases(flag("bias", True), mlp=False)),
    "internlm3": Family(
        {
            **biases(lambda config: config.flag("attention_bias", config.flag("qkv_bias")), mlp=False),
            "mlp_bias": lambda config: config.flag("mlp_bias", config.flag("bias")),
        },
        {"num_key_value_heads": 2, "head_dim": 128},
    ),
    # Only the 7B model states a limit on positions; the 13B one uses ALiBi.
    "baichuan": Family({"position": lambda c: "rope" if "max_position_embeddings" in c.values else "alibi"}),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2.but(kv_heads=lambda c: 1 if c.flag("multi_query", True) else all_heads(c)),
    "gpt_neox": _GPT.but(**biases(flag("attention_bias", True), mlp=False)),
    "gptj": _GPT.but(norms_per_layer=1, head_bias=True, **biases(False, mlp=False)),
    "starcoder2": _GPT.but(
        {**_TIED, "num_key_value_heads": 2}, window=window_rule(), **biases(flag("use_bias", True))
    ),
    "opt": _GPT.but(
        {**_TIED, "max_position_embeddings": 2048, "hidden_dropout": 0.1},
        position="learned",
        extra_positions=2,
        ffn_hidden=lambda config: config.size("intermediate_size"),
        embedding_dim=opt_embedding_dim,
        norm=lambda c: "layernorm" if c.flag("layer_norm_elementwise_affine", True) else "no_weights",
        final_norm=lambda c: c.flag("do_layer_norm_before", True) and not c.flag("_remove_final_layer_norm"),
        **biases(flag("enable_bias", True)),
    ),
    "bloom": _GPT.but(_TIED, position="alibi", embedding_norm=True),
    "falcon": _FALCON,
    "RefinedWebModel": _FALCON.but({"multi_query": False, "parallel_attn": False}),
    "RefinedWeb": _FALCON.but({"new_decoder_architecture": True}),
}
