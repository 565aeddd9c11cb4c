"""`validate` and `calibrate` for measured inference runs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.accuracy.inference_engines import choose_engine, engine_key, engine_notes, preset_constants
from pipeline.accuracy.inference_errors import PricedRun
from pipeline.accuracy.inference_fit import Observation, fit_with_evidence, row_folds
from pipeline.accuracy.inference_setup import deployment_of, service_of
from pipeline.accuracy.serving_fit import ServingObservation, ServingRuns, fit_serving
from pipeline.accuracy.usable_runs import check_usable
from pipeline.analytic.inference import estimate_inference
from pipeline.analytic.serving import Replica
from pipeline.ingest.inference_runs import read_inference_runs
from pipeline.report.inference_accuracy import calibration_json, validation_json
from pipeline.spec.errors import InputError
from pipeline.spec.inference import EngineConstants, InferenceEstimate
from pipeline.spec.inference_run import EngineFit, InferenceCalibration, InferenceRun
from pipeline.spec.serving import ServingConstants, ServingEstimate
from pipeline.store.inference import (
    list_inference_runs,
    load_inference_calibration,
    save_inference_calibration,
)
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, preset_model
from pipeline.workflows.inference.checkpoint import preset_checkpoint


def price_runs(
    store: Store, runs: Sequence[InferenceRun], calibration: InferenceCalibration | None = None
) -> tuple[list[PricedRun], list[str]]:
    """Each run is priced from its setup alone. Also returns what was assumed."""
    device_named, model_named = cache(find_device), cache(preset_model)
    checkpoint_of, replica_of = cache(preset_checkpoint), cache(Replica)
    priced, notes = [], list[str]()
    for run in runs:
        setup = run.setup
        choice = choose_engine(setup.engine, calibration, bool(setup.is_continuous))
        try:
            if setup.device is None:
                raise InputError("The row does not state device.")
            device, preset = device_named(setup.device, store.home), model_named(setup.model or "")
            checkpoint = checkpoint_of(preset, setup.weight_dtype) if preset else None
            deployment = deployment_of(setup, device, preset, checkpoint)
        except InputError as error:
            priced.append(PricedRun(run, reason=str(error)))
            continue
        constants = choice.fit.constants
        if isinstance(constants, ServingConstants):
            replica = replica_of(service_of(deployment, None, setup.engine))
            service = replace(replica.service, concurrency=setup.concurrency)
            priced.append(PricedRun(run, replica.estimate(service, constants), choice.fit.engine))
            if not replica.capacity:
                notes.append(
                    f"Warning: {deployment.model.name} seems too large for "
                    f"{deployment.replica_devices} x {device.name}, "
                    "so those runs are priced as if the cache had no limit. Check their weight_dtype."
                )
        else:
            priced.append(PricedRun(run, estimate_inference(deployment, constants), choice.fit.engine))
        notes += [*deployment.model.warnings, *engine_notes(setup.engine, choice, device.name)]
    return priced, list(dict.fromkeys(notes))


def observations(priced: Sequence[PricedRun]) -> list[Observation]:
    """The static runs that have both a prediction and a measured total."""
    return [
        Observation(
            engine_key(run.setup.engine),
            estimate.deployment,
            run.total_ms / 1e3,
            run.measured.ttft_ms and run.measured.ttft_ms / 1e3,
        )
        for run, estimate, *_ in priced
        if isinstance(estimate, InferenceEstimate) and run.total_ms
    ]


def serving_observations(priced: Sequence[PricedRun]) -> list[ServingObservation]:
    """The runs of continuous batching that have both a prediction and a measurement."""
    return [
        ServingObservation(
            engine_key(each.run.setup.engine),
            each.estimate.service,
            tpot_ms and tpot_ms / 1e3,
            ttft_ms / 1e3 if ttft_ms and each.run.setup.concurrency else None,
            each.run.output_tokens_per_s,
        )
        for each in priced
        if isinstance(each.estimate, ServingEstimate) and each.error is not None
        for ttft_ms, tpot_ms, _ in [each.run.measured]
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
    static, continuous = observations(priced), serving_observations(priced)
    column = "tpot_ms or output_tokens_per_s" if any(run.setup.is_continuous for run in runs) else "total_ms"
    check_usable(column, (run.error for run in priced), (run.reason for run in priced), notices)
    fits: list[EngineFit] = []
    left_out: dict[str, list[float]] = {}
    if static:
        fitted, errors = fit_with_evidence(static, preset_constants(EngineConstants))
        fits += fitted
        left_out["time"] = errors.engine_known.tolist() if errors else []
    if continuous:
        measured = ServingRuns(continuous)
        # Neighbouring runs are near-copies, so whole models are left out where there are several.
        groups = measured.models if len(set(measured.models)) > 2 else row_folds(len(continuous))
        fitted, by_measure = fit_serving(measured, groups, preset_constants(ServingConstants))
        fits += fitted
        left_out |= by_measure
    calibration = InferenceCalibration(name, tuple(fits))
    save_inference_calibration(store, calibration)
    return calibration_json(calibration, priced, left_out, notices)


def _runs(store: Store, path: Path | None) -> tuple[list[InferenceRun], list[str]]:
    runs, notices = (list_inference_runs(store), []) if path is None else read_inference_runs(path)
    if not runs:
        raise InputError("No inference runs are stored. Name a CSV file, or add one with stagewise ingest.")
    return runs, notices
