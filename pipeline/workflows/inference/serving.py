"""`infer --concurrency`: one deployment under continuous batching, or the best within a budget of devices."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pipeline.accuracy.inference_engines import EngineChoice, engine_key
from pipeline.accuracy.inference_setup import service_of
from pipeline.analytic.inference_sizing import Remedy
from pipeline.analytic.rates import device_rates, rates_note
from pipeline.analytic.serving import Replica, estimate_serving
from pipeline.analytic.serving_sizing import (
    Layout,
    Pins,
    best_load,
    fitting_replica,
    fitting_tps,
    load_curve,
    order_deployments,
    serving_layouts,
    smallest_layout,
)
from pipeline.analytic.serving_steps import with_shares_of_peak
from pipeline.launch.serving import Checkpoint, Unlaunchable, serve_command
from pipeline.report.inference_json import Document, layout_words, serving_headline_json, serving_json
from pipeline.report.plots.inference import serving_figures
from pipeline.report.plots.style import Figure
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.spec.inference import Deployment, Targets
from pipeline.spec.serving import Service, ServingConstants, ServingEstimate
from pipeline.workflows.inference.checkpoint import Found
from pipeline.workflows.inference.notes import model_notes, network_note, no_effect
from pipeline.workflows.inference.request import InferRequest

_CURVES = 5
_CLOSE = 0.1
"""Deployments whose costs differ by less cannot be told apart: it is about the model's median error."""


def price_serving(
    request: InferRequest, pattern: Deployment, engine: EngineChoice, checkpoint: Found
) -> tuple[Document, Callable[[], dict[str, Figure]]]:
    """The result, and what draws its figures."""
    assert isinstance(engine.fit.constants, ServingConstants)
    constants, targets = (
        with_shares_of_peak(engine.fit.constants, pattern.device, request.efficiencies),
        request.targets,
    )
    service = service_of(pattern, request.fixed_concurrency, request.engine_name)
    service = replace(service, step_tokens=request.max_batched_tokens or service.step_tokens)
    tps = fitting_tps(service)
    if request.devices:
        ranked = _rank(request, request.devices, service, constants)
    else:
        if tps and not (request.tp or request.ep) and pattern.attention_dp == 1:
            service = replace(service, deployment=replace(pattern, **_default_layout(service, tps)._asdict()))
        ranked = [best_load(Replica(service), constants, targets, range(pattern.dp, pattern.dp + 1), True)]
    best, price = ranked[0], request.device_hour_price
    remedies = [] if best.fits else _remedies(best.service, constants)
    result = serving_json(best, engine, constants, remedies, price)
    result["smallest_tp"] = min(tps).tp if tps else None
    if request.devices:
        rows = [{"rank": rank, **serving_headline_json(each, price)} for rank, each in enumerate(ranked, 1)]
        result |= {"rank_by": request.ranked_by, "ranking": rows}
    if any(targets):
        result["missed_targets"] = targets.missed_by(best.latencies_s)
    notes = list(_notes(request, ranked))
    try:
        result["serve_command"] = _serve_command(request, best, checkpoint) if best.fits else None
    except Unlaunchable as reason:
        result["serve_command"] = None
        notes.append(f"No command is given for {request.engine_name}: {reason}.")

    def figures() -> dict[str, Figure]:
        shown = [(each, load_curve(each.service, constants)) for each in ranked[:_CURVES]]
        return serving_figures(shown, targets)

    return {**result, "notes": notes}, figures


def _default_layout(service: Service, capacities: dict[Layout, int]) -> Layout:
    """The least tp that holds every request without leaving the fast link, or else the nearest to that."""
    deployment, requests = service.deployment, service.concurrency or 1
    near = [each for each in capacities if each.tp <= deployment.device.domain()] or [min(capacities)]
    return next((each for each in near if capacities[each] * deployment.dp >= requests), near[-1])


def _serve_command(request: InferRequest, estimate: ServingEstimate, found: Found) -> str:
    engine, used = engine_key(request.engine_name).partition("@")[0], estimate.deployment.quantization
    on_load = bool(used and used.dtype == "fp8" and not found.quantization and engine != "tensorrt-llm")
    on_load &= found.path is not None
    path = found.path if on_load or used == found.quantization else None
    return serve_command(estimate, engine, Checkpoint(path, on_load, used.kv_dtype if used else None))


def _rank(
    request: InferRequest, budget: int, service: Service, constants: ServingConstants
) -> list[ServingEstimate]:
    pattern, targets, by_cost = service.deployment, request.targets, request.ranked_by == "cost"
    pins = Pins(request.tp, request.pp, request.ep, request.attention_dp)
    layouts = serving_layouts(pattern, budget // pattern.dp, pins)
    if engine_key(request.engine_name).startswith("tensorrt-llm") and not (pins.tp and pins.attention_dp):
        layouts = [layout for layout in layouts if min(layout.tp, layout.attention_dp) == 1]
    if not layouts:
        Replica(service)  # It says what is wrong with a size that the model cannot take.
        raise InputError(
            f"The given tp, pp, ep, attention dp and dp need more than the {budget:,} of --devices."
        )
    estimates = []
    for layout in layouts:
        if replica := fitting_replica(service, layout):
            replicas = range(request.dp or 1, (request.dp or budget // layout.devices) + 1)
            estimates.append(best_load(replica, constants, targets, replicas, by_cost))
    if meeting := [each for each in estimates if not targets.missed_by(each.latencies_s)]:
        return order_deployments(meeting, targets, by_cost)[: request.top]
    raise StagewiseError(_why_none(service, budget, estimates, len(layouts), targets))


def _why_none(
    service: Service, budget: int, fitting: list[ServingEstimate], tried: int, targets: Targets
) -> str:
    pattern = service.deployment
    if not fitting:
        least = smallest_layout(service)
        fix = f" It needs {least.devices:,} device(s), as {layout_words(least._asdict())}." if least else ""
        return (
            f"{pattern.model.name} does not fit on {budget:,} x {pattern.device.name} in any of "
            f"{tried} layout(s).{fix}"
        )
    rows = [serving_headline_json(each, 0) for each in fitting]
    nearest = "; ".join(
        f"{key} {row[key]:,.1f} ({layout_words(row)})"
        for key, target in targets._asdict().items()
        if target
        for row in [min(rows, key=lambda row: row[key])]
    )
    advice = "Relax a target" + (", lower the concurrency or add devices." if service.concurrency else ".")
    return (
        f"No layout on {budget:,} device(s) meets the targets: {len(rows)} fit but are too slow, and "
        f"{tried - len(rows)} do not fit. The least of each: {nearest}. {advice}"
    )


def _remedies(service: Service, constants: ServingConstants) -> list[Remedy]:
    """The fewest devices that would hold it."""
    if (least := smallest_layout(service)) is None:
        return []
    own = Layout(*(getattr(service.deployment, name) for name in Layout._fields))
    changes = {name: new for name, new, old in zip(Layout._fields, least, own, strict=True) if new != old}
    changed = replace(service, deployment=replace(service.deployment, **least._asdict()))
    return [Remedy(changes, estimate_serving(changed, constants).fullest.total_bytes)]


def _notes(request: InferRequest, ranked: list[ServingEstimate]) -> Iterator[str]:
    best = ranked[0]
    deployment, device = best.deployment, best.deployment.device
    if request.engine is None:
        yield f"The engine is taken to be {request.engine_name}. Give yours with --engine."
    if not (request.tp or request.devices or request.ep or deployment.attention_dp > 1):
        yield (
            f"The layout is {layout_words(vars(deployment))}. Give --tp, or --devices to rank the "
            "layouts within a budget."
        )
    if best.queue_s and best.fits:
        limit = "its cache holds" if best.running == best.capacity else "its steps can read prompts for"
        yield (
            f"Warning: a replica runs {best.running:,} requests at once, which is all that "
            f"{limit}. The others "
            f"queue for {best.queue_s:,.1f} s."
        )
    if best.service.concurrency is None:
        yield (
            "With no latency target this is offline throughput, and the first token's time "
            "leaves out the queue."
        )
    elif request.fixed_concurrency is None:
        yield "The load is raised until it just meets the targets. For a margin, give tighter ones."
    costs = [each.deployment.devices / each.tokens_per_s for each in ranked]
    if request.ranked_by == "cost" and (
        close := sum(abs(cost / costs[0] - 1) < _CLOSE for cost in costs[1:])
    ):
        yield (
            f"{close} other deployment(s) cost within {_CLOSE:.0%} of rank 1, which is too close "
            "to tell apart."
        )
    yield from model_notes(deployment, uses_kernel_rates=True)
    if deployment.model.experts and deployment.model.experts.count % deployment.ep:
        yield f"ep {deployment.ep} does not divide the experts, so the spare places hold copies of busy ones."
    if deployment.replica_devices > device.domain():
        yield from network_note(device)
        if deployment.attention_dp > 1:
            yield (
                "The all-to-all is not hidden behind compute here; an engine that overlaps two "
                "batches is faster."
            )
    elif "inter_node_efficiency" in request.given:
        yield no_effect("inter_node_efficiency", "no transfer waits for the link between nodes")
    if device_rates(device).source != "published":
        yield rates_note(device)
    yield (
        "Disaggregated prefill, speculative decoding and prefix caching are not modelled. Each "
        "can lower the cost."
    )
