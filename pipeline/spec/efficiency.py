"""The constants that turn a spec sheet's peaks into times."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Efficiency:
    matmul: float = 0.78
    """The share of peak FLOP/s that a large, well-aligned matrix product reaches."""
    matmul_half_side: float = 120.0
    """A product with one side this short reaches half of that."""
    misaligned: float = 0.6
    """The share that is left when a side is not a multiple of 8."""
    attention: float = 0.6
    attention_backward: float = 0.42
    """Flash attention's share of peak. Its backward pass also reruns the scores, which are not counted."""
    attention_half_length: float = 600.0
    """Over a sequence this short, flash attention reaches half of that."""
    memory: float = 0.8
    """The share of the memory bandwidth that a kernel reaches."""
    kernel_us: float = 3.0
    """What each kernel adds on the device, whatever its size."""
    launch_us: float = 35.0
    """What the host needs to issue one operation. A block is never faster than its host."""
    intra_node: float = 0.78
    inter_node: float = 0.85
    """The share of a link's bandwidth that a large transfer reaches."""
    collective_us: float = 10.0
    """What each collective costs to start."""
    intra_node_latency_us: float = 1.5
    inter_node_latency_us: float = 12.0
    """Per hop."""
    concurrent_hidden: float = 0.7
    """The share that is hidden of the transfers which the framework always runs beside compute."""
    optimizer_moved_bytes: float = 42.0
    """Read and written per parameter by Adam, the gradient norm and the copy back to the weights."""
