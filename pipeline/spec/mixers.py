"""The sizes of the mixers other than plain attention. A mixer is where a layer sees other tokens."""

from dataclasses import dataclass
from typing import Literal

from pipeline.spec.checks import check_fields
from pipeline.spec.errors import InputError

Mixer = Literal[
    "attention", "shared_kv", "sparse", "shared_index", "compressed", "compressed_sparse", "delta_net",
    "mamba", "none",
]  # fmt: skip
"""`shared_kv` attention reads an earlier layer's keys and values. `sparse` attention reads only the keys that
its indexer picks, and `shared_index` those that an earlier layer picked. `compressed` attention reads a
window, and summaries of the tokens before it; `compressed_sparse` lets an indexer pick among the
summaries."""

RECURRENT: tuple[Mixer, ...] = ("delta_net", "mamba")
"""These carry a state of a fixed size, so their work grows only linearly with the sequence."""

MIXER_PARTS: dict[Mixer, tuple[str, ...]] = {
    "sparse": ("indexer",),
    "shared_index": ("indexer",),
    "compressed": ("compression",),
    "compressed_sparse": ("compression", "indexer"),
    "delta_net": ("delta_net",),
    "mamba": ("mamba",),
}
"""The fields of `Model` that hold each mixer's sizes."""


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention by the gated delta rule (Yang et al. 2024), as in Qwen3-Next."""

    key_heads: int
    value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel: int = 4

    def __post_init__(self) -> None:
        check_fields(self, "delta_net.")
        if self.value_heads % self.key_heads:
            raise InputError(
                f"The {self.key_heads} key heads of linear attention do not divide its "
                f"{self.value_heads} value heads."
            )


@dataclass(frozen=True)
class Mamba:
    """A Mamba-2 state-space mixer (Dao and Gu 2024)."""

    heads: int
    head_dim: int
    state: int
    groups: int
    """The heads of one group share their B and C."""
    conv_kernel: int = 4
    chunk: int = 128
    """Tokens that the scan handles with one set of matrix products."""
    conv_bias: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        check_fields(self, "mamba.")
        if self.heads % self.groups:
            raise InputError(f"{self.groups} Mamba groups do not divide {self.heads} Mamba heads.")


@dataclass(frozen=True)
class Indexer:
    """A small attention that scores every earlier key, so that the real one reads only the best."""

    heads: int
    head_dim: int
    top_k: int
    """The keys that a query reads."""
    block: int = 0
    """Where not 0, keys are picked in blocks of this many, by each head for itself (MiniMax-M3)."""

    def __post_init__(self) -> None:
        check_fields(self, "indexer.")


@dataclass(frozen=True)
class Compression:
    """DeepSeek-V4's attention: one head that serves as key and value, and low-rank queries and output."""

    q_lora_rank: int
    output_groups: int
    output_rank: int
    """Of each group of heads."""
    ratio: int = 128
    sparse_ratio: int = 4
    """Tokens to a summary, in `compressed` and in `compressed_sparse` layers."""

    def __post_init__(self) -> None:
        check_fields(self, "compression.")
