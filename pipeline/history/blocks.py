"""Which block of one profile stands for which of another, since tools name them differently."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.spec.curves import Curves
from pipeline.spec.profile import Block, ProfileInfo


def _only_of_role(blocks: Sequence[Block], without: set[str]) -> dict[str, str]:
    names: dict[str, set[str]] = {}
    for block in blocks:
        if block.name not in without:
            names.setdefault(block.role, set()).add(block.name)
    return {role: found.pop() for role, found in names.items() if len(found) == 1}


def renamed_like(reference: ProfileInfo, info: ProfileInfo, curves: Curves) -> tuple[ProfileInfo, Curves]:
    """A block whose name the reference lacks takes the name of the one unmatched block of its role."""
    shared = {block.name for block in reference.blocks} & {block.name for block in info.blocks}
    theirs, own = _only_of_role(reference.blocks, shared), _only_of_role(info.blocks, shared)
    names = {name: theirs[role] for role, name in own.items() if role in theirs}
    if not names:
        return info, curves
    blocks = tuple(replace(block, name=names.get(block.name, block.name)) for block in info.blocks)
    points = tuple(point._replace(block=names.get(point.block, point.block)) for point in curves.blocks)
    return replace(info, blocks=blocks), replace(curves, blocks=points)
