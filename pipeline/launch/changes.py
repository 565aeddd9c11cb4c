"""What a rewrite sets in a script, and what it takes out.

A choice that changes training stays the script's, unless the search was given another. A flag that only tunes
stays for as long as the new plan allows it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from pipeline.frameworks.megatron_family import Settings
from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.ingest.megatron.model import read_layers
from pipeline.ingest.megatron.options import read_dispatcher
from pipeline.ingest.megatron.training import read_training
from pipeline.launch.dialects import effective_arguments
from pipeline.launch.flags import megatron_family
from pipeline.launch.obsolete import PLAN_FLAGS, arities, forbidden_flags
from pipeline.launch.script import Script
from pipeline.search import legality
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.recipe import Training
from pipeline.spec.strategy import Layout, Strategy

_TRAINING_CHOICES = ("precision", "grad_dtype", "optimizer", "cuda_graphs")
_CHOICE_FLAGS = {
    "precision": """fp8_format= fp8_recipe= fp8_amax_history_len= fp8_amax_compute_algo= fp4_format=
        fp4_recipe= fp8_output_proj cross_entropy_mxfp8_grad first_last_layers_bf16
        moe_router_padding_for_fp8 moe_router_padding_for_quantization""",
    "grad_dtype": "grad_reduce_in_bf16 accumulate_allreduce_grads_in_fp32 main_grads_dtype=",
    "optimizer": "optimizer= exp_avg_dtype= exp_avg_sq_dtype= main_params_dtype= main_grads_dtype=",
    "cuda_graphs": """cuda_graph_impl= cuda_graph_scope* cuda_graph_modules* enable_cuda_graph
        external_cuda_graph""",
    "attention": "attention_backend= use_flash_attn",
    "fused_cross_entropy": "cross_entropy_loss_fusion cross_entropy_fusion_impl=",
    "dispatcher": "moe_token_dispatcher_type= moe_enable_deepep moe_flex_dispatcher_backend=",
}
"""The flags that spell each choice. Where a choice stays, they stay as they are."""
_TP_OVERLAPS = ("use_ascend_mc2", "use_ascend_coc", "use_mc2")
_ADDED_ONLY = ("moe_router_dtype", "megatron_fsdp_main_grads_dtype")
"""A script's own value for these is as good."""


@dataclass(frozen=True)
class Changes:
    problem: Problem
    """The job as the new script trains it."""
    settings: Settings
    corrected: Settings
    """Values that need no flag, but must be put right where the script has one."""
    removed: dict[str, int]
    """With the number of words that belong to each."""
    notes: tuple[str, ...]


def plan_changes(script: Script, problem: Problem, strategy: Strategy, asked: Collection[str]) -> Changes:
    """`asked` names the options that the search was given."""
    old, layout = script.arguments(), strategy.layout
    own = read_training(effective_arguments(script, problem.job.target))
    problem, notes = _as_the_script_trains(old, own, problem, strategy, asked)
    framework, training = megatron_family(problem), problem.job.training
    settings = framework.settings(problem, strategy) | framework.training_settings(problem, layout)
    settings |= _kernels(old, problem, layout)
    removed = arities(PLAN_FLAGS + " hybrid_override_pattern=" * ("hybrid_layer_pattern" in settings))
    kept = {name for name in _CHOICE_FLAGS if getattr(training, name, "") in (None, getattr(own, name, None))}
    if _keeps_dispatcher(old, problem, layout):
        kept.add("dispatcher")
    if layout.ep_overlap:
        kept.discard("cuda_graphs")  # It rules some scopes out.
    changing = {
        n: words for c, flags in _CHOICE_FLAGS.items() if c not in kept for n, words in arities(flags).items()
    }
    staying = {name for choice in kept for name in arities(_CHOICE_FLAGS[choice])} - set(changing)
    # Muon's name depends on the sharding, and the weights' type is never changed.
    staying -= {"optimizer"} if old.values.get("optimizer") in ("muon", "dist_muon") else set()
    staying -= {"grad_reduce_in_bf16"}
    staying |= {"bf16", "fp16", *filter(old.has, _ADDED_ONLY)}
    settings = {name: value for name, value in settings.items() if name not in staying}
    removed |= changing
    for flags, reason in forbidden_flags(old, problem, strategy):
        dropped = {name: words for name, words in arities(flags).items() if name not in settings}
        if passed := [flag_of(name) for name in dropped if old.has(name) and name not in removed]:
            notes.append(f"Dropped {', '.join(passed)}: {reason}.")
        removed |= dropped
    settings = dict(_in_the_scripts_terms(old, settings))
    removed = {name: words for name, words in removed.items() if name not in settings}
    return Changes(problem, settings, _corrected(old, strategy), removed, tuple(notes))


def _as_the_script_trains(
    old: Arguments, own: Training, problem: Problem, strategy: Strategy, asked: Collection[str]
) -> tuple[Problem, list[str]]:
    planned, notes = problem.job.training, []
    scripts = {name: getattr(own, name) for name in _TRAINING_CHOICES if name not in asked}
    if own.precision != "bf16" and scripts.get("precision", planned.precision) == own.precision:
        scripts["fp8_param_gather"] = own.fp8_param_gather
    elif "precision" in scripts:
        scripts["fp8_param_gather"] = False
    if not planned.fused_cross_entropy and "fused_cross_entropy" not in asked:
        scripts["fused_cross_entropy"] = None
    limits = tuple(limit for limit in own.limits or () if limit.axis != "batch_unit")
    training = replace(planned, **scripts, transformer_engine=own.transformer_engine, limits=limits)

    def trained(**more: str) -> Problem:
        return replace(problem, job=replace(problem.job, training=replace(training, **more)))  # type: ignore[arg-type]

    def faults(job: Problem) -> list[str]:
        return [
            f
            for f in legality.check_strategy(job, strategy)
            if f not in legality.check_strategy(problem, strategy)
        ]

    found = faults(result := trained())
    if found and not faults(without_graphs := trained(cuda_graphs="none")):
        notes.append(f"Dropped the script's CUDA graphs: {found[0]}.")
        result = without_graphs
    elif found:
        raise InputError(
            f"{old.origin}: the script cannot launch this plan: {'; '.join(found)}. Search with --script for "
            "plans that it can."
        )
    for name in ("precision", "grad_dtype", "optimizer"):
        priced, trains = getattr(planned, name), getattr(result.job.training, name)
        if priced and trains and priced != trains:
            notes.append(
                f"Warning: the plan was priced with {flag_of(name)} {priced}, but the script's {trains} "
                "is kept."
            )
    return result, notes


def _kernels(old: Arguments, problem: Problem, layout: Layout) -> Settings:
    kernels = megatron_family(problem).kernel_settings(problem, layout)
    if problem.profile.source != "estimated":
        # The profile measured the script's own kernels.
        needed = ("cp_comm_type", "context_parallel_algo", *arities(_CHOICE_FLAGS["dispatcher"]))
        kernels = {
            n: v for n, v in kernels.items() if n in needed or (layout.modules and n == "moe_grouped_gemm")
        }
    cannot_fuse = {
        "use_fused_swiglu": not old.has("swiglu"),
        "use_fused_rmsnorm": old.values.get("normalization") != "RMSNorm",
        "use_fused_rotary_pos_emb": old.values.get("position_embedding_type") != "rope",
        "moe_permute_fusion": old.has("batch_invariant_mode"),
    }
    return {name: value for name, value in kernels.items() if not cannot_fuse.get(name)}


def _keeps_dispatcher(old: Arguments, problem: Problem, layout: Layout) -> bool:
    kind = old.values.get("moe_token_dispatcher_type")
    if not megatron_family(problem).kernel_settings(problem, layout).get("moe_token_dispatcher_type"):
        return True
    if kind == "alltoall_seq" and (layout.etp != layout.tp or layout.ep_overlap):
        return False
    if layout.dispatcher is None and problem.profile.source != "estimated":
        # The profile's own, unless the plan is one that it cannot run.
        can_run = kind != "flex" or layout.ep * layout.etp > 1
        return can_run and not (layout.ep_overlap and kind in (None, "allgather"))
    return read_dispatcher(old) == (layout.dispatcher or "alltoall")


def _in_the_scripts_terms(old: Arguments, settings: Settings) -> Iterator[tuple[str, str | None]]:
    for name, value in settings.items():
        own_mtp = (old.text("hybrid_layer_pattern", "hybrid_override_pattern") or "").partition("/")[1:]
        if name == "hybrid_layer_pattern" and value:
            yield name, value.partition("/")[0] + "".join(own_mtp)
        elif name in _TP_OVERLAPS and old.has(*_TP_OVERLAPS) and not old.has(name):
            continue  # It overlaps tp traffic in another way already.
        elif name == "global_batch_size" and old.has("step_batch_size_schedule"):
            continue  # Megatron refuses the two together.
        else:
            yield name, value


def _corrected(old: Arguments, strategy: Strategy) -> Settings:
    layout, layers = strategy.layout, sum(strategy.layers_per_chunk)
    if old.has("num_layers") and (own := read_layers(old)) != layers:
        raise old.error(
            ("num_layers",),
            f"gives {own} layers, but the plan splits {layers}. Search for this script's model.",
        )
    return {
        "context_parallel_size": str(layout.cp),
        "expert_model_parallel_size": str(layout.ep),
        "expert_tensor_parallel_size": str(layout.etp),
        "num_layers": str(layers),
    }
