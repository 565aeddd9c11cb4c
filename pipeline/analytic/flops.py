"""Training FLOPs, read from the table of operations: matrix products only, the masked half left out."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from pipeline.analytic.operations import block_table
from pipeline.analytic.parameters import UNPADDED
from pipeline.analytic.table import Work
from pipeline.spec.model import Model
from pipeline.spec.profile import LAYER_ROLES
from pipeline.spec.vision import Images

VISION_PARTS = ("vision", "projector")


class Flops(NamedTuple):
    """By part. An MTP block counts as the one part `mtp`."""

    forward: Mapping[str, int]
    backward: Mapping[str, int]
    full_recompute: int
    """The forward pass of the decoder layers."""

    def of(self, *parts: str) -> int:
        return sum(self.forward.get(part, 0) + self.backward.get(part, 0) for part in parts)

    @property
    def total(self) -> int:
        return self.of(*self.forward)

    @property
    def selective_recompute(self) -> int:
        return self.forward.get("attention_core", 0)


def count_flops(model: Model, sequences: Mapping[int, int], images: Images | None = None) -> Flops:
    """`sequences` says how many there are of each length. Each one holds `images`."""
    forward: Counter[str] = Counter()
    backward: Counter[str] = Counter()
    layers = 0
    copies = Counter[str]()
    blocks = {}
    for block in model.blocks(images):
        blocks[block.name] = block
        copies[block.name] += block.count
    for length, batch in sequences.items():
        work = Work(batch, length, kernels=UNPADDED, images=images)
        for name, block in blocks.items():
            for op in block_table(model, block, work).operations:
                if op.flops:
                    part = "mtp" if block.role == "mtp" else op.part
                    forward[part] += copies[name] * op.flops
                    backward[part] += 0 if block.frozen else copies[name] * op.backward_flops
                    layers += copies[name] * op.flops if block.role in LAYER_ROLES else 0
    return Flops(dict(forward), dict(backward), layers)


def step_flops(model: Model, seq_len: int, global_batch: int, images: Images | None = None) -> int:
    """The model FLOPs of one training step, for MFU. Recomputation is not in them."""
    return count_flops(model, {seq_len: global_batch}, images).total
