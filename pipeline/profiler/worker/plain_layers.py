# mypy: allow-subclassing-any
"""A dense decoder layer in torch alone, for machines without transformers 5."""

from __future__ import annotations

from typing import Any, Callable

import torch

from pipeline.profiler.worker.plan import BlockShape


class Region(torch.nn.Module):
    """Makes a function a module, so that hooks can time it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _RootMeanSquareNorm(torch.nn.Module):
    """torch.nn.RMSNorm came with torch 2.4."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))

    def forward(self, hidden: Any) -> Any:
        scale = hidden.float().square().mean(dim=-1, keepdim=True).add(1e-6).rsqrt()
        return self.weight * (hidden * scale.to(hidden.dtype))


def plain_norm(kind: str, width: int) -> Any:
    if kind == "rmsnorm":
        return _RootMeanSquareNorm(width)
    norm = torch.nn.LayerNorm(width, elementwise_affine=kind != "no_weights")
    if kind == "layernorm_no_bias":
        norm.bias = None
    return norm


def _rotated(heads: Any, cos: Any, sin: Any) -> Any:
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat((-second, first), dim=-1) * sin


class _PlainAttention(torch.nn.Module):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.shape = shape
        self.q_proj, self.k_proj, self.v_proj = (
            torch.nn.Linear(shape.hidden, heads * shape.head_dim, shape.qkv_bias)
            for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
        )
        self.q_norm, self.k_norm = (
            plain_norm(shape.norm, shape.head_dim) if shape.qk_norm else torch.nn.Identity() for _ in "qk"
        )
        self.o_proj = torch.nn.Linear(shape.heads * shape.head_dim, shape.hidden, shape.output_bias)
        self.core = Region(torch.nn.functional.scaled_dot_product_attention)

    def forward(self, hidden_states: Any, attention_mask: Any, position_embeddings: Any) -> tuple[Any, None]:
        shape = self.shape
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, shape.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = self.q_norm(query), self.k_norm(key)
        if shape.rope:
            query, key = (_rotated(heads, *position_embeddings) for heads in (query, key))
        if shape.kv_heads < shape.heads:
            key, value = (heads.repeat_interleave(shape.heads // shape.kv_heads, 1) for heads in (key, value))
        causal = attention_mask is None and not shape.images
        mixed = self.core(query, key, value, attention_mask, shape.attention_dropout, causal)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


class _PlainMlp(torch.nn.Module):
    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.up_proj = torch.nn.Linear(shape.hidden, shape.ffn_hidden, shape.mlp_bias)
        self.gate_proj = (
            torch.nn.Linear(shape.hidden, shape.ffn_hidden, shape.mlp_bias) if shape.gated_mlp else None
        )
        self.down_proj = torch.nn.Linear(shape.ffn_hidden, shape.hidden, shape.mlp_bias)

    def forward(self, hidden: Any) -> Any:
        if self.gate_proj is None:
            return self.down_proj(torch.nn.functional.gelu(self.up_proj(hidden)))
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class PlainLayer(torch.nn.Module):
    """Its parts have the names that transformers gives them."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.self_attn, self.mlp = _PlainAttention(shape), _PlainMlp(shape)
        self.input_layernorm = plain_norm(shape.norm, shape.hidden)
        self.post_attention_layernorm = plain_norm(shape.norm, shape.hidden)

    def forward(self, hidden: Any, **kwargs: Any) -> Any:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), **kwargs)[0]
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
