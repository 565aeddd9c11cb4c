"""The choices of implementation that change a block's cost but not the model."""

from typing import Literal, NamedTuple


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
    dispatch_by_node: bool = True
    """A token crosses the network once for each node that holds one of its experts, as with DeepEP."""
