"""The dispatcher, the overlaps, the recomputed modules and the offload that Megatron's arguments ask for."""

from typing import Any

from pipeline.frameworks.mindspeed import RECOMPUTE_SWITCHES
from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.ingest.megatron.model import has_experts
from pipeline.spec.strategy import OFFLOADED_MODULES, RECOMPUTE_MODULES

_MINDSPEED_MODULES = {switch: module for module, switch in RECOMPUTE_SWITCHES.items()}
_FLEX_BACKENDS = {"hybridep": "hybridep", "ncclep": "hybridep"}
"""NCCL's own kernels are priced as those that they are nearest to. Any other backend is a DeepEP."""


def read_options(args: Arguments, recomputes_layers: bool) -> dict[str, Any]:
    """As the fields of Layout. What is the default is spelled as the default."""
    overlap = args.is_on("overlap_grad_reduce")
    tp_overlap = args.is_on("tp_comm_overlap", "use_mc2", "use_ascend_mc2", "use_ascend_coc")
    has_sp = args.is_on("sequence_parallel") and (args.number("tensor_model_parallel_size") or 1) > 1
    modules = [] if recomputes_layers else sorted(set(_modules(args)) & set(_usable_modules(args)))
    return {
        "selective": bool(modules),
        "recompute_modules": "" if modules == ["core_attn"] else ",".join(modules),
        "overlap": overlap,
        "tp_overlap": tp_overlap if has_sp and tp_overlap != overlap else None,
        "ep_overlap": args.is_on("overlap_moe_expert_parallel_comm", "moe_fb_overlap"),
        "dispatcher": read_dispatcher(args),
        "offload": _offload(args),
    }


def read_dispatcher(args: Arguments) -> str | None:
    """None for a model without experts, and where it is not stated."""
    kind = args.text("moe_token_dispatcher_type")
    # A script may leave the model to a checkpoint.
    if not (has_experts(args) or (args.number("expert_model_parallel_size") or 1) > 1) or kind is None:
        return None
    if kind == "flex":
        return _FLEX_BACKENDS.get(args.text("moe_flex_dispatcher_backend") or "", "deepep")
    return "allgather" if kind == "allgather" else "alltoall"


def _modules(args: Arguments) -> list[str]:
    modules = [module for name, module in _MINDSPEED_MODULES.items() if args.is_on(name)]
    # The old --moe-layer-recompute switches selective recompute on, with its default.
    if (
        args.is_on("recompute_activations", "moe_layer_recompute")
        or args.text("recompute_granularity") == "selective"
    ):
        modules += args.words("recompute_modules") or ["core_attn"]
    return modules + ["moe"] * args.is_on("moe_layer_recompute")


def _usable_modules(args: Arguments) -> list[str]:
    idle = [] if has_experts(args) or not args.has("hidden_size") else ["moe", "moe_act", "shared_experts"]
    if args.has("hidden_size") and not args.is_on("multi_latent_attention", "multi_head_latent_attention"):
        idle.append("mla_up_proj")
    return [module for module in RECOMPUTE_MODULES if module not in idle]


def _offloaded_modules(args: Arguments) -> tuple[str, ...]:
    return args.words("offload_modules") if args.is_on("fine_grained_activation_offloading") else ()


def _offload(args: Arguments) -> str:
    if args.is_on("optimizer_cpu_offload", "swap_optimizer"):
        return "optimizer"
    if layers := args.number("cpu_offloading_num_layers", least=0):
        return f"activations:{layers}-layers"
    modules = [module for module in OFFLOADED_MODULES if module in _offloaded_modules(args)]
    return f"activations:{'+'.join(modules)}" if modules and has_experts(args) else "none"


def unpriced_values(args: Arguments) -> list[str]:
    """The flags that are read, but with a value or beside another flag that the price does not follow."""
    found = []
    whole_layers = args.text("recompute_granularity") == "full"
    left_out = {m for m in _modules(args) if whole_layers or m not in _usable_modules(args)}
    found += [
        flag_of(name)
        for name, module in _MINDSPEED_MODULES.items()
        if args.is_on(name) and module in left_out
    ]
    if unknown := [module for module in _modules(args) if module not in RECOMPUTE_MODULES]:
        found.append(f"--recompute-modules {' '.join(unknown)}")
    offload = _offload(args)
    if modules := [module for module in _offloaded_modules(args) if module not in offload]:
        found.append(f"--offload-modules {' '.join(modules)}")
    if offload == "optimizer" and args.text("optimizer_offload_fraction") not in (None, "1", "1.0"):
        found.append("--optimizer-offload-fraction")
    if offload == "optimizer" and args.number("cpu_offloading_num_layers", least=0):
        found.append("--cpu-offloading-num-layers")
    if (optimizer := args.text("optimizer") or "adam") != "adam" and "muon" not in optimizer:
        found.append(f"--optimizer {optimizer}")
    if (args.number("num_distributed_optimizer_instances") or 1) > 1 and not args.is_on("use_megatron_fsdp"):
        found.append("--num-distributed-optimizer-instances")
    if args.text("exp_avg_dtype") != args.text("exp_avg_sq_dtype"):
        found.append("two types for Adam's moments")
    return [text[:100] for text in found]
