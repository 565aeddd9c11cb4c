"""`--framework megatron`: megatron-core, with Transformer Engine's layers wherever it is installed."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import re
import sys
from importlib import metadata
from typing import Any

import torch

from pipeline.profiler.worker.adapter import Adapter, Workload
from pipeline.profiler.worker.cpu_shim import install_cpu_shim
from pipeline.profiler.worker.hardware import Hardware, is_installed
from pipeline.profiler.worker.links import own_group
from pipeline.profiler.worker.megatron_blocks import cut_block, megatron_adam, random_batch
from pipeline.profiler.worker.plan import BlockShape, Plan, Point, SweepError
from pipeline.profiler.worker.torch_blocks import TorchBlock
from pipeline.profiler.worker.transformers_layers import load_transformers, transformers_version

_VOCAB_MULTIPLE = 128
_PRECISION_FIELDS = {
    "fp8-current": {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    "fp8-delayed": {"fp8": "hybrid", "fp8_recipe": "delayed"},
    "fp8-block": {"fp8": "e4m3", "fp8_recipe": "blockwise"},
    "mxfp8": {"fp8": "e4m3", "fp8_recipe": "mxfp8"},
    "nvfp4": {"fp4": "e2m1", "fp4_recipe": "nvfp4"},
}


@functools.lru_cache(maxsize=None)
def _core_is_before(*version: int) -> bool:
    """Without importing it. False for a checkout, which states no version."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("megatron-core"))[:2])) < version
    except metadata.PackageNotFoundError:
        return False


def _uses_engine(plan: Plan, device_kind: str) -> bool:
    wanted = plan.options.get("transformer_impl") != "local" and not plan.trace
    return wanted and device_kind == "cuda" and is_installed("transformer_engine")


def _expert_fields(experts: dict[str, int], engine: bool) -> dict[str, Any]:
    return {
        "num_moe_experts": experts["count"],
        "moe_router_topk": experts["top_k"],
        "moe_router_pre_softmax": experts["top_k"] == 1,
        "moe_ffn_hidden_size": experts["ffn_hidden"],
        "moe_shared_expert_intermediate_size": experts["shared_ffn_hidden"] or None,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": engine,
        "moe_permute_fusion": engine,
    }


def _latent_fields(mla: dict[str, int]) -> dict[str, Any]:
    return {
        "q_lora_rank": mla["q_lora_rank"] or None,
        "kv_lora_rank": mla["kv_lora_rank"],
        "qk_head_dim": mla["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": mla["qk_rope_head_dim"],
        "v_head_dim": mla["v_head_dim"],
        "kv_channels": mla["v_head_dim"],
        "qk_layernorm": True,
        "rope_type": "rope",
        "apply_rope_fusion": False,
    }


def megatron_config(shape: BlockShape, point: Point, hardware: Hardware, engine: bool, **changes: Any) -> Any:
    """With the fusions that Megatron-LM's launcher turns on by default."""
    from megatron.core.transformer import transformer_config

    functional = torch.nn.functional
    fields = {
        "num_layers": 1,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_dim,
        "ffn_hidden_size": shape.ffn_hidden or shape.heads,
        "gated_linear_unit": shape.gated_mlp,
        "activation_func": functional.silu if shape.gated_mlp else functional.gelu,
        "normalization": "RMSNorm" if shape.norm == "rmsnorm" else "LayerNorm",
        "qk_layernorm": shape.qk_norm,
        "add_bias_linear": shape.mlp_bias,
        "add_qkv_bias": shape.qkv_bias,
        "hidden_dropout": shape.hidden_dropout,
        "attention_dropout": shape.attention_dropout,
        "window_size": (shape.window - 1, 0) if shape.window and engine else None,
        "mtp_num_layers": 1 if shape.kind == "mtp" else None,
        "tensor_model_parallel_size": point.tp,
        "sequence_parallel": point.sp,
        "context_parallel_size": point.cp,
        "expert_model_parallel_size": point.ep,
        "expert_tensor_parallel_size": point.etp,
        "params_dtype": hardware.dtype,
        "bf16": hardware.dtype_name == "bf16",
        "fp16": hardware.dtype_name == "fp16",
        "use_cpu_initialization": hardware.kind == "cpu",
        "attention_softmax_in_fp32": False,
        "bias_activation_fusion": shape.gated_mlp or shape.mlp_bias,
        "bias_dropout_fusion": True,
        "apply_rope_fusion": engine and shape.rope,
        "gradient_accumulation_fusion": engine and is_installed("fused_weight_gradient_mlp_cuda"),
        **(_expert_fields(shape.experts, engine) if shape.experts else {}),
        **(_latent_fields(shape.mla) if shape.mla else {}),
        **changes,
    }
    kind = transformer_config.MLATransformerConfig if shape.mla else transformer_config.TransformerConfig
    # An older core lacks the newer fusions, in training too. A precision cannot be left out like that.
    known = {field.name for field in dataclasses.fields(kind)}
    for name in ("fp8_recipe", "fp4_recipe"):
        if name not in known and fields.get(name, "delayed") != "delayed":
            raise SweepError(f"This megatron-core is too old for the recipe {fields[name]}.")
    return kind(**{name: value for name, value in fields.items() if name in known})


def layer_spec(config: Any, engine: bool) -> Any:
    from megatron.core.models.gpt import gpt_layer_specs as specs

    make = specs.get_gpt_layer_with_transformer_engine_spec if engine else specs.get_gpt_layer_local_spec
    arguments = {
        "num_experts": config.num_moe_experts,
        "moe_grouped_gemm": config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm,
        "multi_latent_attention": getattr(config, "multi_latent_attention", False),
        "normalization": config.normalization,
    }
    return make(
        **{name: value for name, value in arguments.items() if name in inspect.signature(make).parameters}
    )


def padded_vocab(vocab: int, tp: int) -> int:
    return -(-vocab // (_VOCAB_MULTIPLE * tp)) * _VOCAB_MULTIPLE * tp


def drop_megatron_groups() -> None:
    """Megatron only forgets its groups. Each gloo group has a polling thread, which skews a CPU's times."""
    from megatron.core import parallel_state

    dist = torch.distributed
    parallel_state.destroy_model_parallel()
    own_group.cache_clear()
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)


def _in_low_precision(config: Any, workload: Workload) -> Workload:
    """Megatron enters this context around each layer, outside the layer's own forward pass."""
    kind = "fp8" if config.fp8 else "fp4"
    context = getattr(importlib.import_module(f"megatron.core.{kind}_utils"), f"get_{kind}_context")

    def forward(hidden: Any) -> Any:
        with context(config):
            return workload.forward(hidden)

    return workload._replace(forward=forward)


def _mend_local_mtp() -> None:
    """Core 0.21 tests each MTP layer against classes that exist only beside Transformer Engine."""
    module = sys.modules.get("megatron.core.transformer.multi_token_prediction")
    if module and hasattr(module, "is_inference_column_parallel_linear"):
        vars(module)["is_inference_column_parallel_linear"] = lambda layer: False


def _process_groups(model_class: Any) -> dict[str, Any]:
    """Core 0.23 no longer falls back on its global groups."""
    if "pg_collection" not in inspect.signature(model_class.__init__).parameters:
        return {}
    from megatron.core.process_groups_config import ProcessGroupCollection

    return {"pg_collection": ProcessGroupCollection.use_mpu_process_groups()}


def _launch_fault(plan: Plan, point: Point, device_kind: str) -> str | None:
    """What Megatron would refuse in training, though one block might run."""
    shape = plan.shapes[point.block]
    if point.cp > 1 and shape.window and shape.kv_heads % (point.tp * point.cp):
        return "with a sliding window, cp shares out the heads, so tp x cp must divide the KV heads"
    if point.cp > 1 and shape.kind == "mtp" and _core_is_before(0, 14):
        return "Megatron runs MTP with cp only from core 0.14"
    # On a CPU the shim's norms take sp, and stand in for Transformer Engine's.
    is_local = plan.options.get("transformer_impl") == "local" or (
        device_kind != "cpu" and not _uses_engine(plan, device_kind)
    )
    if point.sp and is_local and shape.norm == "rmsnorm" and _core_is_before(0, 21):
        return "before core 0.21, Megatron's local layers refuse sequence parallelism with RMSNorm"
    return None


class MegatronAdapter(Adapter):
    precisions = tuple(_PRECISION_FIELDS)

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        super().__init__(plan, hardware)
        self.engine = _uses_engine(plan, hardware.kind)
        self.has_vision = any(shape.images for shape in plan.shapes.values())
        if self.has_vision and transformers_version():
            load_transformers()
        if hardware.kind == "cpu":
            install_cpu_shim()
        importlib.import_module("megatron.core.models.gpt")
        if not is_installed("transformer_engine"):
            _mend_local_mtp()

    @classmethod
    def refusal(cls, plan: Plan, point: Point, device_kind: str) -> str | None:
        shape = plan.shapes[point.block]
        if shape.experts and point.tp > 1 and not point.sp:
            return "Megatron trains experts under tp only with sequence parallelism"
        if shape.experts and shape.mlp_bias and point.etp > 1:
            return "Megatron's experts can have biases only at etp 1"
        if shape.experts and plan.trace:
            return "Megatron's token dispatcher reads real values, so trace experts with --framework torch"
        wants = "context parallelism" if point.cp > 1 else "latent attention" if shape.mla else None
        wants = wants or ("flash attention" if plan.attention == "flash" else None)
        if plan.precision and not _uses_engine(plan, device_kind):
            return f"{plan.precision} needs Transformer Engine on CUDA; --precision bf16 does without"
        if wants and not _uses_engine(plan, device_kind):
            return f"Megatron's {wants} needs Transformer Engine on CUDA"
        return _launch_fault(plan, point, device_kind)

    def describe(self) -> dict[str, Any]:
        from megatron.core import __version__

        shapes, versions, notes = self.plan.shapes.values(), {"megatron-core": __version__}, []
        tags = {"layer_spec": "transformer_engine" if self.engine else "local"}
        for package in ("transformer_engine", "flash_attn"):
            if self.engine and package in sys.modules:
                versions[package] = sys.modules[package].__version__
        if any(shape.experts for shape in shapes):
            tags["routing"] = "forced even"
        if not self.engine:
            notes.append("Measured in Megatron's local layer spec, so train with --transformer-impl local.")
            has_sp = any(
                point.sp for point in self.plan.points() if not _launch_fault(self.plan, point, "cpu")
            )
            if self.hardware.kind == "cpu" and has_sp and _core_is_before(0, 21):
                notes.append("With RMSNorm, that spec trains with sequence parallelism only from core 0.21.")
        if self.has_vision:
            notes.append("The vision tower and its projector were measured as plain torch layers.")
        flash = self.engine and self.plan.attention != "unfused" and self.hardware.dtype_name != "fp32"
        return {
            "framework_version": __version__,
            "library_versions": versions,
            "attention": "flash" if flash else "unfused",
            "tags": tags,
            "notes": notes,
        }

    def enter(self, point: Point) -> None:
        from megatron.core import parallel_state, tensor_parallel

        drop_megatron_groups()
        sizes = {"context_parallel_size": point.cp, "expert_model_parallel_size": point.ep}
        if point.etp != point.tp:
            sizes["expert_tensor_parallel_size"] = point.etp
        if self.plan.trace:
            sizes["create_gloo_process_groups"] = False
        parallel_state.initialize_model_parallel(point.tp, 1, **sizes)
        if self.hardware.api:
            tensor_parallel.model_parallel_cuda_manual_seed(0)

    def _config_changes(self, shape: BlockShape, point: Point) -> dict[str, Any]:
        changes = {
            **self.plan.options.get("config", {}),
            **_PRECISION_FIELDS.get(self.plan.precision or "", {}),
        }
        if changes.get("moe_grouped_gemm", True) is None:  # The script leaves it to the version's default.
            changes["moe_grouped_gemm"] = not _core_is_before(0, 21)
        needs_ranks = changes.get("moe_token_dispatcher_type") == "flex"
        if needs_ranks and (point.etp * point.ep == 1 or not self.engine):
            changes.update(moe_token_dispatcher_type="alltoall", moe_enable_deepep=False)
        if point.cp > 1 and shape.window:  # Transformer Engine's ring takes no window.
            changes["cp_comm_type"] = "a2a"
        if self.engine and self.plan.attention == "unfused":
            from megatron.core.transformer.enums import AttnBackend

            changes["attention_backend"] = AttnBackend.unfused
        if not self.engine:
            changes.update(
                moe_grouped_gemm=False, moe_permute_fusion=False, cross_entropy_fusion_impl="native"
            )
        return {
            name: value for name, value in changes.items() if shape.experts or not name.startswith("moe_")
        }

    def build(self, shape: BlockShape, point: Point) -> Workload:
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs

        hardware = self.hardware
        if shape.images:
            return TorchBlock(self.plan, hardware, shape, point).build()
        config = megatron_config(shape, point, hardware, self.engine, **self._config_changes(shape, point))
        spec, extra = layer_spec(config, self.engine), _process_groups(GPTModel)
        if shape.kind == "mtp":
            extra["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, self.engine)
        model = GPTModel(
            config,
            spec,
            padded_vocab(shape.vocab, point.tp),
            max(shape.positions, point.seq_len),
            pre_process=shape.kind in ("embedding", "mtp"),
            post_process=shape.kind != "embedding" and shape.kind != "layer",
            position_embedding_type="rope"
            if shape.rope
            else "learned_absolute"
            if shape.positions
            else "none",
            **extra,
        )
        # As Float16Module does. Module.to cannot move fake tensors.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(hardware.device, hardware.dtype)
        batch = random_batch(shape.vocab, point, hardware.device, with_mask=not self.engine)
        gradient_dtype = torch.float16 if config.fp16 else torch.float32
        workload = cut_block(model, shape, point, batch, gradient_dtype)
        return (
            _in_low_precision(config, workload) if self.plan.precision and shape.kind == "layer" else workload
        )

    def optimizer(self, parameters: list[Any]) -> Any:
        return megatron_adam(parameters) or super().optimizer(parameters)
