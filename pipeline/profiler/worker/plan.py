"""What a sweep is to measure. The command line writes a plan; the worker needs nothing else."""

from __future__ import annotations

import hashlib
import json
import math
from typing import Any, NamedTuple, Union


class SweepError(Exception):
    """The sweep cannot go on. The message says why, and what to do."""


class BlockShape(NamedTuple):
    """One kind of block, unsharded. `kind` says which of the fields matter."""

    name: str
    kind: str
    """embedding, layer, mtp, final_norm, head, patches or projector."""
    hidden: int
    frozen: bool = False
    norm: str = "rmsnorm"
    vocab: int = 0
    positions: int = 0
    """Rows of a learned position table."""
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 0
    rope: bool = True
    window: int = 0
    qk_norm: bool = False
    mla: dict[str, int] | None = None
    ffn_hidden: int = 0
    gated_mlp: bool = True
    experts: dict[str, int] | None = None
    """count, top_k, ffn_hidden, shared_ffn_hidden and, if the experts have one, their latent width."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    images: int = 0
    """A vision block sees this many runs of `patches` tokens per sequence, whatever the sequence length."""
    patches: int = 0
    widths: tuple[int, ...] = ()
    """The input, inner and output widths of a chain of matrices: the patch embedding or the projector."""
    parts: tuple[str, ...] = ()
    """For a layer that is not plain attention and one feed-forward part: each of mixer, mlp or experts."""
    mixer: dict[str, Any] | None = None
    """Where transformers has its mixer: a `model_type`, its `config`, the keys that are `sharded` by tp, and
    the layer's `attribute`. None for plain attention and MLA."""
    streams: int = 1


class Point(NamedTuple):
    block: str
    tp: int
    sp: bool
    cp: int
    ep: int
    etp: int
    micro_batch: int
    seq_len: int

    @property
    def setting(self) -> tuple[int, bool, int, int, int]:
        return self.tp, self.sp, self.cp, self.ep, self.etp

    @property
    def ranks(self) -> int:
        """The dense grid and the expert grid lie over the same ranks."""
        return least_common_multiple(self.tp * self.cp, self.etp * self.ep)

    def needs_no_less_than(self, other: Point) -> bool:
        same = (self.block, self.setting) == (other.block, other.setting)
        return same and self.micro_batch >= other.micro_batch and self.seq_len >= other.seq_len

    def describe(self) -> str:
        axes = [
            (f"tp{self.tp}", True),
            ("sp", self.sp),
            (f"cp{self.cp}", self.cp > 1),
            (f"ep{self.ep}", self.ep > 1),
            (f"etp{self.etp}", self.etp != self.tp),
            (f"mb{self.micro_batch} seq{self.seq_len}", True),
        ]
        return " ".join([self.block, *(text for text, shown in axes if shown)])


class Transfer(NamedTuple):
    op: str
    ranks: int
    nodes: int
    bytes: int

    def describe(self) -> str:
        return f"{self.op} of {self.bytes:,} bytes, {self.ranks} ranks on {self.nodes} node(s)"


class KernelPoint(NamedTuple):
    """The sizes mean what they do in kernels.csv."""

    kernel: str
    dtype: str
    count: int  # type: ignore[assignment]
    m: int
    k: int
    n: int

    def describe(self) -> str:
        return f"{self.kernel} in {self.dtype}, {self.count} x {self.m} x {self.k} x {self.n}"


Task = Union[Point, Transfer, KernelPoint]


def task_from_json(values: list[Any]) -> Task:
    kinds: dict[int, Any] = {len(kind._fields): kind for kind in (Point, Transfer, KernelPoint)}
    task: Task = kinds[len(values)](*values)
    return task


def least_common_multiple(first: int, second: int) -> int:
    return first * second // math.gcd(first, second)


class Plan(NamedTuple):
    framework: str
    shapes: dict[str, BlockShape]
    settings: dict[str, list[tuple[int, bool, int, int, int]]]
    """By block: tp, sp, cp, ep and etp. The worker leaves out those that it has too few ranks for."""
    micro_batches: list[int]
    seq_lens: list[int]
    info: dict[str, Any]
    """What profile.json is to say, beyond what the worker finds out."""
    options: dict[str, Any]
    """For the adapter."""
    dtype: str | None = None
    """None means bf16 on an accelerator and fp32 on a CPU."""
    attention: str | None = None
    links: bool = True
    trace: bool = False
    repeats: int = 10
    warmup: int = 3
    timeout_s: float = 600.0
    memory_limit_bytes: int | None = None
    kernels: bool = False
    precision: str | None = None
    """A low-precision recipe, as `--precision` names it. None runs every product in `dtype`."""

    def points(self) -> list[Point]:
        """Within a setting the smallest come first, so that running out of memory prunes the rest."""
        points = [
            Point(block, *setting, micro_batch, seq_len)
            for block, settings in self.settings.items()
            for setting in settings
            for seq_len in sorted(self.seq_lens)
            for micro_batch in sorted(self.micro_batches)
        ]
        return sorted(points, key=lambda point: point.setting)

    @property
    def digest(self) -> str:
        """Equal for plans whose measurements may share a profile."""
        same = [self.framework, self.shapes, self.options, self.dtype, self.attention, self.trace]
        text = json.dumps([*same, self.memory_limit_bytes, self.precision, self.kernels], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def plan_to_json(plan: Plan) -> dict[str, Any]:
    shapes = {
        name: {
            key: value for key, value in shape._asdict().items() if value != shape._field_defaults.get(key)
        }
        for name, shape in plan.shapes.items()
    }
    return {**plan._asdict(), "shapes": shapes}


def plan_from_json(values: dict[str, Any]) -> Plan:
    shapes = {name: BlockShape(**shape) for name, shape in values["shapes"].items()}
    return Plan(**{**values, "shapes": shapes})
