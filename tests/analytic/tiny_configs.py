"""A small config for each family that transformers can build. Each leaves out what may be absent."""

import copy

TEXT = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 32,
    "intermediate_size": 72,
    "vocab_size": 101,
    "pad_token_id": 0,
}
OLD = {"n_layer": 3, "n_embd": 64, "n_head": 4, "vocab_size": 101}
NO_FFN = {key: value for key, value in TEXT.items() if key != "intermediate_size"}
MIXTRAL = {**TEXT, "num_local_experts": 6, "num_experts_per_tok": 2}
ROUTED = {**TEXT, "moe_intermediate_size": 24, "num_experts_per_tok": 2}
DEEPSEEK = {**ROUTED, "num_key_value_heads": 32, "n_routed_experts": 8, "n_group": 1, "topk_group": 1}
TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 40}
QWEN_TOWER = {"depth": 4, "hidden_size": 32, "num_heads": 2, "intermediate_size": 40, "out_hidden_size": 256}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8,
          "linear_value_head_dim": 6, "head_dim": 16}  # fmt: skip
MAMBA = {"mamba_n_heads": 16, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
INDEXED = {**DEEPSEEK, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 5, "q_lora_rank": 24,
           "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}  # fmt: skip
LLAMA4 = {**TEXT, "num_local_experts": 3, "intermediate_size_mlp": 88, "interleave_moe_layer_step": 2,
          "attention_chunk_size": 5, "head_dim": 8}  # fmt: skip
GEMMA4 = {**TEXT, "num_hidden_layers": 8, "head_dim": 8, "global_head_dim": 16, "sliding_window": 5,
          "hidden_size_per_layer_input": 0}  # fmt: skip

CONFIGS = {
    **dict.fromkeys(
        ["llama", "granite", "mistral", "smollm3", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi",
         "phi3", "olmo", "olmo2", "olmo3", "cohere", "glm", "glm4", "gpt_neox", "starcoder2", "seed_oss",
         "internlm3"],
        TEXT,
    ),
    **dict.fromkeys(["mixtral", "granitemoe", "gpt_oss", "olmoe", "minimax_m2"], MIXTRAL),
    **dict.fromkeys(["gpt2", "gpt_bigcode", "gptj"], OLD),
    "ministral": {**TEXT, "head_dim": 8},
    "glm4_moe_lite": DEEPSEEK,
    "qwen2_moe": ROUTED,
    "qwen3_moe": ROUTED,
    "glm4_moe": ROUTED,
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "opt": {**NO_FFN, "ffn_dim": 72},
    "falcon": NO_FFN,
    "bloom": {"n_layer": 3, "n_embed": 64, "n_head": 4, "vocab_size": 101},
    "qwen2_vl": {**TEXT, "num_key_value_heads": 4,
                 "vision_config": {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": 256}},
    "qwen2_5_vl": {**TEXT, "num_key_value_heads": 4,
                   "vision_config": {**QWEN_TOWER, "fullatt_block_indexes": [1]}},
    "qwen3_vl": {"text_config": TEXT, "vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0, 2]}},
    "qwen3_vl_moe": {"text_config": {**ROUTED, "num_experts": 6, "num_key_value_heads": 4},
                     "vision_config": QWEN_TOWER},
    "gemma3": {"text_config": {"num_hidden_layers": 7}, "vision_config": TOWER, "mm_tokens_per_image": 49},
    "llava": {"text_config": {"model_type": "llama", "num_hidden_layers": 2},
              "vision_config": {**TOWER, "model_type": "clip_vision_model"}},
    "kimi_k25": {"text_config": DEEPSEEK, "vision_config": TOWER, "projection_hidden_size": 32},
    "nemotron": {**TEXT, "num_key_value_heads": 4},
    "qwen3_next": {**ROUTED, **LINEAR, "num_experts": 6},
    "qwen3_5_text": {**TEXT, **LINEAR},
    "qwen3_5_moe_text": {**NO_FFN, **LINEAR, "num_experts": 9, "moe_intermediate_size": 24},
    "qwen3_5": {"text_config": {**TEXT, **LINEAR}, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"text_config": {**NO_FFN, **LINEAR}, "vision_config": QWEN_TOWER},
    "nemotron_h": {**ROUTED, "num_hidden_layers": 6, "hybrid_override_pattern": "ME*-ME", "head_dim": 8,
                   "mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 10,
                   "chunk_size": 8, "moe_shared_expert_intermediate_size": 40},
    "bamba": {**TEXT, **MAMBA, "attn_layer_indices": [2]},
    "granitemoehybrid": {**MIXTRAL, **MAMBA, "layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED,
    "deepseek_v4": {**NO_FFN, "moe_intermediate_size": 24, "n_routed_experts": 8, "head_dim": 16,
                    "q_lora_rank": 24, "o_groups": 4, "o_lora_rank": 12, "index_n_heads": 2,
                    "index_head_dim": 8, "index_topk": 3, "sliding_window": 5, "num_hash_layers": 1},
    "llama4_text": LLAMA4,
    "llama4": {"text_config": LLAMA4,
               "vision_config": {**TOWER, "intermediate_size": 128, "image_size": 56,
                                 "projector_input_dim": 48,
                                 "projector_output_dim": 48, "vision_output_dim": 48}},
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4, "vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 16}},
    "mimo_v2_flash": {**ROUTED, "num_hidden_layers": 7, "n_routed_experts": 6, "head_dim": 24,
                      "v_head_dim": 8, "sliding_window": 16},
    "minimax_m3_vl_text": {**MIXTRAL, "head_dim": 16, "rotary_dim": 8, "dense_intermediate_size": 88,
                           "shared_intermediate_size": 40, "moe_layer_freq": [0, 1, 1, 1],
                           "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1],
                                                       "sparse_index_dim": 16,
                                                       "sparse_block_size": 2, "sparse_topk_blocks": 3}},
    "longcat_flash": {"num_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "ffn_hidden_size": 72,
                      "vocab_size": 101, "n_routed_experts": 6, "zero_expert_num": 3, "moe_topk": 3,
                      "expert_ffn_hidden_size": 24},
}  # fmt: skip


def tiny_config(family, **changes):
    return copy.deepcopy({"model_type": family, **CONFIGS[family], **changes})


def build(config, **options):
    """The real model. Transformers reads the same keys that a config.json would hold."""
    import transformers

    values = copy.deepcopy(config)
    parsed = transformers.CONFIG_MAPPING[values.pop("model_type")].from_dict(values)
    multimodal = "vision_config" in config
    kind = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return kind.from_config(parsed, **options)
