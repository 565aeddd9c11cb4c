"""The recipe of a job on a stored profile: what a request adds to it, and what it may not change."""

from dataclasses import replace

from pipeline.analytic.operations import block_table
from pipeline.analytic.shardings import sharding_fault
from pipeline.analytic.table import Work
from pipeline.curves.blocks import text_lengths
from pipeline.frameworks.registry import target_named
from pipeline.spec.curves import Curves
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.option import option_name, options_of
from pipeline.spec.profile import LAYER_ROLES, ProfileInfo
from pipeline.spec.recipe import LORA_OPTIONS, Recipe, Training
from pipeline.spec.run import Widths, widths_of
from pipeline.spec.target import Target
from pipeline.spec.units import DTYPE_BYTES

_OTHER_MODEL = "Profile that model, or leave out --profile to estimate it."
_MOST_VOCAB_PADDING = 8192
_MOST_WEIGHT_RATIO = 1.25
_ANY_LENGTH = 2**13

_OF_STATE = frozenset({"grad_dtype", "optimizer"})
"""These change the bytes of training state, which no profile holds."""


def recipe_on_profile(
    asked: Recipe, script: Recipe, info: ProfileInfo, curves: Curves, notes: list[str]
) -> Recipe:
    """Options win over the script, and the script over the profile, but for the target."""
    for name in sorted(options_of(Training).keys() - _OF_STATE - {*LORA_OPTIONS, "packed_mean_len"}):
        wanted, had = getattr(asked, name), getattr(info, name, None)
        if name == "precision" and wanted in ("bf16", "fp8"):
            wanted = None if (wanted == "fp8") == ("fp8" in (had or "")) and had != "nvfp4" else wanted
        if wanted is not None and str(wanted).lower() != str(had).lower():
            raise InputError(
                f"{option_name(name)} is for estimates: the profile {info.name} was made with its own."
            )
    if script.dtype not in (None, info.dtype):
        notes.append(f"The script trains in {script.dtype}, but is priced in the profile's {info.dtype}.")
    if script.precision not in (None, had_precision := info.precision or "bf16"):
        notes.append(
            f"Warning: the script trains in {script.precision}, but the profile is in {had_precision}."
        )
    if (asked.optimizer or script.optimizer or "adam") != "adam":
        notes.append("The optimizer's state is counted as chosen, but its time is the profile's own.")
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


def with_shape(
    info: ProfileInfo, curves: Curves, stated: Model | None, preset: Model | None, notes: list[str]
) -> ProfileInfo:
    """`preset` has the name of the profile's model. It serves if nothing else gives a shape."""
    if stated:
        check_shape(stated.name, stated, info)
        if info.shape is None:
            _check_weights(stated, info, curves)
    elif info.shape is None and preset and preset.layers == info.layers:
        notes.append(f"MFU and the launch rules take the shape of the preset {preset.name}.")
        return replace(info, shape=preset)
    return replace(info, shape=info.shape or stated)


def check_shape(name: str, stated: Model | Widths, info: ProfileInfo) -> None:
    """A profile's times and memory are those of its own model, whatever else is named beside it."""
    own = _all_widths(info.shape) if info.shape else Widths(layers=info.layers)
    wanted = _all_widths(stated) if isinstance(stated, Model) else stated
    if wanted.vocab and own.vocab and abs(wanted.vocab - own.vocab) <= _MOST_VOCAB_PADDING:
        own = own._replace(vocab=None)
    if (own.experts or 1) > 1 and not own.dense_layers:
        own = own._replace(ffn_hidden=None)
    for field, value, had in zip(Widths._fields, wanted, own, strict=True):
        if None not in (value, had) and value != had:
            what = f"{value} layers" if field == "layers" else f"{field} {value}"
            raise InputError(f"{name} has {what}, but the profile {info.name} has {had}. {_OTHER_MODEL}")


def _all_widths(model: Model) -> Widths:
    """What a whole model lacks is known to be absent."""
    widths = widths_of(model)
    return widths._replace(experts=widths.experts or 1, kv_lora_rank=widths.kv_lora_rank or 0)


def _check_weights(model: Model, info: ProfileInfo, curves: Curves) -> None:
    """A profile without a shape still tells how much its layers weigh."""
    counts = {block.name: block.count for block in info.blocks if block.role in LAYER_ROLES}
    weights = {
        (p.block, p.sharding): p.cost.weight_bytes for p in curves.blocks if p.cost and p.block in counts
    }
    for sharding in sorted({sharding for _, sharding in weights}):
        sizes = [weights.get((name, sharding)) or weights.get((name, sharding.dense)) for name in counts]
        if None in sizes or sharding_fault(model, sharding, _ANY_LENGTH):
            continue
        profiled = sum(count * (size or 0) for count, size in zip(counts.values(), sizes, strict=True))
        tables = (
            (block.count, block_table(model, block, Work(1, _ANY_LENGTH, sharding)))
            for block in model.blocks()
            if block.role in LAYER_ROLES
        )
        parameters = sum(count * op.parameters for count, table in tables for op in table.operations)
        ratio = parameters * DTYPE_BYTES[info.dtype] / profiled
        if not 1 / _MOST_WEIGHT_RATIO <= ratio <= _MOST_WEIGHT_RATIO:
            raise InputError(
                f"The layers of {model.name} have {ratio:.2g} times the weights of those in the profile "
                f"{info.name}. {_OTHER_MODEL}"
            )
        return


def with_tower(info: ProfileInfo, trained: bool) -> ProfileInfo:
    if trained and any(block.frozen and block.role == "vision_layer" for block in info.blocks):
        raise InputError(
            f"The tower in {info.name} was frozen, so it has no backward pass. Profile it trained."
        )
    blocks = (replace(b, frozen=not trained) if b.role == "vision_layer" else b for b in info.blocks)
    return replace(info, blocks=tuple(blocks))
