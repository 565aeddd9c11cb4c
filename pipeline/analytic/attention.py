"""The operations of attention: MHA, GQA, MQA and MLA, with flash or unfused kernels."""

from typing import NamedTuple

from pipeline.analytic.table import FP32_BYTES, Op, Part, Shape, Table, Transfer, share
from pipeline.spec.model import LatentAttention, Model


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


def add_attention(table: Table, model: Model, window: int | None) -> None:
    heads = share(model.heads, table.work.sharding.tp)
    # With fewer KV heads than ranks, each rank holds a copy of the one that its queries need.
    kv_heads = heads if model.mla else share(model.kv_heads, table.work.sharding.tp)
    if model.mla:
        _add_latent_projections(table, model, model.mla, heads)
    else:
        _add_projections(table, model, heads, kv_heads)
    _add_causal_core(table, model, window, heads, kv_heads)
    width = heads * model.v_head_dim
    table.linear("attention_output", "attention_projections", width, model.hidden, "row", model.output_bias)
    table.leave("attention_output", model.hidden)


def _add_projections(table: Table, model: Model, heads: int, kv_heads: int) -> None:
    table.enter("qkv", model.hidden)
    width = (heads + 2 * kv_heads) * model.head_dim
    table.linear("qkv", "attention_projections", model.hidden, width, "column", model.qkv_bias)
    if model.qk_norm != "none":
        for name, count in (("q_norm", heads), ("k_norm", kv_heads)):
            together = count if model.qk_norm == "full" else 1
            table.norm(name, model.norm, together * model.head_dim, table.rows * count // together)
    if model.position == "rope":
        rotated = table.rows * (heads + kv_heads) * model.head_dim
        table.elementwise("rotary", "attention_projections", 2 * rotated, 2 * rotated)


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
    joined = table.rows * heads * (2 * model.head_dim + mla.v_head_dim)
    table.elementwise("rotary", part, 2 * joined, 2 * joined)


def _causal_half_pairs(length: int, window: int | None) -> int:
    """The masked triangle counts as half of the square, and a window cuts a smaller triangle off it."""
    return length**2 - (max(0, length - window) ** 2 if window else 0)


def _add_causal_core(table: Table, model: Model, window: int | None, heads: int, kv_heads: int) -> None:
    work = table.work
    cp, length = work.sharding.cp, work.cached_tokens + work.tokens
    half_pairs = _causal_half_pairs(length, window) - _causal_half_pairs(work.cached_tokens, window)
    kept = min(length, window or length)
    keys = min(length, kept + work.tokens - 1)
    scores = Scores(
        work.batch, heads, kv_heads, model.head_dim, model.v_head_dim, work.tokens, keys, half_pairs
    )
    cache_width = kv_heads * (model.head_dim + model.v_head_dim)
    if model.mla:
        # Every rank caches the whole latent. Decoding attends to it directly, as to one wide KV head.
        cache_width = model.mla.kv_lora_rank + model.mla.qk_rope_head_dim
        if work.cached_tokens:
            scores = scores._replace(kv_heads=1, head_dim=cache_width, v_head_dim=model.mla.kv_lora_rank)
    if cp > 1:
        scores = _cut_context(table, scores)
    sinks = heads if model.attention_sinks else 0
    add_core(table, "attention_core", scores, model.attention_dropout, sinks, work.batch * kept * cache_width)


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
    table: Table, part: Part, scores: Scores, dropout: bool = False, sinks: int = 0, cache_elements: int = 0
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
               Shape(count, queries, head_dim, keys), 2 * moved, cache_elements)
        )  # fmt: skip
        return
    # The unfused kernel works out the whole square and masks it afterwards.
    cells = count * queries * keys
    square = cells * size
    for name, shape, saved, cache in (
        ("attention_scores", Shape(count, queries, head_dim, keys), inputs, cache_elements),
        ("attention_values", Shape(count, queries, keys, v_head_dim), 0, 0),
    ):
        flops, traffic = 2 * count * queries * shape.k * shape.n, square + moved / 2
        table.operations.append(
            Op(name, part, "matmul", traffic, 2 * traffic, saved, 0, 0, flops, 2 * flops, shape, 0, cache)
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
