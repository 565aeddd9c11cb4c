"""Which of a script's flags a new plan leaves no room for."""

from pipeline.ingest.megatron.arguments import Arguments
from pipeline.spec.strategy import Layout, Strategy

SWITCH, VALUE, VALUES = 0, 1, 1000
"""How many of the words after a flag belong to it."""

_PLAN_FLAGS = {
    "sequence_parallel": SWITCH,
    "use_distributed_optimizer": SWITCH,
    "num_distributed_optimizer_instances": VALUE,
    "use_megatron_fsdp": SWITCH,
    "use_custom_fsdp": SWITCH,
    "use_torch_fsdp2": SWITCH,
    "data_parallel_sharding_strategy": VALUE,
    "use_tp_pp_dp_mapping": SWITCH,
    "moe_tp_extend_ep": SWITCH,
    "moe_extended_tp": SWITCH,
    "pipeline_model_parallel_layout": VALUE,
    "num_layers_per_virtual_pipeline_stage": VALUE,
    "num_virtual_stages_per_pipeline_rank": VALUE,
    "microbatch_group_size_per_virtual_pipeline_stage": VALUE,
    "decoder_first_pipeline_num_layers": VALUE,
    "decoder_last_pipeline_num_layers": VALUE,
    "account_for_embedding_in_pipeline_split": SWITCH,
    "account_for_loss_in_pipeline_split": SWITCH,
    "standalone_embedding_stage": SWITCH,
    "num_layer_list": VALUE,
    "noop_layers": VALUE,
    "pipeline_num_transformer_layers": VALUE,
    "schedules_method": VALUE,
    "recompute_granularity": VALUE,
    "recompute_method": VALUE,
    "recompute_num_layers": VALUE,
    "recompute_activations": SWITCH,
    "checkpoint_activations": SWITCH,
    "enable_recompute_layers_per_pp_rank": SWITCH,
    "recompute_in_bubble": SWITCH,
    "recompute_in_advance": SWITCH,
}
"""The plan settles each of these: one that it does not set must go."""


def obsolete_flags(strategy: Strategy, old: Arguments) -> dict[str, int]:
    """By name. Switches that only speed things up stay for as long as the framework accepts them."""
    layout = strategy.layout
    reruns = any(strategy.recompute_counts)
    cp_changes = old.values.get("context_parallel_size") != str(layout.cp)
    conditional = [
        (("overlap_param_gather", "use_precision_aware_optimizer"), SWITCH, not layout.zero),
        (("optimizer_cpu_offload", "swap_optimizer", "fp8_param_gather"), SWITCH, not layout.zero),
        (("overlap_param_gather_with_optimizer_step",), SWITCH, not layout.zero or layout.vpp == 1),
        (("dualpipev_dw_detach",), SWITCH, layout.schedule != "dualpipev"),
        (("swap_attention", "tp_2d"), SWITCH, layout.schedule == "dualpipev"),
        (("tp_comm_overlap", "use_mc2", "use_ascend_mc2"), SWITCH, not layout.sp),
        (("no_overlap_p2p_communication",), SWITCH, layout.vpp > 1 and layout.pp == 2),
        (
            ("distribute_saved_activations",),
            SWITCH,
            layout.sp or layout.tp == 1 or not all(strategy.recompute_counts),
        ),
        (("recompute_modules",), VALUES, not layout.selective),
        (("moe_layer_recompute",), SWITCH, reruns),
        (
            ("overlap_moe_expert_parallel_comm", "delay_wgrad_compute"),
            SWITCH,
            reruns or not _can_overlap_ep(layout),
        ),
        (("moe_fb_overlap",), SWITCH, layout.ep == 1 or layout.etp > 1),
        (("cpu_offloading",), SWITCH, layout.pp > 1 or reruns or layout.selective),
        (("cpu_offloading_num_layers",), VALUE, layout.pp > 1 or reruns or layout.selective),
        (("hierarchical_context_parallel_sizes",), VALUES, cp_changes),
        (("ulysses_degree_in_cp",), VALUE, cp_changes),
        (("cp_comm_type",), VALUES, cp_changes and old.values.get("cp_comm_type") == "a2a+p2p"),
        (("context_parallel_algo",), VALUE, cp_changes and _is_hybrid(old)),
        (("ckpt_format",), VALUE, old.values.get("ckpt_format") == "fsdp_dtensor"),
    ]
    return _PLAN_FLAGS | {name: words for names, words, must_go in conditional if must_go for name in names}


def _can_overlap_ep(layout: Layout) -> bool:
    return layout.ep > 1 and (layout.pp == 1 or layout.vpp > 1)


def _is_hybrid(old: Arguments) -> bool:
    return old.values.get("context_parallel_algo", "").startswith("hybrid")
