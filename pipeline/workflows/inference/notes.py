"""What an inference estimate assumed, and which of the inputs could not matter to it."""

from collections.abc import Iterator

from pipeline.analytic.inference_weights import PEAK_OF, cuts_scale_blocks, matmul_dtype, matrix_of_part
from pipeline.analytic.parameters import count_parameters
from pipeline.spec.device import PEAK_KEYS, Device
from pipeline.spec.inference import Deployment
from pipeline.spec.option import option_name
from pipeline.workflows.inference.checkpoint import Found
from pipeline.workflows.inference.request import ASSUMED_PRICE, DEFAULT_TP, InferRequest

_MATRIX_WORDS = {
    "attention_projections": "attention",
    "recurrent": "the recurrent layers",
    "mlp": "the MLPs",
    "shared_experts": "the shared experts",
    "routed_experts": "the routed experts",
}


def no_effect(name: str, why: str) -> str:
    return f"{option_name(name)} has no effect here: {why}."


def shared_notes(request: InferRequest, deployment: Deployment) -> Iterator[str]:
    """Those of both modes."""
    if deployment.ep > 1 and not (request.devices or (request.tp and request.attention_dp and request.ep)):
        yield (
            f"The layout is tp {deployment.tp} x attention dp {deployment.attention_dp}, with ep "
            f"{deployment.ep}."
        )
    elif (
        not (request.tp or request.devices or request.is_continuous or deployment.sp)
        and deployment.tp != DEFAULT_TP
    ):
        yield f"tp is {deployment.tp}: the usual {DEFAULT_TP} does not suit this model's heads or this node."
    if deployment.sp and not request.tp:
        yield f"tp is {deployment.tp}, since sequence parallelism runs over the tp group."
    if request.price is None:
        yield f"Cost assumes a price of {ASSUMED_PRICE:g} a device-hour. Give yours with --price."
    if not request.devices:
        for name in ("rank_by", "top"):
            if name in request.given:
                yield no_effect(name, "nothing is ranked without a budget of --devices")


def format_notes(deployment: Deployment, checkpoint: Found) -> Iterator[str]:
    """How the weights and the cache were taken to be stored."""
    yield from checkpoint.notes
    used, own = deployment.quantization, checkpoint.quantization
    if own and used != own:
        yield (
            f"The checkpoint is in {own.dtype} by {own.origin}, but the weights are priced as you gave them."
        )
    if used is None:
        if deployment.bytes_per_param < 2:
            yield (
                f"Every weight takes {deployment.bytes_per_param:g} byte(s), and is "
                f"multiplied in {deployment.dtype}. A "
                "real checkpoint is larger, with its scales and 16-bit modules: --weight-dtype counts those."
            )
        return
    present = {
        _MATRIX_WORDS[part]: used.share(matrix_of_part(part))
        for part in count_parameters(deployment.model).by_part
        if part in _MATRIX_WORDS
    }
    narrow = [words if share == 1 else f"{share:.0%} of {words}" for words, share in present.items() if share]
    multiplied = matmul_dtype(deployment)
    yield (
        f"Weights are {used.dtype}, by {used.origin}: {8 * used.bytes_per_weight:.3g} bits with scales in "
        f"{', '.join(narrow) or 'no module'}, and {deployment.dtype} in the rest. They are "
        + (
            f"widened to {multiplied} to be multiplied."
            if multiplied == deployment.dtype
            else f"multiplied in {multiplied}."
        )
        + (f" The routed experts are narrower still: {used.expert_dtype}." if used.expert_dtype else "")
        + f" The KV cache is {deployment.kv_dtype or f'{deployment.kv_bytes:g} byte(s) wide'}."
        + (
            " Your checkpoint's own config, as --model, would give the exact modules."
            if checkpoint.path is None
            else ""
        )
    )


def model_notes(deployment: Deployment, uses_kernel_rates: bool = False) -> Iterator[str]:
    model, device = deployment.model, deployment.device
    if model.position == "rope" and deployment.total_len > model.max_positions > 0:
        yield f"Warning: {model.name} was built for only {model.max_positions:,} tokens."
    if cuts_scale_blocks(deployment):
        yield (
            "Warning: this splits each expert inside a block of FP8 scales, which vLLM and SGLang refuse to "
            "load. " + (f"Give --ep {deployment.stage_devices}." if deployment.ep == 1 else "Lower --tp.")
        )
    if model.vision:
        yield "The vision tower's weights are counted, but no images are priced."
    if deployment.tp > model.kv_heads and not model.mla:
        yield f"tp {deployment.tp} is above the {model.kv_heads} KV head(s), so ranks hold copies of them."
    used = {deployment.dtype, PEAK_OF.get(dtype := matmul_dtype(deployment), dtype)}
    unused = [key for dtype, key in PEAK_KEYS.items() if dtype not in used] + ["sustained_tflops"] * (
        not uses_kernel_rates
    )
    if doubtful := [key for key in device.doubtful if key not in unused]:
        yield f"Doubtful for {device.name}: {', '.join(doubtful)}. {device.note}".strip()


def network_note(device: Device) -> Iterator[str]:
    if device.inter_node_assumed:
        yield (
            f"Traffic crosses nodes, on an assumed link of {device.inter_node_bytes_per_s * 8 / 1e9:g} "
            "Gbit/s a device. Give yours in a device file."
        )
