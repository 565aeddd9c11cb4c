"""The frameworks whose measured runs are priced, but which no plan is exported for."""

from types import MappingProxyType
from typing import ClassVar

from pipeline.frameworks.base import Framework
from pipeline.spec.kernels import Kernels


class MegatronLegacy(Framework):
    """Megatron-LM's own model code, from before core and Transformer Engine."""

    name = "megatron-legacy"
    names = r"megatron[-_ ]?(?:lm[-_ ])?legacy"
    # Megatron-LM's tags up to v3.0.2 and 23.08. Its later releases are those of core, as 0.4.
    versions: ClassVar[str | None] = r"megatron(?:[-_ ]?lm)?[-_ @]+v?(?:[1-3]\.\d(?:\.\d)?|2[0-3]\.\d\d)"
    kernels = Kernels("unfused")
    older_attention = True
    dropout = True
    runtime = MappingProxyType({"splits_sends": True})


class MegatronDeepSpeed(MegatronLegacy):
    name = names = "megatron-deepspeed"
    relatives = r"megatron.*deepspeed|deepspeed.*megatron|neox"
    versions = None
    replicas_wait = True


class Composer(Framework):
    name = names = "composer"
    relatives = r"composer|foundry|mosaic"
    # FSDP reduces 16-bit gradients, and the model code pads no vocabulary.
    kernels = Kernels(fused_cross_entropy=True, vocab_multiple=1)
    older_attention = True
    grad_dtype = "bf16"
    copies_gradients = False


class Nanotron(Framework):
    name = names = relatives = "nanotron"
    kernels = Kernels(vocab_multiple=1)
    older_attention = True
    balances = "flops"
    reported_stage = 0
    # Gradients are accumulated in fp32, and copied to 16-bit buckets for the all-reduce.
    runtime = MappingProxyType({"replica_buffer_bytes": 2, "shard_buffer_bytes": 4})
