"""A plan as torchtitan's TOML file (0.2) and as its Python recipe (0.4)."""

import json
import re
from itertools import accumulate, pairwise
from typing import Any

from pipeline.spec.lora import adapted_matrices
from pipeline.spec.problem import Problem
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.strategy import Layout, Strategy

SCHEDULES = {"zb-1p": "InterleavedZeroBubble", "zb-v": "ZBVZeroBubble", "dualpipev": "DualPipeV"}
FLAVORS = {
    **{f"llama3{minor}-{size}b": ("llama3", f"{size}B") for minor in (".1", "") for size in (8, 70)},
    "llama3.1-405b": ("llama3", "405B"),
    **{
        f"qwen3-{size}": ("qwen3", size.upper())
        for size in ("0.6b", "1.7b", "4b", "8b", "14b", "32b", "30b-a3b", "235b-a22b")
    },
    "deepseek-v2-lite": ("deepseek_v3", "16B"),
    "deepseek-v3": ("deepseek_v3", "671B"),
    "gpt-oss-20b": ("gpt_oss", "20b"),
    "gpt-oss-120b": ("gpt_oss", "120b"),
}
"""torchtitan's model and flavor for each of our presets."""
_LATER_FLAVORS = {"llama3.2-1b": ("llama3", "1B"), "llama3.2-3b": ("llama3", "3B")}
_UNKNOWN_FLAVOR = ("llama3", "NAME_YOUR_FLAVOR")
_MATRICES = {"linear_qkv": "wqkv", "linear_proj": "wo", "linear_fc1": "w13", "linear_fc2": "w2"}


def flavor_of(problem: Problem, has_toml: bool) -> tuple[str, str] | None:
    name = problem.profile.model
    return FLAVORS.get(name) or (None if has_toml else _LATER_FLAVORS.get(name))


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


def toml_config(problem: Problem, strategy: Strategy) -> str:
    job, layout, training = problem.job, strategy.layout, problem.job.training
    name, flavor = flavor_of(problem, has_toml=True) or _UNKNOWN_FLAVOR
    converter = {"fp8-current": "float8", "mxfp8": "mx"}.get(str(training.precision))
    parallelism = _parallelism(layout) | {"expert_tensor_parallel_degree": layout.etp if layout.ep > 1 else 1}
    if layout.overlaps_tp and layout.tp > 1 and training.compile:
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
        "activation_checkpoint": {"mode": strategy.recompute, "selective_ac_option": "op"},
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
from torchtitan.config import TrainingConfig, transform
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat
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
    return {result}
'''


def python_recipe(problem: Problem, strategy: Strategy) -> str:
    job, layout, training = problem.job, strategy.layout, problem.job.training
    name, flavor = flavor_of(problem, has_toml=False) or _UNKNOWN_FLAVOR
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
    if layout.cp > 1:
        kind, shared = ("Varlen", "Ulysses") if training.cp_type == "all_to_all" else ("Flex", "AllGatherKV")
        model.append(f"attn_backend={kind.lower()!r}")
        pair = f"attention.{kind}InnerAttention: cp_attention.{shared}{kind}InnerAttention"
        transforms.append(f"transform.ContextParallelTransform(inner_attention_map={{{pair}}})")
    if rank := training.lora_rank:
        targets = [_MATRICES[matrix] for matrix in adapted_matrices(str(training.lora_targets))]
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
        remat=remat and f"activation_remat.{remat}ActivationRematConfig()",
        result=f"transform.apply_transforms(config, [{', '.join(transforms)}])" if transforms else "config",
    )


def _arguments(words: list[str]) -> str:
    return "\n".join(f"        {word}," for word in words)
