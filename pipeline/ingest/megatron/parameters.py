"""Checks the model that was read from a dump against the parameter counts that the log prints."""

import re
from collections.abc import Mapping

from pipeline.analytic.operations import block_table
from pipeline.analytic.parameters import count_parameters
from pipeline.analytic.table import Work
from pipeline.spec.errors import OTHER_MODEL
from pipeline.spec.kernels import Kernels
from pipeline.spec.model import Model
from pipeline.spec.strategy import Strategy

_STAGE_COUNT = re.compile(
    r"number of parameters on (?:\(tensor, [\w, ]{0,40}pipeline\) )?model parallel rank "
    r"(?:\(0, (?:0, )?(\d{1,4})\)|0): (\d{1,15})(?=[\s\x1b])"
)
_TOTAL = re.compile(r"Total number of parameters in billions: (\d{1,6}\.\d{1,6})")
WHOLE_MODEL = -1
"""Stands for a stage's number where the count is the whole model's."""
_COUNT_TOLERANCE = 0.02
"""Norms, biases and padding are kept in slightly different ways."""
_FORMULA_TOLERANCE = 0.1


def logged_parameters(text: str) -> dict[int, int]:
    """By pipeline stage, what its first tensor-parallel rank holds."""
    counts = {int(stage or 0): int(count) for stage, count in _STAGE_COUNT.findall(text)}
    total = _TOTAL.search(text)
    return counts | {WHOLE_MODEL: round(float(total[1]) * 1e9)} if total else counts


def parameter_remarks(model: Model, strategy: Strategy, logged: Mapping[int, int]) -> list[str]:
    # With sharded weights, a rank counts only its share, or nothing.
    stages = [stage for stage in range(strategy.layout.pp) if logged.get(stage) and strategy.layout.zero < 2]
    for stage in stages:
        ours = _stage_parameters(model, strategy, stage)
        if abs(ours / logged[stage] - 1) > _COUNT_TOLERANCE:
            return [
                f"{OTHER_MODEL}. The log counts {logged[stage]:,} parameters on a rank of stage {stage}, and "
                f"the model that was read from its arguments has {ours:,} there. Give --model."
            ]
    if not stages and (total := logged.get(WHOLE_MODEL)):
        # This one is from a formula of Megatron's, which knows only the plainer models.
        ours = count_parameters(model).total
        if abs(ours - total) > _FORMULA_TOLERANCE * total + 5e6:
            return [
                f"Warning: the log estimates {total / 1e9:.2f} billion parameters, and the model that was "
                f"read from its arguments has {ours / 1e9:.2f} billion. If ours is wrong, give --model."
            ]
    return []


def _stage_parameters(model: Model, strategy: Strategy, stage: int) -> int:
    layout = strategy.layout
    work = Work(1, 2 * layout.cp * layout.tp, layout.sharding, kernels=Kernels(vocab_multiple=1))
    blocks = {block.name: block for block in model.blocks()}
    each = {
        name: sum(op.parameters for op in block_table(model, block, work).operations)
        for name, block in blocks.items()
    }
    chunks = [chunk for chunk, layers in enumerate(strategy.layers_per_chunk) for _ in range(layers)]
    names = [n for n, chunk in zip(model.layer_names, chunks, strict=True) if chunk % layout.pp == stage]
    count = sum(each[name] for name in names) + (each["embedding"] if stage == 0 else 0)
    if stage == layout.pp - 1:
        count += each["final_norm"] + model.mtp_layers * each.get("mtp", 0)
        count += 0 if model.tied_embeddings and stage == 0 else each["head"]
        # MTP looks its tokens up in a copy of the table.
        count += each["embedding"] if model.mtp_layers and stage and not model.tied_embeddings else 0
    return count
