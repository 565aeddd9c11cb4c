"""Applies a team's calibration over the shipped constants."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import framework_of
from pipeline.spec.calibration import Calibration, Corrections
from pipeline.spec.runtime import Runtime

Calibrator = Callable[[type[Framework]], Calibration]
"""Gives a calibration as it applies over one framework's constants."""

_RUNS_FOR_HALF_TRUST = 8
_RANGE_IN_MEDIANS = 2.5
"""The range is to hold four runs in five, and in the public data that takes this many median errors."""


def calibrated(runtime: Runtime, calibration: Calibration | None) -> Runtime:
    """The error range becomes the one that the calibration showed, as far as its number of runs proves it."""
    if calibration is None:
        return runtime
    if (shown := calibration.leave_one_out_error) is not None:
        trust = calibration.runs / (calibration.runs + _RUNS_FOR_HALF_TRUST)
        runtime = replace(
            runtime, time_error=trust * _RANGE_IN_MEDIANS * shown + (1 - trust) * runtime.time_error
        )
    return corrected(runtime, calibration.corrections)


def corrected(runtime: Runtime, by: Corrections) -> Runtime:
    return replace(
        runtime,
        compute_scale=runtime.compute_scale * by.compute,
        attention_scale=runtime.attention_scale * by.attention,
        block_overhead_s=runtime.block_overhead_s + by.block_overhead_s,
        send_scale=runtime.send_scale * by.send,
        sync_scale=runtime.sync_scale * by.sync,
        step_overhead_s=max(runtime.step_overhead_s * by.compute + by.step_overhead_s, 0.0),
        activation_scale=runtime.activation_scale * by.activations,
    )


def calibration_warnings(
    calibration: Calibration,
    constants: str,
    *,
    device: str | None = None,
    cluster: str | None = None,
    framework: str | None = None,
    framework_version: str | None = None,
    profile_id: str | None = None,
) -> list[str]:
    """Where a job is not like the runs that were fitted.

    `constants` is the fingerprint of the job's, and `profile_id` is None for an estimate.
    """
    start = f"Warning: the calibration {calibration.name!r} was fitted"
    warnings = [
        f"{start} on the {kind} {', '.join(fitted)}, but this is {wanted}. It may not carry over."
        for kind, fitted, wanted in (
            ("device", calibration.devices, device),
            ("cluster", calibration.clusters, cluster),
            ("framework version", calibration.framework_versions, framework_version),
        )
        if fitted and wanted and wanted.lower() not in map(str.lower, fitted)
    ]
    own = constants.partition(":")[0]
    if calibration.frameworks and not _is_among(framework, own, calibration.frameworks):
        warnings.append(
            f"{start} on the framework {', '.join(calibration.frameworks)}, but this is {framework or own}. "
            "It may not carry over."
        )
    if calibration.refitted:
        warnings.append(f"The calibration {calibration.name!r} was fitted again, over this job's constants.")
    elif constants not in calibration.constants:
        warnings.append(
            f"{start} to correct other constants than this release has for {own}, so it may make the "
            "prediction worse. Run stagewise calibrate on its runs again."
        )
    if (calibration.profile_id is None) != (profile_id is None):
        fitted, used = (
            ("estimates", "a stored profile") if profile_id else ("a stored profile", "an estimate")
        )
        warnings.append(f"{start} to correct {fitted}, but it is applied to {used} here.")
    return warnings


def _is_among(label: str | None, family: str, fitted: Sequence[str]) -> bool:
    """A job without a label of its own is of its target's family, under any of that family's names."""
    if label:
        return label.lower() in map(str.lower, fitted)
    return any(framework_of(name).name == family for name in fitted)
