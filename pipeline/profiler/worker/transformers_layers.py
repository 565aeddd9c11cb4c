"""A layer put together from transformers' own classes, chosen by the model's features."""

from __future__ import annotations

import importlib
from importlib import metadata
from typing import Any

import torch

from pipeline.profiler.worker.plain_layers import Region, plain_norm
from pipeline.profiler.worker.plan import BlockShape

ATTENTION_NAME = "stagewise"


def transformers_version() -> str | None:
    """None unless it is version 5 or later: the layers' signatures were different before."""
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return None
    return version if int(version.split(".")[0]) >= 5 else None


def family_module(name: str) -> Any:
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def load_transformers() -> None:
    from transformers import AttentionInterface

    for name in ("llama", "qwen3", "qwen3_moe", "deepseek_v3", "siglip"):
        family_module(name)
    # Each attention module calls its own `core`, where the profiler can hook in.
    AttentionInterface.register(
        ATTENTION_NAME, lambda module, *args, **kwargs: module.core(module, *args, **kwargs)
    )


def transformers_norm(kind: str, width: int) -> Any:
    return family_module("llama").LlamaRMSNorm(width) if kind == "rmsnorm" else plain_norm(kind, width)


def _config(shape: BlockShape) -> Any:
    """One config for the parts of all families. Fields are set afterwards, as a shard fails its checks."""
    config = family_module("llama").LlamaConfig()
    values = {
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.ffn_hidden,
        "hidden_act": "silu" if shape.gated_mlp else "gelu",
        "attention_bias": shape.qkv_bias,
        "mlp_bias": shape.mlp_bias,
        "attention_dropout": shape.attention_dropout,
        "layer_types": ["full_attention"],
        "sliding_window": None,
        "_attn_implementation": ATTENTION_NAME,
        "_experts_implementation": "grouped_mm",
    }
    if shape.mla:
        values.update(shape.mla, q_lora_rank=shape.mla["q_lora_rank"] or None, rope_interleave=False)
    if shape.experts:
        count = shape.experts["count"]
        values.update(num_experts=count, num_local_experts=count, num_experts_per_tok=shape.experts["top_k"])
        values.update(moe_intermediate_size=shape.experts["ffn_hidden"], norm_topk_prob=True)
        values.update(
            n_routed_experts=count, moe_latent_size=shape.experts.get("latent"), mlp_hidden_act="relu2"
        )
        values.update(moe_shared_expert_intermediate_size=shape.experts["shared_ffn_hidden"])
        values.update(n_shared_experts=1, n_group=1, topk_group=1, routed_scaling_factor=1.0)
    for name, value in values.items():
        setattr(config, name, value)
    return config


def _attention_without_rotation(shape: BlockShape, config: Any) -> Any:
    attention = family_module("siglip").SiglipAttention(family_module("siglip").SiglipVisionConfig())
    attention.config, attention.dropout, attention.is_causal = (
        config,
        shape.attention_dropout,
        not shape.images,
    )
    attention.head_dim, attention.scale = shape.head_dim, shape.head_dim**-0.5
    attention.num_key_value_groups = shape.heads // shape.kv_heads
    for name, heads in (("q_proj", shape.heads), ("k_proj", shape.kv_heads), ("v_proj", shape.kv_heads)):
        setattr(attention, name, torch.nn.Linear(shape.hidden, heads * shape.head_dim, shape.qkv_bias))
    attention.out_proj = torch.nn.Linear(shape.heads * shape.head_dim, shape.hidden, shape.output_bias)
    return attention


def _attention(shape: BlockShape, config: Any) -> Any:
    if shape.mla:
        return family_module("deepseek_v3").DeepseekV3Attention(config, 0)
    if not shape.rope:
        return _attention_without_rotation(shape, config)
    kind = family_module("qwen3").Qwen3Attention if shape.qk_norm else family_module("llama").LlamaAttention
    attention = kind(config, 0)
    attention.o_proj = torch.nn.Linear(shape.heads * shape.head_dim, shape.hidden, shape.output_bias)
    return attention


def _fused_attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, **kwargs: Any
) -> tuple[Any, None]:
    """On a CPU, torch falls back on the whole square of scores where an accelerator's kernels would not."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    missing, dropout = query.shape[-1] - value.shape[-1], kwargs.get("dropout", 0.0)
    if query.device.type == "cpu" and module.traced and (missing or dropout):
        # Fake tensors need no real kernel, so they can take the accelerator's.
        key, value = (
            family_module("llama").repeat_kv(heads, module.num_key_value_groups) for heads in (key, value)
        )
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        output = kernel(query, key, value, None, True, dropout, module.is_causal)[0]
        return output.transpose(1, 2).contiguous(), None
    if query.device.type == "cpu" and missing > 0:
        padded = torch.nn.functional.pad(value, (0, missing))
        return sdpa_attention_forward(module, query, key, padded, mask, **kwargs)[0][..., :-missing], None
    return sdpa_attention_forward(module, query, key, value, mask, **kwargs)[0], None


def transformers_mlp(shape: BlockShape, local_experts: int) -> Any:
    config = _config(shape)
    if not shape.experts and shape.gated_mlp:
        return family_module("llama").LlamaMLP(config)
    if not shape.experts:
        mlp = family_module("siglip").SiglipMLP(config)
        if not shape.mlp_bias:
            mlp.fc1.bias = mlp.fc2.bias = None
        return mlp
    if not shape.gated_mlp and shape.experts["shared_ffn_hidden"]:
        mlp = family_module("nemotron_h").NemotronHMoE(config)
    elif shape.experts["shared_ffn_hidden"]:
        mlp = family_module("deepseek_v3").DeepseekV3MoE(config)
        mlp.shared_experts = type(mlp.shared_experts)(config, shape.experts["shared_ffn_hidden"])
    else:
        mlp = family_module("qwen3_moe").Qwen3MoeSparseMoeBlock(config)
    config.num_experts = config.num_local_experts = config.n_routed_experts = local_experts
    mlp.experts = type(mlp.experts)(config)
    return mlp


def with_core(attention: Any, flash: bool, traced: bool) -> Any:
    attention.traced = traced
    attention.core = Region(_fused_attention if flash else family_module("llama").eager_attention_forward)
    return attention


def transformers_attention(shape: BlockShape, flash: bool, traced: bool) -> Any:
    return with_core(_attention(shape, _config(shape)), flash, traced)


def transformers_layer(shape: BlockShape, local_experts: int, flash: bool, traced: bool) -> Any:
    """`shape` is this rank's share. Call it on the meta device: some parts are built twice."""
    layer = family_module("llama").LlamaDecoderLayer(family_module("llama").LlamaConfig(), 0)
    layer.self_attn, layer.mlp = (
        transformers_attention(shape, flash, traced),
        transformers_mlp(shape, local_experts),
    )
    layer.input_layernorm = transformers_norm(shape.norm, shape.hidden)
    layer.post_attention_layernorm = transformers_norm(shape.norm, shape.hidden)
    return layer
