"""How a job is spread over its devices."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.spec.checks import parse_sizes
from pipeline.spec.errors import InputError
from pipeline.spec.profile import Sharding

Recompute = Literal["auto", "per-stage", "none", "selective", "full"] | tuple[int, ...]
_MODES: tuple[Recompute, ...] = ("auto", "per-stage", "none", "selective", "full")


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
            (f"vpp{self.vpp}", self.vpp > 1),
            (f"dp{self.dp}", True),
            (f"mb{self.micro_batch}", True),
            (f"zero{self.zero}", True),
            ("selective", self.selective),
            ("overlap", self.overlap),
        ]
        return " ".join(text for text, shown in parts if shown)


@dataclass(frozen=True)
class Strategy:
    """A layout with its split: all that a launch needs."""

    layout: Layout
    layers_per_chunk: tuple[int, ...]
    """Decoder layers in model order. Chunk i runs on pipeline rank i mod pp."""
    recompute_counts: tuple[int, ...]
    """Per pipeline rank, Megatron's `block` count: each of its chunks recomputes at most this many layers."""

    def chunks_of(self, stage: int) -> tuple[int, ...]:
        return self.layers_per_chunk[stage :: self.layout.pp]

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
