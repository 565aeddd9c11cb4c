"""What `infer` does: estimates one deployment, or ranks those within a budget of devices."""

from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path

from pipeline.accuracy.inference_engines import choose_engine, engine_notes
from pipeline.analytic.inference import check_deployment, estimate_inference
from pipeline.analytic.inference_sizing import Sizing, batch_sweep, layouts, remedies, size_deployments
from pipeline.report.command_line import option_words
from pipeline.report.html.page import card, chart, page
from pipeline.report.inference import evidence, title
from pipeline.report.inference_json import Document, headline_json, inference_json
from pipeline.report.plots.inference import inference_figures
from pipeline.report.plots.style import Figure
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.spec.inference import Deployment, EngineConstants, InferenceEstimate, Targets
from pipeline.store.inference import list_inferences, load_inference_calibration, save_inference
from pipeline.store.store import Store
from pipeline.workflows.author import current_author
from pipeline.workflows.catalog import find_device, find_model
from pipeline.workflows.files import write_page
from pipeline.workflows.infer_notes import inference_notes, shared_notes
from pipeline.workflows.infer_request import InferRequest, check_request, resolve_deployment


@dataclass(frozen=True)
class Inference:
    result: Document
    """What `infer --json` prints, but for the id that storing gives it."""
    estimate: InferenceEstimate | None = None
    constants: EngineConstants | None = None
    """Both are None in training mode."""

    def figures(self) -> dict[str, Figure]:
        if self.estimate is None or self.constants is None:
            return {}
        return inference_figures(self.estimate, batch_sweep(self.estimate, self.constants))


def run_infer(store: Store, request: InferRequest) -> Inference:
    """It stores nothing, and reads the store only for a calibration."""
    check_request(request)
    deployment = resolve_deployment(
        request, find_model(request.model), find_device(request.device, store.home)
    )
    if request.mode == "training":
        from pipeline.workflows.infer_training import price_step

        inference = Inference(price_step(store, request, deployment))
    else:
        inference = _serve(store, request, deployment)
    notes = [*inference.result["notes"], *shared_notes(request, deployment)]
    return replace(inference, result={**inference.result, "command": request.command, "notes": notes})


def record_inference(store: Store, inference: Inference, tags: dict[str, str] | None = None) -> str:
    """Store a result, and return its id."""
    return save_inference(store, inference.result, current_author(), tags or {})


def track_inference(store: Store, inference_id: str, mode: str | None, ui: str | None = None) -> str | None:
    """Log a stored result to MLflow. Returns a link to its run where there is an address to build one on."""
    from pipeline.tracking.inference import inference_record
    from pipeline.workflows.tracking import check_track, track_records

    if check_track(mode) == "none":
        return None
    return track_records(
        store, list(map(inference_record, list_inferences(store, inference_id))), mode, ui=ui
    )


def write_plots(inference: Inference, path: Path, home: Path) -> None:
    if not (figures := inference.figures()):
        raise InputError("--plot draws an inference estimate. For a training plan, use stagewise report.")
    cards = (card(name, None, chart(figure, name)) for name, figure in figures.items())
    write_page(path, page(title(inference.result), evidence(inference.result), *cards), home)


def _serve(store: Store, request: InferRequest, deployment: Deployment) -> Inference:
    calibration = load_inference_calibration(store, request.calibration) if request.calibration else None
    engine, price = choose_engine(request.engine, calibration), request.device_hour_price
    constants = engine.fit.constants._replace(**request.efficiencies)
    extra: Document = {}
    if request.devices:
        ranked = _rank(request, request.devices, deployment, constants)
        estimate = ranked[0]
        rows = [{"rank": rank, **headline_json(each, price)} for rank, each in enumerate(ranked, 1)]
        extra = {"rank_by": request.rank_by, "ranking": rows}
    else:
        estimate = estimate_inference(deployment, constants)
    if any(request.targets):
        extra["missed_targets"] = request.targets.missed_by(estimate)
    notes = [
        *engine_notes(request.engine, engine, deployment.device.name),
        *inference_notes(request, estimate.deployment, constants),
    ]
    result = inference_json(estimate, engine, constants, [] if estimate.fits else remedies(estimate), price)
    return Inference({**result, **extra, "notes": notes}, estimate, constants)


def _rank(
    request: InferRequest, budget: int, pattern: Deployment, constants: EngineConstants
) -> list[InferenceEstimate]:
    """A tp, pp, dp or batch that the user gave stays as given. Otherwise replicas fill the budget."""
    check_deployment(pattern)
    pinned_tp = pattern.tp if request.tp or pattern.sp else None
    pairs = dict.fromkeys((pinned_tp or tp, request.pp or pp) for tp, pp in layouts(pattern))
    options = [
        replace(pattern, tp=tp, pp=pp, dp=request.dp or budget // (tp * pp), batch=request.batch or 1)
        for tp, pp in pairs
        if tp * pp * pattern.dp <= budget
    ]
    if not options:
        least = min(tp * pp for tp, pp in pairs) * pattern.dp
        raise InputError(f"The given tp, pp and dp need {least:,} devices, but --devices is {budget:,}.")
    sizing = size_deployments(options, constants, request.targets, open_batch=request.batch is None)
    if not sizing.best:
        raise StagewiseError(_why_none(sizing, budget, options[-1], constants))

    def order(estimate: InferenceEstimate) -> tuple[float, float]:
        total, each = estimate.tokens_per_s, estimate.tokens_per_s / estimate.deployment.devices
        return (-each, -total) if request.rank_by == "cost" else (-total, -each)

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
