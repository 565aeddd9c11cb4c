"""The operations of the mixers that carry a state: Mamba-2 and the gated delta net.

Training cuts the sequence into chunks. Within a chunk the mixer is a small causal attention, and a state
passes from chunk to chunk. The `scan` operations are the Triton kernels of mamba-ssm and of
flash-linear-attention, one for one. They wait for memory, not for arithmetic, so what matters is what each
reads and writes. What is kept for the backward pass follows megatron-core's MambaMixer and GatedDeltaNet.
"""

from pipeline.analytic.masks import squared_runs
from pipeline.analytic.table import FP32_BYTES, Op, Table, Transfer, share
from pipeline.spec.mixers import DeltaNet, Mamba

_DELTA_CHUNK = 64
_BACKWARD_TRAFFIC = 3
"""A scan's backward pass works out the chunks' states again, and then has twice the forward's to move."""


def add_mamba(table: Table, hidden: int, mamba: Mamba) -> None:
    tp = table.work.sharding.tp
    heads, groups = share(mamba.heads, tp), share(mamba.groups, tp)
    inner, b_width = heads * mamba.head_dim, groups * mamba.state
    _add_input(table, hidden, 2 * inner + 2 * b_width + heads, mamba.bias)
    _add_convolution(table, inner + 2 * b_width, mamba.conv_kernel, mamba.conv_bias)
    state, rows = inner * mamba.state, table.rows
    if _is_decoding(table, mamba.chunk):
        _add_scan(table, "state_update", 2 * inner + 2 * b_width, 4 * rows * state)
    else:
        wide, half_pairs = FP32_BYTES / table.work.element_bytes, _half_pairs(table, mamba.chunk)
        states, scores = state / mamba.chunk, wide * groups * mamba.chunk
        _add_scan(table, "chunk_decay", heads * (1 + 2 * wide))
        _add_scan(table, "chunk_state", inner + b_width + wide * states, 2 * rows * state)
        _add_scan(table, "state_passing", (wide + 1) * states)
        _add_scan(table, "chunk_scores", 2 * b_width + scores, half_pairs * b_width)
        _add_scan(
            table,
            "chunk_output",
            4 * inner + b_width + scores + states,
            half_pairs * inner + 2 * rows * state,
        )
        table.amend(workspace_bytes=rows * (2 * states * FP32_BYTES + 4 * inner * table.work.element_bytes))
    # It keeps the gate, the step sizes and its ungated output. Each head has a decay, a skip and a step bias.
    _keep_state(table, state, saved=2 * inner + heads, parameters=3 * heads)
    table.norm("recurrent_norm", "rmsnorm", inner, rows)
    _add_output(table, hidden, inner, mamba.bias)


def add_delta_net(table: Table, hidden: int, net: DeltaNet) -> None:
    tp, rows = table.work.sharding.tp, table.rows
    heads = share(net.value_heads, tp)
    narrow_keys, values = share(net.key_heads, tp) * net.key_head_dim, heads * net.value_head_dim
    _add_input(table, hidden, 2 * narrow_keys + 2 * values + 2 * heads)
    _add_convolution(table, 2 * narrow_keys + values, net.conv_kernel)
    # Queries and keys are scaled to unit length, and repeated for each value head.
    keys, state = heads * net.key_head_dim, values * net.key_head_dim
    moved = rows * 2 * (3 * narrow_keys + keys + values)
    table.elementwise("unit_keys", "recurrent", moved, moved, rows * 2 * narrow_keys)
    triangle = heads * _DELTA_CHUNK
    if _is_decoding(table, _DELTA_CHUNK):
        _add_scan(table, "state_update", 2 * keys + 2 * values, 6 * rows * state)
    else:
        wide, half_pairs = FP32_BYTES / table.work.element_bytes, _half_pairs(table, _DELTA_CHUNK)
        states = state / _DELTA_CHUNK
        _add_scan(table, "chunk_decay", 2 * wide * heads)
        _add_scan(table, "chunk_scores", keys + wide * triangle, half_pairs * keys)
        _add_scan(table, "chunk_inverse", (wide + 1) * triangle)
        _add_scan(table, "chunk_solve", 2 * (keys + values) + triangle, half_pairs * (keys + values))
        _add_scan(table, "chunk_state", 2 * (keys + values) + states, 4 * rows * state)
        _add_scan(
            table,
            "chunk_output",
            2 * (keys + values) + states,
            half_pairs * (keys + values) + 2 * rows * state,
        )
        table.amend(workspace_bytes=rows * (2 * states + 4 * (keys + values)) * table.work.element_bytes)
    _keep_state(table, state, saved=2 * keys + values + triangle + 2 * heads, parameters=2 * heads)
    table.norm("recurrent_norm", "rmsnorm", net.value_head_dim, rows * heads)
    table.elementwise("recurrent_gate", "recurrent", 3 * rows * values, 5 * rows * values, 2 * rows * values)
    _add_output(table, hidden, values)


def _is_decoding(table: Table, chunk: int) -> bool:
    return table.work.cached_tokens > 0 and table.work.tokens < chunk


def _half_pairs(table: Table, chunk: int) -> int:
    """Twice the pairs of tokens in one chunk that the causal mask allows, over this rank's share."""
    work = table.work
    return work.batch * share(squared_runs(work.tokens, chunk), work.sharding.cp)


def _add_input(table: Table, hidden: int, width: int, bias: bool = False) -> None:
    table.enter("recurrent_input", hidden)
    table.linear("recurrent_input", "recurrent", hidden, width, "column", bias)
    _exchange_context(table, "recurrent_input", width)


def _add_output(table: Table, hidden: int, width: int, bias: bool = False) -> None:
    _exchange_context(table, "recurrent_output", width)
    table.linear("recurrent_output", "recurrent", width, hidden, "row", bias)
    table.leave("recurrent_output", hidden)


def _exchange_context(table: Table, name: str, width: int) -> None:
    """A scan needs whole sequences, so cp ranks trade their tokens for a share of the heads, and back."""
    sharding, elements = table.work.sharding, table.rows * width
    if sharding.cp > 1:
        size = elements * table.work.element_bytes
        table.transfer(Transfer(name, "cp", "all_to_all", sharding.cp, sharding.tp, size, 1, 1))
        table.elementwise(f"{name}_reorder", "recurrent", 2 * elements, 2 * elements)


def _add_convolution(table: Table, width: int, kernel: int, bias: bool = False) -> None:
    """Over each channel's last `kernel` tokens. It is no matrix product, so it counts no FLOPs."""
    elements, parameters = table.rows * width, width * (kernel + bias)
    table.elementwise("convolution", "recurrent", 2 * elements, 5 * elements, elements)
    last_tokens = table.work.batch * (kernel - 1) * width * table.work.element_bytes
    table.amend(parameters=parameters, parameters_read=parameters, state_bytes=last_tokens)


def _add_scan(table: Table, name: str, moved: float, flops: int = 0) -> None:
    """`moved` is in activations for each token."""
    size = moved * table.rows * table.work.element_bytes
    table.operations.append(
        Op(name, "recurrent", "scan", size, _BACKWARD_TRAFFIC * size, flops=flops, backward_flops=2 * flops)
    )


def _keep_state(table: Table, state: int, saved: int, parameters: int) -> None:
    """The published configs keep the state in fp32."""
    table.amend(
        saved_bytes=table.rows * saved * table.work.element_bytes,
        parameters=parameters,
        state_bytes=table.work.batch * state * FP32_BYTES,
    )
