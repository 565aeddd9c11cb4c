"""Megatron's flags for precision, optimizer, dispatcher, offload and CUDA graphs, by version of core."""

from pipeline.frameworks.megatron_family import Core, Settings, has_experts, switches
from pipeline.spec.kernels import PARTIAL_GRAPHS
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Layout

FP8_RECIPES = {
    "fp8-delayed": "delayed",
    "fp8-current": "tensorwise",
    "fp8-block": "blockwise",
    "mxfp8": "mxfp8",
}
MOMENT_DTYPES = {"adam-bf16": "bf16", "adam-8bit": "fp8"}
FLEX_DISPATCHERS = ("deepep", "hybridep")


def has_distributed_optimizer(problem: Problem, layout: Layout) -> bool:
    """With no replicas it shards nothing, but some features need it all the same."""
    training = problem.job.training
    is_needed = training.optimizer in MOMENT_DTYPES or layout.offload == "optimizer"
    is_needed = is_needed or any(n.axis == "zero" and 0 not in n.allowed for n in training.limits or ())
    return layout.zero > 0 or bool(is_needed and layout.dp * layout.cp == 1)


def precision_settings(core: Core, problem: Problem, layout: Layout) -> Settings:
    training = problem.job.training
    is_own_optimizer = training.optimizer == "muon" and core < (0, 18)
    gathers = training.fp8_param_gather and layout.zero > 0 and not is_own_optimizer
    if training.precision == "nvfp4":
        return {"fp4_format": "e2m1", "fp4_recipe": "nvfp4"} | switches(fp4_param_gather=gathers)
    if (recipe := FP8_RECIPES.get(str(training.precision))) is None:
        return {}
    # With a scale for each block, gradients need no wider exponent.
    settings: Settings = {"fp8_format": "hybrid" if recipe in ("delayed", "tensorwise") else "e4m3"}
    if core >= (0, 12):
        settings["fp8_recipe"] = recipe
    if recipe == "delayed":
        settings |= {"fp8_amax_history_len": "1024", "fp8_amax_compute_algo": "max"}
    # From core 0.21 that follows by itself.
    reuses_buffer = gathers and recipe == "mxfp8" and layout.zero < 2 and (0, 14) <= core < (0, 21)
    return settings | switches(fp8_param_gather=gathers, reuse_grad_buf_for_mxfp8_param_ag=reuses_buffer)


def optimizer_settings(core: Core, problem: Problem, layout: Layout) -> Settings:
    training, settings = problem.job.training, Settings()
    if training.optimizer == "muon":
        settings["optimizer"] = "dist_muon" if layout.zero and core < (0, 18) else "muon"
    if moments := MOMENT_DTYPES.get(str(training.optimizer)):
        settings |= {
            "use_precision_aware_optimizer": None,
            "exp_avg_dtype": moments,
            "exp_avg_sq_dtype": moments,
        }
        if training.grad_dtype == "bf16" and problem.profile.dtype == "bf16":
            settings["main_grads_dtype"] = "bf16"
    if layout.zero > 1 and core >= (0, 17) and problem.profile.dtype == "bf16":
        # Left out, FSDP keeps gradients in the weights' type.
        settings["megatron_fsdp_main_grads_dtype"] = training.grad_dtype or "fp32"
    return settings


def dispatcher_settings(core: Core, layout: Layout) -> Settings:
    if layout.dispatcher not in FLEX_DISPATCHERS:
        return {"moe_token_dispatcher_type": layout.dispatcher or "alltoall"}
    backend: Settings = {"moe_flex_dispatcher_backend": layout.dispatcher}
    # Both libraries take the router's probabilities in fp32 only.
    return {
        "moe_token_dispatcher_type": "flex",
        **(backend if core >= (0, 16) else {"moe_enable_deepep": None}),
        "moe_router_dtype": "fp32",
    }


def offload_settings(problem: Problem, layout: Layout) -> Settings:
    if layout.offload == "optimizer":
        return dict.fromkeys(
            ("optimizer_cpu_offload", "overlap_cpu_optimizer_d2h_h2d", "use_precision_aware_optimizer")
        )
    if modules := layout.offloaded_modules:
        return {"fine_grained_activation_offloading": None, "offload_modules": " ".join(modules)}
    layers = layout.offloaded_layers(problem.profile.layers)
    return {"cpu_offloading_num_layers": str(layers)} if layers else {}


def graph_scopes(problem: Problem, layout: Layout) -> list[str]:
    """Those of `--cuda-graphs partial` that Megatron can capture in this model."""
    training, shape = problem.job.training, problem.profile.shape
    mode, _, listed = (training.cuda_graphs or "none").partition(":")
    if mode != "partial":
        return []
    scopes = listed.replace(",", "+").split("+") if listed else list(PARTIAL_GRAPHS)
    experts = has_experts(problem)
    captures_moe = "moe" in scopes and experts and training.padded_experts and not layout.ep_overlap
    has_dense = any(block.role == "layer" for block in problem.profile.blocks)
    is_possible = {
        "mamba": shape and shape.mamba,
        "mlp": has_dense and not layout.ep_overlap and not (experts and shape and shape.one_part_layers),
        "moe": captures_moe,
        "moe_router": experts and not captures_moe,
        "moe_preprocess": experts
        and not captures_moe
        and "moe_router" in scopes
        and not training.padded_experts,
    }
    return [scope for scope in scopes if is_possible.get(scope, True)]


def graph_settings(core: Core, problem: Problem, layout: Layout) -> Settings:
    settings: Settings
    if problem.job.training.cuda_graphs == "full":
        settings = {"cuda_graph_impl": "full_iteration"}
        if core < (0, 18):
            settings = {"cuda_graph_impl": "local", "cuda_graph_scope": "full_iteration"}
            # It does nothing in training, but the parser demands it.
            settings |= switches(moe_pad_experts_for_cuda_graph_inference=layout.ep > 1)
        # That check makes the host wait, which a graph cannot hold.
        return settings | {"no_check_for_nan_in_loss_and_grad": None, "te_rng_tracker": None}
    if not (scopes := graph_scopes(problem, layout)):
        return {}
    name = "cuda_graph_modules" if core >= (0, 18) else "cuda_graph_scope"
    return {"cuda_graph_impl": "transformer_engine", name: " ".join(scopes), "te_rng_tracker": None}
