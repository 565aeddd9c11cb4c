"""The recipe of a job on a stored profile: what a request adds to it, and what it may not change."""

from dataclasses import replace

from pipeline.curves.blocks import text_lengths
from pipeline.frameworks.registry import target_named
from pipeline.spec.curves import Curves
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.option import option_name, options_of
from pipeline.spec.profile import ProfileInfo
from pipeline.spec.recipe import Recipe, Training
from pipeline.spec.target import Target


def recipe_on_profile(
    asked: Recipe, script: Recipe, info: ProfileInfo, curves: Curves, notes: list[str]
) -> Recipe:
    """Options win over the script, and the script over the profile, but for the target."""
    for name in options_of(Training):
        wanted, had = getattr(asked, name), getattr(info, name, None)
        if wanted is not None and str(wanted).lower() != str(had).lower():
            raise InputError(
                f"{option_name(name)} is for estimates: the profile {info.name} was made with its own."
            )
    if script.dtype not in (None, info.dtype):
        notes.append(f"The script trains in {script.dtype}, but is priced in the profile's {info.dtype}.")
    recipe, lengths = asked.over(script), text_lengths(info.blocks, curves.blocks)
    if len(lengths) > 1 and not recipe.seq_len:
        raise InputError(
            f"The profile has the lengths {', '.join(map(str, lengths))}: choose with --seq-len."
        )
    target = asked.target or _target(info, script.target or Target(), notes)
    return replace(recipe, seq_len=recipe.seq_len or min(lengths, default=None), target=target)


def _target(info: ProfileInfo, otherwise: Target, notes: list[str]) -> Target:
    if known := target_named(info.framework or ""):
        version = known.profiled_version(info.framework_version or "", notes)
        return Target(known.target_name, version) if version else otherwise
    if info.framework:
        notes.append(
            f"The profile's framework, {info.framework}, is no launch target, so the rules and flags are "
            f"those of {otherwise}. Pin the axes that yours lacks, as with --zero 0,1."
        )
    return otherwise


def with_shape(info: ProfileInfo, shape: Model | None, preset: Model | None, notes: list[str]) -> ProfileInfo:
    """`preset` has the name of the profile's model. It serves if nothing else gives a shape."""
    if shape and shape.layers != info.layers:
        raise InputError(
            f"{shape.name} has {shape.layers} layers, but the profile {info.name} has {info.layers}."
        )
    if shape is None and preset and preset.layers == info.layers:
        notes.append(f"MFU and the launch rules take the shape of the preset {preset.name}.")
        shape = preset
    return replace(info, shape=shape)


def with_tower(info: ProfileInfo, trained: bool) -> ProfileInfo:
    if trained and any(block.frozen and block.role == "vision_layer" for block in info.blocks):
        raise InputError(
            f"The tower in {info.name} was frozen, so it has no backward pass. Profile it trained."
        )
    blocks = (replace(b, frozen=not trained) if b.role == "vision_layer" else b for b in info.blocks)
    return replace(info, blocks=tuple(blocks))
