"""Training FLOPs, read from the table of operations: matrix products only, the masked half left out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.analytic.images import PatchGrid
from pipeline.analytic.operations import block_table
from pipeline.analytic.parameters import UNPADDED
from pipeline.analytic.table import Work
from pipeline.spec.model import Model, distinct_blocks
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


def count_flops(
    model: Model, sequences: Mapping[int, int], images: Images | None = None, packed_len: int | None = None
) -> Flops:
    """`sequences` says how many there are of each length. Each one holds `images`."""
    forward: Counter[str] = Counter()
    backward: Counter[str] = Counter()
    layers = 0
    blocks = distinct_blocks(model.blocks(images))
    for length, batch in sequences.items():
        work = Work(batch, length, kernels=UNPADDED._replace(packed_len=packed_len), images=images)
        for block in blocks:
            for op in block_table(model, block, work).operations:
                if op.flops and op.in_model_flops:
                    part = "mtp" if block.role == "mtp" else op.part
                    forward[part] += block.count * op.flops
                    backward[part] += 0 if block.frozen else block.count * op.backward_flops
                    layers += block.count * op.flops if block.role in LAYER_ROLES else 0
    return Flops(dict(forward), dict(backward), layers)


def step_flops(
    model: Model, seq_len: int, global_batch: int, images: Images | None = None, packed_len: int | None = None
) -> int:
    """The model FLOPs of one training step, for MFU. Recomputation is not in them."""
    return count_flops(model, {seq_len: global_batch}, images, packed_len).total


@dataclass(frozen=True)
class FlopsReport:
    """One training step. The rates are None without a step time, and the shares without a device too."""

    model: str
    sequences: int
    tokens: int
    flops: Flops
    recompute_flops: int = 0
    images: Images | None = None
    grid: PatchGrid | None = None
    image_encoder_flops: int = 0
    """Of one image: the tower and the projector."""
    device_seconds: float | None = None
    device: str | None = None
    dtype: str | None = None
    peak_flops_per_s: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def text_decoder_flops(self) -> int:
        return self.flops.total - self.flops.of(*VISION_PARTS, "mtp")

    @property
    def flops_per_device_s(self) -> float | None:
        return self.flops.total / self.device_seconds if self.device_seconds else None

    @property
    def mfu(self) -> float | None:
        return self._share_of_peak(self.flops.total)

    @property
    def hfu(self) -> float | None:
        return self._share_of_peak(self.flops.total + self.recompute_flops)

    def _share_of_peak(self, flops: int) -> float | None:
        if not (self.device_seconds and self.peak_flops_per_s):
            return None
        return flops / self.device_seconds / self.peak_flops_per_s
