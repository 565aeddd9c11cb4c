"""The command that starts one replica of a priced deployment.

Flags follow vLLM's guides to engine arguments, data parallel and expert parallel deployment, SGLang's
"Server Arguments", and TensorRT-LLM's page on `trtllm-serve`.
"""

import json
import shlex
from math import ceil
from typing import NamedTuple

from pipeline.spec.inference import Deployment
from pipeline.spec.serving import POOL_SHARE, WIDEST_UNBALANCED_EP, ServingEstimate

Flags = dict[str, object]
_VLLM_KV = {"fp8": "fp8", "nvfp4": "nvfp4", "bf16": "bfloat16"}
_SGLANG_KV = {"fp8": "fp8_e4m3", "bf16": "bf16"}
_DEEPEP_DECODE_TOKENS, _MOST_DEEPEP_DECODE_TOKENS = 128, 1024
"""What SGLang sizes DeepEP's low-latency buffers for by default, and the most that they can take."""
_MOST_MEMORY_SHARE = 0.95


class Checkpoint(NamedTuple):
    path: str | None
    """A folder or a Hugging Face id that holds the weights as they were priced. None if none is known."""
    quantizes_on_load: bool = False
    """The weights are in 16 bits, and the engine narrows them to FP8."""
    kv_dtype: str | None = None
    """What the checkpoint asks of the cache, and gets without a flag."""


class Unlaunchable(Exception):
    """The engine has no flags for this deployment. The message says why."""


def serve_command(estimate: ServingEstimate, engine: str, checkpoint: Checkpoint) -> str:
    """Shell text. `engine` is a family as `engine_key` spells it."""
    writers = {"vllm": _vllm, "sglang": _sglang, "tensorrt-llm": _tensorrt_llm}
    if engine not in writers:
        raise Unlaunchable(f"commands are written for {', '.join(writers)}")
    deployment = estimate.deployment
    if deployment.weight_dtype is None or deployment.kv_dtype is None:
        raise Unlaunchable("a width in bytes names no format; give the weight dtype and the KV dtype instead")
    lines = [f"# Start {deployment.dp:,} of these, behind a load balancer."] * (deployment.dp > 1)
    if checkpoint.path is None:
        stored = "16 bits" if checkpoint.quantizes_on_load else deployment.weight_dtype
        lines.append(f"# MODEL is the folder or Hugging Face id of a checkpoint in {stored}.")
    model = '"$MODEL"' if checkpoint.path is None else shlex.quote(checkpoint.path)
    return "\n".join([*lines, *writers[engine](estimate, model, checkpoint)])


def _command(start: str, flags: Flags) -> str:
    """None and False leave a flag out. No value is a user's text."""
    words = [name if value is True else f"{name} {value}" for name, value in flags.items() if value]
    return " \\\n  ".join([start, *(" ".join(words[index : index + 3]) for index in range(0, len(words), 3))])


def _above_one(size: int) -> int | None:
    return size if size > 1 else None


def _nodes(deployment: Deployment) -> int:
    per_node = deployment.device.devices_per_node
    nodes = ceil(deployment.replica_devices / per_node)
    if deployment.replica_devices % nodes:
        raise Unlaunchable(f"{deployment.replica_devices} devices cannot be spread evenly over {nodes} nodes")
    return nodes


def _running_per_rank(estimate: ServingEstimate) -> int:
    return ceil(estimate.running / estimate.deployment.attention_dp)


def _memory_share(estimate: ServingEstimate, with_activations: bool) -> float:
    stage = estimate.fullest
    used_bytes = stage.weight_bytes + estimate.cache_pool_bytes + stage.activation_bytes * with_activations
    return min(
        _MOST_MEMORY_SHARE, ceil(100 * used_bytes / estimate.deployment.device.usable_memory_bytes) / 100
    )


def _kv_flag(deployment: Deployment, checkpoint: Checkpoint, names: dict[str, str]) -> str | None:
    kv_dtype = deployment.kv_dtype or ""
    if kv_dtype == deployment.dtype and not checkpoint.kv_dtype:
        return None
    if kv_dtype not in names:
        raise Unlaunchable(f"it has no flag for a KV cache in {kv_dtype}")
    return names[kv_dtype]


def _spare_experts(deployment: Deployment) -> int:
    """The places that are left over where ep does not divide the experts."""
    return -deployment.model.experts.count % deployment.ep if deployment.model.experts else 0


def _balances(deployment: Deployment) -> bool:
    return deployment.ep > WIDEST_UNBALANCED_EP or _spare_experts(deployment) > 0


def _node_comment(nodes: int) -> str:
    return f"# Run it on each of {nodes} nodes. NODE_RANK counts from 0, and HEAD_ADDR is node 0's address."


def _vllm(estimate: ServingEstimate, model: str, checkpoint: Checkpoint) -> list[str]:
    deployment, nodes = estimate.deployment, _nodes(estimate.deployment)
    if deployment.ep not in (1, deployment.stage_devices):
        raise Unlaunchable(f"vLLM's ep is 1 or tp x attention dp, which is {deployment.stage_devices}")
    spare = _spare_experts(deployment)
    uses_network = deployment.stage_devices > deployment.device.domain()
    flags: Flags = {
        "--tensor-parallel-size": deployment.tp,
        "--pipeline-parallel-size": _above_one(deployment.pp),
        "--data-parallel-size": _above_one(deployment.attention_dp),
        "--enable-expert-parallel": deployment.ep > 1,
        "--enable-eplb": _balances(deployment),
        "--eplb-config": spare and shlex.quote(json.dumps({"num_redundant_experts": spare})),
        "--all2all-backend": uses_network
        and min(deployment.ep, deployment.attention_dp) > 1
        and "deepep_low_latency",
        "--quantization": checkpoint.quantizes_on_load and "fp8",
        "--kv-cache-dtype": _kv_flag(deployment, checkpoint, _VLLM_KV),
        "--max-model-len": deployment.total_len,
        "--max-num-seqs": _running_per_rank(estimate),
        "--max-num-batched-tokens": max(estimate.service.step_tokens, _running_per_rank(estimate)),
        "--gpu-memory-utilization": _memory_share(estimate, with_activations=True),
    }
    if nodes == 1:
        return [_command(f"vllm serve {model}", flags)]
    local, is_spread = divmod(deployment.attention_dp, nodes)
    if is_spread:
        flags |= {"--nnodes": nodes, "--node-rank": '"$NODE_RANK"', "--master-addr": '"$HEAD_ADDR"'}
        worker = "--headless"
    else:
        flags |= {"--data-parallel-size-local": local, "--data-parallel-address": '"$HEAD_ADDR"'}
        worker = f"--headless --data-parallel-start-rank $(({local} * NODE_RANK))"
    role = f'ROLE=$([ "$NODE_RANK" = 0 ] || echo "{worker}")'
    return [_node_comment(nodes), role, _command(f"vllm serve {model} $ROLE", flags)]


def _sglang(estimate: ServingEstimate, model: str, checkpoint: Checkpoint) -> list[str]:
    deployment, nodes = estimate.deployment, _nodes(estimate.deployment)
    ranks = deployment.attention_dp
    uses_deepep = ranks > 1 and deployment.ep == deployment.stage_devices
    uses_deepep &= _running_per_rank(estimate) <= _MOST_DEEPEP_DECODE_TOKENS
    # Its tp counts every device of a stage, and it divides its limits on requests and tokens among the ranks.
    flags: Flags = {
        "--tp-size": deployment.stage_devices,
        "--pp-size": _above_one(deployment.pp),
        "--ep-size": _above_one(deployment.ep),
        "--dp-size": _above_one(ranks),
        "--enable-dp-attention": ranks > 1,
        "--enable-dp-lm-head": ranks > 1,
        "--moe-dense-tp-size": ranks > 1 and deployment.tp == 1 and 1,
        "--moe-a2a-backend": uses_deepep and "deepep",
        "--ep-num-redundant-experts": _spare_experts(deployment),
        "--enable-eplb": _balances(deployment),
        "--quantization": checkpoint.quantizes_on_load and "fp8",
        "--kv-cache-dtype": _kv_flag(deployment, checkpoint, _SGLANG_KV),
        "--context-length": deployment.total_len + 1,  # It refuses a request that fills the whole context.
        "--max-running-requests": _running_per_rank(estimate) * ranks,
        "--cuda-graph-max-bs": _running_per_rank(estimate),
        "--chunked-prefill-size": estimate.service.step_tokens * ranks,
        "--mem-fraction-static": _memory_share(estimate, with_activations=False),
    }
    if nodes > 1:
        flags |= {"--nnodes": nodes, "--node-rank": '"$NODE_RANK"', "--dist-init-addr": '"$HEAD_ADDR:20000"'}
    start = f"python3 -m sglang.launch_server --model-path {model}"
    if uses_deepep and _running_per_rank(estimate) > _DEEPEP_DECODE_TOKENS:
        start = f"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK={_running_per_rank(estimate)} \\\n{start}"
    command = _command(start, flags)
    return [*[_node_comment(nodes)] * (nodes > 1), command]


def _tensorrt_llm(estimate: ServingEstimate, model: str, checkpoint: Checkpoint) -> list[str]:
    deployment = estimate.deployment
    if min(deployment.tp, deployment.attention_dp) > 1:
        raise Unlaunchable("with attention dp, TensorRT-LLM runs attention at tp 1")
    if _nodes(deployment) > 1:
        raise Unlaunchable("TensorRT-LLM spans nodes only through your cluster's MPI launcher")
    kv_dtype = _kv_flag(deployment, checkpoint, {"fp8": "fp8", "nvfp4": "nvfp4"})
    options = {
        "enable_attention_dp": deployment.attention_dp > 1,
        "enable_chunked_prefill": True,
        "cuda_graph_config": {"enable_padding": True, "max_batch_size": _running_per_rank(estimate)},
        "kv_cache_config": {"dtype": kv_dtype or "auto", "free_gpu_memory_fraction": POOL_SHARE},
    }
    flags: Flags = {
        "--tp_size": deployment.stage_devices,
        "--pp_size": _above_one(deployment.pp),
        "--ep_size": deployment.model.experts and deployment.ep,
        "--max_seq_len": deployment.total_len,
        "--max_batch_size": _running_per_rank(estimate),
        "--max_num_tokens": estimate.service.step_tokens,
        "--extra_llm_api_options": '"$OPTIONS"',
    }
    yaml = [f"{key}: {json.dumps(value)}" for key, value in options.items()]
    return [
        "OPTIONS=$(mktemp --suffix .yaml)",
        "cat > \"$OPTIONS\" <<'END'",
        *yaml,
        "END",
        _command(f"trtllm-serve {model}", flags),
    ]
