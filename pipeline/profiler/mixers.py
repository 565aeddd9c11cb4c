"""For each mixer beyond plain attention and MLA: the family in transformers that has it, and its config."""

from typing import Any

from pipeline.analytic.masks import compression_ratio
from pipeline.spec.model import Layer, Model

_HEADS = ["num_attention_heads", "num_key_value_heads"]
_NO_EXPERTS = {"mlp_layer_types": ["dense"]}
_COMPRESSED_LAYERS = {
    "attention": "sliding_attention",
    "compressed": "heavily_compressed_attention",
    "compressed_sparse": "compressed_sparse_attention",
}


def _recipe(model_type: str, attribute: str, sharded: list[str], **config: Any) -> dict[str, Any]:
    return {"model_type": model_type, "attribute": attribute, "sharded": sharded, "config": config}


def mixer_recipe(model: Model, layer: Layer) -> dict[str, Any] | None:
    """`BlockShape.mixer`. It goes by the layer's features, so a model from a launch script has one too."""
    if layer.mixer == "mamba" and (mamba := model.mamba):
        return _recipe(
            "nemotron_h", "mixer", ["mamba_num_heads", "n_groups"],
            layers_block_type=["linear_attention"], mamba_num_heads=mamba.heads,
            mamba_head_dim=mamba.head_dim,
            ssm_state_size=mamba.state, n_groups=mamba.groups, conv_kernel=mamba.conv_kernel,
            chunk_size=mamba.chunk, use_conv_bias=mamba.conv_bias, use_bias=mamba.bias,
        )  # fmt: skip
    if layer.mixer == "delta_net" and (net := model.delta_net):
        return _recipe(
            "qwen3_5_text", "linear_attn", ["linear_num_key_heads", "linear_num_value_heads"],
            layer_types=["linear_attention"], linear_num_key_heads=net.key_heads,
            linear_num_value_heads=net.value_heads, linear_key_head_dim=net.key_head_dim,
            linear_value_head_dim=net.value_head_dim, linear_conv_kernel_dim=net.conv_kernel,
        )  # fmt: skip
    if not layer.attends:
        return None
    heads = model.heads_of(layer)
    common = {"num_attention_heads": heads.query, "num_key_value_heads": heads.kv, "head_dim": heads.dim}
    if model.compression or layer.mixer in ("sparse", "shared_index"):
        return {**_sparse_recipe(model, layer, common), "own_mask": True}
    common |= {"attention_bias": model.qkv_bias}
    full = {"layer_types": ["full_attention"], **common}
    if model.attention_gate:
        return _recipe("qwen3_5_text", "self_attn", _HEADS, **full)
    if model.value_norm:
        return _recipe(
            "gemma4_text", "self_attn", _HEADS, **full, global_head_dim=heads.dim,
            hidden_size_per_layer_input=0,
            attention_k_eq_v=model.keys_as_values and not layer.window,
        )  # fmt: skip
    if model.value_head_dim:
        return _recipe(
            "mimo_v2_flash", "self_attn", _HEADS, **full, **_NO_EXPERTS, v_head_dim=heads.value_dim
        )
    return None


def _sparse_recipe(model: Model, layer: Layer, common: dict[str, Any]) -> dict[str, Any]:
    indexer, mla = model.indexer, model.mla
    if indexer:
        common = {**common, "index_n_heads": indexer.heads, "index_head_dim": indexer.head_dim}
    if compression := model.compression:
        kind = _COMPRESSED_LAYERS[layer.mixer]
        return _recipe(
            "deepseek_v4", "self_attn", ["num_attention_heads", "o_groups"], **common,
            layer_types=[kind], compress_rates={kind: compression_ratio(model, layer)},
            q_lora_rank=compression.q_lora_rank, o_groups=compression.output_groups,
            o_lora_rank=compression.output_rank, sliding_window=layer.window,
            index_topk=indexer.top_k if indexer else 1, n_routed_experts=8, moe_intermediate_size=8,
        ) | {"eager": True}  # fmt: skip
    assert indexer, "a sparse layer has an indexer"
    if mla is None:
        block = indexer.block or 1
        return _recipe(
            "minimax_m3_vl_text", "self_attn", [*_HEADS, "index_n_heads"], **common, **_NO_EXPERTS,
            layer_types=["indexed_attention"], index_block_size=block,
            index_topk_blocks=indexer.top_k // block,
            dense_intermediate_size=8, rotary_dim=min(model.head_dim, indexer.head_dim) // 2,
        )  # fmt: skip
    return _recipe(
        "glm_moe_dsa", "self_attn", _HEADS, **common, **_NO_EXPERTS, index_topk=indexer.top_k,
        q_lora_rank=mla.q_lora_rank or model.hidden, kv_lora_rank=mla.kv_lora_rank, v_head_dim=mla.v_head_dim,
        qk_nope_head_dim=mla.qk_nope_head_dim, qk_rope_head_dim=mla.qk_rope_head_dim,
        indexer_types=["shared" if layer.mixer == "shared_index" else "full"],
    )  # fmt: skip
