"""`validate` and `calibrate` for measured inference runs."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.accuracy.inference_engines import choose_engine, engine_key, engine_notes, engine_presets
from pipeline.accuracy.inference_errors import PricedRun
from pipeline.accuracy.inference_fit import Observation, fit_with_evidence
from pipeline.accuracy.inference_setup import deployment_of
from pipeline.accuracy.usable_runs import check_usable
from pipeline.analytic.inference import estimate_inference
from pipeline.ingest.inference_runs import read_inference_runs
from pipeline.report.inference_accuracy import calibration_json, validation_json
from pipeline.spec.errors import InputError
from pipeline.spec.inference_run import InferenceCalibration, InferenceRun
from pipeline.store.inference import (
    list_inference_runs,
    load_inference_calibration,
    save_inference_calibration,
)
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, preset_model


def price_runs(
    store: Store, runs: Sequence[InferenceRun], calibration: InferenceCalibration | None = None
) -> tuple[list[PricedRun], list[str]]:
    """Each run is priced from its setup alone. Also returns what was assumed."""
    device_named, model_named = cache(find_device), cache(preset_model)
    priced, notes = [], []
    for run in runs:
        setup, choice = run.setup, choose_engine(run.setup.engine, calibration)
        try:
            if setup.device is None:
                raise InputError("The row does not state device.")
            device = device_named(setup.device, store.home)
            deployment = deployment_of(setup, device, model_named(setup.model or ""))
        except InputError as error:
            priced.append(PricedRun(run, reason=str(error)))
            continue
        priced.append(PricedRun(run, estimate_inference(deployment, choice.fit.constants), choice.fit.engine))
        notes += engine_notes(setup.engine, choice, device.name)
    return priced, list(dict.fromkeys(notes))


def observations(priced: Sequence[PricedRun]) -> list[Observation]:
    """The runs that have both a prediction and a measured total."""
    return [
        Observation(
            engine_key(run.setup.engine),
            estimate.deployment,
            run.total_ms / 1e3,
            run.measured.ttft_ms and run.measured.ttft_ms / 1e3,
        )
        for run, estimate, *_ in priced
        if estimate and run.total_ms
    ]


def validate_inference(store: Store, path: Path | None, calibration: str | None = None) -> dict[str, Any]:
    """The document that `validate --json` prints. Without a file it takes the stored runs."""
    stored = None if calibration is None else load_inference_calibration(store, calibration)
    runs, notices = _runs(store, path)
    priced, notes = price_runs(store, runs, stored)
    return validation_json(priced, notices + notes, calibration)


def calibrate_inference(store: Store, path: Path | None, name: str) -> dict[str, Any]:
    """Fits from the presets onwards, stores the result, and returns what `calibrate --json` prints."""
    if not name.strip():
        raise InputError("--name is empty. Give the name that --calibration is to take.")
    runs, notices = _runs(store, path)
    priced, _ = price_runs(store, runs)
    usable = observations(priced)
    check_usable("total_ms", (run.error for run in priced), (run.reason for run in priced), notices)
    fits, left_out = fit_with_evidence(usable, {key: fit.constants for key, fit in engine_presets().items()})
    calibration = InferenceCalibration(name, fits)
    save_inference_calibration(store, calibration)
    return calibration_json(calibration, priced, left_out.engine_known.tolist() if left_out else [], notices)


def _runs(store: Store, path: Path | None) -> tuple[list[InferenceRun], list[str]]:
    runs, notices = (list_inference_runs(store), []) if path is None else read_inference_runs(path)
    if not runs:
        raise InputError("No inference runs are stored. Name a CSV file, or add one with stagewise ingest.")
    return runs, notices
