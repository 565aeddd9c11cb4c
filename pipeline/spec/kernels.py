"""The choices of implementation that change a block's cost but not the model."""

from typing import Literal, NamedTuple

GRAPH_SCOPES = ("attn", "mamba", "mlp", "moe", "moe_router", "moe_preprocess")
"""The parts of a layer that Megatron can capture in CUDA graphs of their own."""
PARTIAL_GRAPHS = tuple(scope for scope in GRAPH_SCOPES if scope != "moe")
"""All whose shapes do not depend on the routing."""


class Kernels(NamedTuple):
    """The defaults are Megatron's, with Transformer Engine."""

    attention: Literal["flash", "unfused"] = "flash"
    fused_cross_entropy: bool = False
    """The loss works in place on the logits, instead of keeping an fp32 softmax."""
    cp_type: Literal["ring", "all_to_all"] = "ring"
    vocab_multiple: int = 128
    """Each tp rank's share of the vocabulary is padded to a multiple of this."""
    compiled_loss: bool = False
    """Megatron's `native` fusion of the loss. It is not in place, and briefly holds a second fp32 copy."""
    precision: str = "bf16"
    """bf16, or a key of `LOW_PRECISIONS`."""
    fp8_attention: bool = False
    grad_bytes: float = 4
    """Of the buffer that micro-batches add their gradients to."""
    optimizer: str = "adam"
    graphed: tuple[str, ...] = ()
    """The `GRAPH_SCOPES` that replay a CUDA graph, or ("full",) for the whole step."""
    grouped_gemm: bool = True
    """Without it, each expert is a module of its own."""
    padded_experts: bool = False
    """Tokens are dropped or padded to a capacity, so the host need not wait for their counts."""
    packed_len: int | None = None
    """Flash attention stays within documents of this length."""
    eager: bool = False
    """PyTorch's own operations, one kernel each: norms and the loss work on fp32 copies, and all is kept."""
    keeps_gathered: bool = False
    """With sequence parallelism, a matrix keeps the whole input that was gathered for it."""
    per_op_recompute: bool = False
    """Selective recompute keeps attention and every second product, and reruns all else."""
    returns_logits: bool = False
    """The model hands its logits back beside the loss, so they outlive it."""
