"""What an inference estimate assumed, and which of the inputs could not matter to it."""

from collections.abc import Iterator

from pipeline.analytic.inference_passes import demands, phase_tasks, terms
from pipeline.spec.device import PEAK_KEYS
from pipeline.spec.inference import Deployment, EngineConstants
from pipeline.spec.option import option_name
from pipeline.spec.units import DTYPE_BYTES
from pipeline.workflows.infer_request import ASSUMED_PRICE, DEFAULT_TP, InferRequest


def no_effect(name: str, why: str) -> str:
    return f"{option_name(name)} has no effect here: {why}."


def shared_notes(request: InferRequest, deployment: Deployment) -> Iterator[str]:
    """Those of both modes."""
    if not (request.tp or request.devices or deployment.sp) and deployment.tp != DEFAULT_TP:
        yield f"tp is {deployment.tp}: the usual {DEFAULT_TP} does not suit this model's heads or this node."
    if deployment.sp and not request.tp:
        yield f"tp is {deployment.tp}, since sequence parallelism runs over the tp group."
    if request.price is None:
        yield f"Cost assumes a price of {ASSUMED_PRICE:g} a device-hour. Give yours with --price."
    if not request.devices:
        for name in ("rank_by", "top"):
            if name in request.given:
                yield no_effect(name, "nothing is ranked without a budget of --devices")


def inference_notes(
    request: InferRequest, deployment: Deployment, constants: EngineConstants
) -> Iterator[str]:
    yield from _idle_inputs(request, deployment, constants)
    model, device = deployment.model, deployment.device
    if model.position == "rope" and deployment.total_len > model.max_positions > 0:
        yield f"Warning: {model.name} was built for only {model.max_positions:,} tokens."
    if deployment.bytes_per_param < DTYPE_BYTES.get(deployment.dtype, 0):
        yield (
            f"Narrow weights are multiplied in {deployment.dtype}; widening them and their scales are not "
            "counted. --dtype fp8 or int8 multiplies at that type's peak."
        )
    if model.experts:
        yield "Routing is taken to be even, with each expert split over tp. No run of a MoE was in the fit."
    if model.vision:
        yield "The vision tower's weights are counted, but no images are priced."
    if deployment.tp > model.kv_heads and not model.mla:
        yield f"tp {deployment.tp} is above the {model.kv_heads} KV head(s), so ranks hold copies of them."
    unused = [key for dtype, key in PEAK_KEYS.items() if dtype != deployment.dtype]
    if doubtful := [key for key in device.doubtful if key not in unused]:
        yield f"Doubtful for {device.name}: {', '.join(doubtful)}. {device.note}".strip()


def _idle_inputs(request: InferRequest, deployment: Deployment, constants: EngineConstants) -> Iterator[str]:
    if deployment.zero in (1, 2):
        yield no_effect("zero", f"stage {deployment.zero} shards training's state, and inference has none")
    elif deployment.zero == 3 and deployment.dp == 1:
        yield no_effect("zero", "stage 3 shards the weights over dp, and dp is 1")
    if "kv_bytes" in request.given and not deployment.kv_cache:
        yield no_effect("kv_bytes", "the KV cache is off")
    prefill, decode = phase_tasks(deployment)
    demand = demands([*prefill, *decode])
    link_s = terms(demand, constants).link_s.sum()
    for name, link in (
        ("intra_node_efficiency", "inside a node"),
        ("inter_node_efficiency", "between nodes"),
    ):
        nudged = constants._replace(**{name: getattr(constants, name) * 0.999})
        if name in request.given and terms(demand, nudged).link_s.sum() == link_s:
            yield no_effect(name, f"no transfer waits for the link {link}")
    device = deployment.device
    if device.inter_node_assumed and any(task.demand.inter_node_s for task in prefill):
        yield (
            f"Traffic crosses nodes, on an assumed link of {device.inter_node_bytes_per_s * 8 / 1e9:g} "
            "Gbit/s a device. Give yours in a device file."
        )
