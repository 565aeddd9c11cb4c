"""A plan as torchtitan's TOML file (0.2) and as its Python recipe (0.4)."""

import json
import re
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from pipeline.frameworks.torchtitan_flavors import flavor_of
from pipeline.spec.lora import adapted_matrices
from pipeline.spec.problem import Problem
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.strategy import Layout, Strategy

SCHEDULES = {"zb-1p": "InterleavedZeroBubble", "zb-v": "ZBVZeroBubble", "dualpipev": "DualPipeV"}
_UNKNOWN_FLAVOR = ("llama3", "NAME_YOUR_FLAVOR")
_MATRICES = {"linear_qkv": ["wqkv"], "linear_proj": ["wo"], "linear_fc1": ["w13"], "linear_fc2": ["w2"]}


def _names(problem: Problem, version: str) -> tuple[str, str]:
    flavor = flavor_of(problem.profile.shape, version)
    return (flavor.model, flavor.name) if flavor else _UNKNOWN_FLAVOR


def every_nth_layer(strategy: Strategy, interval: int) -> Strategy:
    """With 0.2's recompute of every so many layers, as the nearest count for each chunk."""
    counts = (max(strategy.chunks_of(stage)) // interval for stage in range(strategy.layout.pp))
    return replace(strategy, recompute_counts=tuple(counts))


def recompute_interval(strategy: Strategy) -> int | None:
    """The interval that gives this recompute of some of the layers, if one does."""
    return next(
        (
            interval
            for interval in range(2, max(strategy.layers_per_chunk) + 1)
            if every_nth_layer(strategy, interval).recompute_layers == strategy.recompute_layers
        ),
        None,
    )


def _parallelism(layout: Layout) -> dict[str, Any]:
    """The keys that both versions have."""
    shard = 1 if layout.zero == 0 else layout.dp_shard or layout.dp
    settings: dict[str, Any] = {
        "data_parallel_replicate_degree": layout.dp // shard,
        "data_parallel_shard_degree": shard,
        "fsdp_reshard_after_forward": "never" if layout.zero == 2 else "default",
        "tensor_parallel_degree": layout.tp,
        "context_parallel_degree": layout.cp,
        "expert_parallel_degree": layout.ep,
        "pipeline_parallel_degree": layout.pp,
    }
    if layout.pp > 1:
        plain = "Interleaved1F1B" if layout.vpp > 1 else "1F1B"
        settings["pipeline_parallel_schedule"] = (
            plain if layout.schedule == ONE_F_ONE_B else SCHEDULES[layout.schedule]
        )
    return settings


def _modules_by_chunk(strategy: Strategy, head: str) -> list[list[str]]:
    """Left to itself, torchtitan counts the embedding and the head as a layer each."""
    bounds = pairwise([0, *accumulate(strategy.layers_per_chunk)])
    chunks = [[f"layers.{layer}" for layer in range(start, end)] for start, end in bounds]
    chunks[0].insert(0, "tok_embeddings")
    chunks[-1] += ["norm", head]
    return chunks


def _dtype(problem: Problem) -> str:
    return "float32" if problem.profile.dtype == "fp32" else "bfloat16"


def _checkpointing(strategy: Strategy) -> dict[str, str]:
    if strategy.recompute in ("none", "full"):
        return {"mode": strategy.recompute}
    option = "op" if strategy.layout.selective else str(recompute_interval(strategy))
    return {"mode": "selective", "selective_ac_option": option}


def toml_config(problem: Problem, strategy: Strategy) -> str:
    job, layout, training = problem.job, strategy.layout, problem.job.training
    name, flavor = _names(problem, "0.2")
    converter = {"fp8-current": "float8", "mxfp8": "mx"}.get(str(training.precision))
    parallelism = _parallelism(layout) | {"expert_tensor_parallel_degree": layout.etp if layout.ep > 1 else 1}
    if layout.overlaps_tp and layout.tp > 1:
        parallelism["enable_async_tensor_parallel"] = True
    if layout.dispatcher == "deepep":
        parallelism["expert_parallel_comm_backend"] = "deepep"
    if layout.pp > 1:
        parallelism |= {
            "pipeline_parallel_microbatch_size": layout.micro_batch,
            "pipeline_parallel_expert_parallel_overlap": layout.ep_overlap,
            "module_fqns_per_model_part": _modules_by_chunk(strategy, "output"),
        }
    tables: dict[str, dict[str, Any]] = {
        "model": {
            "name": name,
            "flavor": flavor,
            "converters": [f"quantize.linear.{converter}"] * bool(converter),
        },
        "training": {
            # A pipeline cuts the local batch into micro-batches; without one, gradients accumulate.
            "local_batch_size": job.global_batch // layout.dp if layout.pp > 1 else layout.micro_batch,
            "global_batch_size": job.global_batch,
            "seq_len": job.seq_len,
            "mixed_precision_param": _dtype(problem),
            "enable_cpu_offload": layout.offload != "none",
        },
        "parallelism": parallelism,
        "activation_checkpoint": _checkpointing(strategy),
        "compile": {"enable": bool(training.compile)},
    }
    if converter:
        tables[f"quantize.linear.{converter}"] = {"filter_fqns": ["output", "router.gate"]}
    # JSON writes these strings, numbers and lists as TOML does.
    parts = (
        "\n".join([f"[{table}]", *(f"{key} = {_by_line(json.dumps(value))}" for key, value in keys.items())])
        for table, keys in tables.items()
    )
    return (
        f"# {strategy.describe()}, for {job.target} on {job.devices} devices\n\n" + "\n\n".join(parts) + "\n"
    )


def _by_line(text: str, indent: str = "") -> str:
    """A list of lists gets a line for each."""
    if not text.startswith("[["):
        return text
    rows = re.findall(r"\[[^][]*\]", text)
    return "[\n" + "".join(f"{indent}    {row},\n" for row in rows) + f"{indent}]"


_RECIPE = '''\
"""{title}"""

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import DebugConfig, TrainingConfig, transform
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat, context_parallel
from torchtitan.models.common.attention import attention, cp_attention
from torchtitan.models.common.config_utils import decoder_vocab_size
from torchtitan.models.{name} import build_model_config
from torchtitan.trainer import Trainer
from torchtitan_recipes.data import c4_document_capacity


def plan() -> Trainer.Config:
    parallelism = ParallelismConfig(
{parallelism}
    )
    training = TrainingConfig(
{training}
    )
    model = build_model_config(
{model}
    )
    loss = CrossEntropyLoss.Config(global_vocab_size=decoder_vocab_size(model))
    config = Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=training,
        loss={loss},
        activation_remat={remat},
        debug=DebugConfig(distinct_seed_mesh_axes={seeded}),
        # The rest is no part of the plan.
        hf_assets_path="./assets/hf/YOUR_TOKENIZER",
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-4)])
        ),
        dataloader=GrainDataLoader.Config(
            max_num_documents=c4_document_capacity(training.num_tokens_per_microbatch_per_dp_rank),
            dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"]),
        ),
        checkpointer=None,
        validator=None,
    )
{afterwards}    return {result}
'''


def _lora_targets(problem: Problem) -> list[str]:
    names, shape = dict(_MATRICES), problem.profile.shape
    if shape and shape.mla:
        names["linear_qkv"] = [*(["wq_a", "wq_b"] if shape.mla.q_lora_rank else ["wq"]), "wkv_a", "wkv_b"]
    matrices = adapted_matrices(str(problem.job.training.lora_targets))
    return [name for matrix in matrices for name in names[matrix]]


def python_recipe(problem: Problem, strategy: Strategy) -> str:
    job, layout, training = problem.job, strategy.layout, problem.job.training
    name, flavor = _names(problem, "0.4")
    parallelism = _parallelism(layout) | {"enable_sequence_parallel": layout.sp or layout.tp == 1}
    if layout.pp > 1:
        parallelism |= {
            "num_pp_microbatches": job.micro_batches(layout),
            "pipeline_parallel_module_fqns_per_model_part": _modules_by_chunk(strategy, "lm_head"),
        }
    batch = {
        "num_tokens_per_microbatch_per_dp_rank": layout.micro_batch * job.seq_len,
        "num_tokens_per_train_step": job.global_batch * job.seq_len,
        "max_context_length": job.seq_len,
        "mixed_precision_param": _dtype(problem),
        "enable_cpu_offload": layout.offload != "none",
        "disable_cuda_graphs": True,
    }
    model, transforms = [repr(flavor), f"seq_len={job.seq_len}", "parallelism=parallelism"], []
    if training.precision == "mxfp8":
        model.append("converters=[transform.MXFP8LinearConverter.Config()]")
    afterwards = []
    if layout.cp > 1:
        # A config with cp is refused until its attention is transformed, so the degree is set last.
        afterwards.append(
            f"parallelism.context_parallel_degree = {parallelism.pop('context_parallel_degree')}"
        )
        if training.cp_type != "all_to_all":
            balancer = "context_parallel.HeadTailCPLoadBalancer.Config()"
            afterwards.append(f"parallelism.context_parallel_load_balancer = {balancer}")
        kind, shared = ("Varlen", "Ulysses") if training.cp_type == "all_to_all" else ("Flex", "AllGatherKV")
        model.append(f"attn_backend={kind.lower()!r}")
        pair = f"attention.{kind}InnerAttention: cp_attention.{shared}{kind}InnerAttention"
        transforms.append(f"transform.ContextParallelTransform(inner_attention_map={{{pair}}})")
    if rank := training.lora_rank:
        targets = _lora_targets(problem)
        transforms.append(
            f"transform.LoRATransform(rank={rank}, alpha={2.0 * rank}, target_modules={targets})"
        )
    remat = {"full": "Full", "selective": "Default"}.get(strategy.recompute)
    return _RECIPE.format(
        title=f"{strategy.describe()}, for {job.target} on {job.devices} devices.",
        name=name,
        parallelism=_arguments(
            [f"{key}={_by_line(repr(value), ' ' * 8)}" for key, value in parallelism.items()]
        ),
        training=_arguments([f"{key}={value!r}" for key, value in batch.items()]),
        model=_arguments(model),
        loss="ChunkedLossWrapper.Config(loss_fn=loss)" if training.fused_cross_entropy else "loss",
        # Offloaded shards are initialised on the host, where each needs a seed of its own.
        seeded=["pp", "dp_shard"] if layout.offload != "none" else ["pp"],
        remat=remat and f"activation_remat.{remat}ActivationRematConfig()",
        afterwards="".join(f"    {line}\n" for line in afterwards),
        result=f"transform.apply_transforms(config, [{', '.join(transforms)}])" if transforms else "config",
    )


def _arguments(words: list[str]) -> str:
    return "\n".join(f"        {word}," for word in words)
