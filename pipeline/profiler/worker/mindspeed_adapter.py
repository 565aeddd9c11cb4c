"""`--framework mindspeed`: ModelLink and MindSpeed-LLM, set up by the arguments of the user's own script."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Any, Hashable, Iterator

import torch

from pipeline.profiler.worker.adapter import Adapter, Workload
from pipeline.profiler.worker.cpu_shim import install_cpu_shim
from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.megatron_blocks import Batch, cut_block, megatron_adam, random_batch
from pipeline.profiler.worker.mindspeed_versions import ON_CORE_12, entry_points_of, load_entry_point
from pipeline.profiler.worker.plan import BlockShape, Plan, Point


def _point_arguments(point: Point, has_experts: bool) -> list[str]:
    """The plan's own arguments have had these taken out."""
    values = {
        "--tensor-model-parallel-size": point.tp,
        "--pipeline-model-parallel-size": 1,
        "--micro-batch-size": 1,
        "--global-batch-size": torch.distributed.get_world_size() // (point.tp * point.cp),
        "--seq-length": point.seq_len,
    }
    # The oldest versions lack these flags, so they are given only when they are needed.
    for flag, size, default in (
        ("--context-parallel-size", point.cp, 1),
        ("--expert-model-parallel-size", point.ep, 1),
        ("--expert-tensor-parallel-size", point.etp if has_experts else point.tp, point.tp),
    ):
        if size != default:
            values[flag] = size
    return [str(word) for pair in values.items() for word in pair] + ["--sequence-parallel"] * point.sp


@contextlib.contextmanager
def _changed(args: Any, values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(args, name) for name in values if hasattr(args, name)}
    vars(args).update({name: values[name] for name in before})
    try:
        yield
    finally:
        vars(args).update(before)


def _one_layer(args: Any, shape: BlockShape) -> dict[str, Any]:
    """The arguments that cut the model down to one layer of this block's kind."""
    values: dict[str, Any] = {
        "num_layers": 1,
        "encoder_num_layers": 1,
        "untie_embeddings_and_output_weights": True,
    }
    if getattr(args, "mtp_num_layers", None):
        values["mtp_num_layers"] = 1 if shape.kind == "mtp" else None
    if getattr(args, "moe_layer_freq", None):
        values["moe_layer_freq"] = 1
    if getattr(args, "first_k_dense_replace", None):
        values["first_k_dense_replace"] = 0 if shape.experts else 1
    elif not shape.experts:
        values.update(num_experts=None, moe_ffn_hidden_size=None)
    return values


class MindSpeedAdapter(Adapter):
    precisions = ("fp8-current", "fp8-delayed", "fp8-block", "mxfp8")

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        super().__init__(plan, hardware)
        self.row = entry_points_of(plan.options["version"], plan.options["full_tune"])
        checkout = plan.options.get("path") or os.environ.get("ML_PATH")
        if checkout:
            # Scripts name their data and tokenizer relative to the checkout.
            os.chdir(checkout)
        sys.path.insert(0, str(Path.cwd()))
        self._batch: Batch | None = None

    @classmethod
    def refusal(cls, plan: Plan, point: Point, device_kind: str) -> str | None:
        shape = plan.shapes[point.block]
        if plan.trace or shape.images:
            return "the mindspeed adapter has no tracing and no vision tower; the torch adapter has both"
        if shape.experts and point.tp > 1 and not point.sp:
            return "MindSpeed trains experts under tp only with sequence parallelism"
        if point.etp != point.tp and plan.options["version"] not in ON_CORE_12:
            return "etp can differ from tp only from MindSpeed-LLM 2.2.0"
        if point.etp != point.tp and "alltoall_seq" in plan.options["arguments"]:
            return "the dispatcher alltoall_seq needs etp equal to tp"
        if plan.precision and "--fp8-format" not in plan.options["arguments"]:
            return f"MindSpeed runs in {plan.precision} only by the flags of a --script"
        if point.cp > 1 and (device_kind == "cpu" or "--use-flash-attn" not in plan.options["arguments"]):
            return "MindSpeed's context parallelism needs an accelerator and --use-flash-attn"
        return None

    @classmethod
    def process_key(cls, point: Point, device_kind: str) -> Hashable:
        """Megatron can be initialised once in a process, and its data sets have one sequence length."""
        return point.setting, point.seq_len

    def _entry(self, name: str) -> Any:
        return load_entry_point(self.row, name)

    def start(self, point: Point) -> None:
        self.has_experts = any(shape.experts for shape in self.plan.shapes.values())
        # Some versions read the command line as they are imported, to choose their patches.
        sys.argv = [
            "pretrain_gpt.py",
            *self.plan.options["arguments"],
            *_point_arguments(point, self.has_experts),
        ]
        if self.plan.dtype is None and self.hardware.dtype_name != "fp32":
            sys.argv.append(f"--{self.hardware.dtype_name}")
        self._entry("patches")
        if self.hardware.kind == "cpu":
            install_cpu_shim()
        self._entry("initialize_megatron")()
        from megatron.core.enums import ModelType

        self.args = self._entry("get_args")()
        self.args.model_type = ModelType.encoder_or_decoder
        self.config = self._entry("core_transformer_config_from_args")(self.args)
        if self.plan.options["reads_data"]:
            self._batch = self._first_batch()

    def _first_batch(self) -> Batch:
        provider = self._entry("train_valid_test_datasets_provider")
        provider.is_distributed = True
        self.args.iteration = 0  # Loading a checkpoint would have set it.
        iterator = self._entry("build_train_valid_test_data_iterators")(provider)[0]
        tokens, labels, _, mask, positions = list(self._entry("get_batch")(iterator))[:5]
        return Batch(tokens, labels, mask, positions)

    def describe(self) -> dict[str, Any]:
        import megatron.core

        tags = {"task": "full fine-tuning" if self.plan.options["full_tune"] else "pre-training"}
        if self.has_experts:
            # The legacy model's router has no place to hook in.
            even = getattr(self.args, "use_mcore_models", not getattr(self.args, "use_legacy_models", True))
            tags["routing"] = "forced even" if even else "random weights"
        return {
            "framework_version": self.plan.options["version"],
            "library_versions": {"megatron-core": getattr(megatron.core, "__version__", "unknown")},
            "attention": "flash" if getattr(self.args, "use_flash_attn", False) else "unfused",
            "tags": tags,
        }

    def _batch_for(self, shape: BlockShape, point: Point) -> Batch:
        if self._batch is None:
            with_mask = not getattr(self.args, "use_flash_attn", False)
            return random_batch(shape.vocab, point, self.hardware.device, with_mask)

        def repeated(tensor: Any) -> Any:
            if tensor is None:
                return None
            # Fine-tuning pads only to the longest sample of a batch, but a plan must hold the longest of all.
            tensor = torch.nn.functional.pad(tensor, (0, point.seq_len // point.cp - tensor.shape[-1]))
            return tensor.repeat(point.micro_batch, 1)

        tokens, labels, mask, positions = self._batch
        if torch.is_tensor(mask) and tokens.shape[-1] < point.seq_len // point.cp:
            mask = random_batch(shape.vocab, point, self.hardware.device, True).mask
        return Batch(repeated(tokens), repeated(labels), mask, repeated(positions))

    def _model(self, shape: BlockShape) -> Any:
        from megatron.core import tensor_parallel

        with _changed(self.args, _one_layer(self.args, shape)):
            model = self._entry("model_provider")(
                pre_process=shape.kind in ("embedding", "mtp"),
                post_process=shape.kind not in ("embedding", "layer"),
            )
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        model.to(self.hardware.device)
        if self.args.fp16 or self.args.bf16:
            # It converts the weights in place. Its own forward would also widen a middle block's output.
            wrapper = self._entry("Float16Module")
            in_core = wrapper.__module__.startswith("megatron.core")
            model = (wrapper(self.config, model) if in_core else wrapper(model, self.args)).module
        return model

    def build(self, shape: BlockShape, point: Point) -> Workload:
        self.args.micro_batch_size = point.micro_batch
        wide = self.args.bf16 or getattr(self.args, "accumulate_allreduce_grads_in_fp32", False)
        gradient_dtype = torch.float32 if wide else self.hardware.dtype
        return cut_block(self._model(shape), shape, point, self._batch_for(shape, point), gradient_dtype)

    def backward(self, loss: Any) -> None:
        from megatron.core.pipeline_parallel import schedules

        schedules.backward_step(None, loss, torch.ones_like(loss), self.args.model_type, self.config)

    def optimizer(self, parameters: list[Any]) -> Any:
        return megatron_adam(parameters) or super().optimizer(parameters)
