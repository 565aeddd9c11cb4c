"""Hyper-connections: several residual streams, mixed by weights that depend on the token (DeepSeek-V4)."""

from pipeline.analytic.table import Table


def read_streams(table: Table, name: str, hidden: int, streams: int, writes: bool = True) -> None:
    """Weigh the streams into one input. If `writes`, also work out how the output goes back into them."""
    if streams == 1:
        return
    weights, elements = streams * (streams + 2) if writes else streams, table.local_rows * hidden
    table.linear(f"{name}_stream_weights", "residual", streams * hidden, weights, "replicated", bias=True)
    table.elementwise(
        f"{name}_read_streams", "residual", (streams + 1) * elements, (2 * streams + 1) * elements
    )
    table.amend(parameters=3 if writes else 1)  # A scale for each kind of weight.


def add_residual(table: Table, name: str, hidden: int, streams: int, dropout: bool) -> None:
    if streams == 1:
        table.residual(name, hidden, dropout)
        return
    elements = table.local_rows * hidden
    table.elementwise(name, "residual", (2 * streams + 1) * elements, (3 * streams + 2) * elements, elements)
    flops = 2 * streams**2 * elements
    table.amend(flops=flops, backward_flops=2 * flops)
