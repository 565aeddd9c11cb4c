"""The low-precision recipes and the optimizers, as Transformer Engine and Megatron run them."""

from typing import NamedTuple


class Precision(NamedTuple):
    """A recipe runs the three products of each layer's matrices low. The embedding, the router and the head
    stay in 16 bits."""

    dtype: str
    """Of the products, as the kernel rates name it."""
    peak: str
    """The device's peak that it needs."""
    cast_bytes: float
    """Moved for each element of an input or a gradient, to make its low copy in both orientations."""
    scaled_by_block: bool
    """A block's scales run along one side, so the transposed copy is another quantisation."""
    needs_blackwell: bool = False


# Delayed scaling knows its scale beforehand. Current scaling first reads the tensor for its maximum, and
# NVFP4 also reads it again for the Hadamard transform of the transposed copy.
LOW_PRECISIONS = {
    "fp8-current": Precision("fp8", "fp8", 6, False),
    "fp8-delayed": Precision("fp8", "fp8", 4, False),
    "fp8-block": Precision("fp8-block", "fp8", 4.1, True),
    "mxfp8": Precision("mxfp8", "fp8", 4.3, True, True),
    "nvfp4": Precision("nvfp4", "fp4", 7.3, True, True),
}
PRECISIONS = ("bf16", "fp8", *LOW_PRECISIONS)
"""`bf16` leaves every product in the weights' type, and `fp8` is the device's usual recipe."""

GRAD_BYTES = {"fp32": 4, "bf16": 2}

MOMENT_BYTES = {"adam": 8, "adam-bf16": 4, "adam-8bit": 2, "muon": 4}
"""Per parameter, beside the fp32 master weights. Muon leaves the embedding and the head to Adam."""
