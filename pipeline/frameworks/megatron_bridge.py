"""Megatron-Bridge, and NeMo before it: Megatron core, told by overrides of a recipe. The keys are 0.8's."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pipeline.frameworks.megatron import Megatron
from pipeline.frameworks.megatron_family import SHARDING_STAGES, has_experts
from pipeline.frameworks.megatron_options import MOMENT_DTYPES, has_distributed_optimizer
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import Kernels
from pipeline.spec.lora import megatron_names
from pipeline.spec.problem import Problem
from pipeline.spec.recipe import Training
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.target import CURRENT_MEGATRON

_NEWEST = "0.8"
_RECIPES = {
    "fp8-current": "_with_fp8_current_scaling",
    "fp8-delayed": "_with_fp8_delayed_scaling",
    "fp8-block": "_with_fp8_subchannel_scaling",
    "mxfp8": "_with_mxfp8",
    "nvfp4": "_with_nvfp4",
}
_OF_THE_MODEL = {
    "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "context_parallel_size": 1,
    "expert_model_parallel_size": 1, "sequence_parallel": False, "pipeline_model_parallel_layout": None,
    "recompute_granularity": None, "recompute_method": None, "recompute_num_layers": None,
    "recompute_modules": None, "cross_entropy_loss_fusion": False, "cuda_graph_impl": "none",
    "fine_grained_activation_offloading": False,
}  # fmt: skip
"""Fields that are named as Megatron's flags are, each with its value when off. A recipe may have set them."""
_WHEN_SET = (
    "expert_tensor_parallel_size", "cp_comm_type", "cross_entropy_fusion_impl", "cuda_graph_modules",
    "moe_token_dispatcher_type", "moe_flex_dispatcher_backend", "moe_router_dtype", "moe_grouped_gemm",
    "moe_permute_fusion", "cpu_offloading_num_layers", "offload_modules", "hybrid_layer_pattern",
    "init_model_with_meta_device",
)  # fmt: skip
_LISTS = ("recompute_modules", "cuda_graph_modules", "offload_modules")


class MegatronBridge(Megatron):
    name = target_name = "megatron-bridge"
    names = r"megatron[-_ ]?bridge|bridge"
    relatives = r"bridge|nemo"
    usage = "megatron-bridge"
    kernels = Kernels(fused_cross_entropy=True)
    # These are the settings that NVIDIA's performance scripts share.
    grad_dtype = "bf16"
    # The fp32 copy of the gradients lasts only for the optimizer's step, when no activations are left.
    copies_gradients = False
    zero = 1
    overlap = True
    sp = True
    has_lora = True
    has_dp_shard = False

    @classmethod
    def read_version(cls, text: str | None) -> str:
        if text and not re.fullmatch(r"0\.\d{1,2}(\.\d{1,3})?", text):
            raise InputError(f"{text!r} is not a version of Megatron-Bridge, such as {_NEWEST}.")
        return text or _NEWEST

    @classmethod
    def profiled_version(cls, text: str, notes: list[str]) -> str | None:
        return _NEWEST

    def usual_training(self, stated: Training) -> dict[str, Any]:
        """As its named mixed precisions have them."""
        usual: dict[str, Any] = {} if stated.dtype == "fp16" else {"grad_dtype": "fp32"}
        return usual | ({"fp8_param_gather": False} if stated.precision == "fp8-block" else {})

    @cached_property
    def core(self) -> tuple[int, int]:
        return Megatron(CURRENT_MEGATRON).core

    def version_notes(self) -> Iterator[str]:
        if self.target.version.split(".")[:2] != _NEWEST.split("."):
            yield f"The rules and overrides are those of Megatron-Bridge {_NEWEST}, not of {self}."

    def layout_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        yield from super().layout_rejections(problem, layout)
        if problem.profile.dtype == "fp32":
            yield f"{self} has no recipe for fp32"

    @property
    def has_per_stage_launcher(self) -> bool:
        return False

    def flags(self, problem: Problem, strategy: Strategy) -> list[str]:
        """Hydra's overrides, for scripts/training/run_recipe.py."""
        layout, training = strategy.layout, problem.job.training
        overrides = self._model_overrides(problem, strategy) | {
            "train.micro_batch_size": layout.micro_batch,
            "train.global_batch_size": problem.job.global_batch,
            "dataset.seq_length": problem.job.seq_len,
            "mixed_precision": f"{problem.profile.dtype}{_RECIPES.get(str(training.precision), '')}_mixed",
            # A recipe's own would overwrite the overlap that is stated here.
            "comm_overlap": None,
            **_state_overrides(problem, layout),
        }
        if training.lora_rank:
            targets = megatron_names(str(training.lora_targets))
            overrides |= {"peft.dim": training.lora_rank, "peft.target_modules": targets}
        mode = ["--mode", "lora"] if training.lora_rank else []
        return [*mode, *(f"{key}={_hydra(value)}" for key, value in overrides.items())]

    def _model_overrides(self, problem: Problem, strategy: Strategy) -> dict[str, Any]:
        layout = strategy.layout
        flags = self.settings(problem, strategy) | self.training_settings(problem, layout)
        flags |= self.kernel_settings(problem, layout)
        stated = {
            name: True
            if text is None
            else text.split()
            if name in _LISTS
            else int(text)
            if text.isdigit()
            else text
            for name, text in flags.items()
            if name in _OF_THE_MODEL or name in _WHEN_SET
        }
        fields = _OF_THE_MODEL | stated | {
            "seq_length": problem.job.seq_len,
            "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
            "account_for_embedding_in_pipeline_split": False,
            "account_for_loss_in_pipeline_split": False,
            "cpu_offloading": "cpu_offloading_num_layers" in flags,
            "tp_comm_overlap": "tp_comm_overlap" in flags,
            **({"overlap_moe_expert_parallel_comm": layout.ep_overlap} if has_experts(problem) else {}),
            **({"use_te_rng_tracker": True} if "te_rng_tracker" in flags else {}),
            **({"gradient_accumulation_fusion": False} if layout.zero > 1 else {}),
        }  # fmt: skip
        return {f"model.{name}": value for name, value in fields.items()}

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        yield "Give these to scripts/training/run_recipe.py, after the --recipe of your model."
        if problem.job.training.grad_dtype == problem.profile.dtype == "bf16":
            yield "Warning: bf16 gradients are priced: clear grad_reduce_in_fp32 in the mixed precision."
        if problem.job.training.optimizer == "muon":
            yield "Warning: Muon is priced, so choose a recipe that has it."
        yield from super().launch_notes(problem, strategy)


def _state_overrides(problem: Problem, layout: Layout) -> dict[str, Any]:
    training, sharded = problem.job.training, has_distributed_optimizer(problem, layout)
    overrides: dict[str, Any] = {
        "optimizer.use_distributed_optimizer": sharded,
        "ddp.use_distributed_optimizer": sharded,
        "ddp.overlap_grad_reduce": layout.overlap,
        "ddp.overlap_param_gather": layout.overlap and layout.zero > 0,
        "ddp.use_megatron_fsdp": layout.zero > 1,
    }
    if layout.zero > 1:
        overrides["ddp.data_parallel_sharding_strategy"] = list(SHARDING_STAGES)[layout.zero]
        overrides["checkpoint.ckpt_format"] = "fsdp_dtensor"
    if moments := MOMENT_DTYPES.get(str(training.optimizer)):
        dtype = "torch.bfloat16" if moments == "bf16" else "torch.uint8"
        overrides |= {"optimizer.exp_avg_dtype": dtype, "optimizer.exp_avg_sq_dtype": dtype}
    if layout.offload == "optimizer":
        overrides |= {"optimizer.optimizer_cpu_offload": True, "optimizer.optimizer_offload_fraction": 1.0}
    if moments or layout.offload == "optimizer":
        overrides["optimizer.use_precision_aware_optimizer"] = True
    return overrides


def _hydra(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(value)}]"
    return value if isinstance(value, str) and re.fullmatch(r"[\w.]+", value) else json.dumps(value)
