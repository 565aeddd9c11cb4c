"""How Megatron's arguments train the model, and what that leaves open to another plan."""

import re
from collections.abc import Iterator
from math import gcd

from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.spec.checks import divisors
from pipeline.spec.limits import MAX_DEVICES
from pipeline.spec.recipe import Limit, Training

_NOT_SHARDED = (0, 1)
_FIXED_BY: dict[str, dict[str, tuple[int | str, ...]]] = {
    "wide_residual": {"pp": (1,), "ep_overlap": (False,)},
    "moe_shortcut_connection": {"zero": _NOT_SHARDED},
    "moe_num_hash_layers": {"ep_overlap": (False,)},
    "batch_invariant_mode": {"dispatcher": ("alltoall",)},
    "hybrid_context_parallel": {"pp": (1,), "zero": _NOT_SHARDED},
    "dynamic_context_parallel": {"zero": _NOT_SHARDED},
    "sequence_packing_scheduler": {"dispatcher": ("alltoall", "deepep")},
    "use_varlen_dataset": {"dispatcher": ("alltoall", "deepep")},
    "moe_no_drop": {"pp": (1,)},
}
"""Flags that a rewrite may not drop, since training would change, and the axes that each restricts."""


def read_training(args: Arguments) -> Training:
    fused_loss = args.is_on("cross_entropy_loss_fusion")
    implementation = "native" if (args.text("cross_entropy_fusion_impl") or "native") == "native" else "te"
    return Training(
        dtype=read_dtype(args),
        attention=read_attention(args),
        fused_cross_entropy=fused_loss,
        # Liger's loss works in place, as Transformer Engine's does.
        cross_entropy_fusion_impl=implementation if fused_loss else None,
        cp_type=_cp_type(args),
        transformer_engine=False if args.text("transformer_impl") == "local" else None,
        limits=tuple(_limits(args)) or None,
    )


def read_dtype(args: Arguments) -> str:
    return "bf16" if args.is_on("bf16") else "fp16" if args.is_on("fp16") else "fp32"


def read_attention(args: Arguments) -> str:
    """'flash' for any fused kernel. Transformer Engine picks one by itself, but not for fp32."""
    switches = ("use_flash_attn", "use_flash_attn_v1", "use_flash_attn_v2", "use_flash_attn_triton")
    backend = (args.text("attention_backend") or "auto").rpartition(".")[2]
    by_engine = backend == "auto" and args.text("transformer_impl") == "transformer_engine"
    fused = args.is_on(*switches) or backend in ("flash", "fused") or by_engine
    return "flash" if fused and read_dtype(args) != "fp32" else "unfused"


def _cp_type(args: Arguments) -> str | None:
    """None without cp, where a script's flag for it says little."""
    if (args.number("ds_sequence_parallel_size") or 1) > 1:
        return "all_to_all"
    if (args.number("context_parallel_size") or 1) == 1:
        return None
    kind = " ".join(args.words("context_parallel_algo", "cp_comm_type"))
    return "all_to_all" if re.search(r"a2a(?!\+)|ulysses", kind) else "ring"


def _limits(args: Arguments) -> Iterator[Limit]:
    for name, axes in _FIXED_BY.items():
        if args.is_on(name):
            yield from (Limit(axis, allowed, flag_of(name)) for axis, allowed in axes.items())
    optimizer = args.text("optimizer") or "adam"
    if optimizer not in ("adam", "sgd"):
        yield Limit("zero", _NOT_SHARDED, f"--optimizer {optimizer[:20]}")
    if optimizer != "adam":
        yield Limit("offload", ("none", "activations"), f"--optimizer {optimizer[:20]}")
    # These route a token to a few of the ep ranks, so another ep is another model.
    by_device = args.text("moe_router_load_balancing_type") == "group_limited_greedy"
    if by_device or args.has("moe_router_topk_limited_devices"):
        yield Limit("ep", (args.number("expert_model_parallel_size") or 1,), "routing by device")
    if args.is_on("first_last_layers_bf16"):
        kept = max(args.number(f"num_layers_at_{end}_in_bf16", least=0) or 1 for end in ("start", "end"))
        most = (args.number("num_layers") or 0) // kept
        yield Limit("pp", tuple(range(1, min(most, 512) + 1)), "--first-last-layers-bf16")
    ramp = args.words("rampup_batch_size")[:2]
    steps = re.findall(r":(\d+)", " ".join(args.words("step_batch_size_schedule")))
    for name, sizes in (("rampup_batch_size", ramp), ("step_batch_size_schedule", steps)):
        if sizes and all(size.isdecimal() and 0 < int(size[:18]) <= MAX_DEVICES for size in sizes):
            yield Limit("batch_unit", tuple(divisors(gcd(*map(int, sizes)))), flag_of(name))
