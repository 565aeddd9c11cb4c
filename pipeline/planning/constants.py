"""The constants that ship with Stagewise, by device generation and framework."""

import json
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from pipeline.frameworks.base import Framework
from pipeline.frameworks.registry import framework_of
from pipeline.search.cost_model import VERSION
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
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


@dataclass(frozen=True)
class Constants:
    """A constant is its base value, times a factor for the device's generation and one for the framework.

    A generation or framework that the fit never saw has no factors, and so gets the middle of those it saw.
    """

    tables: Mapping[str, Mapping[str, float]]
    adjust: Callable[[Efficiency], Efficiency] | None = None
    """Applies the efficiencies that a user gave."""

    def values(self, device: Device | None, framework: type[Framework]) -> dict[str, float]:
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

    def efficiency(self, device: Device, framework: type[Framework]) -> Efficiency:
        values = self.values(device, framework)
        fitted = Efficiency(**{name: values[name] for name in _EFFICIENCY.intersection(values)})
        return self.adjust(fitted) if self.adjust else fitted

    def runtime(self, device: Device | None, framework: type[Framework], source: Source) -> Runtime:
        values = self.values(device, framework)
        used = _RUNTIME if source == "estimated" else _OF_MEMORY
        chosen: dict[str, Any] = {name: values[name] for name in used.intersection(values)}
        if source != "estimated":
            chosen |= {
                "splits_sends": False,
                "replica_wait": values.get("straggling", 0) * framework.replicas_wait,
            }
        seen = device is not None and device.generation in self.tables.get(SEEN, ())
        kind = MEASURED if source != "estimated" else framework.name if seen else Framework.name
        for error in ERRORS:
            if by_kind := self.tables.get(error):
                chosen[error] = by_kind.get(kind, by_kind[Framework.name])
        return Runtime(**{**framework.runtime, **chosen})

    def fingerprint(self, framework: type[Framework]) -> str:
        """It changes whenever the price of that framework's runs may have."""
        return f"{framework.name}:{self._digest}"

    @cached_property
    def _digest(self) -> str:
        return sha256(json.dumps([VERSION, self.tables], sort_keys=True).encode()).hexdigest()[:8]

    def unstated_network(self, framework: type[Framework]) -> float:
        """The share of a device's typical network that a run is taken to have had, if it does not say."""
        return self.values(None, framework).get("unstated_network", 1.0)


@cache
def shipped_constants() -> Constants:
    return Constants(tomllib.loads(CONSTANTS_FILE.read_text(encoding="utf-8")))


def default_efficiency(device: Device) -> Efficiency:
    """Under current Megatron."""
    return shipped_constants().efficiency(device, framework_of(None))
