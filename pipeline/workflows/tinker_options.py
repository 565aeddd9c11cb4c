"""Tinker's flags and config file, as our requests."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from pipeline.ingest.text import read_json
from pipeline.planning.options import PlanRequest
from pipeline.spec.checks import parse_sizes
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.workflows.profile_plan import ProfileRequest

_SECTIONS = ("profile", "search", "simulate")
_RELEASES = {"1.0.rc1": "1.0", "1.0.rc2": "1.1", "1.0.rc3": "1.2"}
_LARGEST_MICRO_BATCH = 64
"""Tinker's usual --max_mbs, 65536, only means 'until memory runs out'."""


class TinkerOptions(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, protected_namespaces=())

    mode: Literal["all", "profile", "search", "simulate"] = "all"
    model_name: str | None = None
    model_size: str | None = None
    pretrain_script_path: Path | None = None
    version: str | None = None
    save_path: Path = Path("profiled_data")
    prof_tp: str | None = None
    prof_sp: str | None = None
    max_mbs: PositiveInt | None = None
    task_id: str | None = None
    max_npu: PositiveInt | None = None
    is_full_tune: bool = False

    profiled_data_path: Path | None = None
    global_batch_size: PositiveInt | None = None
    num_nodes: PositiveInt | None = None
    num_npus_per_node: PositiveInt = 8
    num_layers: PositiveInt | None = None
    memory_limit: PositiveInt = 57000
    cpus: int | None = None
    output_dir: Path = Path("results")
    pretrain_script_path_search: Path | None = None

    simu_tp: PositiveInt = 1
    simu_pp: PositiveInt | None = None
    simu_ep: PositiveInt = 1
    simu_sp: bool = False
    dist_opt: bool = False
    micro_batch_size: PositiveInt = 1
    num_layer_list: str | None = None
    recompute: bool = False
    detail: bool = False

    def require(self, *names: str) -> None:
        if missing := [f"--{name}" for name in names if getattr(self, name) is None]:
            raise InputError(
                f"--mode {self.mode} needs {' and '.join(missing)}, as flags or in --config_path."
            )

    @property
    def framework_version(self) -> str | None:
        version = (self.version or "").strip().lower().removeprefix("v")
        return _RELEASES.get(version, version) or None

    @property
    def split(self) -> tuple[int, ...]:
        return parse_sizes(self.num_layer_list and self.num_layer_list.strip("[] "), "--num_layer_list", 1)

    def profile_request(self, variables: Mapping[str, str]) -> ProfileRequest:
        self.require("pretrain_script_path")
        name = "-".join(filter(None, (self.model_name, self.model_size)))
        folder = file_name("-".join(filter(None, ("profiled-data", name, self.task_id))))
        largest = min(self.max_mbs or 0, _LARGEST_MICRO_BATCH)
        return ProfileRequest(
            script=self.pretrain_script_path,
            variables=variables,
            framework="mindspeed",
            framework_version=self.framework_version,
            full_tune=self.is_full_tune,
            tp=parse_sizes(self.prof_tp, "--prof_tp"),
            sp=tuple(map(bool, parse_sizes(self.prof_sp, "--prof_sp", 0))),
            micro_batches=tuple(2**power for power in range(largest.bit_length())),
            devices=self.max_npu,
            name=name or None,
            output=self.save_path / folder,
        )

    def plan_request(self, profile_id: str, **more: Any) -> PlanRequest:
        return PlanRequest(
            profile=profile_id,
            nodes=self.num_nodes,
            devices_per_node=self.num_npus_per_node,
            global_batch=self.global_batch_size,
            memory_limit=f"{self.memory_limit}MiB",
            **more,
        )


def file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).lstrip(".")[:60]


def tinker_options(flags: Mapping[str, Any], config_path: Path | None) -> TinkerOptions:
    """A flag wins over the config file, whose section for the mode wins over its others. None is unset."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = (_read_config(config_path, given.get("mode")) if config_path else {}) | given
    try:
        return TinkerOptions(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        place = f"--{name}" if name in given else f"{config_path}: {name}"
        raise InputError(f"{place} is {values[name]!r}. {fault['msg']}.") from None


def _read_config(path: Path, mode: str | None) -> dict[str, Any]:
    document, values = read_json(path), {}
    for name, section in document.items():
        if name not in _SECTIONS or not isinstance(section, dict | None):
            raise InputError(f"{path}: {name!r} is no section. Put the flags under {', '.join(_SECTIONS)}.")
    for name in _SECTIONS if mode == "simulate" else _SECTIONS[:2]:
        for key, value in (document.get(name) or {}).items():
            key = "dist_opt" if key == "zero" else key
            if value is None or value == "":
                continue
            if key not in TinkerOptions.model_fields or key == "mode":
                hint = did_you_mean(key, TinkerOptions.model_fields.keys() - {"mode"})
                raise InputError(f"{path}: unknown key {key!r} in the section {name}.{hint}")
            values[key] = ",".join(map(str, value)) if isinstance(value, list) else value
    return values
