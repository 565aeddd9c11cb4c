"""The columns and the bandwidth files that Tinker took over from Aceso."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.ingest.table import Row, read_grid
from pipeline.spec.errors import InputError
from pipeline.spec.profile import Block, BlockCost, LinkSample, Role
from pipeline.spec.units import GIB, MIB

COST_COLUMNS = (
    "forward_compute",
    "backward_compute",
    "output_size",
    "weights",
    "activations",
    "fwd_reserved",
    "bwd_reserved",
)
P2P_FILES = {"p2p_intra_node.csv": 1, "p2p_inter_node.csv": 2}
"""Each file, and the nodes that its two ranks sit on."""

_TINKER_CONSTANTS_GIB_PER_S = [3, 6, 9, 12, 15, 17, 18, 18, 18, 19, 19]


def dense_blocks(layers: int, layer_role: Role = "layer") -> tuple[Block, ...]:
    """The four kinds of block that both tools know, under our names."""
    return (
        Block("embedding", "embedding", 1),
        Block(layer_role, layer_role, layers),
        Block("final_norm", "final_norm", 1),
        Block("head", "head", 1),
    )


def block_cost(rows: Sequence[Row], failure_mark: float) -> BlockCost | None:
    """The cost of operators that run one after the other; None if any of them failed."""
    if any(
        row.number(column, minimum=-failure_mark) == failure_mark for row in rows for column in COST_COLUMNS
    ):
        return None

    def total(column: str) -> float:
        return round(sum(row.number(column) for row in rows), 6)

    # The allocator's growth is a difference of two readings, which can come out below zero.
    reserved = (row.number(column, minimum=-failure_mark) for row in rows for column in COST_COLUMNS[-2:])
    return BlockCost(
        forward_us=total("forward_compute"),
        backward_us=total("backward_compute"),
        output_bytes=to_bytes(rows[-1].number("output_size")),
        weight_bytes=to_bytes(total("weights")),
        activation_bytes=to_bytes(total("activations")),
        workspace_bytes=to_bytes(max(0, *reserved)),
    )


def to_bytes(mib: float) -> int:
    return round(mib * MIB)


def read_p2p(files: Mapping[str, Path]) -> list[LinkSample]:
    """Each file holds a row of sizes in MiB and a row of GiB/s; further pairs of rows are repeats."""
    samples = []
    for name, nodes in P2P_FILES.items():
        rows = list(read_grid(files[name])) if name in files else []
        rows = [row for row in rows if len(row.filled) > 1 or row.cell("1")[:1].isdigit()]  # not a title
        if name in files and (not rows or len(rows) % 2):
            raise InputError(f"{files[name]} needs a row of sizes in MiB, then a row of bandwidths in GiB/s.")
        for sizes, bandwidths in zip(rows[::2], rows[1::2], strict=True):
            samples += _p2p_samples(sizes, bandwidths, nodes)
    return samples


def _p2p_samples(sizes: Row, bandwidths: Row, nodes: int) -> list[LinkSample]:
    if sizes.filled != bandwidths.filled:
        raise bandwidths.error(None, f"{len(bandwidths.filled)} bandwidths for {len(sizes.filled)} sizes.")
    rates = [bandwidths.number(column, minimum=1e-6) for column in sizes.filled]
    assumed = rates == _TINKER_CONSTANTS_GIB_PER_S
    sent = [to_bytes(sizes.number(column, minimum=1 / MIB)) for column in sizes.filled]
    return [
        LinkSample("send_recv", 2, nodes, size, size / (rate * GIB) * 1e6, assumed)
        for size, rate in zip(sent, rates, strict=True)
    ]
