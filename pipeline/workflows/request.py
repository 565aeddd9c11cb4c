"""The options of `search` and `simulate`, by name, as a command line, a job file or a program gives them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from math import isfinite
from pathlib import Path
from typing import Any

from pipeline.report.command_line import option_name
from pipeline.spec.checks import check_size, parse_sizes
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.limits import MAX_BLOCKS, MAX_DEVICES, check_limit
from pipeline.spec.problem import Space

Sizes = int | str | Sequence[int] | None
"""One value, several, or text such as '2,4'."""

_RECOMPUTE_MODES = ("auto", "per-stage", "none", "selective", "full")
_SCALES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """None leaves an option to the script, the profile or its default."""

    profile: str | None = None
    model: str | None = None
    device: str | None = None
    seq_len: int | None = None
    dtype: str | None = None
    attention: str | None = None
    fused_cross_entropy: bool | None = None
    script: Path | str | None = None
    variables: Mapping[str, str] | None = None
    images: int | None = None
    image_size: str | None = None
    image_min_pixels: int | None = None
    image_max_pixels: int | None = None
    train_vision: bool | None = None

    nodes: Sizes = None
    devices_per_node: int | None = None
    global_batch: int | None = None
    memory_limit: str | None = None
    target: str | None = None
    cluster: str | None = None
    calibration: str | None = None
    imbalance: float | None = None
    extrapolate: bool | None = None

    tp: Sizes = None
    sp: bool | None = None
    cp: Sizes = None
    ep: Sizes = None
    etp: Sizes = None
    pp: Sizes = None
    vpp: Sizes = None
    dp: Sizes = None
    micro_batch: Sizes = None
    zero: Sizes = None
    recompute: Sizes = None
    overlap: bool | None = None
    layers_per_stage: Sizes = None

    alternatives: int | str | None = None
    keep: int | str | None = None
    tokens: float | str | None = None
    price: float | None = None
    name: str | None = None
    tags: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        for name in ("seq_len", "devices_per_node", "global_batch"):
            if getattr(self, name) is not None:
                check_size(option_name(name), getattr(self, name))
        if self.imbalance is not None and not 1 <= self.imbalance <= 1024:
            raise InputError(
                f"--imbalance {self.imbalance} is not between 1 and 1024. It is the busiest rank's tokens "
                "over the mean: 1.3 for 30% more."
            )
        if self.price is not None and not (isfinite(self.price) and self.price >= 0):
            raise InputError(f"--price {self.price} is not the price of one device for an hour.")
        if self.price is not None and self.tokens is None:
            raise InputError("--price needs --tokens, the tokens of the whole training run, as 2T.")
        _ = self.token_budget  # A bad one is refused before any search is stored.

    @property
    def is_sweep(self) -> bool:
        return len(set(self.sizes("nodes"))) > 1

    def sizes(self, name: str) -> tuple[int, ...]:
        """An option that takes whole numbers; empty if it was not given."""
        value, least = getattr(self, name), 0 if name in ("zero", "layers_per_stage", "recompute") else 1
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
        found = parse_sizes(None if text in (None, "") else str(text), option_name(name), least)
        if name == "zero" and max(found, default=0) > 3:
            raise InputError(f"--zero {max(found)} is not a ZeRO stage. Use 0, 1, 2 or 3.")
        most, unit = (2 * MAX_BLOCKS, "chunks") if name in ("pp", "vpp") else (MAX_DEVICES, "devices")
        if name in ("nodes", "tp", "cp", "ep", "etp", "dp", "pp", "vpp"):
            check_limit(option_name(name), max(found, default=0), most, unit)
        return found

    def size(self, name: str) -> int | None:
        found = self.sizes(name)
        if len(found) > 1:
            raise InputError(
                f"{option_name(name)} takes one value here, not {len(found)}. Only search takes a list."
            )
        return found[0] if found else None

    @property
    def recompute_mode(self) -> str | None:
        """The mode by name; None if `recompute` is absent, or gives counts."""
        text = self.recompute.strip().lower().replace("_", "-") if isinstance(self.recompute, str) else ""
        if text in _RECOMPUTE_MODES or not re.search(r"[a-z]", text):
            return text if text in _RECOMPUTE_MODES else None
        raise InputError(
            f"Unknown --recompute {self.recompute!r}. Use {', '.join(_RECOMPUTE_MODES)} or a "
            "number of layers."
        )

    @property
    def token_budget(self) -> float | None:
        if self.tokens is None:
            return None
        match = re.fullmatch(
            r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)\s*([kmbgt]?)", str(self.tokens).strip().lower()
        )
        budget = float(match[1].replace("_", "")) * _SCALES[match[2]] if match else 0
        if not 0 < budget < 1e30:
            raise InputError(
                f"--tokens {self.tokens!r} is not a number of tokens. Write it as 300B, 15T or 1e12."
            )
        return budget

    def space(self) -> Space:
        if self.layers_per_stage is not None:
            raise InputError("A search finds the split itself: give --layers-per-stage to simulate.")
        axes = ("tp", "cp", "ep", "etp", "pp", "vpp", "dp", "micro_batch", "zero")
        pins: dict[str, Any] = {axis: tuple(sorted(set(self.sizes(axis)))) for axis in axes}
        counts = () if self.recompute_mode else self.sizes("recompute")
        if len(counts) > 1:
            raise InputError(
                "A search takes one recompute count. For one on each stage, use --recompute per-stage."
            )
        return Space(
            sp=() if self.sp is None else (self.sp,),
            recompute=self.recompute_mode or (str(counts[0]) if counts else "auto"),
            overlap=bool(self.overlap),
            alternatives=self._number_or_all("alternatives", Space.alternatives, least=0),
            keep="auto" if self.keep in (None, "auto") else self._number_or_all("keep", None, least=1),
            **pins,
        )

    def _number_or_all(self, name: str, default: int | None, least: int) -> int | None:
        value = getattr(self, name)
        text = str(value).strip().lower()
        if value is None or text == "all":
            return default if value is None else None
        if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
            raise InputError(
                f"{option_name(name)} {value!r} is neither all nor a whole number of at least {least}."
            )
        return int(text)

    def given(self) -> dict[str, Any]:
        """The options that were given, as plain JSON values."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: _plain(value) for name, value in values.items() if value is not None and value != {}}


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return str(value) if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value


def request_from(options: Mapping[str, Any], job_file: Path | None = None) -> PlanRequest:
    """A job file holds options under the same names. Those in `options` win."""
    _check_names(options, "the options")
    given = {name: value for name, value in options.items() if value is not None and value != {}}
    return replace(_read_job_file(job_file) if job_file else PlanRequest(), **given)


def _check_names(options: Mapping[str, Any], place: str) -> None:
    known = [field.name for field in fields(PlanRequest)]
    for name in options:
        if name not in known:
            raise InputError(f"Unknown key {name!r} in {place}.{did_you_mean(name, known)}")


def _read_job_file(path: Path) -> PlanRequest:
    from pydantic import TypeAdapter, ValidationError

    from pipeline.ingest.text import read_toml

    aliases = {"tag": "tags", "set": "variables"}
    values = {key.strip().lower().replace("-", "_"): value for key, value in read_toml(path).items()}
    values = {aliases.get(key, key): value for key, value in values.items()}
    _check_names(values, str(path))
    for name in ("script", "model", "device"):
        # A file named in a job file lies beside it, wherever the command is run.
        if isinstance(values.get(name), str) and (path.parent / values[name]).exists():
            values[name] = str(path.parent / values[name])
    for name in ("tags", "variables"):
        if isinstance(values.get(name), dict):
            values[name] = {key: str(value) for key, value in values[name].items()}
    try:
        return TypeAdapter(PlanRequest).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise InputError(f"{path}: {cause}") from None
        key = fault["loc"][0]
        hint = ' Give a size with its unit, as "57000MiB".' if key == "memory_limit" else ""
        raise InputError(f"{path}: {key} is {values[str(key)]!r}. {cause}.{hint}") from None
