"""The families that put a vision tower in front of a text model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from pipeline.ingest.hf.keys import Config
from pipeline.spec.errors import InputError
from pipeline.spec.vision import Vision


class VisionFamily(NamedTuple):
    text: str | None
    """The text model's family; None where `text_config` names it."""
    read: Callable[[Config], Vision]
    """From the whole config."""
    tied: bool = False
    harmless: tuple[str, ...] = ()
    """Keys that restate a width, or that change no cost."""
    optional: bool = False
    """A config without a `vision_config` is the text model alone."""


def _tower(config: Config, layers: int, hidden: int, heads: int, ffn: int, patch: int, **more: Any) -> Config:
    """The `vision_config`, with the family's defaults."""
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "patch_size")
    defaults = dict(zip(keys, (layers, hidden, heads, ffn, patch), strict=True))
    return config.section("vision_config", {**defaults, **more})


def _vision(tower: Config, **fields: Any) -> Vision:
    common = {
        "layers": tower.layers,
        "hidden": tower.size("hidden_size"),
        "heads": tower.size("num_attention_heads"),
        "ffn_hidden": tower.size("intermediate_size"),
        "patch": tower.size("patch_size"),
        "channels": tower.size("num_channels", 3),
    }
    return Vision(**{**common, **fields})


def _kimi(config: Config) -> Vision:
    tower = _tower(config, 27, 1152, 16, 4304, 14, merge_kernel_size=(2, 2))
    kernel = tower.items("merge_kernel_size")
    if len(kernel) != 2 or kernel[0] != kernel[1]:
        raise InputError(f"vision_config.merge_kernel_size must be a square, as [2, 2], not {list(kernel)}.")
    positions = tower.size("pos_emb_height", 64) * tower.size("pos_emb_width", 64)
    bounds = {"min_pixels": 32 * 32, "max_pixels": 512 * 512}  # MindSpeed-MM's
    return _vision(tower, resize="kimi", merge=kernel[0], positions=positions, final_norm=True, **bounds)


def _qwen(tower: Config, least_tokens: int, **fields: Any) -> Vision:
    """The bounds on an image's area are those of the published processors: they are not in the config."""
    merge = tower.size("spatial_merge_size", 2)
    token_pixels = (tower.size("patch_size") * merge) ** 2
    return _vision(
        tower,
        resize="qwen",
        merge=merge,
        frames=tower.size("temporal_patch_size", 2),
        min_pixels=least_tokens * token_pixels,
        max_pixels=16384 * token_pixels,
        **fields,
    )


def _qwen2(config: Config) -> Vision:
    tower = _tower(config, 32, 3584, 16, 5120, 14, mlp_ratio=4)
    hidden = tower.size("embed_dim", 1280)
    return _qwen(
        tower, 4, hidden=hidden, ffn_hidden=int(hidden * tower.number("mlp_ratio")), patch_bias=False
    )


def _qwen2_5(config: Config) -> Vision:
    tower = _tower(config, 32, 3584, 16, 3420, 14, fullatt_block_indexes=(7, 15, 23, 31))
    window, full_layers = tower.size("window_size", 112), tower.items("fullatt_block_indexes")
    return _qwen(
        tower, 4, gated_mlp=True, norm="rmsnorm", patch_bias=False, window=window, full_layers=full_layers
    )


def _qwen3(config: Config, deepstack: tuple[int, ...] = (8, 16, 24)) -> Vision:
    tower = _tower(config, 27, 1152, 16, 4304, 16, deepstack_visual_indexes=deepstack)
    mergers = len(tower.items("deepstack_visual_indexes"))
    return _qwen(tower, 64, positions=tower.size("num_position_embeddings", 2304), extra_mergers=mergers)


def _fixed(config: Config, usual: str, **fields: Any) -> Vision:
    """A CLIP or SigLIP tower, which sees every image at one size."""
    kind = config.section("vision_config", {}).find("model_type")[1] or usual
    if kind not in ("clip_vision_model", "siglip_vision_model"):
        raise InputError(f"vision_config.model_type is {kind!r}; only CLIP and SigLIP towers are known here.")
    clip = kind == "clip_vision_model"
    tower = _tower(config, 12, 768, 12, 3072, 32 if clip else 16)
    size = tower.size("image_size", 224)
    side = size // tower.size("patch_size")
    if fields["projector"] == "pooled":
        fields["merge"] = max(1, side // math.isqrt(config.size("mm_tokens_per_image", 256)))
    return _vision(
        tower,
        resize="fixed",
        image_size=size,
        positions=side**2 + clip,
        final_norm=True,
        patch_bias=not clip,
        class_token=clip,
        pooling_head=not clip and tower.flag("vision_use_head", True),
        **fields,
    )


def _llava(config: Config) -> Vision:
    if isinstance(config.find("vision_feature_layer")[1], list) or not config.flag(
        "multimodal_projector_bias", True
    ):
        raise InputError("Only LLaVA's usual projector is modelled: one feature layer, and biases.")
    return _fixed(config, "clip_vision_model", projector="mlp")


def _llama4(config: Config) -> Vision:
    tower = _tower(config, 34, 1408, 16, 5632, 14, pixel_shuffle_ratio=0.5)
    widths = {
        tower.size(key, 4096) for key in ("projector_input_dim", "projector_output_dim", "vision_output_dim")
    }
    halved = tower.number("pixel_shuffle_ratio") == 0.5
    if len(widths) > 1 or not halved or tower.size("intermediate_size") != 4 * tower.size("hidden_size"):
        raise InputError("Only Llama 4's usual projector is modelled: 2 x 2 patches, and one inner width.")
    size = tower.size("image_size", 448)
    return _vision(
        tower,
        resize="fixed",
        image_size=size,
        merge=2,
        projector="shuffled",
        projector_hidden=widths.pop(),
        positions=(size // tower.size("patch_size")) ** 2 + 1,
        final_norm=True,
        patch_bias=False,
        class_token=True,
    )


def _gemma4(config: Config) -> Vision:
    tower = _tower(config, 16, 768, 12, 3072, 16)
    heads, merge = tower.size("num_attention_heads"), tower.size("pooling_kernel_size", 3)
    if (tower.size("num_key_value_heads", 12), tower.size("head_dim", 64) * heads) != (
        heads,
        tower.size("hidden_size"),
    ):
        raise InputError(
            "A vision tower is modelled only with a KV head for each head, which fill its width."
        )
    return _vision(
        tower,
        resize="gemma",
        merge=merge,
        max_pixels=config.size("vision_soft_tokens_per_image", 280) * (tower.size("patch_size") * merge) ** 2,
        projector="pooled_plain",
        positions=2 * tower.size("position_embedding_size", 10240),
        gated_mlp=True,
        norm="rmsnorm",
        patch_bias=False,
        bias=False,
        extra_norms=True,
    )


_QWEN_KEYS = ("out_hidden_size", "spatial_patch_size")
_KIMI_KEYS = ("init_pos_emb_time", "pos_emb_time", "merge_type", "mm_hidden_size", "mm_projector_type",
              "pos_emb_type",
              "text_hidden_size", "video_attn_type", "projection_hidden_size")  # fmt: skip
_FEATURE_KEYS = (
    "vision_feature_layer",
    "vision_feature_select_strategy",
    "image_seq_length",
    "projection_dim",
)
_QWEN3_5 = VisionFamily("qwen3_5_text", lambda config: _qwen3(config, ()), harmless=_QWEN_KEYS, optional=True)

VISION_FAMILIES = {
    "kimi_k25": VisionFamily("deepseek_v3", _kimi, tied=True, harmless=_KIMI_KEYS),
    "qwen2_vl": VisionFamily("qwen2", _qwen2, harmless=_QWEN_KEYS),
    "qwen2_5_vl": VisionFamily("qwen2", _qwen2_5, harmless=_QWEN_KEYS),
    "qwen3_vl": VisionFamily("qwen3", _qwen3, harmless=_QWEN_KEYS),
    "qwen3_vl_moe": VisionFamily("qwen3_moe", _qwen3, harmless=_QWEN_KEYS),
    "gemma3": VisionFamily(
        "gemma3_text", lambda config: _fixed(config, "siglip_vision_model", projector="pooled"), tied=True
    ),
    "llava": VisionFamily(None, _llava, harmless=(*_FEATURE_KEYS, "vocab_size")),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5._replace(text="qwen3_5_moe_text"),
    "llama4": VisionFamily("llama4_text", _llama4, harmless=_FEATURE_KEYS, optional=True),
    "gemma4": VisionFamily(
        "gemma4_text",
        _gemma4,
        tied=True,
        optional=True,
        harmless=(
            "global_head_dim",
            "default_output_length",
            "image_seq_length",
            "video_seq_length",
            "standardize",
            "use_clipped_linears",
            "max_position_embeddings",
        ),
    ),
}
