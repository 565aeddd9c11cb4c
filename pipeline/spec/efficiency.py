"""The constants that turn the rates of kernels, timed alone, into the times of training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Efficiency:
    """The defaults are first guesses. `planning/constants.toml` has the values fitted to real runs."""

    matmul: float = 0.95
    """The share of its rate that a matrix product keeps in a long run."""
    throttling: float = 0.1
    throttling_exponent: float = 3.0
    """The power limit adds `throttling` to a kernel's time at 1 TFLOP/s a watt, and more by this power."""
    low_throttling: float = 0.7
    moe_throttling: float = 0.7
    """The part of that which low-precision products pay, and a model with experts, whose steps draw less."""
    fp8_matmul: float = 1.0
    block_matmul: float = 1.0
    """Multiply `matmul` for all low-precision products, and again for those with block scales."""
    misaligned: float = 0.15
    """The share that is left when a side is not a multiple of 8."""
    grouping: float = 0.7
    """The share that training pays of what grouped products lose to single ones in the kernel timings."""
    attention: float = 1.0
    attention_backward: float = 1.0
    """The share of its rate that flash attention keeps, and the share of that in the backward pass."""
    scan_passes: float = 1.5
    """Bytes really moved by a recurrent layer's convolution and scan, over those counted."""
    memory: float = 1.0
    """The share of a plain copy's speed that other kernels reach. It is for users to set, and not fitted."""
    elementwise_passes: float = 1.2
    loss_passes: float = 1.2
    cast_passes: float = 1.0
    permute_passes: float = 1.0
    """Bytes really moved over those counted: in elementwise work, the loss, casts, and sorting by expert."""
    accumulation_passes: float = 0.7
    """The share of the reading and writing of the gradients' sum, each micro-batch, that no product hides."""
    optimizer_passes: float = 1.3
    """Bytes really moved by the optimizer, the gradient norm and the copy back, over those counted."""
    kernel_us: float = 4.0
    """What each operation adds on the device, whatever its size."""
    routing_us: float = 150.0
    """The same for routing tokens to experts, which takes many small kernels."""
    expert_kernel_us: float = 5.0
    """In low precision, what each expert adds to a grouped product: its tokens are padded and cast apart."""
    launch_us: float = 120.0
    """What the host needs to issue one of Transformer Engine's modules: a linear layer, or attention."""
    module_launch: float = 1.0
    bare_launch: float = 0.25
    backward_launch: float = 1.5
    transfer_launch: float = 0.5
    cast_launch: float = 1.0
    routing_launch: float = 12.0
    expert_launch: float = 0.2
    """As multiples of that: this framework's modules, any other operation, the backward pass, a transfer,
    a product's casts, routing, and each expert."""
    fused_routing_launch: float = 0.7
    """The share of routing's calls that is left with DeepEP or HybridEP."""
    graphed_routing: float = 0.4
    """The share of them that graphs of the router and the dispatcher's preparation save."""
    ep_overlap_launch: float = 8.0
    """The calls that expert overlap adds, as it schedules each layer in several parts."""
    host_sharpness: float = 6.0
    """The exponent of the norm that joins the host's time and the device's: if large, their maximum."""
    synced_sharpness: float = 2.5
    """The same in a layer where the host waits for the counts of tokens, and so cannot run ahead."""
    intra_node: float = 1.0
    """The share of a collective's rate that it keeps inside a block."""
    inter_node: float = 0.85
    """The share of the network's bandwidth that a large transfer reaches."""
    exchange: float = 0.9
    network_exchange: float = 0.9
    """Multiply those two for the experts' traffic, where every rank sends to every other."""
    collective_us: float = 15.0
    """What each collective inside a block adds to its time alone: ranks reach it at different moments."""
    inter_node_latency_us: float = 12.0
    """For each doubling of the nodes."""
    concurrent_hidden: float = 0.7
    """The share that is hidden of the transfers which the framework always runs beside a product."""
    overlap_hidden: float = 0.6
    """The same for the remaining tensor-parallel traffic, with tp overlap on."""
    ring_hidden: float = 0.7
    """The same for context parallelism's ring, beside attention."""
