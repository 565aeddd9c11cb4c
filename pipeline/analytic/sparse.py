"""The operations that choose and shorten what sparse attention reads: indexers and compressors."""

from pipeline.analytic.masks import Mask
from pipeline.analytic.table import FP32_BYTES, Op, Part, Shape, Table, Transfer, share
from pipeline.spec.mixers import Indexer
from pipeline.spec.model import Model

_INDEX_BYTES = 4
_QUERIES_AT_ONCE = 4096
"""Kernels score this many queries, keep the best keys of each, and reuse the buffer."""


def add_compressor(
    table: Table, name: str, part: Part, hidden: int, width: int, ratio: int, overlap: bool
) -> None:
    """A gated mean over each `ratio` tokens. With `overlap`, a summary also sees the group before it."""
    work, projected = table.work, (1 + overlap) * width
    table.linear(name, part, hidden, 2 * projected, "replicated", keeps_input=False)
    inputs, summaries = 2 * table.local_rows * projected, share(table.local_rows, ratio)
    table.elementwise(f"{name}_mean", part, inputs + summaries * width, 2 * inputs, inputs)
    # Inference also keeps the tokens whose summary is not complete yet.
    waiting = min(work.cached_tokens + work.tokens, (1 + overlap) * ratio)
    table.amend(
        parameters=ratio * projected,
        cache_elements=work.batch * waiting * 2 * projected,
        cache_read_elements=0,
    )
    table.norm(f"{name}_norm", "rmsnorm", width, summaries)


def add_indexer(table: Table, model: Model, indexer: Indexer, ratio: int) -> None:
    """As in Megatron, every tp rank runs the whole indexer on the whole sequence."""
    work, hidden = table.work, model.hidden
    if work.sharding.sp:
        size = table.rows * hidden * work.element_bytes
        table.transfer(Transfer("indexer", "tp", "all_gather", work.sharding.tp, 1, size, 1, 0))
    latent = model.mla or model.compression
    query_input = latent.q_lora_rank if latent and latent.q_lora_rank and not indexer.block else hidden
    query_width = indexer.heads * indexer.head_dim
    table.linear("indexer_query", "indexer", query_input, query_width, "column", keeps_input=False)
    if ratio > 1:
        add_compressor(table, "indexer_key", "indexer", hidden, indexer.head_dim, ratio, overlap=True)
    else:
        table.linear("indexer_key", "indexer", hidden, indexer.head_dim, "column", keeps_input=False)
        table.norm(
            "indexer_key_norm", "rmsnorm" if indexer.block else "layernorm", indexer.head_dim, table.rows
        )
    if indexer.block:
        table.norm("indexer_query_norm", "rmsnorm", indexer.head_dim, table.rows * indexer.heads)
    else:
        table.linear("indexer_weights", "indexer", hidden, indexer.heads, "column", keeps_input=False)
    _add_scores(table, indexer, ratio)


def _add_scores(table: Table, indexer: Indexer, ratio: int) -> None:
    """Every earlier key is scored. The indexer learns from a loss of its own, over the keys that it
    picked."""
    work, cp = table.work, table.work.sharding.cp
    length, queries = work.cached_tokens + work.tokens, share(work.tokens, cp)
    scored, picked = (
        work.batch * share(mask.half_pairs(length) - mask.half_pairs(work.cached_tokens), cp)
        for mask in (Mask(None, ratio), Mask(indexer.top_k, ratio))
    )
    keys, width = max(1, length // ratio), indexer.heads * indexer.head_dim
    # One score for each pair, or with blocks one for each head and block.
    per_key = indexer.heads / indexer.block if indexer.block else 1
    inputs, scores = table.rows * width * work.element_bytes, scored / 2 * per_key * FP32_BYTES
    table.operations.append(
        Op("indexer_scores", "indexer", "attention", inputs + scores, 2 * inputs, inputs,
           flops=scored * width, backward_flops=2 * picked * width,
           shape=Shape(work.batch * indexer.heads, queries, indexer.head_dim, keys),
           workspace_bytes=min(table.rows, _QUERIES_AT_ONCE) * keys * per_key * FP32_BYTES,
           cache_elements=work.batch * (length // ratio) * indexer.head_dim)
    )  # fmt: skip
    chosen = table.rows * min(keys, indexer.top_k) * per_key * _INDEX_BYTES
    table.operations.append(Op("indexer_top_k", "indexer", "elementwise", scores + chosen, 0, chosen))
