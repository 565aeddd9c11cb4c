"""What `infer` does: estimates one deployment, or ranks those within a budget of devices."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pipeline.accuracy.inference_engines import choose_engine, engine_notes
from pipeline.report.html.page import card, chart, page
from pipeline.report.inference import evidence, title
from pipeline.report.inference_json import Document
from pipeline.report.plots.style import Figure
from pipeline.spec.errors import InputError
from pipeline.store.inference import load_inference_calibration, save_inference
from pipeline.store.store import Store
from pipeline.workflows.author import current_author
from pipeline.workflows.catalog import find_device, find_model
from pipeline.workflows.files import write_page
from pipeline.workflows.inference.checkpoint import find_checkpoint
from pipeline.workflows.inference.notes import format_notes, shared_notes
from pipeline.workflows.inference.request import InferRequest, check_request, resolve_deployment
from pipeline.workflows.inference.serving import price_serving
from pipeline.workflows.inference.static import price_static
from pipeline.workflows.kernels import with_stored_kernels


@dataclass(frozen=True)
class Inference:
    result: Document
    """What `infer --json` prints, but for the id that storing gives it."""
    figures: Callable[[], dict[str, Figure]] = dict
    """By title. Training mode has none."""


def run_infer(store: Store, request: InferRequest) -> Inference:
    """It stores nothing, and reads the store only for a calibration and kernel rates."""
    check_request(request)
    model, device = find_model(request.model), find_device(request.device, store.home)
    rate_notes: list[str] = []
    if request.is_continuous:  # A static batch is priced from the spec sheet.
        device = with_stored_kernels(store, device, None, rate_notes)
    figures: Callable[[], dict[str, Figure]] = dict
    if request.mode == "training":
        from pipeline.workflows.inference.training import price_step

        deployment = resolve_deployment(request, model, device)
        result = price_step(store, request, deployment)
    else:
        is_overridden = any((request.weight_dtype, request.bytes_per_param, request.dtype))
        checkpoint = find_checkpoint(request.model, model, request.weight_dtype, is_overridden)
        deployment = resolve_deployment(request, model, device, checkpoint.quantization)
        calibration = load_inference_calibration(store, request.calibration) if request.calibration else None
        engine = choose_engine(request.engine_name, calibration, request.is_continuous)
        if request.is_continuous:
            result, figures = price_serving(request, deployment, engine, checkpoint)
        else:
            result, figures = price_static(request, deployment, engine)
        result["notes"] = [
            *model.warnings,
            *engine_notes(request.engine_name, engine, device.name),
            *format_notes(deployment, checkpoint),
            *result["notes"],
        ]
    notes = [*result["notes"], *rate_notes, *shared_notes(request, deployment)]
    return Inference({**result, "command": request.command, "notes": notes}, figures)


def record_inference(store: Store, inference: Inference, tags: dict[str, str] | None = None) -> str:
    """Store a result, and return its id."""
    return save_inference(store, inference.result, current_author(), tags or {})


def write_plots(inference: Inference, path: Path, home: Path) -> None:
    if not (figures := inference.figures()):
        raise InputError("--plot draws an inference estimate. For a training plan, use stagewise report.")
    cards = (card(name, None, chart(figure, name)) for name, figure in figures.items())
    write_page(path, page(title(inference.result), evidence(inference.result), *cards), home)
