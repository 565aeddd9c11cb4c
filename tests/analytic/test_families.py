"""Each family's parameter count and windows against the real transformers model, on the meta device."""

import json
import re

import pytest

from pipeline.analytic.parameters import count_parameters
from pipeline.ingest.hf.config import model_from_config
from pipeline.ingest.hf.families import FAMILIES
from pipeline.ingest.hf.vision import VISION_FAMILIES
from tests.analytic.tiny_configs import CONFIGS, DEEPSEEK, TEXT, TOWER, build, tiny_config

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

LLAMA_SWITCHES = {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}
VARIANTS = [
    *((family, {}) for family in CONFIGS),
    ("llama", {**LLAMA_SWITCHES, "tie_word_embeddings": True}),
    ("mistral", {"head_dim": 24, "sliding_window": None, "attention_bias": True}),
    ("mixtral", {"head_dim": None, "num_key_value_heads": 4}),
    ("qwen2", {**WINDOW, "num_key_value_heads": None}),
    ("qwen3", {**LLAMA_SWITCHES, **WINDOW}),
    ("qwen2_moe", {**WINDOW, "decoder_sparse_step": 2, "mlp_only_layers": [3], "qkv_bias": False}),
    ("qwen3_moe", {"mlp_only_layers": [0, 2], "num_experts": 5, "head_dim": 24, "attention_bias": True}),
    ("qwen3_moe", {"num_experts": 0}),
    ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 1, "attention_bias": True}),
    ("deepseek_v3", {"n_shared_experts": 3, "first_k_dense_replace": 0, "attention_bias": True}),
    ("deepseek_v3", {"first_k_dense_replace": 9, "v_head_dim": 48, "num_nextn_predict_layers": 2}),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True, "head_dim": 24}),
    ("gpt_oss", {"attention_bias": False, "layer_types": ["full_attention"] * 3 + ["sliding_attention"]}),
    ("gemma3_text", {"sliding_window_pattern": 3, "tie_word_embeddings": False}),
    ("internlm3", {"qkv_bias": True, "bias": True}),
    ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "dense", "sparse"]}),
    ("olmo2", {"num_key_value_heads": 4}),
    ("phi", {"tie_word_embeddings": True}),
    ("gpt2", {"n_inner": 40, "n_positions": 77, "tie_word_embeddings": False}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gpt_neox", {"attention_bias": False}),
    ("starcoder2", {"use_bias": False}),
    ("opt", {"word_embed_proj_dim": 48, "do_layer_norm_before": False}),
    ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False, "tie_word_embeddings": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 8}),
    ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1, "ffn_hidden_size": 40}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True, "alibi": True}),
    ("qwen2_vl", {"tie_word_embeddings": True}),
    ("qwen2_5_vl", {"tie_word_embeddings": True}),
    ("qwen3_vl", {"tie_word_embeddings": True}),
    ("gemma3", {"vision_config": {**TOWER, "vision_use_head": False}}),
    ("llava", {"text_config": {"model_type": "mistral"}}),
    ("llava", {"text_config": {**TEXT, "model_type": "qwen2"},
               "vision_config": {**TOWER, "model_type": "siglip_vision_model"}}),
    ("kimi_k25", {"tie_word_embeddings": False, "text_config": {**DEEPSEEK, "model_type": "kimi_k2"}}),
    ("qwen3_next", {"full_attention_interval": 2, "mlp_only_layers": [1], "linear_conv_kernel_dim": 3}),
    ("qwen3_5_text", {"attention_bias": True, "tie_word_embeddings": True}),
    ("nemotron_h", {"moe_latent_size": 48, "use_conv_bias": False, "use_bias": True}),
    ("nemotron_h", {"hybrid_override_pattern": "M-M-*-", "mlp_bias": True}),
    ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_proj_bias": True}),
    ("glm_moe_dsa", {"index_topk_freq": 2, "first_k_dense_replace": 1}),
    ("glm_moe_dsa", {"index_topk_pattern": "FSSF"}),
    ("deepseek_v4", {"compress_ratios": [0, 4, 128, 4, 0], "hc_mult": 2}),
    ("llama4_text", {"moe_layers": [0, 3], "no_rope_layer_interval": 2, "use_qk_norm": False}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True,
                     "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}),
    ("gemma4_text", {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 90,
                     "num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    ("mimo_v2_flash", {"attention_bias": True}),
]  # fmt: skip
WITH_THEIR_OWN_CODE = {
    "kimi_k2",
    "deepseek",
    "chatglm",
    "internlm",
    "internlm2",
    "baichuan",
    "RefinedWeb",
    "RefinedWebModel",
    "mimo",
    "minimax_m3",
}


def test_every_family_that_transformers_knows_is_checked():
    assert {*FAMILIES, *VISION_FAMILIES} - WITH_THEIR_OWN_CODE == set(CONFIGS)


@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=[family for family, _ in VARIANTS])
def test_shape_equals_the_real_model(family, changes):
    config = tiny_config(family, **changes)
    with torch.device("meta"):
        real = build(config)
    expected = sum(parameter.numel() for parameter in real.parameters())
    # As a person would write it, and as transformers saves it, with every default filled in.
    for values in (config, json.loads(real.config.to_json_string())):
        model = model_from_config(values, family)
        assert count_parameters(model).total == expected
        if kinds := getattr(real.config.get_text_config(), "layer_types", None):
            windowed = [model.layer_kind(name).window is not None for name in model.layer_names]
            assert windowed == [bool(re.search("sliding|chunked|compressed", kind)) for kind in kinds]
        if not changes:
            # A key that a later transformers adds shows up here, until it is classified.
            assert model.warnings == ()
