"""The operations of attention: MHA, GQA, MQA, MLA, sparse and compressed, with flash or unfused kernels."""

from typing import NamedTuple

from pipeline.analytic.masks import compression_ratio, layer_masks
from pipeline.analytic.sparse import add_compressor, add_indexer
from pipeline.analytic.table import FP32_BYTES, Op, Part, Shape, Table, Transfer, share
from pipeline.spec.mixers import Compression
from pipeline.spec.model import Heads, LatentAttention, Layer, Model


class Scores(NamedTuple):
    """The attention of `sequences` sequences, as one device computes it."""

    sequences: int
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    queries: int
    keys: int
    half_pairs: int
    """Twice the query-key pairs of one sequence that the mask allows: a whole number under a causal mask."""


def add_attention(table: Table, model: Model, layer: Layer) -> None:
    tp, whole = table.work.sharding.tp, model.heads_of(layer)
    # With fewer KV heads than ranks, each rank holds a copy of the one that its queries need.
    heads = whole._replace(query=share(whole.query, tp), kv=share(whole.query if model.mla else whole.kv, tp))
    if model.mla:
        _add_latent_projections(table, model, model.mla, heads.query)
    elif model.compression:
        _add_compressed_projections(table, model, model.compression, layer, heads)
    else:
        _add_projections(table, model, layer, heads)
    if model.indexer and layer.mixer in ("sparse", "compressed_sparse"):
        add_indexer(table, model, model.indexer, compression_ratio(model, layer))
    _add_causal_core(table, model, layer, heads)
    width = heads.query * heads.value_dim
    if model.attention_gate:
        gated = table.rows * width
        table.elementwise("attention_gate", "attention_projections", 3 * gated, 5 * gated, 2 * gated)
    if model.compression:
        width = _add_grouped_output(table, model.compression, width)
    table.linear("attention_output", "attention_projections", width, model.hidden, "row", model.output_bias)
    table.leave("attention_output", model.hidden)


def _add_projections(table: Table, model: Model, layer: Layer, heads: Heads) -> None:
    table.enter("qkv", model.hidden)
    if layer.mixer == "shared_kv":
        heads = heads._replace(kv=0)
    own_values = 0 if model.keys_as_values and not layer.window else heads.kv
    gates = heads.query if model.attention_gate else 0
    width = (heads.query + heads.kv) * heads.dim + (own_values + gates) * heads.value_dim
    table.linear("qkv", "attention_projections", model.hidden, width, "column", model.qkv_bias)
    if model.window and model.window.chunked and not layer.window:
        return  # Llama 4's full layers neither norm nor rotate.
    if model.qk_norm != "none":
        kind = "no_weights" if model.qk_norm == "no_weights" else model.norm
        for name, count in (("q_norm", heads.query), ("k_norm", heads.kv))[: 1 + (heads.kv > 0)]:
            together = count if model.qk_norm == "full" else 1
            table.norm(name, kind, together * heads.dim, table.rows * count // together)
    if model.value_norm and heads.kv:
        table.norm("v_norm", "no_weights", heads.value_dim, table.rows * heads.kv)
    if model.position == "rope":
        _add_rotary(table, "rotary", (heads.query + heads.kv) * heads.dim)


def _add_rotary(table: Table, name: str, width: int) -> None:
    table.elementwise(name, "attention_projections", 2 * table.rows * width, 2 * table.rows * width)


def _add_compressed_projections(
    table: Table, model: Model, compression: Compression, layer: Layer, heads: Heads
) -> None:
    part: Part = "attention_projections"
    table.linear("q_down", part, model.hidden, compression.q_lora_rank, "replicated")
    table.norm("q_norm", model.norm, compression.q_lora_rank)
    table.enter("q_up", compression.q_lora_rank + heads.dim)  # The one KV head travels with the queries.
    table.linear("q_up", part, compression.q_lora_rank, heads.query * heads.dim, "column")
    table.norm("q_head_norm", "no_weights", heads.dim, table.rows * heads.query)
    table.linear("kv_down", part, model.hidden, heads.dim, "replicated", keeps_input=False)
    table.norm("kv_norm", model.norm, heads.dim)
    _add_rotary(table, "rotary", (heads.query + 1) * heads.dim)
    if layer.mixer != "attention":
        ratio, overlap = compression_ratio(model, layer), layer.mixer == "compressed_sparse"
        add_compressor(table, "compressor", part, model.hidden, heads.dim, ratio, overlap)


def _add_grouped_output(table: Table, compression: Compression, width: int) -> int:
    """Each group of heads is narrowed by a matrix of its own. Returns the width after that."""
    # The values were rotated with the keys, so the output is rotated back. The kernel keeps it unrotated.
    _add_rotary(table, "output_rotary", width)
    table.amend(saved_bytes=table.rows * width * table.work.element_bytes)
    groups = share(compression.output_groups, table.work.sharding.tp)
    for _ in range(groups):
        table.linear("group_output", "attention_projections", width // groups, compression.output_rank, "row")
    return groups * compression.output_rank


def _add_latent_projections(table: Table, model: Model, mla: LatentAttention, heads: int) -> None:
    """The down projections are not sharded: each rank runs them on its own tokens."""
    part: Part = "attention_projections"
    if mla.q_lora_rank:
        table.linear("q_down", part, model.hidden, mla.q_lora_rank, "replicated", model.qkv_bias)
        table.norm("q_norm", model.norm, mla.q_lora_rank)
    q_width = mla.q_lora_rank or model.hidden
    table.enter("q_up", q_width)
    table.linear("q_up", part, q_width, heads * model.head_dim, "column")
    latent = mla.kv_lora_rank + mla.qk_rope_head_dim
    table.linear("kv_down", part, model.hidden, latent, "replicated", model.qkv_bias, keeps_input=False)
    table.norm("kv_norm", model.norm, mla.kv_lora_rank)
    table.enter("kv_up", latent)
    table.linear("kv_up", part, mla.kv_lora_rank, heads * (mla.qk_nope_head_dim + mla.v_head_dim), "column")
    # Queries, keys and values are put together again from their parts after the rotation.
    _add_rotary(table, "rotary", heads * (2 * model.head_dim + mla.v_head_dim))


def _add_causal_core(table: Table, model: Model, layer: Layer, heads: Heads) -> None:
    work, masks = table.work, layer_masks(model, layer)
    length = work.cached_tokens + work.tokens
    half_pairs = sum(mask.half_pairs(length) - mask.half_pairs(work.cached_tokens) for mask in masks)
    if (packed := work.kernels.packed_len) and work.kernels.attention == "flash":
        whole, rest = divmod(length, packed)
        half_pairs = sum(whole * mask.half_pairs(packed) + mask.half_pairs(rest) for mask in masks)
    kept, read = sum(mask.keys_kept(length) for mask in masks), sum(mask.keys_read(length) for mask in masks)
    if layer.mixer == "shared_kv":
        kept = 0
    keys = min(sum(length // mask.ratio for mask in masks), read + work.tokens - 1)
    scores = Scores(work.batch, *heads, work.tokens, keys, half_pairs)
    cache_width = heads.dim if model.compression else heads.kv * (heads.dim + heads.value_dim)
    if model.mla:
        # Every rank caches the whole latent. Decoding attends to it directly, as to one wide KV head.
        cache_width = model.mla.kv_lora_rank + model.mla.qk_rope_head_dim
        if work.cached_tokens:
            scores = scores._replace(kv_heads=1, head_dim=cache_width, v_head_dim=model.mla.kv_lora_rank)
    if work.sharding.cp > 1:
        scores = _cut_context(table, scores)
    has_sinks = model.attention_sinks or (layer.window and model.window and model.window.sinks)
    sinks, cached = heads.query if has_sinks else 0, work.batch * cache_width
    add_core(table, "attention_core", scores, model.attention_dropout, sinks, kept * cached, read * cached)
    if model.mla and masks[0].picked and not work.cached_tokens:
        _add_absorbed(table, scores, cache_width + model.mla.kv_lora_rank)


def _add_absorbed(table: Table, scores: Scores, latent_width: int) -> None:
    """Sparse kernels attend to the latent even in training, since all heads then share each key they fetch.
    The latent is wider than a head, and this is the arithmetic that it adds."""
    count, extra = scores.sequences * scores.heads, latent_width - scores.head_dim - scores.v_head_dim
    if extra > 0:
        flops = count * scores.half_pairs * extra
        table.operations.append(
            Op("absorbed_attention", "attention_core", "attention", 0, 0, flops=flops,
               backward_flops=2 * flops,
               shape=Shape(count, scores.queries, scores.head_dim, scores.keys), in_model_flops=False)
        )  # fmt: skip


def _cut_context(table: Table, scores: Scores) -> Scores:
    """Add context parallelism's traffic, and return this rank's part of the attention."""
    tp, cp = table.work.sharding.tp, table.work.sharding.cp
    head_bytes = table.rows * (scores.head_dim + scores.v_head_dim) * table.work.element_bytes
    if table.work.kernels.cp_type == "ring":
        # Keys and values go round the ring; in the backward pass their gradients go with them.
        size = scores.kv_heads * head_bytes
        table.transfer(Transfer("attention_ring", "cp", "send_recv", cp, tp, size, cp - 1, 2 * cp - 1, True))
        return scores._replace(queries=share(scores.queries, cp), half_pairs=share(scores.half_pairs, cp))
    heads, kv_heads = share(scores.heads, cp), share(scores.kv_heads, cp)
    size = cp * (heads + kv_heads) * head_bytes
    # Queries, keys, values and the output are exchanged one by one.
    table.transfer(Transfer("attention_exchange", "cp", "all_to_all", cp, tp, size / 4, 4, 4))
    # The kernel keeps its output as it was before the exchange, beside the projection's copy.
    exchanged, output = size / table.work.element_bytes, table.rows * scores.heads * scores.v_head_dim
    table.elementwise("attention_reorder", "attention_core", 2 * exchanged, 2 * exchanged, output)
    return scores._replace(heads=heads, kv_heads=kv_heads)


def add_core(
    table: Table,
    part: Part,
    scores: Scores,
    dropout: bool = False,
    sinks: int = 0,
    cache_elements: int = 0,
    cache_read_elements: int | None = None,
) -> None:
    """Scores, softmax and their product with the values. The output projection keeps the output."""
    sequences, heads, kv_heads, head_dim, v_head_dim, queries, keys, half_pairs = scores
    size, count = table.work.element_bytes, sequences * heads
    inputs = sequences * queries * (heads * head_dim + kv_heads * (head_dim + v_head_dim)) * size
    moved = inputs + count * queries * v_head_dim * size
    if table.work.kernels.attention == "flash":
        flops = count * half_pairs * (head_dim + v_head_dim)
        saved = inputs + count * queries * FP32_BYTES
        table.operations.append(
            Op("flash_attention", part, "attention", moved, 2 * moved, saved, sinks, sinks, flops, 2 * flops,
               Shape(count, queries, head_dim, keys), 2 * moved, cache_elements, cache_read_elements)
        )  # fmt: skip
        return
    # The unfused kernel works out the whole square and masks it afterwards.
    cells = count * queries * keys
    square = cells * size
    for name, shape, saved, cache in (
        (
            "attention_scores",
            Shape(count, queries, head_dim, keys),
            inputs,
            (cache_elements, cache_read_elements),
        ),
        ("attention_values", Shape(count, queries, keys, v_head_dim), 0, (0, None)),
    ):
        flops, traffic = 2 * count * queries * shape.k * shape.n, square + moved / 2
        table.operations.append(
            Op(name, part, "matmul", traffic, 2 * traffic, saved, 0, 0, flops, 2 * flops, shape, 0, *cache)
        )
    softmax = Op("softmax", part, "elementwise", 2 * square, 3 * square, square, sinks, sinks)
    table.operations.insert(-1, softmax._replace(workspace_bytes=2 * square))
    if dropout:
        traffic = 2 * square + cells
        table.operations.insert(
            -1, Op("attention_dropout", part, "elementwise", traffic, traffic, square + cells)
        )


def selective_bytes(op: Op) -> float:
    """What selective recompute drops of an operation. It still keeps the queries, keys and values."""
    if op.name == "flash_attention" and op.shape:
        return op.shape.products * op.shape.m * FP32_BYTES
    return op.saved_bytes if op.name in ("softmax", "attention_dropout") else 0
