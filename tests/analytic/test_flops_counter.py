"""Our FLOPs against torch's FlopCounterMode, on tiny real transformers models.

The counter sees nothing of CPU flash attention or of grouped matrix products, so the models run their eager
code. That works out the whole square of scores, so the part that a mask hides is added to ours.
"""

import pytest

from pipeline.analytic.flops import count_flops
from pipeline.analytic.images import patch_grid
from pipeline.ingest.hf.config import model_from_config
from pipeline.spec.vision import Images
from tests.analytic.tiny_configs import DEEPSEEK, build, tiny_config

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

LATENT = {
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}
IMAGE_TOKEN = 100


def counted(real, **inputs):
    """FLOPs of one forward and backward pass, less the rotary angles: an outer product of no weights."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False, depth=None) as counter:
        real(**inputs, use_cache=False).logits.sum().backward()
    by_module = counter.get_flop_counts()
    angles = sum(sum(counts.values()) for name, counts in by_module.items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - angles


def eager(config):
    torch.manual_seed(0)
    return build(config, attn_implementation="eager", experts_implementation="eager").train()


def with_masked_half(flops):
    return flops.total + flops.of("attention_core")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("opt", {"word_embed_proj_dim": 48}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 12}),
        ("gpt_bigcode", {}),
        ("qwen2_moe", {"num_experts": 6, "shared_expert_intermediate_size": 40, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"num_experts": 6, "head_dim": 12}),
        ("gpt_oss", {"head_dim": 8}),
        ("deepseek_v3", {**LATENT, "first_k_dense_replace": 1}),
        ("deepseek_v3", {**LATENT, "q_lora_rank": None, "n_shared_experts": 2}),
        ("mimo_v2_flash", {}),
        ("longcat_flash", {**LATENT, "head_dim": 4, "zero_expert_num": 0}),
        ("gemma4_text", {"sliding_window": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 2,
                         "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2,
                         "moe_intermediate_size": 24}),
        ("gemma4_text", {"sliding_window": 16, "hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2,
                         "vocab_size_per_layer_input": 101, "use_double_wide_mlp": True}),
        # transformers runs each of Llama 4's experts on every token, so there is only one here.
        ("llama4_text", {"attention_chunk_size": 16, "num_local_experts": 1}),
        ("nemotron_h", {"hybrid_override_pattern": "*E*-E*", "moe_latent_size": 48}),
        ("qwen3_next", {"full_attention_interval": 1}),
    ],
)  # fmt: skip
def test_text_models_with_unequal_sequences(family, changes):
    config, sequences = tiny_config(family, **changes), {13: 2, 6: 1}
    real = eager(config)
    expected = sum(
        counted(real, input_ids=torch.randint(1, 100, (batch, length))) for length, batch in sequences.items()
    )
    assert with_masked_half(count_flops(model_from_config(config, family), sequences)) == expected


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("family", ["kimi_k25", "qwen2_5_vl", "qwen3_vl"])
def test_models_with_images(family, trained):
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2]}
    changes = {
        "kimi_k25": {"text_config": {**DEEPSEEK, **LATENT}},
        "qwen2_5_vl": {"rope_scaling": rope},
        "qwen3_vl": {},
    }[family]
    config = tiny_config(family, image_token_id=IMAGE_TOKEN, **changes)
    model, real = model_from_config(config, family), eager(config)
    # Qwen2.5-VL's windows are 8 patches wide, so these sides leave short windows on both edges.
    images = Images(2, 10 * model.vision.patch, 12 * model.vision.patch, min_pixels=1, trained=trained)
    grid, length = patch_grid(model.vision, images), 70
    for name, parameter in real.named_parameters():
        in_tower = ("vision_tower" in name or "visual" in name) and "merger" not in name
        parameter.requires_grad_(trained or not in_tower)
    tokens = torch.randint(1, 90, (1, length))
    tokens[0, 1 : 1 + grid.tokens] = tokens[0, 35 : 35 + grid.tokens] = IMAGE_TOKEN
    pixels = torch.randn(2 * grid.patches, 3 * model.vision.frames, model.vision.patch, model.vision.patch)
    inputs = {"input_ids": tokens, "image_grid_thw": torch.tensor([[1, grid.rows, grid.columns]] * 2)}
    if family != "kimi_k25":
        pixels, inputs["mm_token_type_ids"] = pixels.flatten(1), (tokens == IMAGE_TOKEN).int()
    expected = counted(real, pixel_values=pixels, **inputs)
    assert with_masked_half(count_flops(model, {length: 1}, images)) == expected


@pytest.mark.parametrize("family", ["gemma4", "llama4"])
def test_towers_that_pool_or_shuffle_their_patches(family):
    from torch.utils.flop_counter import FlopCounterMode

    config = tiny_config(family)
    model, real = model_from_config(config, family), eager(config)
    side, patch = 6 if family == "gemma4" else 4, model.vision.patch
    images = Images(1, side * patch, side * patch, max_pixels=(side * patch) ** 2)
    with FlopCounterMode(display=False, depth=None) as counter:
        if family == "gemma4":
            places = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
            pooled = real.model.vision_tower(torch.rand(1, side**2, 3 * patch**2), places).last_hidden_state
            real.model.embed_vision(pooled)
        else:
            pixels = torch.rand(1, 3, side * patch, side * patch)
            real.multi_modal_projector(real.vision_model(pixels).last_hidden_state)
    # Gemma's reference code looks positions up, rotates and pools by products that have no weights.
    no_weights = sum(
        sum(counts.values()) - counts.get(torch.ops.aten.mm, 0) * name.endswith("patch_embedder")
        for name, counts in counter.get_flop_counts().items()
        if name.endswith(("rotary_emb", "pooler", "patch_embedder"))
    )
    forward = count_flops(model, {8: 1}, images).forward
    assert forward["vision"] + forward["projector"] == counter.get_total_flops() - no_weights


@pytest.mark.parametrize("size", [(1024, 1024), (800, 600), (37, 4000), (5000, 9), (60, 50)])
def test_gemma4_cuts_an_image_as_its_processor_does(size):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    grid = patch_grid(model_from_config(tiny_config("gemma4"), "m").vision, Images(1, *size))
    height, width = get_aspect_ratio_preserving_size(size[1], size[0], 16, 280 * 9, 3)
    assert (grid.rows, grid.columns) == (height // 16, width // 16)
