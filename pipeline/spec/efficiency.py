"""The constants that turn a spec sheet's peaks into times."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Efficiency:
    """The defaults are first guesses. `accuracy.defaults` has the values that were fitted to real runs."""

    matmul: float = 0.78
    """The share of peak FLOP/s that a large, well-aligned matrix product reaches."""
    matmul_half_depth: float = 200.0
    """A product that sums over so few terms reaches half of that."""
    matmul_half_outputs: float = 5e5
    """So does one with so few outputs, as its last wave of tiles leaves processors idle."""
    misaligned: float = 0.2
    """The share that is left when a side is not a multiple of 8."""
    grouped: float = 0.85
    """The share that is left for the experts' products, which differ in size."""
    attention: float = 0.6
    """Flash attention's share of peak in the forward pass."""
    attention_backward: float = 0.75
    """The share of that in the backward pass, which reruns the scores without counting them."""
    attention_half_length: float = 600.0
    """Over a sequence this short, flash attention reaches half of that."""
    memory: float = 0.8
    """The share of the memory bandwidth that a kernel reaches."""
    elementwise_passes: float = 1.2
    loss_passes: float = 1.2
    """Bytes really moved over those that fused kernels would move: in elementwise work, and in the loss."""
    accumulation_bytes: float = 5.0
    """Moved per parameter and micro-batch to add its gradient to the sum, beyond what compute hides."""
    kernel_us: float = 3.0
    """What each kernel adds on the device, whatever its size."""
    routing_us: float = 400.0
    """The same for routing tokens to experts: many small kernels, and the host waits for their counts."""
    launch_us: float = 65.0
    """What the host needs to issue one operation of the forward pass."""
    backward_launch: float = 1.5
    transfer_launch: float = 0.3
    routing_launch: float = 15.0
    """The same for the backward pass, for a transfer and for routing to experts, as multiples of that."""
    host_sharpness: float = 6.0
    """The exponent of the norm that joins the host's time and the device's: if large, their maximum."""
    intra_node: float = 0.78
    inter_node: float = 0.85
    """The share of a link's bandwidth that a large transfer reaches."""
    collective_us: float = 20.0
    """What each collective costs to start."""
    intra_node_latency_us: float = 1.5
    inter_node_latency_us: float = 12.0
    """Per hop."""
    concurrent_hidden: float = 0.6
    """The share that is hidden of the transfers which the framework always runs beside compute."""
    overlap_hidden: float = 0.7
    """The share of the remaining tensor-parallel traffic that switching overlap on hides."""
    optimizer_moved_bytes: float = 42.0
    """Read and written per parameter by Adam, the gradient norm and the copy back to the weights."""
