"""Applies a team's calibration over the shipped constants."""

from dataclasses import replace

from pipeline.spec.calibration import Calibration, Corrections
from pipeline.spec.runtime import Runtime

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
    *,
    device: str | None = None,
    cluster: str | None = None,
    framework: str | None = None,
    framework_version: str | None = None,
    profile_id: str | None = None,
) -> list[str]:
    """Where a job is not like the runs that were fitted. `profile_id` is None for an estimate."""
    start = f"Warning: the calibration {calibration.name!r} was fitted"
    warnings = [
        f"{start} on the {kind} {', '.join(fitted)}, but this is {wanted}. It may not carry over."
        for kind, fitted, wanted in (
            ("device", calibration.devices, device),
            ("cluster", calibration.clusters, cluster),
            ("framework", calibration.frameworks, framework),
            ("framework version", calibration.framework_versions, framework_version),
        )
        if fitted and wanted and wanted.lower() not in map(str.lower, fitted)
    ]
    if (calibration.profile_id is None) != (profile_id is None):
        fitted, used = (
            ("estimates", "a stored profile") if profile_id else ("a stored profile", "an estimate")
        )
        warnings.append(f"{start} to correct {fitted}, but it is applied to {used} here.")
    return warnings
