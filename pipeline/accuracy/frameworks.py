"""What each family of training frameworks does unless told otherwise. These are facts, not fits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pipeline.spec.kernels import Kernels


@dataclass(frozen=True)
class Framework:
    name: str
    pattern: str
    """Recognises the family in a framework's name."""
    kernels: Kernels = field(default_factory=Kernels)
    dropout: bool = False
    """Its GPT-style models train with dropout."""
    split: Literal["layers", "flops"] = "layers"
    """What it balances over pipeline stages."""
    reported_stage: int | None = None
    """The only pipeline stage whose memory it logs; None if it logs them all."""
    runtime: Mapping[str, float] = field(default_factory=dict)
    """Fields of `Runtime` in which it differs from Megatron."""


MEGATRON_CORE = Framework(
    "megatron-core", r"megatron|mcore|nemo|primus", runtime={"placeholder_gradients": True}
)
UNKNOWN = Framework("unknown", r"")
FRAMEWORKS = (
    Framework("megatron-deepspeed", r"deepspeed", Kernels("unfused"), True, runtime={"splits_sends": True}),
    Framework("mindspeed", r"mindspeed|modellink"),
    # Megatron-LM's own model code, from before core and Transformer Engine.
    Framework(
        "megatron-lm",
        r"^megatron[-_ ]?(lm|legacy)$",
        Kernels("unfused"),
        True,
        runtime={"splits_sends": True},
    ),
    MEGATRON_CORE,
    # FSDP reduces 16-bit gradients, and the model code pads no vocabulary.
    Framework(
        "composer",
        r"composer|foundry|mosaic",
        Kernels(fused_cross_entropy=True, vocab_multiple=1),
        runtime={"gradient_bytes": 2, "optimizer_bytes": 12},
    ),
    # Gradients are accumulated in fp32, and copied to 16-bit buckets for the all-reduce.
    Framework(
        "nanotron",
        r"nanotron",
        Kernels(vocab_multiple=1),
        split="flops",
        reported_stage=0,
        runtime={"replica_buffer_bytes": 2, "shard_buffer_bytes": 4},
    ),
)
"""The first that matches wins."""


def framework_of(name: str | None) -> Framework:
    """No name means current megatron-core."""
    if not name:
        return MEGATRON_CORE
    return next((known for known in FRAMEWORKS if re.search(known.pattern, name.strip().lower())), UNKNOWN)
