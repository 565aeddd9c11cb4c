"""Parameter counts, read from the table of operations."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from pipeline.analytic.operations import block_table
from pipeline.analytic.table import Work
from pipeline.spec.kernels import Kernels
from pipeline.spec.model import Model, distinct_blocks
from pipeline.spec.vision import Images

UNPADDED = Kernels(vocab_multiple=1)


class Parameters(NamedTuple):
    total: int
    """As transformers counts: a tied table once, the vision tower included, MTP left out."""
    active: int
    """The total, less the routed experts that a token does not visit."""
    mtp: int
    by_part: Mapping[str, int]
    active_by_part: Mapping[str, int]


@lru_cache(maxsize=64)
def count_parameters(model: Model) -> Parameters:
    work = Work(1, 1, kernels=UNPADDED, images=Images())
    parts: Counter[str] = Counter()
    mtp = 0
    for block in distinct_blocks(model.blocks(work.images)):
        for op in block_table(model, block, work).operations:
            count = op.parameters
            if op.name == "logits" and op.shape and count and model.tied_embeddings:
                count -= op.shape.k * op.shape.n
            if block.role == "mtp":
                mtp += block.count * count
            elif count:
                parts[op.part] += block.count * count
    active = dict(parts)
    if model.experts and "routed_experts" in active:
        active["routed_experts"] = active["routed_experts"] * model.experts.top_k // model.experts.choices
    return Parameters(parts.total(), sum(active.values()), mtp, dict(parts), active)
