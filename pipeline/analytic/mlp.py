"""The operations of a plain or gated MLP, and of a mixture of experts."""

from pipeline.analytic.table import FP32_BYTES, Op, Part, Shape, Table, Transfer, share
from pipeline.spec.model import Experts, Model


def add_mlp(
    table: Table, name: str, part: Part, hidden: int, ffn_hidden: int, gated: bool, bias: bool
) -> None:
    width = share(ffn_hidden, table.work.sharding.tp)
    table.enter(f"{name}_up", hidden)
    table.linear(f"{name}_up", part, hidden, (1 + gated) * width, "column", bias)
    add_activation(table, name, part, table.rows * width, gated)
    table.linear(f"{name}_down", part, width, hidden, "row", bias)
    table.leave(f"{name}_down", hidden)


def add_activation(table: Table, name: str, part: Part, outputs: int, gated: bool = False) -> None:
    """One fused kernel, which keeps its input. Unfused, the gate's result is kept too."""
    inputs = (1 + gated) * outputs
    kept = inputs + outputs * gated * table.work.kernels.eager
    table.elementwise(f"{name}_activation", part, inputs + outputs, 2 * inputs + outputs, kept)


def experts_hit(experts: Experts, tokens: int) -> float:
    """How many experts `tokens` tokens reach, on average, if routing is even."""
    return experts.count * (1 - (1 - experts.top_k / experts.choices) ** tokens)


def add_experts(table: Table, model: Model, experts: Experts) -> None:
    """Routing is taken to be even; the cost model applies any imbalance."""
    tp, sp, _, ep, etp = table.work.sharding
    hidden, size = experts.latent or model.hidden, table.work.element_bytes
    _add_router(table, model, experts)
    if experts.latent:
        table.linear(
            "latent_down",
            "expert_projections",
            model.hidden,
            hidden,
            "replicated",
            model.mlp_bias,
            keeps_input=False,
        )
    # A device sends away as many copies of tokens as it receives, so its rows do not depend on ep.
    sent = share(table.rows * experts.top_k * experts.count, tp * experts.choices)
    rows = sent * etp
    table.elementwise("dispatch", "routed_experts", 2 * rows * hidden, 2 * rows * hidden)
    table.transfer(
        Transfer("dispatch", "ep", "all_to_all", ep, etp, sent * hidden * size, 2, 2, copies=experts.top_k)
    )
    if sp or etp != tp:
        table.transfer(Transfer("experts_up", "etp", "all_gather", etp, 1, rows * hidden * size, 1, 1))
        table.transfer(Transfer("experts_down", "etp", "reduce_scatter", etp, 1, rows * hidden * size, 1, 1))
    width, held = share(experts.ffn_hidden, etp), share(experts.count, ep)
    hit = experts_hit(experts, share(rows * ep * experts.choices, experts.top_k * experts.count)) / ep
    _add_grouped(
        table, "experts_up", Shape(hit, rows / hit, hidden, (1 + model.gated_mlp) * width), rows, held, model
    )
    add_activation(table, "experts", "routed_experts", rows * width, model.gated_mlp)
    _add_grouped(table, "experts_down", Shape(hit, rows / hit, width, hidden), rows, held, model)
    table.elementwise("combine", "routed_experts", 2 * rows * hidden, 2 * rows * hidden)
    if experts.latent:
        table.linear("latent_up", "expert_projections", hidden, model.hidden, "replicated", model.mlp_bias)
    if experts.normed:
        for name in ("experts_norm", "experts_output_norm", "shared_output_norm"):
            table.norm(name, model.norm, model.hidden)
    if experts.shared_ffn_hidden:
        _add_shared(table, model, experts)
    elif not sp and etp == tp:
        # Every rank already has every token. With shared experts, their all-reduce carries this sum too.
        table.enter("experts_up", hidden)
        table.leave("experts_down", hidden)


def _add_router(table: Table, model: Model, experts: Experts) -> None:
    if experts.normed:
        table.norm("router_norm", model.norm, model.hidden)
    table.linear("router", "router", model.hidden, experts.choices, "replicated", experts.router_bias)
    scores = table.local_rows * experts.choices * FP32_BYTES / table.work.element_bytes
    table.elementwise("routing", "router", 6 * scores, 4 * scores, 2 * scores)
    if experts.normed:
        table.amend(parameters=experts.count)


def _add_grouped(table: Table, name: str, shape: Shape, rows: int, held: int, model: Model) -> None:
    size, k, n = table.work.element_bytes, shape.k, shape.n
    width = (model.experts and model.experts.latent) or model.hidden
    each, moved, flops = k * n + n * model.mlp_bias, rows * (k + n) * size, 2 * rows * k * n
    table.operations.append(
        Op(name, "routed_experts", "matmul", moved, 2 * moved, rows * k * size, held * each,
           shape.products * each, flops, 2 * flops, shape, moved + rows * width * size)
    )  # fmt: skip


def _add_shared(table: Table, model: Model, experts: Experts) -> None:
    first = len(table.operations)
    width = experts.shared_ffn_hidden
    add_mlp(table, "shared", "shared_experts", model.hidden, width, model.gated_mlp, model.mlp_bias)
    # The router already keeps the same input.
    table.operations[first] = table.operations[first]._replace(saved_bytes=0)
    if experts.shared_gate:
        table.linear("shared_gate", "shared_experts", model.hidden, 1, "replicated")
