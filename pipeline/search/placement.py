"""Where ranks sit. Megatron numbers them tp, cp, ep, dp, pp, fastest first, and fills node after node."""

from functools import lru_cache


@lru_cache(maxsize=4096)
def most_nodes_spanned(width: int, devices: int, devices_per_node: int) -> int:
    """The most nodes that any run of `width` ranks touches, when such runs tile the cluster."""
    # Runs start at the same places on a node again after at most `devices_per_node` of them.
    starts = range(0, min(devices, width * devices_per_node), width)
    return max((start + width - 1) // devices_per_node - start // devices_per_node + 1 for start in starts)


def leaves_its_node(width: int, profiled_per_node: int, devices: int, devices_per_node: int) -> bool:
    """Whether a group that lay inside one node when it was profiled now spans several."""
    moved = width <= profiled_per_node != devices_per_node and devices % width == 0
    return moved and most_nodes_spanned(width, devices, devices_per_node) > 1


def replica_nodes(replicas: int, pp: int, devices: int, devices_per_node: int) -> int:
    """Nodes under one data-parallel group, dense or expert: it strides over the whole of its stage."""
    return min(replicas, most_nodes_spanned(devices // pp, devices, devices_per_node))


@lru_cache(maxsize=4096)
def crossings(pp: int, vpp: int, devices: int, devices_per_node: int) -> tuple[bool, ...]:
    """For each chunk but the last, whether any of its sends to the next chunk leaves the node."""
    width = devices // pp

    def crosses(stage: int, other: int) -> bool:
        low, high = sorted((stage, other))
        return low * width // devices_per_node != ((high + 1) * width - 1) // devices_per_node

    return tuple(crosses(chunk % pp, (chunk + 1) % pp) for chunk in range(pp * vpp - 1))
