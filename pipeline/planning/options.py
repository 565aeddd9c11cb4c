"""The options of `search`, `simulate` and `compare`, each declared once.

The command line and the job file derive from these fields, and a test holds the Python API to them. An axis
has the name of its field in `Layout` and `Space`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from pipeline.spec.budget import Budget, parse_days, parse_goodput, parse_prices, parse_tokens
from pipeline.spec.checks import check_size, parse_length, parse_sizes
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.limits import MAX_BLOCKS, MAX_DEVICES, check_limit
from pipeline.spec.option import COMPARE, PLANNING, SEARCH, SIMULATE, Option, option_name, options_of
from pipeline.spec.problem import Space
from pipeline.spec.recipe import Training
from pipeline.spec.schedule import INTERLEAVED, SCHEDULES, known_schedule
from pipeline.spec.strategy import (
    DISPATCHERS,
    Layout,
    Recompute,
    parse_modules,
    parse_offload,
    parse_recompute,
)
from pipeline.spec.units import parse_imbalance

Sizes = int | str | Sequence[int] | None
"""One value, several, or text such as '2,4'."""
Pairs = Mapping[str, str] | None

IMAGE_OPTIONS = ("images", "image_size", "image_min_pixels", "image_max_pixels", "train_vision")


def _axis(tried: str, one: str) -> Option:
    return Option(f"Try only these {tried}.", "N[,N...]", one=one)


@dataclass(frozen=True, kw_only=True)
class PlanRequest(Training):
    """None leaves an option to the script, the profile or its default."""

    profile: Annotated[
        str | None, Option("A stored profile: name, NAME@VERSION or id.", "NAME", commands=PLANNING)
    ] = None
    model: Annotated[
        str | None, Option("A preset, a config.json or its folder, or a Hub id.", "MODEL", commands=PLANNING)
    ] = None
    device: Annotated[
        str | None,
        Option(
            "A device preset, or a TOML file. A search takes several, as a,b.",
            "DEVICE",
            commands=PLANNING,
            one="A device preset, or a TOML file.",
        ),
    ] = None
    seq_len: Annotated[int | None, Option("Tokens per sequence, as 8192 or 8k.", "N", read=parse_length)] = (
        None
    )
    script: Annotated[
        Path | str | None,
        Option("A launch script, torchtitan TOML or DeepSpeed config. It is never run.", "FILE"),
    ] = None
    variables: Annotated[
        Pairs, Option("A value that the script takes from outside.", "NAME=VALUE", "--set")
    ] = None
    vocab_size: Annotated[
        int | None, Option("The vocabulary's size, where a script does not state it.", commands=PLANNING)
    ] = None

    nodes: Annotated[
        Sizes,
        Option("Number of nodes. In a search, several give a sweep.", "N[,N...]", one="Number of nodes."),
    ] = None
    devices_per_node: Annotated[
        int | None, Option("Devices in one node. Default: the profile's or the device's, else 8.")
    ] = None
    global_batch: Annotated[int | None, Option("Sequences per step.")] = None
    memory_limit: Annotated[
        str | None, Option("Per device, as 57000MiB. Default: its memory less a reserve.", "SIZE")
    ] = None
    target: Annotated[
        str | None,
        Option(
            "megatron, mindspeed, megatron-bridge, torchtitan or deepspeed. Default: the profile's "
            "framework, else current Megatron.",
            "NAME[@VERSION]",
        ),
    ] = None

    tp: Annotated[Sizes, _axis("tensor-parallel sizes", "Tensor-parallel size. Default: 1.")] = None
    sp: Annotated[bool | None, Option("Sequence parallelism.")] = None
    cp: Annotated[Sizes, _axis("context-parallel sizes", "Context-parallel size. Default: 1.")] = None
    ep: Annotated[Sizes, _axis("expert-parallel sizes", "Expert-parallel size. Default: 1.")] = None
    etp: Annotated[
        Sizes,
        _axis("tensor-parallel sizes for the experts", "Tensor-parallel size of the experts. Default: tp."),
    ] = None
    pp: Annotated[Sizes, _axis("pipeline sizes", "Pipeline size. Default: 1.")] = None
    vpp: Annotated[
        Sizes, _axis("numbers of chunks on a pipeline rank", "Chunks per pipeline rank. Default: 1.")
    ] = None
    schedule: Annotated[
        str | Sequence[str] | None,
        Option(
            f"Try only these pipeline schedules: {', '.join(SCHEDULES)}. Default: all that the target runs.",
            "NAME[,NAME...]",
            one=f"The pipeline schedule: {', '.join(SCHEDULES)}. Default: 1f1b, interleaved with vpp.",
            choices=SCHEDULES,
        ),
    ] = None
    dp: Annotated[
        Sizes, _axis("data-parallel sizes", "It follows from the rest; if given, it is checked.")
    ] = None
    dp_shard: Annotated[
        Sizes,
        _axis(
            "sizes of a sharding group, for HSDP",
            "The replicas in one sharding group, for HSDP. Default: dp.",
        ),
    ] = None
    micro_batch: Annotated[Sizes, _axis("micro-batch sizes", "Sequences per micro-batch. Default: 1.")] = None
    zero: Annotated[Sizes, _axis("ZeRO stages", "ZeRO stage, 0 to 3. Default: 0.")] = None
    layers_per_stage: Annotated[
        Sizes,
        Option(
            "The split. With vpp, one entry per chunk, in model order. Compare then holds this very plan.",
            "N,N...",
            commands=(SIMULATE, COMPARE),
        ),
    ] = None
    recompute: Annotated[
        Sizes,
        Option(
            "auto (selective, or one count for all stages), per-stage, none, selective, full, or a count.",
            "MODE",
            one="none (the default), selective, full, K (the first K layers of each chunk), K,K,K "
            "(the layers recomputed on each stage), or the least that fits: auto, or per-stage.",
        ),
    ] = None
    overlap: Annotated[
        bool | None,
        Option(
            "Run traffic beside compute. Default: searched. --no-overlap also leaves out expert overlap, "
            "dispatchers, recompute by module and offload.",
            one="Run traffic beside compute. Default: as the script, else off.",
        ),
    ] = None
    ep_overlap: Annotated[
        bool | None, Option("Run one micro-batch's expert traffic beside another's compute.")
    ] = None
    dispatcher: Annotated[
        str | None,
        Option(
            f"Try only these ways to send tokens to experts: {', '.join(DISPATCHERS)}.",
            "NAME[,NAME...]",
            one=f"How tokens reach their experts: {', '.join(DISPATCHERS)}. Default: alltoall in one "
            "host, hybridep in one NVLink domain, else deepep.",
            choices=DISPATCHERS,
        ),
    ] = None
    recompute_modules: Annotated[
        str | None,
        Option(
            "What selective recompute covers: core_attn (the default), layernorm, mla_up_proj, mlp, moe, "
            "moe_act, shared_experts.",
            "NAME[,NAME...]",
        ),
    ] = None
    offload: Annotated[
        str | None, Option("What the host keeps in its memory.", "none|optimizer|parameters|activations")
    ] = None

    imbalance: Annotated[
        float | None,
        Option(
            "The busiest expert rank's tokens over the mean, as 1.3 or 30%. Default: 1.",
            "RATIO",
            read=parse_imbalance,
        ),
    ] = None
    extrapolate: Annotated[
        bool | None, Option("Also use sizes and lengths outside the measured range.", flag="--extrapolate")
    ] = None
    images: Annotated[
        int | None, Option("Images in each sequence, for a model with a vision tower.", commands=PLANNING)
    ] = None
    image_size: Annotated[str | None, Option("In pixels. Default: 1024x1024.", "WxH", commands=PLANNING)] = (
        None
    )
    image_min_pixels: Annotated[
        int | None, Option("Smaller images are scaled up. Default: the model's bound.", commands=PLANNING)
    ] = None
    image_max_pixels: Annotated[
        int | None, Option("Larger images are scaled down. Default: the model's bound.", commands=PLANNING)
    ] = None
    train_vision: Annotated[
        bool | None,
        Option(
            "Whether the tower is trained. Default: frozen.",
            flag="--train-vision/--freeze-vision",
            commands=PLANNING,
        ),
    ] = None
    cluster: Annotated[str | None, Option("The cluster's name.", "NAME", commands=PLANNING)] = None
    calibration: Annotated[str | None, Option("Apply a stored calibration.", "NAME")] = None

    alternatives: Annotated[
        int | str | None,
        Option("Layouts that also get leaner splits. Default: 20.", "N|all", commands=(SEARCH,)),
    ] = None
    keep: Annotated[
        int | str | None,
        Option(
            "Layouts to keep as candidates. Default: all that fit, or the best 100 of over 500.",
            "N|all",
            commands=(SEARCH,),
        ),
    ] = None
    tokens: Annotated[
        float | str | None, Option("The whole run's tokens, as 2T: gives days.", "N", commands=(SEARCH,))
    ] = None
    price: Annotated[
        float | str | Sequence[float] | None,
        Option(
            "Per device and hour: with --tokens, gives the cost. One for each device.",
            "X[,X...]",
            commands=(SEARCH,),
        ),
    ] = None
    goodput: Annotated[
        float | str | None,
        Option(
            "The share of the time that is left after restarts, as 0.9. Default: 1.",
            "SHARE",
            commands=(SEARCH,),
        ),
    ] = None
    deadline: Annotated[
        float | str | None,
        Option("As 30d. A sweep names the cheapest cluster that meets it.", "TIME", commands=(SEARCH,)),
    ] = None
    name: Annotated[str | None, Option("A name to find the search by.", "NAME", commands=(SEARCH,))] = None
    tags: Annotated[Pairs, Option("A tag; may be repeated.", "KEY=VALUE", "--tag", commands=(SEARCH,))] = None

    def __post_init__(self) -> None:
        for name in ("seq_len", "devices_per_node", "global_batch", "vocab_size"):
            if getattr(self, name) is not None:
                check_size(option_name(name), getattr(self, name))
        if self.imbalance is not None and not 1 <= self.imbalance <= 1024:
            raise InputError(
                f"--imbalance {self.imbalance} is not between 1 and 1024. It is the busiest rank's tokens "
                "over the mean: 1.3 for 30% more."
            )
        for name in ("price", "goodput", "deadline"):
            if getattr(self, name) is not None and self.tokens is None:
                raise InputError(f"--{name} needs --tokens, the tokens of the whole training run, as 2T.")
        _ = self.budget  # A bad one is refused before any search is stored.
        for name, (_, option) in options_of(Training).items():
            if option.choices and getattr(self, name) is not None:
                object.__setattr__(self, name, self.one(name))

    @property
    def is_sweep(self) -> bool:
        return len(set(self.sizes("nodes"))) > 1 or len(self.priced_devices) > 1

    @property
    def priced_devices(self) -> list[tuple[str | None, float | None]]:
        """Each device with its price. A comma in the name of a file separates nothing."""
        names: list[str | None] = [self.device]
        if (
            self.device
            and "," in self.device
            and not (self.device.endswith(".toml") and Path(self.device).exists())
        ):
            names = [name.strip() for name in self.device.split(",") if name.strip()]
        prices = (None,) if self.price is None else parse_prices(_text(self.price))
        if len(prices) not in (1, len(names)):
            raise InputError(
                f"--price has {len(prices)} values and --device {len(names)}. Give one for each, as 2.5,4."
            )
        if len(set(names)) < len(names):
            raise InputError(f"--device {self.device} names one device twice.")
        return list(zip(names, prices * (len(names) // len(prices)), strict=True))

    def sizes(self, name: str) -> tuple[int, ...]:
        """An option that takes whole numbers; empty if it was not given."""
        least = 0 if name in ("zero", "layers_per_stage") else 1
        found = parse_sizes(_text(getattr(self, name)) or None, option_name(name), least)
        if name == "zero" and max(found, default=0) > 3:
            raise InputError(f"--zero {max(found)} is not a ZeRO stage. Use 0, 1, 2 or 3.")
        most, unit = (2 * MAX_BLOCKS, "chunks") if name in ("pp", "vpp") else (MAX_DEVICES, "devices")
        if name in ("nodes", "tp", "cp", "ep", "etp", "dp", "pp", "vpp"):
            check_limit(option_name(name), max(found, default=0), most, unit)
        return found

    def values(self, name: str) -> tuple[Any, ...]:
        """The sizes, the switch or the words that an option gives; empty if it was not given."""
        value, (kind, option) = getattr(self, name), options_of(PlanRequest)[name]
        if kind == Sizes:
            return self.sizes(name)
        if value is not None and name == "recompute_modules":
            return (parse_modules(_text(value)),)
        if value is not None and name == "offload":
            return tuple(map(parse_offload, _text(value).split(",")))
        if value is None or not option.choices:
            return () if value is None else (value,)
        words = tuple(_text(value).lower().replace("_", "-").replace(",", " ").split())
        if name == "schedule":
            words = tuple(known_schedule(word) or word for word in words)
        for word in words or ("",):
            if word not in option.choices:
                hint = did_you_mean(word, option.choices)
                raise InputError(
                    f"Unknown {option_name(name)} {word!r}.{hint} Use {', '.join(option.choices)}."
                )
        return words

    def one(self, name: str) -> Any:
        """None if it was not given."""
        found = self.values(name)
        if len(found) > 1:
            raise InputError(
                f"{option_name(name)} takes one value here, not {len(found)}. Only search takes a list."
            )
        return found[0] if found else None

    @property
    def stated_recompute(self) -> Recompute | None:
        stated = parse_recompute(_text(self.recompute))
        if self.recompute_modules is None:
            return stated
        if stated not in (None, "selective"):
            raise InputError(
                f"--recompute-modules is for --recompute selective, not {_text(self.recompute)}. Drop one."
            )
        return "selective"

    @property
    def budget(self) -> Budget | None:
        """With the first device's price."""
        if self.tokens is None:
            return None
        return Budget(
            parse_tokens(self.tokens),
            self.priced_devices[0][1],
            1.0 if self.goodput is None else parse_goodput(self.goodput),
            None if self.deadline is None else parse_days(self.deadline),
        )

    def axes(self) -> dict[str, Any]:
        """The fields of Layout that are stated, for one strategy."""
        stated = {axis: self.one(axis) for axis in Layout._fields if axis in options_of(PlanRequest)}
        return {axis: value for axis, value in stated.items() if value is not None}

    def space(self) -> Space:
        if self.layers_per_stage is not None:
            raise InputError("A search finds the split itself: give --layers-per-stage to simulate.")
        recompute = self.stated_recompute or "auto"
        if isinstance(recompute, tuple) and len(recompute) > 1:
            raise InputError(
                "A search takes one recompute count. For one on each stage, use --recompute per-stage."
            )
        axes = [axis.name for axis in fields(Space) if axis.default == ()]
        pins: dict[str, Any] = {axis: tuple(sorted(set(self.values(axis)))) for axis in axes}
        if pins["schedule"] == (INTERLEAVED,) and pins["vpp"] == (1,):
            raise InputError(f"--schedule {INTERLEAVED} needs --vpp above 1.")
        return Space(
            recompute=str(recompute[0]) if isinstance(recompute, tuple) else recompute,
            overlap=self.overlap,
            advised=max(pins["zero"], default=0) < 2,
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
        values = {name: getattr(self, name) for name in options_of(PlanRequest)}
        return {name: _plain(value) for name, value in values.items() if value is not None and value != {}}


def _text(value: object) -> str:
    return (
        ",".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)
    )


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return str(value) if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value
