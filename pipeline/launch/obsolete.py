"""Which of a script's flags a new plan leaves no room for.

In the lists of names, = marks a flag with one value and * one with several. The conditions are those of the
checks in Megatron core 0.17 to 0.21 and of MindSpeed's features.
"""

from collections.abc import Iterator

from pipeline.frameworks.megatron_options import has_distributed_optimizer
from pipeline.ingest.megatron.arguments import Arguments
from pipeline.ingest.megatron.options import read_dispatcher
from pipeline.launch.flags import megatron_family
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Strategy

SWITCH, VALUE, VALUES = 0, 1, 1000
"""How many of the words after a flag belong to it."""

PLAN_FLAGS = """
    sequence_parallel moe_tp_extend_ep moe_extended_tp use_distributed_optimizer use_megatron_fsdp
    use_custom_fsdp use_torch_fsdp2 data_parallel_sharding_strategy= pipeline_model_parallel_layout=
    num_layers_per_virtual_pipeline_stage= num_virtual_stages_per_pipeline_rank=
    decoder_first_pipeline_num_layers= decoder_last_pipeline_num_layers= standalone_embedding_stage
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
    num_layer_list= noop_layers= pipeline_num_transformer_layers= recompute_granularity= recompute_method=
    recompute_num_layers= recompute_activations recompute_modules* checkpoint_activations
    moe_layer_recompute enable_recompute_layers_per_pp_rank
"""
"""The plan settles each of these: one that it does not set must go."""

Rule = tuple[str, str, object]
"""Flags, the reason why they must go, and whether it holds."""


def arities(names: str) -> dict[str, int]:
    return {name.rstrip("=*"): {"=": VALUE, "*": VALUES}.get(name[-1], SWITCH) for name in names.split()}


def forbidden_flags(old: Arguments, problem: Problem, strategy: Strategy) -> Iterator[tuple[str, str]]:
    """Flags that must go unless the plan itself sets them, each group with the reason."""
    for rules in (_unpriced_layouts, _sharding, _pipeline, _memory, _experts, _sizes):
        yield from ((flags, reason) for flags, reason, holds in rules(old, problem, strategy) if holds)


def _changes(old: Arguments, **sizes: int) -> bool:
    return any(old.values.get(f"{name}_parallel_size", "1") != str(size) for name, size in sizes.items())


def _unpriced_layouts(old: Arguments, problem: Problem, strategy: Strategy) -> Iterator[Rule]:
    yield (
        """use_tp_pp_dp_mapping num_distributed_optimizer_instances=
        expert_num_distributed_optimizer_instances= expert_data_parallel_sharding_strategy=
        outer_dp_sharding_strategy= expert_outer_dp_sharding_strategy= enable_full_sharding_in_hsdp
        hfsdp_param_gather_overlap overlap_outer_communication megatron_fsdp_version=
        tensor_parallel_num_weight_shards= tensor_parallel_num_sequence_shards= gtp_remat_nccl_ub*
        expert_tensor_parallel_num_weight_shards= gtp_expert_remat_nccl_ub* gtp_remat_opt_in_modules*
        tp_2d tp_x= tp_y= enable_zero3 torch_fsdp2_no_reshard_after_forward""",
        "the plan shards in its own way",
        True,
    )
    yield (
        """schedules_method= microbatch_group_size_per_virtual_pipeline_stage= mtp_standalone
        recompute_in_bubble recompute_in_advance use_nanopipe use_nanopipe_swap automated_pipeline""",
        "the plan has its own pipeline schedule",
        True,
    )


def _sharding(old: Arguments, problem: Problem, strategy: Strategy) -> Iterator[Rule]:
    layout, core, training = strategy.layout, megatron_family(problem).core, problem.job.training
    was_fsdp = old.has("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2")
    is_muon, checkpoints = training.optimizer == "muon", old.values.get("ckpt_format")
    yield (
        """overlap_param_gather use_precision_aware_optimizer main_grads_dtype= fp8_param_gather
        fp4_param_gather reuse_grad_buf_for_mxfp8_param_ag use_nccl_ub moe_single_grouped_weight""",
        "the plan has no distributed optimizer",
        not has_distributed_optimizer(problem, layout),
    )
    yield "use_precision_aware_optimizer main_grads_dtype=", "it is for Adam", is_muon
    yield (
        "fp8_param_gather fp4_param_gather reuse_grad_buf_for_mxfp8_param_ag",
        "the plan does not gather weights in that precision",
        not (training.fp8_param_gather and layout.zero)
        or (training.precision == "nvfp4") != old.has("fp4_format"),
    )
    yield (
        "overlap_grad_reduce overlap_param_gather",
        "this version's Muon does not overlap its traffic",
        is_muon and (core < (0, 17) or (core < (0, 18) and not layout.zero)),
    )
    yield (
        """fsdp_manual_registration fsdp_double_buffer megatron_fsdp_max_pool_double_buffer
        megatron_fsdp_main_grads_dtype= keep_fp8_transpose_cache no_gradient_accumulation_fusion""",
        "the plan has no FSDP",
        was_fsdp and layout.zero < 2,
    )
    yield "init_model_with_meta_device", "the plan does not shard the weights", was_fsdp and layout.zero < 3
    yield (
        """check_weight_hash_across_dp_replicas_interval= moe_single_grouped_weight moe_single_grouped_bias
        moe_megakernel_backend= moe_megakernel_backend_config= moe_virtual_expert_load_balance
        layer_wise_param_layout=""",
        "FSDP rules that out",
        layout.zero > 1,
    )
    yield "layer_wise_param_layout= muon_tp_mode=", "Muon's state is not sharded", is_muon and not layout.zero
    yield (
        "ckpt_format=",
        f"the plan cannot write {checkpoints} checkpoints, so older ones must be converted",
        checkpoints in ("fsdp_dtensor", "torch_dcp") or (checkpoints == "torch" and is_muon and layout.zero),
    )


def _pipeline(old: Arguments, problem: Problem, strategy: Strategy) -> Iterator[Rule]:
    layout = strategy.layout
    yield (
        "overlap_p2p_communication_warmup_flush optimize_vpp_send_recv_comm",
        "the plan does not interleave",
        layout.vpp == 1,
    )
    yield (
        "overlap_param_gather_with_optimizer_step",
        "it needs interleaving and Adam's distributed optimizer",
        layout.vpp == 1 or layout.zero != 1 or problem.job.training.optimizer == "muon",
    )
    yield (
        "no_overlap_p2p_communication",
        "interleaving at pp 2 needs that overlap",
        layout.vpp > 1 and layout.pp == 2,
    )
    yield (
        "optimize_send_recv_comm optimize_recomp_communication_level=",
        "the plan interleaves",
        layout.vpp > 1,
    )
    yield "dualpipev_dw_detach", "the plan has another schedule", layout.schedule != "dualpipev"
    yield "swap_attention swap_modules=", "DualPipeV rules that out", layout.schedule == "dualpipev"
    yield (
        "overlap_grad_reduce overlap_param_gather",
        "DualPipeV rules that out",
        layout.schedule == "dualpipev",
    )
    yield "defer_embedding_wgrad_compute wgrad_deferral_limit=", "the plan has no pipeline", layout.pp == 1
    yield (
        "tp_comm_overlap use_mc2 use_ascend_mc2 use_ascend_coc coc_fused_kernel mla_up_proj_tp_overlap",
        "the plan has no sequence parallelism",
        not layout.sp,
    )


def _memory(old: Arguments, problem: Problem, strategy: Strategy) -> Iterator[Rule]:
    layout = strategy.layout
    yield (
        "distribute_saved_activations",
        "it needs tp without sp, and layers recomputed on every stage",
        layout.sp or layout.tp == 1 or not all(strategy.recompute_counts) or layout.ep_overlap,
    )
    yield (
        """recompute_activation_function recompute_activation_function_num_layers= recompute_norm
        recompute_norm_num_layers= recompute_mla_up_proj mhc_recompute_layer_num=
        mhc_recompute_attn_cuda_graph_split residual_stream_recompute_num_layers=""",
        "the plan has its own recompute",
        True,
    )
    yield "mla_zero_memory", "it needs --recompute-mla-up-proj", "mla_up_proj" not in layout.modules
    yield (
        "swap_attention swap_modules=",
        "it changes what the recompute flags mean",
        any(strategy.recompute_counts) or layout.selective,
    )
    yield (
        """optimizer_cpu_offload overlap_cpu_optimizer_d2h_h2d use_torch_optimizer_for_cpu_offload
        swap_optimizer swap_optimizer_times=""",
        "the plan keeps the optimizer on the device",
        layout.offload != "optimizer",
    )
    yield (
        "optimizer_offload_fraction= reuse_fp32_param embedding_min_norm= optimizer_cuda_graph",
        "the plan keeps the whole optimizer on the host",
        layout.offload == "optimizer",
    )
    yield (
        "optimizer_offload_fraction=",
        "the plan keeps the optimizer on the device",
        layout.offload != "optimizer",
    )
    yield (
        """cpu_offloading cpu_offloading_num_layers= fine_grained_activation_offloading offload_modules*
        activation_offload_fraction= fine_grained_offloading_buffer_size_gib=""",
        "the plan does not offload those activations",
        True,
    )


def _experts(old: Arguments, problem: Problem, strategy: Strategy) -> Iterator[Rule]:
    layout, core = strategy.layout, megatron_family(problem).core
    was = read_dispatcher(old) or megatron_family(problem).usual_dispatcher
    dispatcher = layout.dispatcher or ("alltoall" if problem.profile.source == "estimated" else was)
    moves = dispatcher != was or _changes(old, expert_model=layout.ep, tensor_model=layout.tp)
    is_sequential = old.values.get("moe_token_dispatcher_type") == "alltoall_seq"
    yield (
        "no_moe_grouped_gemm disable_moe_grouped_gemm",
        "the price assumes grouped GEMM",
        problem.profile.source == "estimated",
    )
    yield (
        """overlap_moe_expert_parallel_comm delay_wgrad_compute ep_overlap_early_attn_memory_release
        moe_fb_overlap moe_unperm2_mem_optim_swap mla_swap_core_attn_out""",
        "the plan does not overlap expert traffic",
        not layout.ep_overlap,
    )
    yield (
        """moe_shared_expert_overlap overlap_dispatch_backward_with_experts_wgrad
        moe_virtual_expert_load_balance moe_megakernel_backend= moe_megakernel_backend_config=
        moe_alltoall_overlap_comm moe_zero_memory_num_layers= moe_hierarchical_alltoallv swap_attention""",
        "the plan's overlap of expert traffic rules that out",
        layout.ep_overlap,
    )
    yield (
        "delay_wgrad_compute",
        "it needs fused gradient accumulation and no bias beside CUDA graphs",
        problem.job.training.cuda_graphs != "none"
        and (old.has("add_qkv_bias") or not old.has("disable_bias_linear")),
    )
    yield (
        "moe_shared_expert_overlap",
        "the plan's dispatcher or its recompute of the shared experts rules that out",
        "shared_experts" in layout.modules
        or dispatcher == "allgather"
        or (dispatcher != "alltoall" and core < (0, 21)),
    )
    yield (
        """moe_expert_rank_capacity_factor= moe_paged_stash moe_dispatch_fwd_dtype= moe_combine_bwd_dtype=
        moe_permute_fusion_into_hybridep moe_ncclep_zero_copy moe_allgather_overlap_comm""",
        f"it is not for the dispatcher {dispatcher}",
        dispatcher != was,
    )
    yield "moe_paged_stash", "offloading activations rules that out", layout.offload.startswith("activations")
    yield "moe_pad_expert_input_to_capacity", "DeepEP does not pad", dispatcher == "deepep"
    yield (
        "moe_router_padding_for_fp8 moe_router_padding_for_quantization",
        "the dispatcher allgather does not pad",
        dispatcher == "allgather",
    )
    yield (
        """moe_megakernel_backend= moe_megakernel_backend_config= moe_virtual_expert_load_balance
        moe_hierarchical_alltoallv moe_allgather_overlap_comm use_pipe_experts""",
        "it was set up for other expert sizes",
        moves or layout.etp > 1 or "shared_experts" in layout.modules,
    )
    loses_overlap = layout.ep == 1 or layout.etp > 1 or dispatcher != was or (is_sequential and layout.tp > 1)
    yield "moe_alltoall_overlap_comm", "it needs its dispatcher, ep above 1 and no expert tp", loses_overlap
    yield (
        "moe_zero_memory= moe_zero_memory_num_layers= moe_unperm2_mem_optim",
        "it needs the overlap of expert traffic that it was set up with",
        old.has("moe_fb_overlap") != layout.ep_overlap or (loses_overlap and not layout.ep_overlap),
    )


def _sizes(old: Arguments, problem: Problem, strategy: Strategy) -> Iterator[Rule]:
    layout, cp_changes = strategy.layout, _changes(old, context=strategy.layout.cp)
    is_two_level = "a2a+p2p" in old.words("cp_comm_type") or "hybrid" in old.values.get(
        "context_parallel_algo", ""
    )
    yield (
        "hierarchical_context_parallel_sizes* ulysses_degree_in_cp= cp_window_size=",
        "the plan has another cp",
        cp_changes or is_two_level,
    )
    yield "cp_comm_type* context_parallel_algo=", "the plan has another cp", is_two_level
    yield "moe_zero_memory_num_layers=", "the plan has another pp", _changes(old, pipeline_model=layout.pp)
    size, batch = (old.values.get(f"eval_{name}_batch_size", "") for name in ("micro", "global"))
    unit = (int(size[:18]) if size.isdecimal() else layout.micro_batch) * layout.dp
    yield (
        "eval_micro_batch_size= eval_global_batch_size=",
        "the plan's dp does not divide that batch",
        not unit or (int(batch[:18]) if batch.isdecimal() else problem.job.global_batch) % unit,
    )
