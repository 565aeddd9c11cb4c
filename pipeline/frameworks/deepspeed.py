"""DeepSpeed's ZeRO under Hugging Face's Trainer, with peft for LoRA. The keys are those of DeepSpeed 0.20."""

import json
import re
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from pipeline.frameworks.base import ConfigFile, Launchable, SplitRule
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import Kernels
from pipeline.spec.lora import adapted_projections
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.strategy import Layout, Strategy

_NEWEST = "0.20"
BUCKET_ELEMENTS = 200_000_000


class DeepSpeed(Launchable):
    name = target_name = "deepspeed"
    names = r"(?:(?:hf|trainer|transformers)[-_+ ])?deepspeed(?:[-_ ]zero\d?)?"
    relatives = r"deepspeed"
    older_attention = True
    usage = "deepspeed"
    kernels = Kernels(vocab_multiple=1, eager=True, returns_logits=True, grouped_gemm=False)
    grad_dtype = "bf16"
    zero = 3
    overlap = True
    has_qlora = True
    # Overlap keeps two buckets of 16-bit gradients, and one of weights is gathered.
    runtime = MappingProxyType(
        {
            "transients_apart": True,
            "offloads_gradients": True,
            "steps_in_parts": True,
            "bucket_bytes": 6 * BUCKET_ELEMENTS,
        }
    )

    @classmethod
    def read_version(cls, text: str | None) -> str:
        if text and not re.fullmatch(r"0\.\d{1,3}(\.\d{1,3})?", text):
            raise InputError(f"{text!r} is not a version of DeepSpeed.")
        return text or _NEWEST

    @classmethod
    def profiled_version(cls, text: str, notes: list[str]) -> str | None:
        return _NEWEST

    @property
    def can_interleave(self) -> bool:
        return False

    def sharding_rejections(self, problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[str]:
        if sharding.tp * sharding.cp * sharding.ep * sharding.etp > 1:
            yield "Trainer with DeepSpeed is planned with data parallelism alone"

    def grid_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        if layout.pp > 1:
            yield "DeepSpeed's pipelines need a model that is written for them, which Trainer's are not"

    def layout_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        training = problem.job.training
        if layout.zero == 0:
            yield "DeepSpeed is planned with ZeRO 1, 2 or 3"
        if layout.selective:
            yield "Trainer recomputes whole layers, or none"
        if layout.offload.startswith("activations") or (layout.offload == "parameters" and layout.zero < 3):
            yield "DeepSpeed offloads the optimizer, and at ZeRO 3 the parameters too"
        if layout.dispatcher or layout.ep_overlap:
            yield "Trainer's models keep their experts on each device"
        if training.precision not in (None, "bf16") or training.cuda_graphs not in (None, "none"):
            yield "DeepSpeed is planned without FP8 and without CUDA graphs"
        if training.optimizer not in (None, "adam"):
            yield "DeepSpeed is planned with Adam only"
        if training.qlora and layout.offload == "parameters":
            yield "4-bit weights cannot be offloaded"

    def split_rule(self, problem: Problem, pp: int, vpp: int) -> SplitRule:
        return SplitRule("even", recomputes_all_or_none=True)

    def can_split(self, problem: Problem, strategy: Strategy) -> bool:
        return strategy.layout.chunks == 1

    def config_file(self, problem: Problem, strategy: Strategy) -> ConfigFile:
        job, layout, dtype = problem.job, strategy.layout, problem.profile.dtype
        zero: dict[str, Any] = {
            "stage": layout.zero,
            "overlap_comm": layout.overlap or layout.zero > 1,
            "contiguous_gradients": True,
            "reduce_bucket_size": BUCKET_ELEMENTS,
            "allgather_bucket_size": BUCKET_ELEMENTS,
        }
        if layout.zero == 3:
            zero["stage3_gather_16bit_weights_on_model_save"] = True
        offloaded = {"optimizer": ["optimizer"], "parameters": ["optimizer", "param"]}.get(layout.offload, [])
        zero |= {f"offload_{what}": {"device": "cpu", "pin_memory": True} for what in offloaded}
        config: dict[str, Any] = {
            "train_batch_size": job.global_batch,
            "train_micro_batch_size_per_gpu": layout.micro_batch,
            "gradient_accumulation_steps": job.micro_batches(layout),
            "gradient_clipping": 1.0,
            **({} if dtype == "fp32" else {dtype: {"enabled": True}}),
            "zero_optimization": zero,
        }
        if job.training.grad_dtype == "fp32":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        return ConfigFile(
            "ds_config.json", json.dumps(config, indent=2) + "\n", "train.py --deepspeed {path}"
        )

    def flags(self, problem: Problem, strategy: Strategy) -> list[str]:
        """Trainer's arguments, which must agree with the file, and those that TRL passes on to peft."""
        job, layout, training = problem.job, strategy.layout, problem.job.training
        words = [
            *("--per_device_train_batch_size", str(layout.micro_batch)),
            *("--gradient_accumulation_steps", str(job.micro_batches(layout))),
            *("--gradient_checkpointing", str(strategy.recompute == "full")),
        ]
        switches = {
            problem.profile.dtype: problem.profile.dtype != "fp32",
            "use_liger_kernel": training.fused_cross_entropy,
            "torch_compile": training.compile,
            "use_peft": training.lora_rank,
            "load_in_4bit": training.qlora,
            "use_bnb_nested_quant": training.qlora,
        }
        words += [f"--{name}" for name, on in switches.items() if on]
        if training.lora_rank:
            words += ["--lora_r", str(training.lora_rank), "--lora_dropout", "0"]
            words += ["--lora_target_modules", *adapted_projections(str(training.lora_targets))]
        return words

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        training, layout = problem.job.training, strategy.layout
        yield f"Load the model in {problem.profile.dtype}, and cut or pack to {problem.job.seq_len} tokens."
        if layout.zero == 3:
            yield "Make TrainingArguments before you load the model, so that ZeRO 3 shards it as it loads."
        if training.lora_rank:
            yield "The LoRA arguments are TRL's. With peft alone, give LoraConfig that r and those modules."
        if training.qlora and layout.zero == 3:
            yield "ZeRO 3 shards 4-bit weights only with bnb_4bit_quant_storage set to the model's dtype."
        if training.packed_mean_len:
            yield "Attention stays within documents only with flash_attention_2 and position ids."
