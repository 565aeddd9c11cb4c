"""Fills in what a recipe leaves to its framework and device, and says what was assumed."""

from dataclasses import replace

from pipeline.analytic.estimate import choose_attention, choose_dtype
from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import launchable
from pipeline.spec.device import Device
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import GRAPH_SCOPES, PARTIAL_GRAPHS, Kernels
from pipeline.spec.precision import GRAD_BYTES, LOW_PRECISIONS, MOMENT_BYTES, PRECISIONS
from pipeline.spec.rates import ELEMENT_BYTES
from pipeline.spec.recipe import Assumed, Recipe, Training
from pipeline.spec.runtime import Runtime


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
    precision = choose_precision(device, dtype, recipe.precision)
    graphed_scopes(recipe.cuda_graphs)
    fusion = launchable(recipe.target).loss_fusion if recipe.target else "te"
    filled = replace(
        with_state_defaults(replace(recipe, dtype=dtype, precision=precision), framework, assumed),
        cuda_graphs=(recipe.cuda_graphs or "none").strip().lower(),
        fp8_attention=bool(recipe.fp8_attention) and precision != "bf16",
        grouped_gemm=usual.grouped_gemm if recipe.grouped_gemm is None else recipe.grouped_gemm,
        padded_experts=bool(recipe.padded_experts),
        attention=attention,
        cp_type=cp_type,
        fused_cross_entropy=fused,
        cross_entropy_fusion_impl=(recipe.cross_entropy_fusion_impl or fusion) if fused else None,
    )
    return filled, assumed


def with_state_defaults(recipe: Recipe, framework: type[Framework], assumed: Assumed) -> Recipe:
    """The choices that set the bytes of training state. The recipe states its dtype and precision."""
    usual = {"fp16": "bf16", "fp32": "fp32"}.get(str(recipe.dtype), framework.grad_dtype)
    grad_dtype = assumed.fill("grad_dtype", recipe.grad_dtype, usual)
    optimizer = assumed.fill("optimizer", recipe.optimizer, framework.optimizer)
    for name, word, known in (("grad_dtype", grad_dtype, GRAD_BYTES), ("optimizer", optimizer, MOMENT_BYTES)):
        if word not in known:
            raise InputError(f"{name} {word!r} is not modelled. Use {', '.join(known)}.")
    is_low = recipe.precision in LOW_PRECISIONS
    gathers_low = is_low and assumed.fill("fp8_param_gather", recipe.fp8_param_gather, optimizer != "muon")
    return replace(recipe, grad_dtype=grad_dtype, optimizer=optimizer, fp8_param_gather=gathers_low)


def usual_fp8(device: Device) -> str | None:
    """What `--precision fp8` means on the device; None if it has no FP8."""
    if "fp8" not in dict(device.peaks):
        return None
    return "mxfp8" if device.generation == "blackwell" else "fp8-current"


def choose_precision(device: Device, dtype: str, asked: str | None) -> str:
    if asked in (None, "bf16"):
        return "bf16"
    if asked not in PRECISIONS:
        raise InputError(f"The precision {asked!r} is not modelled. Use {', '.join(PRECISIONS)}.")
    chosen = (usual_fp8(device) or "fp8-current") if asked == "fp8" else asked
    low = LOW_PRECISIONS[chosen]
    # A device of no known generation is taken at its peaks' word.
    too_old = low.needs_blackwell and device.generation in ("ada", "hopper", "cdna3")
    if low.peak not in dict(device.peaks) or too_old:
        instead = "fp8 or bf16" if usual_fp8(device) else "bf16"
        raise InputError(f"{device.name} has no units for {asked}. Use --precision {instead}.")
    if dtype == "fp32":
        raise InputError(f"{asked} needs 16-bit weights beside it. Use --dtype bf16.")
    return chosen


def graphed_scopes(cuda_graphs: str | None) -> tuple[str, ...]:
    """As `Kernels.graphed` holds them."""
    mode, _, listed = (cuda_graphs or "none").strip().lower().partition(":")
    scopes = tuple(listed.replace(",", "+").split("+")) if listed else PARTIAL_GRAPHS
    if mode == "partial" and set(scopes) <= set(GRAPH_SCOPES):
        return scopes
    if mode in ("none", "full") and not listed:
        return () if mode == "none" else ("full",)
    raise InputError(
        f"Unknown --cuda-graphs {cuda_graphs!r}. Use none, partial or full; or name some of "
        f"{', '.join(GRAPH_SCOPES)}, as partial:attn+moe_router."
    )


def with_state_bytes(
    runtime: Runtime, training: Training, framework: type[Framework], device: Device | None
) -> Runtime:
    """`training` has its state's defaults. The bytes follow Megatron's dist_optimizer.md."""
    optimizer, gradient = str(training.optimizer), GRAD_BYTES[str(training.grad_dtype)]
    master = 0 if training.dtype == "fp32" else 4
    is_precision_aware = optimizer in ("adam-bf16", "adam-8bit")
    if optimizer == "adam-bf16" and training.dtype == "bf16" and not training.fp8_param_gather:
        master = 2  # Only the bits that the bf16 weight lacks are kept.
    if not framework.master_weights:
        master, runtime = 0, replace(runtime, fp32_shards=False)
    copy = 4 if gradient < 4 and framework.copies_gradients and not is_precision_aware else 0
    runtime = replace(
        runtime,
        gradient_bytes=gradient,
        optimizer_bytes=master + copy + MOMENT_BYTES[optimizer],
        table_optimizer_bytes=master + copy + MOMENT_BYTES["adam"] if optimizer == "muon" else None,
    )
    if (low := LOW_PRECISIONS.get(str(training.precision))) is None or framework.casts_weights_briefly:
        return runtime
    # Blackwell's products take a matrix either way round, unless its scales run along one side.
    one_copy = device is not None and device.generation == "blackwell" and not low.scaled_by_block
    each = ELEMENT_BYTES[low.dtype]
    # MXFP8 and NVFP4 weights are gathered in 16 bits, through the gradients' buffer, and cast afterwards.
    gathered = (2 if low.needs_blackwell else each) if training.fp8_param_gather else None
    return replace(runtime, low_weight_bytes=each * (1 if one_copy else 2), low_gather_bytes=gathered)


def kernels_of(training: Training, framework: type[Framework]) -> Kernels:
    """`training` has its defaults."""
    compiled = training.cross_entropy_fusion_impl == "native"
    compiled |= bool(framework.kernels.eager and training.compile and not training.fused_cross_entropy)
    return framework.kernels._replace(
        attention="flash" if training.attention == "flash" else "unfused",
        fused_cross_entropy=bool(training.fused_cross_entropy) and not compiled,
        compiled_loss=compiled,
        precision=str(training.precision),
        fp8_attention=bool(training.fp8_attention),
        grad_bytes=GRAD_BYTES[str(training.grad_dtype)],
        optimizer=str(training.optimizer),
        eager=framework.kernels.eager and not training.compile,
        packed_len=training.packed_mean_len,
        graphed=graphed_scopes(training.cuda_graphs),
        grouped_gemm=bool(training.grouped_gemm),
        padded_experts=bool(training.padded_experts),
        cp_type="ring" if training.cp_type == "ring" else "all_to_all",
    )
