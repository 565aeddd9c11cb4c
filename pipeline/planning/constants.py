"""The constants that ship with Stagewise: one set for every device, and a few factors by framework."""

import json
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from pipeline.analytic.rates import device_rates
from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import framework_of
from pipeline.search.cost_model import VERSION
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.profile import Source
from pipeline.spec.runtime import Runtime

CONSTANTS_FILE = Path(__file__).with_name("constants.toml")
BASE, UNFUSED, MEASURED = "base", "unfused", "measured"
ERRORS = ("time_error", "tie_error", "memory_error")
"""Each is a table of what predictions of held-out runs showed."""

_EFFICIENCY = frozenset(field.name for field in fields(Efficiency))
_RUNTIME = frozenset(field.name for field in fields(Runtime))
_OF_MEMORY = frozenset({"allocator_slack", "outside_torch_bytes"})
"""The only fitted constants that also apply to a measured profile."""
_SINCE_HOPPER = ("hopper", "blackwell")
_REPLICA_WAIT = 0.01339
"""For each doubling of the nodes, as Megatron-DeepSpeed's public runs show it."""
_OFFLOAD_SHARE = 0.7
"""Of the host link's peak, for pinned copies while every device of the host makes them."""


def tables_of(framework: type[Framework]) -> tuple[str, ...]:
    """The tables of factors that a framework takes. The base values are those of Transformer Engine."""
    return (framework.name,) if framework.fused_kernels else (UNFUSED, framework.name)


def error_kind(framework: type[Framework], has_experts: bool) -> str:
    """The key of a job's range in the table `time_error`."""
    if framework.fused_kernels:
        return "moe" if has_experts else "dense"
    return framework.name


def efficiency_of(values: Mapping[str, Any], device: Device, framework: type[Framework]) -> Efficiency:
    chosen = {name: values[name] for name in _EFFICIENCY.intersection(values)}
    if framework.older_attention and device.generation in _SINCE_HOPPER:
        chosen["attention"] = values["attention"] * values["older_attention"]
    if not framework.fused_kernels:
        # A plain module is an autograd function around one call.
        chosen["module_launch"] = 2 * values["bare_launch"]
    return Efficiency(**chosen)


@dataclass(frozen=True)
class Constants:
    """A constant is its base value times the framework's factors. No constant depends on the device."""

    tables: Mapping[str, Mapping[str, float]]
    adjust: Callable[[Efficiency], Efficiency] | None = None
    """Applies the efficiencies that a user gave."""

    def values(self, framework: type[Framework]) -> dict[str, float]:
        values = dict(self.tables[BASE])
        for table in tables_of(framework):
            for name, factor in self.tables.get(table, {}).items():
                values[name] *= factor
        return values

    def efficiency(self, device: Device, framework: type[Framework]) -> Efficiency:
        fitted = efficiency_of(self.values(framework), device, framework)
        return self.adjust(fitted) if self.adjust else fitted

    def runtime(
        self, device: Device | None, framework: type[Framework], source: Source, has_experts: bool = False
    ) -> Runtime:
        values, is_estimate = self.values(framework), source == "estimated"
        used = _RUNTIME if is_estimate else _OF_MEMORY
        chosen: dict[str, Any] = {name: values[name] for name in used.intersection(values)}
        if not is_estimate:
            chosen |= {"splits_sends": False, "replica_wait": _REPLICA_WAIT * framework.replicas_wait}
        if device:
            chosen["host_bytes_per_s"] = device.host_bytes_per_s * _OFFLOAD_SHARE
        kind = error_kind(framework, has_experts) if is_estimate else MEASURED
        for error in ERRORS:
            if by_kind := self.tables.get(error):
                chosen[error] = by_kind.get(kind, by_kind[Framework.name])
        if "time_error" in chosen and is_estimate:
            chosen["time_error"] = self.time_error(device, framework, has_experts)
        return Runtime(**{**framework.runtime, **chosen})

    def fingerprint(self, framework: type[Framework]) -> str:
        """It changes whenever the price of that framework's runs may have."""
        return f"{framework.name}:{self._digest}"

    @cached_property
    def _digest(self) -> str:
        return sha256(json.dumps([VERSION, self.tables], sort_keys=True).encode()).hexdigest()[:8]

    def time_error(self, device: Device | None, framework: type[Framework], has_experts: bool) -> float:
        """Four in five step times lie within this factor, less 1, of an estimate."""
        shown = self.tables["time_error"]
        error = shown.get(error_kind(framework, has_experts), shown[Framework.name])
        if has_experts:
            error = max(error, shown["moe"])
        if device is None or device_rates(device).source == "borrowed":
            error = (error**2 + shown["borrowed"] ** 2) ** 0.5
        return error

    @property
    def natural_imbalance(self) -> float:
        """The busiest expert rank's tokens over the mean, in runs that leave routing to the router."""
        return self.tables[BASE]["natural_imbalance"]


@cache
def shipped_constants() -> Constants:
    return Constants(tomllib.loads(CONSTANTS_FILE.read_text(encoding="utf-8")))


def default_efficiency(device: Device) -> Efficiency:
    """Under current Megatron."""
    return shipped_constants().efficiency(device, framework_of(None))
