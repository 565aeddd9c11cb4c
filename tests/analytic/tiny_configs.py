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
