"""How Megatron's arguments train the model, and what that leaves open to another plan."""

import re
from collections.abc import Iterator
from math import gcd
from typing import Any

from pipeline.frameworks.megatron_options import FP8_RECIPES
from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.spec.checks import divisors
from pipeline.spec.kernels import GRAPH_SCOPES
from pipeline.spec.limits import MAX_DEVICES
from pipeline.spec.lora import ALL_LINEAR
from pipeline.spec.recipe import Limit, Training

_SIXTEEN_BITS, _EIGHT_BITS = ("bf16", "bfloat16", "fp16", "float16"), ("fp8", "uint8")
_FP32 = ("", "fp32", "float32")
_NOT_SHARDED = (0, 1)
_FIXED_BY: dict[str, dict[str, tuple[int | str, ...]]] = {
    "wide_residual": {"pp": (1,), "ep_overlap": (False,)},
    "moe_shortcut_connection": {"zero": _NOT_SHARDED, "recompute": ()},
    "deterministic_mode": {"tp_overlap": (False,)},
    "fake_process_group": {"dispatcher": ("allgather", "alltoall")},
    "moe_num_hash_layers": {"ep_overlap": (False,)},
    "batch_invariant_mode": {"dispatcher": ("alltoall",)},
    "hybrid_context_parallel": {"pp": (1,), "zero": _NOT_SHARDED},
    "dynamic_context_parallel": {"zero": _NOT_SHARDED},
    "sequence_packing_scheduler": {"dispatcher": ("alltoall", "deepep")},
    "use_varlen_dataset": {"dispatcher": ("alltoall", "deepep")},
    "actor_num_nodes": {"zero": (1,)},  # slime always takes the distributed optimizer.
    "moe_no_drop": {"pp": (1,)},
}
"""Flags that a rewrite may not drop, since training would change, and the axes that each restricts."""


def read_training(args: Arguments) -> Training:
    fused_loss = args.is_on("cross_entropy_loss_fusion")
    implementation = "native" if (args.text("cross_entropy_fusion_impl") or "native") == "native" else "te"
    precision = _precision(args)
    return Training(
        precision=precision,
        fp8_param_gather=args.is_on("fp8_param_gather", "fp4_param_gather") if precision != "bf16" else None,
        fp8_attention=args.is_on("fp8_dot_product_attention") or None,
        grad_dtype=_grad_dtype(args),
        optimizer=_optimizer(args),
        cuda_graphs=_cuda_graphs(args),
        padded_experts=args.is_on("moe_pad_expert_input_to_capacity") or None,
        **_lora(args),
        dtype=read_dtype(args),
        attention=read_attention(args),
        fused_cross_entropy=fused_loss,
        # Liger's loss works in place, as Transformer Engine's does.
        cross_entropy_fusion_impl=implementation if fused_loss else None,
        cp_type=_cp_type(args),
        transformer_engine=False if args.text("transformer_impl") == "local" else None,
        limits=tuple(_limits(args)) or None,
    )


def _lora(args: Arguments) -> dict[str, Any]:
    """MindSpeed-LLM adapts nothing without target modules. ms-swift has flags and defaults of its own."""
    if "lora" in (args.text("train_type"), args.text("tuner_type")):
        rank, targets = args.number("lora_rank") or 8, args.words("target_modules") or (ALL_LINEAR,)
    elif targets := tuple(re.findall(r"[\w-]+", " ".join(args.words("lora_target_modules")))):
        rank = args.number("lora_r") or 16
    else:
        return {}
    return {"lora_rank": rank, "lora_targets": ",".join(targets), "qlora": args.is_on("qlora") or None}


def read_dtype(args: Arguments) -> str:
    return "bf16" if args.is_on("bf16") else "fp16" if args.is_on("fp16") else "fp32"


def read_attention(args: Arguments) -> str:
    """'flash' for any fused kernel. Transformer Engine picks one by itself, but not for fp32."""
    switches = ("use_flash_attn", "use_flash_attn_v1", "use_flash_attn_v2", "use_flash_attn_triton")
    backend = (args.text("attention_backend") or "auto").rpartition(".")[2]
    by_engine = backend == "auto" and args.text("transformer_impl") == "transformer_engine"
    fused = args.is_on(*switches) or backend in ("flash", "fused") or by_engine
    return "flash" if fused and read_dtype(args) != "fp32" else "unfused"


def _word(args: Arguments, *names: str) -> str:
    """Without the 'torch.' or 'Fp8Recipe.' that a dump may print in front."""
    return (args.text(*names) or "").rpartition(".")[2]


def _precision(args: Arguments) -> str:
    if args.is_on("fp4_format", "fp4"):
        return "nvfp4"
    if not args.is_on("fp8_format", "fp8", "fp8_hybrid", "fp8_e4m3"):
        return "bf16"
    recipe = _word(args, "fp8_recipe") or "delayed"
    return next((name for name, spelled in FP8_RECIPES.items() if spelled == recipe), "fp8-current")


def _grad_dtype(args: Arguments) -> str | None:
    """None where the framework's default decides."""
    if not args.is_on("bf16"):
        return None
    names = ["main_grads_dtype", *["megatron_fsdp_main_grads_dtype"] * args.is_on("use_megatron_fsdp")]
    if args.is_on("grad_reduce_in_bf16") or any(_word(args, name) in _SIXTEEN_BITS for name in names):
        return "bf16"
    return "fp32" if args.is_on("accumulate_allreduce_grads_in_fp32") else None


def _optimizer(args: Arguments) -> str:
    if "muon" in (args.text("optimizer") or ""):
        return "muon"
    moments = {_word(args, name) for name in ("exp_avg_dtype", "exp_avg_sq_dtype")}
    if not args.is_on("use_precision_aware_optimizer") or not moments <= {*_SIXTEEN_BITS, *_EIGHT_BITS}:
        return "adam"
    return "adam-8bit" if moments <= set(_EIGHT_BITS) else "adam-bf16"


def _cuda_graphs(args: Arguments) -> str:
    implementation = args.text("cuda_graph_impl") or "none"
    if implementation == "none" and not args.is_on("enable_cuda_graph", "external_cuda_graph"):
        return "none"
    listed = args.words("cuda_graph_modules") + args.words("cuda_graph_scope")
    if "full_iteration" in (implementation, *listed):
        return "full"
    # No scope means the whole layer.
    whole = [scope for scope in GRAPH_SCOPES if not listed or "full" in listed]
    return "partial:" + "+".join([scope for scope in GRAPH_SCOPES if scope in (*listed, *whole)] or ["attn"])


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
    if optimizer not in ("adam", "muon", "dist_muon"):
        yield Limit("offload", ("none", "activations"), f"--optimizer {optimizer[:20]}")
        if optimizer != "sgd":
            yield Limit("zero", _NOT_SHARDED, f"--optimizer {optimizer[:20]}")
    narrowed = [
        n for n in ("exp_avg_dtype", "exp_avg_sq_dtype", "main_params_dtype") if _word(args, n) not in _FP32
    ]
    if narrowed and args.is_on("use_precision_aware_optimizer"):
        yield Limit("zero", (1, 2, 3), flag_of(narrowed[0]))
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
