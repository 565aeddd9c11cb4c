"""Times sends and collectives. All groups of one shape run at once, and share the wires as in training."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.plan import Plan, Transfer

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_SMALLEST_BYTES = 2**12
_LARGEST_BYTES = {"cpu": 2**24, "cuda": 2**30, "npu": 2**30}


def _group_sizes(limit: int) -> list[int]:
    return sorted({2**power for power in range(limit.bit_length())} | {limit})


def plan_transfers(
    ranks: int, ranks_per_node: int, device_kind: str, limit_bytes: int | None
) -> list[Transfer]:
    # A transfer has a buffer to send and one to receive, and the library may copy both.
    largest = min(_LARGEST_BYTES[device_kind], limit_bytes // 4 if limit_bytes else 2**62)
    sizes = [size for size in (_SMALLEST_BYTES * 4**step for step in range(16)) if size <= largest]
    transfers = []
    for nodes in _group_sizes(ranks // ranks_per_node):
        for group in (nodes * width for width in _group_sizes(ranks_per_node)):
            ops = () if group == 1 else ("send_recv", *_COLLECTIVES) if group == 2 else _COLLECTIVES
            # Each rank's share must be whole words.
            transfers += [
                Transfer(op, group, nodes, size - size % (4 * group))
                for op in ops
                for size in sizes
                if size >= 4 * group
            ]
    return transfers


def tile_ranks(ranks: int, ranks_per_node: int, group: int, nodes: int) -> list[list[int]]:
    """As many disjoint groups as fit, each with an equal share of its ranks on each of `nodes` nodes."""
    width = group // nodes
    return [
        [
            (first_node + node) * ranks_per_node + first + slot
            for node in range(nodes)
            for slot in range(width)
        ]
        for first_node in range(0, ranks // ranks_per_node - nodes + 1, nodes)
        for first in range(0, ranks_per_node - width + 1, width)
    ]


@functools.lru_cache(maxsize=None)
def own_group(tiles: tuple[tuple[int, ...], ...]) -> tuple[Any, tuple[int, ...]]:
    """This rank's process group among `tiles`, and its members. Every rank must call this."""
    rank = torch.distributed.get_rank()
    if torch.distributed.get_backend() == "fake":  # A trace has no other ranks, and may pretend to thousands.
        tiles = tuple(members for members in tiles if rank in members)
    groups = [(torch.distributed.new_group(list(members)), members) for members in tiles]
    return next((group for group in groups if rank in group[1]), (None, ()))


def _operation(
    transfer: Transfer, group: Any, members: tuple[int, ...], hardware: Hardware
) -> Callable[[], Any]:
    dist = torch.distributed
    whole = torch.zeros(
        transfer.bytes // hardware.dtype.itemsize, dtype=hardware.dtype, device=hardware.device
    )
    if transfer.op == "all_reduce":
        return lambda: dist.all_reduce(whole, group=group)
    if transfer.op == "send_recv":
        leads = dist.get_rank() == members[0]
        there_and_back = (dist.send, dist.recv) if leads else (dist.recv, dist.send)
        return lambda: [move(whole, members[leads], group=group) for move in there_and_back]
    if transfer.op == "all_to_all":
        received = torch.empty_like(whole)
        return lambda: dist.all_to_all_single(received, whole, group=group)
    share = whole[: len(whole) // transfer.ranks].clone()
    if transfer.op == "all_gather":
        return lambda: dist.all_gather_into_tensor(whole, share, group=group)
    return lambda: dist.reduce_scatter_tensor(share, whole, group=group)


def time_transfer(transfer: Transfer, plan: Plan, hardware: Hardware) -> dict[str, list[float]]:
    """Empty on a rank that is in no group. A send is half of a round trip."""
    ranks = torch.distributed.get_world_size()
    tiles = tile_ranks(ranks, hardware.ranks_per_node, transfer.ranks, transfer.nodes)
    group, members = own_group(tuple(map(tuple, tiles)))
    operation = _operation(transfer, group, members, hardware) if members else lambda: None
    # Ranks leave a barrier at slightly different times; several transfers in a row dilute that.
    in_a_row = 8 if transfer.bytes <= 2**18 else 1
    moves = in_a_row * (2 if transfer.op == "send_recv" else 1)
    times = []
    for _ in range(plan.warmup + plan.repeats):
        hardware.line_up()
        start = hardware.mark()
        for _ in range(in_a_row):
            operation()
        times.append(hardware.elapsed_us(start, hardware.mark()) / moves)
    return {"time_us": times[plan.warmup :]} if members else {}
