"""Fills in what a recipe leaves to its framework and device, and says what was assumed."""

from dataclasses import replace

from pipeline.analytic.estimate import choose_attention, choose_dtype
from pipeline.frameworks.base import Framework
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import Kernels
from pipeline.spec.recipe import Assumed, Recipe, Training


def with_defaults(recipe: Recipe, framework: type[Framework], device: Device) -> tuple[Recipe, Assumed]:
    """Every field of Training is then stated, and checked."""
    assumed, usual = Assumed(), framework.kernels
    dtype = choose_dtype(device, assumed.fill("dtype", recipe.dtype, device.default_dtype))
    attention = choose_attention(device, dtype, None) if usual.attention == "flash" else usual.attention
    attention = choose_attention(device, dtype, assumed.fill("attention", recipe.attention, attention))
    cp_type = assumed.fill("cp_type", recipe.cp_type, usual.cp_type)
    if cp_type not in ("ring", "all_to_all"):
        raise InputError(f"cp_type {cp_type!r} is not modelled. Use ring or all_to_all.")
    fused = assumed.fill("fused_cross_entropy", recipe.fused_cross_entropy, usual.fused_cross_entropy)
    filled = replace(
        recipe,
        dtype=dtype,
        attention=attention,
        cp_type=cp_type,
        fused_cross_entropy=fused,
        cross_entropy_fusion_impl=(recipe.cross_entropy_fusion_impl or "te") if fused else None,
    )
    return filled, assumed


def kernels_of(training: Training, framework: type[Framework]) -> Kernels:
    """`training` has its defaults."""
    compiled = training.cross_entropy_fusion_impl == "native"
    return framework.kernels._replace(
        attention="flash" if training.attention == "flash" else "unfused",
        fused_cross_entropy=bool(training.fused_cross_entropy) and not compiled,
        compiled_loss=compiled,
        cp_type="ring" if training.cp_type == "ring" else "all_to_all",
    )
