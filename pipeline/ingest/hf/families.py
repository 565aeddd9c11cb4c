"""What sets each family of text models apart from a Llama. Adding a family is one entry in FAMILIES.

The defaults are those of the family's config class in transformers, or of its own code where it has none.
"""

from typing import Any

from pipeline.ingest.hf import mixed_layers
from pipeline.ingest.hf.family import Family
from pipeline.ingest.hf.rules import (
    all_heads,
    biases,
    deepseek_experts,
    falcon_kv_heads,
    falcon_norms,
    flag,
    full_every,
    latent_attention,
    minimax_experts,
    mixtral_experts,
    opt_embedding_dim,
    qwen_experts,
    window_rule,
)

_TIED = {"tie_word_embeddings": True}
_ATTENTION_BIAS = biases(flag("attention_bias"), mlp=False)
_MTP: dict[str, Any] = {"mtp_layers": lambda config: config.size("num_nextn_predict_layers", 0)}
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
    harmless=("max_window_layers",),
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
).knowing("sliding_window_pattern", "sliding_window_size")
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
).knowing("num_kv_heads", "multi_query", "num_ln_in_parallel_attn")
_QWEN3_5 = Family(
    {**_ATTENTION_BIAS, **_MTP, "qk_norm": "head", "attention_gate": True},
    {"head_dim": 256, "num_key_value_heads": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
     "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
    joint=mixed_layers.delta_net,
)  # fmt: skip
_QWEN3_5_MOE = _QWEN3_5.but(
    {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
     "shared_expert_intermediate_size": 512, "intermediate_size": 5632},
    experts=lambda config: qwen_experts(config, shared=True),
)  # fmt: skip
_MAMBA_BESIDE_MLP = Family(
    _LLAMA.fields,
    {"mamba_num_heads": 128, "n_groups": 1, "ssm_state_size": 256, "chunk_size": 256},
    joint=mixed_layers.mamba_beside_mlp,
)
_DEEPSEEK_V32 = (
    _DEEPSEEK_V3.but(
        {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "index_skip_topk_offset": 2}
    )
    ._replace(joint=mixed_layers.sparse_attention)
    .knowing("index_share_for_mtp_iteration")
)
_MINIMAX_M3 = Family(
    {**_MTP, "qk_norm": "head", "experts": minimax_experts,
     "ffn_hidden": lambda config: config.size("dense_intermediate_size")},
    {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 4,
     "dense_intermediate_size": 12288, "shared_intermediate_size": 3072, "index_n_heads": 4,
     "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16},
    joint=mixed_layers.block_sparse_attention,
    # The local and first blocks are among those that are picked.
    harmless=("use_gemma_norm", "num_mtp_modules", "moe_intermediate_size", "index_local_blocks",
              "sparse_local_block", "sparse_init_block", "sparse_score_type", "sparse_disable_index_value"),
    implied={"qk_norm_type": "per_head", "n_shared_experts": 1, "use_sparse_attention": True},
)  # fmt: skip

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
    # Its config announces MTP layers that the published model does not have, and lists all layers as full.
    ).knowing("use_mtp", "num_mtp_modules", "mtp_transformer_layers", "attn_type_list",
              qk_norm_type="per_layer"),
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
    "nemotron": _LLAMA.but(gated_mlp=False, norm="layernorm"),
    "mimo": _QWEN2.but(**_MTP),
    "qwen3_next": _QWEN3_5_MOE.but({"num_experts": 512, "num_experts_per_tok": 10}),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "nemotron_h": Family(
        {**_MTP, "gated_mlp": False, "position": "none", "mlp_bias": flag("mlp_bias")},
        {"num_key_value_heads": 8, "head_dim": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
         "ssm_state_size": 128, "n_groups": 8, "chunk_size": 128, "num_experts": 8, "num_experts_per_tok": 2,
         "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688,
         "mtp_hybrid_override_pattern": "*E"},
        joint=mixed_layers.nemotron_h,
        harmless=("expand", "mamba_expand"),
        implied={"n_shared_experts": 1},
    ),
    "bamba": _MAMBA_BESIDE_MLP.but({"num_key_value_heads": 8}),
    "granitemoehybrid": _MAMBA_BESIDE_MLP.but(
        {"num_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024}, mlp_bias=False
    )._replace(joint=mixed_layers.granite_hybrid, implied={"normalization_function": "rmsnorm"}),
    "deepseek_v32": _DEEPSEEK_V32,
    "glm_moe_dsa": _DEEPSEEK_V32.but(
        {"index_n_heads": 32, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
    ),
    "deepseek_v4": Family(
        {**_MTP, "kv_heads": 1, "attention_sinks": True, "residual_streams": lambda c: c.size("hc_mult")},
        {"head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
         "num_experts": 256, "num_experts_per_tok": 6, "index_n_heads": 64, "index_head_dim": 128,
         "index_topk": 512, "hc_mult": 4},
        joint=mixed_layers.compressed_attention,
        harmless=("hc_sinkhorn_iters", "num_hash_layers", "qk_rope_head_dim", "intermediate_size"),
        implied={"n_shared_experts": 1},
    ),
    "llama4_text": Family(
        {**_ATTENTION_BIAS, "ffn_hidden": lambda config: config.size("intermediate_size_mlp"),
         "qk_norm": lambda config: "no_weights" if config.flag("use_qk_norm", True) else "none"},
        {"num_key_value_heads": 8, "head_dim": 128, "num_experts": 16, "num_experts_per_tok": 1,
         "intermediate_size_mlp": 16384, "attention_chunk_size": 8192},
        joint=mixed_layers.llama4,
        harmless=("for_llm_compressor",),
    ),
    "gemma4_text": Family(
        {**_ATTENTION_BIAS, "norms_per_layer": 4, "qk_norm": "head", "value_norm": True,
         "keys_as_values": flag("attention_k_eq_v")},
        {**_TIED, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512,
         "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
        joint=mixed_layers.gemma4,
        harmless=("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
    ),
    "mimo_v2_flash": Family(
        {"qkv_bias": flag("attention_bias"), "experts": deepseek_experts,
         "value_head_dim": lambda config: config.size("v_head_dim")},
        {"num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 128,
         "num_experts": 256, "first_k_dense_replace": 1},
        joint=mixed_layers.mimo_windows,
        harmless=("attention_chunk_size",),
    ),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "longcat_flash": _DEEPSEEK_V2.but(
        {"num_experts": 512, "moe_topk": 12, "expert_ffn_hidden_size": 2048, "zero_expert_num": 256}
    )._replace(joint=mixed_layers.longcat, implied={"zero_expert_type": "identity",
                                                    "attention_method": "MLA"}),
}  # fmt: skip
