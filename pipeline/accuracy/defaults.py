"""The constants that ship with Stagewise, by device generation and framework."""

from dataclasses import replace

from pipeline.spec.calibration import Calibration
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.profile import Source
from pipeline.spec.runtime import Runtime


def default_efficiency(device: Device, framework: str | None = None) -> Efficiency:
    """Without a framework, current megatron-core."""
    return Efficiency()


def default_runtime(device: Device | None, framework: str | None, source: Source) -> Runtime:
    """`source` is the profile's: times that were measured are taken as they are."""
    return Runtime()


def calibrated(runtime: Runtime, calibration: Calibration | None) -> Runtime:
    if calibration is None:
        return runtime
    by = calibration.corrections
    return replace(
        runtime,
        compute_scale=runtime.compute_scale * by.compute,
        send_scale=runtime.send_scale * by.send,
        sync_scale=runtime.sync_scale * by.sync,
        step_overhead_s=runtime.step_overhead_s + by.step_overhead_s,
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
        f"{start} on the {kind} {', '.join(fitted)}, but this is {wanted}. Its corrections may not carry over."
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
