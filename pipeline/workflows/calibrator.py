"""Looks up a calibration, and fits it again where a job's constants are not those that it corrected."""

from dataclasses import replace
from functools import cache
from typing import cast

from pipeline.frameworks.base import Framework
from pipeline.planning.calibrated import Calibrator
from pipeline.planning.constants import shipped_constants
from pipeline.spec.calibration import Calibration
from pipeline.spec.errors import InputError
from pipeline.store.calibrations import load_calibration
from pipeline.store.store import Store


def calibrator_for(store: Store, name: str | None) -> Calibrator | None:
    if name is None:
        return None
    stored = load_calibration(store, name)

    @cache
    def over(framework: type[Framework]) -> Calibration:
        if not stored.fitted_runs or shipped_constants().fingerprint(framework) in stored.constants:
            return stored
        try:
            return _refitted(store, stored, framework)
        except InputError:  # Its profile or its device file is gone, so it is applied with a warning.
            return stored

    return cast(Calibrator, over)


def _refitted(store: Store, stored: Calibration, framework: type[Framework]) -> Calibration:
    from pipeline.accuracy.calibration import Observation, fit_corrections
    from pipeline.accuracy.prediction import predict
    from pipeline.workflows.run_pricing import RunPricer

    pricer, observations = RunPricer(store), []
    for each in stored.fitted_runs:
        setup = each.run.setup._replace(framework=framework.name, framework_version=None)
        case = pricer.case(replace(each, run=replace(each.run, setup=setup)))
        observations.append(Observation(predict(case), each.run.measured))
    fitted = fit_corrections(observations)
    return replace(
        stored, corrections=fitted.corrections, leave_one_out_error=fitted.leave_one_out_error, refitted=True
    )
