"""How a job is spread over its devices."""

import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline.spec.checks import parse_sizes
from pipeline.spec.errors import InputError, did_you_mean
from pipeline.spec.limits import MAX_BLOCKS
from pipeline.spec.profile import Sharding
from pipeline.spec.schedule import ONE_F_ONE_B, V_SCHEDULES, chunks_by_rank, name_of, ranks_by_chunk

Recompute = Literal["auto", "per-stage", "none", "selective", "full"] | tuple[int, ...]
_MODES: tuple[Recompute, ...] = ("auto", "per-stage", "none", "selective", "full")
DISPATCHERS = ("allgather", "alltoall", "deepep", "hybridep")
RECOMPUTE_MODULES = ("core_attn", "layernorm", "mla_up_proj", "mlp", "moe", "moe_act", "shared_experts")
OFFLOADED_MODULES = ("expert_fc1", "moe_act")


class Layout(NamedTuple):
    """Every choice but the split of layers and the number of layers to recompute."""

    tp: int = 1
    sp: bool = False
    cp: int = 1
    ep: int = 1
    etp: int = 1
    pp: int = 1
    vpp: int = 1
    dp: int = 1
    """The dense data-parallel size: devices / (tp * cp * pp)."""
    micro_batch: int = 1
    zero: int = 0
    selective: bool = False
    """Selective recompute, which excludes recomputing whole layers."""
    overlap: bool = False
    """Gradient, parameter and in-block traffic run beside the compute."""
    tp_overlap: bool | None = None
    """Tensor-parallel traffic alone. None follows `overlap`."""
    ep_overlap: bool = False
    """One micro-batch's expert traffic runs beside another's compute."""
    dispatcher: str | None = None
    """None is the profile's own, which in an estimate is alltoall."""
    recompute_modules: str = ""
    """What `selective` covers, as 'mla_up_proj,mlp'. Empty means core_attn."""
    offload: str = "none"
    """none, optimizer, parameters (with the optimizer) or activations, also as 'activations:40-layers'."""
    schedule: str = ONE_F_ONE_B
    """1f1b (which vpp above 1 interleaves), zb-1p, zb-v or dualpipev. Users see `schedule_name`."""
    dp_shard: int | None = None
    """For HSDP, the replicas that share one copy of the state. None is all of them."""

    @property
    def overlaps_tp(self) -> bool:
        return self.overlap if self.tp_overlap is None else self.tp_overlap

    @property
    def modules(self) -> tuple[str, ...]:
        """Those that are recomputed."""
        return tuple((self.recompute_modules or "core_attn").split(",")) if self.selective else ()

    def offloaded_layers(self, layers: int) -> int:
        """How many of the model's layers keep their activations on the host. By default, half at pp 1."""
        if self.offload == "activations" and self.pp == 1:
            return layers // 2
        stated = re.fullmatch(r"activations:(\d+)-layers", self.offload)
        return min(int(stated[1]), layers) if stated else 0

    @property
    def offloaded_modules(self) -> tuple[str, ...]:
        """Those whose inputs every layer keeps on the host. Megatron offloads whole layers only at pp 1."""
        if self.offload == "activations":
            return OFFLOADED_MODULES if self.pp > 1 else ()
        return tuple(name for name in OFFLOADED_MODULES if name in self.offload)

    @property
    def schedule_name(self) -> str:
        return name_of(self.schedule, self.vpp)

    def as_shown(self) -> dict[str, Any]:
        """Its fields as users see them."""
        return self._asdict() | {"schedule": self.schedule_name}

    @property
    def chunk_ranks(self) -> tuple[int, ...]:
        """The pipeline rank of each model chunk."""
        return ranks_by_chunk(self.schedule, self.pp, self.vpp)

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.tp, self.sp, self.cp, self.ep, self.etp)

    @property
    def devices(self) -> int:
        return self.tp * self.cp * self.pp * self.dp

    @property
    def chunks(self) -> int:
        return self.pp * self.vpp

    @property
    def expert_dp(self) -> int:
        return self.devices // (self.etp * self.ep * self.pp)

    def describe(self) -> str:
        """A short name, without the axes that are off: 'tp4 sp pp2 dp8 mb1 zero1'."""
        parts = [
            (self.sharding.describe(), True),
            (f"pp{self.pp}", True),
            (f"vpp{self.vpp}", self.vpp > 1 and self.schedule not in V_SCHEDULES),
            (self.schedule, self.schedule != ONE_F_ONE_B),
            (f"dp{self.dp}", True),
            (f"shard{self.dp_shard}", self.dp_shard is not None),
            (f"mb{self.micro_batch}", True),
            (f"zero{self.zero}", True),
            (f"selective:{self.recompute_modules}".rstrip(":"), self.selective),
            ("overlap", self.overlap),
            (
                "tp-overlap" if self.overlaps_tp else "no-tp-overlap",
                self.sp and self.overlaps_tp != self.overlap,
            ),
            (str(self.dispatcher), self.dispatcher is not None),
            ("ep-overlap", self.ep_overlap),
            (f"offload-{self.offload}", self.offload != "none"),
        ]
        return " ".join(text for text, shown in parts if shown)


@dataclass(frozen=True)
class Strategy:
    """A layout with its split: all that a launch needs."""

    layout: Layout
    layers_per_chunk: tuple[int, ...]
    """Decoder layers in model order. `Layout.chunk_ranks` says where each chunk runs."""
    recompute_counts: tuple[int, ...]
    """Per pipeline rank, Megatron's `block` count: each of its chunks recomputes at most this many layers."""

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        layout = self.layout
        own = chunks_by_rank(layout.schedule, layout.pp, layout.vpp)[stage]
        return tuple(self.layers_per_chunk[chunk] for chunk in own)

    @property
    def counts_per_chunk(self) -> tuple[int, ...]:
        return tuple(self.recompute_counts[rank] for rank in self.layout.chunk_ranks)

    @property
    def layers_per_stage(self) -> tuple[int, ...]:
        return tuple(sum(self.chunks_of(stage)) for stage in range(self.layout.pp))

    @property
    def recompute_layers(self) -> tuple[int, ...]:
        """Layers recomputed on each rank, over all its chunks."""
        return tuple(
            sum(min(count, layers) for layers in self.chunks_of(stage))
            for stage, count in enumerate(self.recompute_counts)
        )

    @property
    def shared_recompute_count(self) -> int | None:
        """The least single count that gives this recompute on every rank; None if ranks need their own."""
        if len(set(self.recompute_counts)) == 1:
            return min(self.recompute_counts[0], max(self.layers_per_chunk))
        needed = [min(count, max(self.chunks_of(stage))) for stage, count in enumerate(self.recompute_counts)]
        shared = max(needed)
        agrees = all(need == min(shared, max(self.chunks_of(stage))) for stage, need in enumerate(needed))
        return shared if agrees else None

    @property
    def recompute(self) -> str:
        """As `--recompute` spells it: none, selective, full, a count, or each rank's recomputed layers."""
        if self.layout.selective:
            return "selective"
        shared = self.shared_recompute_count
        if shared is None:
            return ",".join(map(str, self.recompute_layers))
        if shared == 0:
            return "none"
        return "full" if shared == max(self.layers_per_chunk) else str(shared)

    def describe(self) -> str:
        """The layout's name, with the recompute of whole layers if there is any."""
        recompute = "per-stage" if self.shared_recompute_count is None else self.recompute
        shown = "" if recompute in ("none", "selective") else f" recompute-{recompute}"
        return self.layout.describe() + shown


def parse_recompute(text: str | None) -> Recompute | None:
    """A mode, one count for every chunk, or the layers to recompute on each stage."""
    if not text:
        return None
    word = text.strip().lower().replace("_", "-")
    if mode := next((mode for mode in _MODES if mode == word), None):
        return mode
    if re.search(r"[a-z]", word):
        raise InputError(
            f"Unknown --recompute {text!r}. Use {', '.join(map(str, _MODES))} or a number of layers."
        )
    return parse_sizes(text, "--recompute", least=0)


def parse_modules(text: str, name: str = "--recompute-modules") -> str:
    """As `Layout.recompute_modules` holds them: in one order, and empty for core_attn alone."""
    words = set(re.split(r"[\s,+;|]+", text.lower().replace("-", "_").strip("[]() ").replace("'", ""))) - {""}
    for word in sorted(words - set(RECOMPUTE_MODULES)) or ([] if words else [text]):
        hint = did_you_mean(word, RECOMPUTE_MODULES)
        raise InputError(f"Unknown {name} {word[:40]!r}.{hint} Use {', '.join(RECOMPUTE_MODULES)}.")
    return "" if words == {"core_attn"} else ",".join(sorted(words))


def parse_offload(text: str, name: str = "--offload") -> str:
    word, modules = text.strip().lower(), "|".join(OFFLOADED_MODULES)
    if not re.fullmatch(
        rf"none|optimizer|parameters|activations(:(\d{{1,4}}-layers|({modules})(\+({modules}))?))?", word
    ):
        raise InputError(
            f"Unknown {name} {text[:40]!r}. Use none, optimizer, parameters or activations; or say which, as "
            "activations:40-layers or activations:expert_fc1+moe_act."
        )
    return word


def layout_string_chunks(text: str, name: str) -> tuple[int, ...]:
    """The decoder layers of each chunk in one of Megatron's layout strings."""
    room = 4 * MAX_BLOCKS

    def repeat(match: re.Match[str]) -> str:
        nonlocal room
        room -= len(match[1]) * int(match[2])
        if room < 0:
            raise InputError(f"{name} holds more than the limit of {MAX_BLOCKS:,} blocks.")
        return match[1] * int(match[2])

    text = re.sub(r"([EtmL])\*(\d{1,9})", repeat, text.replace(",", ""))
    text = re.sub(r"\(([^()]+)\)\*(\d{1,9})", repeat, text)
    if not re.fullmatch(r"[EtmL|]+", text):
        raise InputError(f"{name} is {text[:40]!r}, which is no layout such as Et*3|(tt|)*2tL.")
    return tuple(stage.count("t") for stage in text.split("|"))
