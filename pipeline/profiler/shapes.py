"""Describes each kind of block of a model to the worker, which knows nothing of models."""

from dataclasses import asdict

from pipeline.analytic.images import patch_grid
from pipeline.profiler.mixers import mixer_recipe
from pipeline.profiler.worker.plan import BlockShape
from pipeline.spec.model import Experts, Layer, Model
from pipeline.spec.profile import Block
from pipeline.spec.vision import Images, Vision

_DROPOUT = 0.1
"""A model says only whether it has dropout; the rate changes no cost."""


def block_shapes(model: Model, images: Images | None) -> dict[str, BlockShape]:
    return {
        block.name: _vision_shape(model.vision, model.hidden, block, images)
        if model.vision and images and block.role in ("vision_layer", "projector")
        else _text_shape(model, block)
        for block in model.blocks(images)
    }


def _text_shape(model: Model, block: Block) -> BlockShape:
    shape = BlockShape(
        name=block.name,
        kind="layer" if block.role == "moe_layer" else block.role,
        hidden=model.hidden,
        norm=model.norm,
        vocab=model.vocab,
        positions=model.max_positions + model.extra_positions if model.position == "learned" else 0,
        heads=model.heads,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        rope=model.position == "rope",
        hidden_dropout=_DROPOUT * model.hidden_dropout,
    )
    if shape.kind not in ("layer", "mtp"):
        return shape
    layer = model.layer_kind(block.name)
    heads, mixer = model.heads_of(layer), mixer_recipe(model, layer)
    experts = _expert_sizes(model.experts) if layer.moe and model.experts else None
    parts = _parts(model, layer)
    is_plain = len(parts) == 2 and mixer is None and model.residual_streams == 1
    unrotated = bool(model.window and model.window.chunked and not layer.window)
    return shape._replace(
        parts=() if is_plain and not (experts and "latent" in experts) else parts,
        mixer=mixer,
        streams=model.residual_streams,
        kv_heads=heads.kv,
        head_dim=heads.dim,
        rope=shape.rope and not unrotated,
        window=layer.window or 0,
        qk_norm=model.qk_norm != "none" and not unrotated,
        mla=asdict(model.mla) if model.mla else None,
        ffn_hidden=model.ffn_hidden if "mlp" in parts else 0,
        gated_mlp=model.gated_mlp,
        experts=experts,
        qkv_bias=model.qkv_bias,
        output_bias=model.output_bias,
        mlp_bias=model.mlp_bias,
        attention_dropout=_DROPOUT * model.attention_dropout,
    )


def _parts(model: Model, layer: Layer) -> tuple[str, ...]:
    if layer.moe and model.experts and model.experts.shortcut:
        return "mixer", "mlp", "mixer", "mlp", "experts"
    return ("mixer",) * (layer.mixer != "none") + (layer.feed_forward,) * (layer.feed_forward != "none")


def _expert_sizes(experts: Experts) -> dict[str, int]:
    """With even routing, zero-compute experts take their share of a token's choices."""
    sizes = {key: getattr(experts, key) for key in ("count", "ffn_hidden", "shared_ffn_hidden")}
    sizes["top_k"] = max(1, round(experts.top_k * experts.count / experts.choices))
    return sizes | ({"latent": experts.latent} if experts.latent else {})


def _vision_shape(vision: Vision, text_hidden: int, block: Block, images: Images) -> BlockShape:
    grid = patch_grid(vision, images)
    shape = BlockShape(
        block.name,
        "layer",
        vision.hidden,
        block.frozen,
        vision.norm,
        images=images.count,
        patches=grid.patches,
    )
    if block.role == "projector":
        merged = vision.merge**2 * vision.hidden
        widths = {
            "merger": (merged, merged, text_hidden),
            "mlp": (merged, text_hidden, text_hidden),
            "pooled": (vision.hidden, text_hidden),
            "pooled_plain": (vision.hidden, text_hidden),
            "shuffled": (merged, vision.projector_hidden, text_hidden),
        }
        return shape._replace(kind="projector", patches=grid.tokens, widths=widths[vision.projector])
    if block.name == "vision_embedding":
        pixels = vision.channels * vision.frames * vision.patch**2
        return shape._replace(kind="patches", widths=(pixels, vision.hidden), positions=vision.positions)
    if block.name.startswith("window_"):
        # Each window is a short sequence of its own.
        window = min(grid.patches, (vision.window // vision.patch) ** 2)
        shape = shape._replace(images=images.count * round(grid.patches / window), patches=window)
    return shape._replace(
        heads=vision.heads,
        kv_heads=vision.heads,
        head_dim=vision.hidden // vision.heads,
        rope=False,
        ffn_hidden=vision.ffn_hidden,
        gated_mlp=vision.gated_mlp,
        qkv_bias=vision.bias,
        output_bias=vision.bias,
        mlp_bias=vision.bias,
    )


def left_out_note(model: Model, images: Images | None, framework: str) -> list[str]:
    """Names the model's features that the measured blocks lack."""
    experts, in_torch = model.experts, framework == "torch"
    window, vision = model.window, model.vision if images else None
    # transformers has experts without a gate, or on a latent, only as Nemotron has them: beside shared ones.
    like_nemotron = bool(experts and experts.shared_ffn_hidden and not model.gated_mlp)
    features = {
        "ALiBi": model.position == "alibi",
        "attention sinks": (model.attention_sinks or bool(window and window.sinks)) and not model.compression,
        f"{model.norms_per_layer} norms a layer (2 were built)": model.norms_per_layer != 2,
        "query and key norms over all heads at once": model.qk_norm == "full",
        "the embedding's norm": model.embedding_norm,
        "the narrower embedding table": bool(model.embedding_dim),
        "the head's bias": model.head_bias,
        "the shared experts' gate": bool(experts and experts.shared_gate),
        "the experts' biases": bool(experts and in_torch and model.mlp_bias),
        "ungated experts (gated ones were built)": bool(
            experts and in_torch and not model.gated_mlp and not like_nemotron
        ),
        "the experts' latent": bool(experts and experts.latent and not like_nemotron),
        "the experts' own norms": bool(experts and experts.normed),
        "the router's zero-compute choices (a token was given fewer experts)": bool(
            experts and experts.zero_count
        ),
        "chunked attention (a sliding window was built)": bool(window and window.chunked),
        "keys and values shared between layers": "shared_kv" in model.mixers,
        "the layers' own token inputs": bool(model.layer_input_dim),
        "the vision layers' further norms": bool(vision and vision.extra_norms),
        "the projector's middle matrix": bool(vision and vision.projector == "shuffled"),
        "the further vision projectors": bool(vision and vision.extra_mergers),
    }
    missing = [name for name, present in features.items() if present]
    return (
        [f"The measured blocks lack these features of {model.name}: {'; '.join(missing)}."] if missing else []
    )
