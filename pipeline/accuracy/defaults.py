"""The constants that ship with Stagewise, by device generation and framework, and calibrations over them."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.accuracy.frameworks import UNKNOWN, Framework, framework_of
from pipeline.spec.calibration import Calibration, Corrections
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.kernels import Kernels
from pipeline.spec.profile import Source
from pipeline.spec.runtime import Runtime

CONSTANTS_FILE = Path(__file__).with_name("constants.toml")
BASE = "base"
SEEN = "runs_by_generation"
MEASURED = "measured"
ERRORS = ("time_error", "tie_error", "memory_error")
"""Each is a table, by framework, of what predictions of held-out runs showed."""

_EFFICIENCY = frozenset(field.name for field in fields(Efficiency))
_RUNTIME = frozenset(field.name for field in fields(Runtime))
_OF_MEMORY = frozenset({"allocator_slack", "outside_torch_bytes"})
"""The only fitted constants that also apply to a measured profile."""
_SHARES = ("matmul", "attention", "memory", "grouped", "intra_node", "concurrent_hidden", "overlap_hidden")
_MOST_SHARE = 0.98
_SINCE_HOPPER = ("hopper", "blackwell")
_RUNS_FOR_HALF_TRUST = 8
_RANGE_IN_MEDIANS = 2.5
"""The range is to hold four runs in five, and in the public data that takes this many median errors."""


@dataclass(frozen=True)
class Constants:
    """A constant is its base value, times a factor for the device's generation and one for the framework.

    A generation or framework that the fit never saw has no factors, and so gets the middle of those it saw.
    """

    tables: Mapping[str, Mapping[str, float]]

    def values(self, device: Device | None, framework: Framework) -> dict[str, float]:
        values = dict(self.tables[BASE])
        for table in (device.generation if device else "", framework.name):
            for name, factor in self.tables.get(table, {}).items():
                values[name] *= factor
        if (
            framework.older_attention
            and device
            and device.generation in _SINCE_HOPPER
            and "attention" in values
        ):
            values["attention"] *= values["older_attention"]
        if "sharded_sync_scale" in values:
            # No framework moves its gradients faster than the link.
            values["sharded_sync_scale"] = max(values["sharded_sync_scale"], 1.0)
        return values | {name: min(values[name], _MOST_SHARE) for name in _SHARES if name in values}

    def efficiency(self, device: Device, framework: Framework) -> Efficiency:
        values = self.values(device, framework)
        return Efficiency(**{name: values[name] for name in _EFFICIENCY.intersection(values)})

    def runtime(self, device: Device | None, framework: Framework, source: Source) -> Runtime:
        values = self.values(device, framework)
        used = _RUNTIME if source == "estimated" else _OF_MEMORY
        chosen: dict[str, Any] = {name: values[name] for name in used.intersection(values)}
        if source != "estimated":
            chosen |= {
                "splits_sends": False,
                "replica_wait": values.get("straggling", 0) * framework.replicas_wait,
            }
        seen = device is not None and device.generation in self.tables.get(SEEN, ())
        kind = MEASURED if source != "estimated" else framework.name if seen else UNKNOWN.name
        for error in ERRORS:
            if by_kind := self.tables.get(error):
                chosen[error] = by_kind.get(kind, by_kind[UNKNOWN.name])
        return Runtime(**{**framework.runtime, **chosen})

    def unstated_network(self, framework: Framework) -> float:
        """The share of a device's typical network that a run is taken to have had, if it does not say."""
        return self.values(None, framework).get("unstated_network", 1.0)


@cache
def shipped_constants() -> Constants:
    return Constants(tomllib.loads(CONSTANTS_FILE.read_text(encoding="utf-8")))


def default_efficiency(device: Device, framework: str | None = None) -> Efficiency:
    """Without a framework, current megatron-core."""
    return shipped_constants().efficiency(device, framework_of(framework))


def default_kernels(framework: str | None = None) -> Kernels:
    return framework_of(framework).kernels


def default_runtime(device: Device | None, framework: str | None, source: Source) -> Runtime:
    """`source` is the profile's: times that were measured are taken as they are."""
    return shipped_constants().runtime(device, framework_of(framework), source)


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
