"""What each family of training frameworks does unless told otherwise."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pipeline.spec.kernels import Kernels


@dataclass(frozen=True)
class Framework:
    name: str
    pattern: str
    """Recognises the family in a framework's name."""
    kernels: Kernels = field(default_factory=Kernels)
    older_attention: bool = False
    """Its flash attention predates Hopper, and leaves that generation's new instructions unused."""
    dropout: bool = False
    """Its GPT-style models train with dropout."""
    split: Literal["layers", "flops"] = "layers"
    """What it balances over pipeline stages."""
    replicas_wait: bool = False
    """Its runs are known to lose time to stragglers beyond what a measured profile predicts."""
    reported_stage: int | None = None
    """The only pipeline stage whose memory it logs; None if it logs them all."""
    runtime: Mapping[str, float] = field(default_factory=dict)
    """Fields of `Runtime` in which it differs from Megatron."""


MEGATRON_CORE = Framework(
    "megatron-core", r"megatron|mcore|nemo|primus", runtime={"placeholder_gradients": True}
)
UNKNOWN = Framework("unknown", r"")
# Megatron-LM's own model code, from before core and Transformer Engine, which the DeepSpeed fork shares.
_LEGACY = Framework(
    "megatron-lm",
    r"^megatron[-_ ]?(lm|legacy)$",
    Kernels("unfused", dispatch_by_node=False),
    older_attention=True,
    dropout=True,
    runtime={"splits_sends": True},
)
FRAMEWORKS = (
    replace(_LEGACY, name="megatron-deepspeed", pattern=r"deepspeed", replicas_wait=True),
    Framework("mindspeed", r"mindspeed|modellink", Kernels(dispatch_by_node=False)),
    _LEGACY,
    MEGATRON_CORE,
    # FSDP reduces 16-bit gradients, and the model code pads no vocabulary.
    Framework(
        "composer",
        r"composer|foundry|mosaic",
        Kernels(fused_cross_entropy=True, vocab_multiple=1),
        older_attention=True,
        runtime={"gradient_bytes": 2, "optimizer_bytes": 12},
    ),
    # Gradients are accumulated in fp32, and copied to 16-bit buckets for the all-reduce.
    Framework(
        "nanotron",
        r"nanotron",
        Kernels(vocab_multiple=1),
        older_attention=True,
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
