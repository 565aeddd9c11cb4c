"""`infer` without `--concurrency`: one static batch, or the best layouts for it within a budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter

from pipeline.accuracy.inference_engines import EngineChoice
from pipeline.analytic.inference import check_deployment, estimate_inference
from pipeline.analytic.inference_passes import demands, phase_tasks, terms
from pipeline.analytic.inference_sizing import (
    Sizing,
    batch_sweep,
    layouts,
    remedies,
    size_deployments,
    smallest_tp,
)
from pipeline.report.command_line import option_words
from pipeline.report.inference_json import Document, headline_json, inference_json
from pipeline.report.plots.inference import inference_figures
from pipeline.report.plots.style import Figure
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.spec.inference import Deployment, EngineConstants, InferenceEstimate, Targets
from pipeline.workflows.inference.notes import model_notes, network_note, no_effect
from pipeline.workflows.inference.request import InferRequest


def price_static(
    request: InferRequest, deployment: Deployment, engine: EngineChoice
) -> tuple[Document, Callable[[], dict[str, Figure]]]:
    """The result, and what draws its figures."""
    assert isinstance(engine.fit.constants, EngineConstants)
    constants, price = engine.fit.constants._replace(**request.efficiencies), request.device_hour_price
    extra: Document = {}
    if request.devices:
        ranked = _rank(request, request.devices, deployment, constants)
        estimate = ranked[0]
        rows = [{"rank": rank, **headline_json(each, price)} for rank, each in enumerate(ranked, 1)]
        extra = {"rank_by": request.ranked_by, "ranking": rows}
    else:
        estimate = estimate_inference(deployment, constants)
    if any(request.targets):
        extra["missed_targets"] = request.targets.missed_by(estimate.latencies_s)
    result = inference_json(estimate, engine, constants, [] if estimate.fits else remedies(estimate), price)
    result["smallest_tp"] = smallest_tp(
        replace(estimate.deployment, batch=request.batch or 1) if request.devices else deployment
    )
    notes = list(_notes(request, estimate.deployment, constants))
    return {**result, **extra, "notes": notes}, lambda: inference_figures(
        estimate, batch_sweep(estimate, constants)
    )


def _rank(
    request: InferRequest, budget: int, pattern: Deployment, constants: EngineConstants
) -> list[InferenceEstimate]:
    """A tp, pp, dp or batch that the user gave stays as given. Otherwise replicas fill the budget."""
    check_deployment(pattern)
    pinned_tp = pattern.tp if request.tp or pattern.sp or pattern.ep > 1 else None
    pairs = dict.fromkeys((pinned_tp or tp, request.pp or pp) for tp, pp in layouts(pattern))
    options = [
        replace(
            pattern,
            tp=tp,
            pp=pp,
            dp=request.dp or budget // (tp * pp * pattern.attention_dp),
            batch=request.batch or 1,
        )
        for tp, pp in pairs
        if tp * pp * pattern.attention_dp * pattern.dp <= budget
    ]
    if not options:
        least = min(tp * pp for tp, pp in pairs) * pattern.attention_dp * pattern.dp
        raise InputError(f"The given tp, pp and dp need {least:,} devices, but --devices is {budget:,}.")
    sizing = size_deployments(options, constants, request.targets, open_batch=request.batch is None)
    if not sizing.best:
        raise StagewiseError(_why_none(sizing, budget, options[-1], constants))

    def order(estimate: InferenceEstimate) -> tuple[float, float]:
        total, each = estimate.tokens_per_s, estimate.tokens_per_s / estimate.deployment.devices
        return (-each, -total) if request.ranked_by == "cost" else (-total, -each)

    return sorted(sizing.best, key=order)[: request.top]


def _why_none(sizing: Sizing, budget: int, largest: Deployment, constants: EngineConstants) -> str:
    if not sizing.too_slow:
        fixes = " or ".join(
            " ".join(option_words(fix.changes)) for fix in remedies(estimate_inference(largest, constants))
        )
        return (
            f"{largest.model.name} does not fit on {budget:,} x {largest.device.name} in any of "
            f"{sizing.too_large} layout(s)." + (f" It would with {fixes}." if fixes else "")
        )
    rows = [headline_json(estimate, 0) for estimate in sizing.too_slow]
    least = "; ".join(
        f"{key} {row[key]:,.1f} (tp {row['tp']}, pp {row['pp']})"
        for key in Targets._fields
        for row in [min(rows, key=itemgetter(key))]
    )
    return (
        f"No layout on {budget:,} device(s) meets the targets: {len(rows)} fit but are too slow, and "
        f"{sizing.too_large} do not fit. The least of each, at batch {rows[0]['batch']}: {least}."
    )


def _notes(request: InferRequest, deployment: Deployment, constants: EngineConstants) -> Iterator[str]:
    if deployment.model.experts and request.devices and deployment.ep == 1:
        yield (
            "Warning: this ranks static batches with each expert split over tp. Engines "
            "serve such a model far "
            "more cheaply with expert parallelism: add --concurrency max to rank that."
        )
    if deployment.zero in (1, 2):
        yield no_effect("zero", f"stage {deployment.zero} shards training's state, and inference has none")
    elif deployment.zero == 3 and deployment.dp == 1:
        yield no_effect("zero", "stage 3 shards the weights over dp, and dp is 1")
    for name in ("kv_bytes", "kv_dtype"):
        if name in request.given and not deployment.kv_cache:
            yield no_effect(name, "the KV cache is off")
    if request.max_batched_tokens:
        yield no_effect("max_batched_tokens", "a static batch is read in one pass")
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
    if any(task.demand.inter_node_s for task in prefill):
        yield from network_note(deployment.device)
    if deployment.model.experts:
        yield "Routing is taken to be even."
    yield from model_notes(deployment)
