"""The table of operations: what each block holds, computes, moves, keeps and sends.

Parameter counts, FLOPs, estimated profiles and inference all read it. It knows nothing of devices.
What is kept for the backward pass follows megatron-core with Transformer Engine.
"""

from pipeline.analytic.attention import add_attention
from pipeline.analytic.mlp import add_activation, add_experts, add_mlp
from pipeline.analytic.recurrent import add_delta_net, add_mamba
from pipeline.analytic.streams import add_residual, read_streams
from pipeline.analytic.table import FP32_BYTES, Table, Transfer, Work, share
from pipeline.analytic.vision import vision_table
from pipeline.spec.model import Layer, Model
from pipeline.spec.profile import Block


def block_table(model: Model, block: Block, work: Work) -> Table:
    """One of `block`'s copies, on one device. A frozen block's table is the same as a trained one's."""
    if block.role in ("vision_layer", "projector"):
        assert model.vision and work.images, "vision blocks exist only with a tower and images"
        return vision_table(model.vision, model.hidden, block, work, work.images)
    table = Table(work, work.batch * share(work.tokens, work.sharding.cp))
    table.output_bytes = table.local_rows * model.hidden * work.element_bytes
    if block.role != "final_norm":
        table.output_bytes *= model.residual_streams
    if block.role == "embedding":
        _add_embedding(table, model)
    elif block.role == "mtp":
        _add_mtp(table, model)
    elif block.role == "final_norm":
        _add_final_norm(table, model)
    elif block.role == "head":
        _add_head(table, model)
        table.output_bytes = table.rows * FP32_BYTES
    else:
        add_layer(table, model, model.layer_kind(block.name))
    return table


def _vocab_share(model: Model, work: Work) -> int:
    multiple = work.kernels.vocab_multiple
    return share(model.vocab, work.sharding.tp * multiple) * multiple


def _add_lookup(table: Table, model: Model, owns_table: bool = True) -> None:
    width, size = model.embedding_dim or model.hidden, table.work.element_bytes
    entries, looked_up = _vocab_share(model, table.work) * width, table.rows * width
    # The backward pass fills a gradient of the whole table, and adds it to the fp32 one.
    dense_gradient = entries * (2 + 2 * FP32_BYTES / size)
    table.elementwise("lookup", "embedding", looked_up, looked_up + dense_gradient)
    table.amend(
        parameters=entries * owns_table,
        parameters_read=min(entries, looked_up),
        workspace_bytes=entries * size,
    )
    table.leave("lookup", width)


def _add_embedding(table: Table, model: Model) -> None:
    _add_lookup(table, model)
    if model.embedding_dim:
        table.linear("project_in", "embedding", model.embedding_dim, model.hidden, "replicated")
    if model.position == "learned" or model.hidden_dropout:
        table.residual("positions", model.hidden, model.hidden_dropout, "embedding")
    if model.position == "learned":
        table.amend(parameters=(model.max_positions + model.extra_positions) * model.hidden)
    if model.embedding_norm:
        table.norm("embedding_norm", model.norm, model.hidden)
    if model.layer_input_dim:
        _add_layer_inputs(table, model)


def _add_layer_inputs(table: Table, model: Model) -> None:
    """Each layer's own input: a row of a second table, plus a projection of the token's embedding."""
    width = model.layers * model.layer_input_dim
    entries, looked_up = share(model.layer_input_vocab, table.work.sharding.tp) * width, table.rows * width
    table.elementwise("layer_lookup", "embedding", looked_up, looked_up + 2 * entries)
    table.amend(parameters=entries, parameters_read=min(entries, looked_up))
    table.leave("layer_lookup", width)
    table.linear("layer_inputs", "embedding", model.hidden, width, "replicated")
    table.norm("layer_inputs_norm", model.norm, model.layer_input_dim, table.local_rows * model.layers)


def add_layer(table: Table, model: Model, layer: Layer) -> None:
    if layer.moe and model.experts and model.experts.shortcut:
        for _ in range(2):
            add_layer(table, model, layer._replace(feed_forward="mlp"))
        add_experts(table, model, model.experts)
        return
    if layer.mixer != "none":
        _add_mixer(table, model, layer)
    if layer.feed_forward != "none":
        _add_feed_forward(table, model, layer)
    if model.layer_input_dim:
        table.linear("layer_input_gate", "mlp", model.hidden, model.layer_input_dim, "replicated")
        add_activation(table, "layer_input", "mlp", table.local_rows * model.layer_input_dim, gated=True)
        table.linear("layer_input", "mlp", model.layer_input_dim, model.hidden, "replicated")
        table.norm("layer_input_norm", model.norm, model.hidden)
        table.residual("layer_input_residual", model.hidden, False)


def _add_mixer(table: Table, model: Model, layer: Layer) -> None:
    hidden, streams = model.hidden, model.residual_streams
    read_streams(table, "attention", hidden, streams)
    table.norm("attention_norm", model.norm, hidden)
    if layer.mixer == "mamba" and model.mamba:
        add_mamba(table, hidden, model.mamba)
    elif layer.mixer == "delta_net" and model.delta_net:
        add_delta_net(table, hidden, model.delta_net)
    else:
        add_attention(table, model, layer)
    add_residual(table, "attention_residual", hidden, streams, model.hidden_dropout)


def _add_feed_forward(table: Table, model: Model, layer: Layer) -> None:
    hidden, streams = model.hidden, model.residual_streams
    read_streams(table, "mlp", hidden, streams)
    # A layer with one norm feeds attention and the MLP side by side; one with four norms their outputs too.
    for index in range(1, model.norms_per_layer):
        table.norm("mlp_norm" if index == 1 else "output_norm", model.norm, hidden)
    if layer.moe and model.experts:
        add_experts(table, model, model.experts)
    else:
        width = (layer.mixer == "shared_kv" and model.shared_kv_ffn_hidden) or model.ffn_hidden
        add_mlp(table, "mlp", "mlp", hidden, width, model.gated_mlp, model.mlp_bias)
    add_residual(table, "mlp_residual", hidden, streams, model.hidden_dropout)


def _add_final_norm(table: Table, model: Model) -> None:
    read_streams(table, "final", model.hidden, model.residual_streams, writes=False)
    if model.final_norm:
        table.norm("final_norm", model.norm, model.hidden)
    if model.embedding_dim:
        table.linear("project_out", "head", model.hidden, model.embedding_dim, "replicated")


def _add_head(table: Table, model: Model, owns_table: bool = True) -> None:
    """The operation named `loss` is for training only."""
    work = table.work
    width, vocab = model.embedding_dim or model.hidden, _vocab_share(model, work)
    table.enter("logits", width)
    table.linear("logits", "head", width, vocab, "column", model.head_bias)
    if not owns_table:
        table.amend(parameters=0)
    logits = table.rows * vocab
    if work.kernels.fused_cross_entropy:
        # It overwrites the logits with their gradient, so that is no longer a second buffer.
        table.amend(workspace_bytes=(table.rows + vocab) * width * work.element_bytes)
        table.elementwise("loss", "head", 3 * logits, 2 * logits, logits)
    else:
        # The logits are copied to fp32, and passed over for the maximum, shift, exponent, sum and quotient.
        wide = logits * FP32_BYTES / work.element_bytes
        # Compiling joins those five passes into three.
        forward, backward = (5, 2) if work.kernels.compiled_loss else (9, 3)
        table.elementwise("loss", "head", logits + forward * wide, logits + backward * wide, wide)
        table.amend(workspace_bytes=logits * (work.element_bytes + FP32_BYTES * work.kernels.compiled_loss))
        if work.kernels.eager:  # The gradients of the log-softmax and of its input are both in fp32.
            copies = 2 + (work.sharding.tp > 1)  # The parallel loss also makes the softmax anew.
            table.amend(
                workspace_bytes=logits
                * (copies * FP32_BYTES + work.kernels.returns_logits * work.element_bytes)
            )
    table.transfer(Transfer("loss", "tp", "all_reduce", work.sharding.tp, 1, table.rows * FP32_BYTES, 3, 0))


def _add_mtp(table: Table, model: Model) -> None:
    """A further layer on the hidden state and the next token. It borrows the embedding and the head."""
    hidden = model.hidden
    _add_lookup(table, model, owns_table=False)
    table.norm("token_norm", model.norm, hidden)
    table.norm("hidden_norm", model.norm, hidden)
    table.enter("mtp_projection", 2 * hidden)
    table.linear(
        "mtp_projection", "mtp_projection", 2 * hidden, share(hidden, table.work.sharding.tp), "column"
    )
    size = table.rows * hidden * table.work.element_bytes
    table.transfer(Transfer("mtp_projection", "tp", "all_gather", table.work.sharding.tp, 1, size, 1, 1))
    add_layer(table, model, model.mtp_layer)
    read_streams(table, "final", hidden, model.residual_streams, writes=False)
    table.norm("final_norm", model.norm, hidden)
    _add_head(table, model, owns_table=False)
