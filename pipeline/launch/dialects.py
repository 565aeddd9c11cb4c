"""Which framework a script starts, and the defaults that it has beside the script's own flags."""

import re
from dataclasses import replace

from pipeline.frameworks.megatron_family import MegatronFamily
from pipeline.frameworks.registry import launchable, parse_target
from pipeline.ingest.megatron.arguments import Arguments
from pipeline.launch.script import Script
from pipeline.spec.target import Target

_MINDSPEED_FLAGS = {
    "num_layer_list",
    "noop_layers",
    "context_parallel_algo",
    "first_k_dense_replace",
    "use_fused_rmsnorm",
    "use_fused_swiglu",
    "use_fused_rotary_pos_emb",
    "reuse_fp32_param",
    "moe_tp_extend_ep",
    "use_mc2",
}
_ASCEND = re.compile(r"^[^#\n]*?\b(NPUS_PER_NODE|HCCL_\w+|ASCEND_\w+|PYTORCH_NPU_\w+)=", re.MULTILINE)
_SLIME_FLAGS = {"actor_num_nodes", "actor_num_gpus_per_node", "rollout_batch_size"}
_WRAPPER_DEFAULTS = {"micro_batch_size": "1", "use_distributed_optimizer": "True"}
_SWIFT_DTYPES = {"float16": "fp16", "float32": "fp32"}


def is_mindspeed(script: Script) -> bool:
    names = {option.name for option in script.command.options}
    return bool(names & _MINDSPEED_FLAGS or _ASCEND.search(script.code))


def is_slime(script: Script) -> bool:
    return any(option.name in _SLIME_FLAGS for option in script.command.options)


def effective_arguments(script: Script, target: Target | None = None) -> Arguments:
    """A script states no version. Its defaults are those of `target`, or of the newest."""
    args, defaults = script.arguments(), {}
    framework = launchable(target or parse_target("mindspeed" if is_mindspeed(script) else "megatron"))
    if isinstance(framework, MegatronFamily) and not script.command.is_swift:
        defaults["moe_token_dispatcher_type"] = framework.usual_dispatcher
        if framework.core < (0, 18):
            defaults["data_parallel_sharding_strategy"] = "no_shard"
    if not (is_mindspeed(script) or args.is_on("deepspeed", "checkpoint_activations")):
        defaults["transformer_impl"] = "transformer_engine"
    if script.command.is_swift or is_slime(script):
        dtype = "fp16" if args.has("fp16") else _SWIFT_DTYPES.get(args.values.get("torch_dtype", ""), "bf16")
        defaults |= {**_WRAPPER_DEFAULTS, dtype: "True"}
    if script.command.is_swift:
        defaults |= {"global_batch_size": "16", "recompute_granularity": "selective"}
        defaults["seq_length"] = args.values.get("max_length", "None")
    elif is_slime(script) and (tokens := args.values.get("max_tokens_per_gpu", "")).isdecimal():
        # slime packs samples into micro-batches of up to that many tokens on each rank of a cp group.
        cp = args.values.get("context_parallel_size", "1")
        defaults["seq_length"] = str(int(tokens[:9]) * (int(cp[:9]) if cp.isdecimal() else 1))
    return replace(args, values={**defaults, **args.values})
