"""torchtitan: PyTorch's own FSDP2, tp, cp, ep and pipelines. The rules are those of 0.2.2 and 0.4.0."""

import re
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from pipeline.frameworks.base import ConfigFile, Environment, Framework, Launchable, SplitRule
from pipeline.frameworks.torchtitan_files import python_recipe, recompute_interval, toml_config
from pipeline.frameworks.torchtitan_flavors import flavor_of
from pipeline.spec.errors import InputError
from pipeline.spec.kernels import Kernels
from pipeline.spec.model import Model
from pipeline.spec.precision import LOW_PRECISIONS
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.recipe import Training
from pipeline.spec.strategy import Layout, Strategy

_NEWEST = "0.4"


class Fsdp2(Framework):
    """What the frameworks on PyTorch's FSDP2 have in common."""

    kernels = Kernels(vocab_multiple=1, eager=True, keeps_gathered=True, per_op_recompute=True)
    zero = 3
    overlap = True
    sp = True
    whole_experts = True
    casts_weights_briefly = True
    runtime = MappingProxyType({"fsdp2": True, "transients_apart": True, "offloads_gradients": True})


class Automodel(Fsdp2):
    """NVIDIA's NeMo Automodel, as its benchmarks run it: Transformer Engine's layers, and Adam in bf16.

    Only its runs are priced.
    """

    name = "automodel"
    names = r"(?:nemo[-_ ])?automodel.*"
    kernels = Kernels(fused_cross_entropy=True, vocab_multiple=1)
    fused_kernels = True
    grad_dtype = "bf16"
    optimizer = "adam-bf16"
    master_weights = False


_ONLY_FSDP = "shards with FSDP2 (--zero 3, or 2 to keep weights gathered), or has DDP alone"


class Torchtitan(Fsdp2, Launchable):
    name = names = relatives = target_name = "torchtitan"
    older_attention = True
    usage = "torchtitan[@0.2|0.4]"
    has_dp_shard = True

    @classmethod
    def read_version(cls, text: str | None) -> str:
        if text and not re.fullmatch(r"0\.([2-9]|\d\d)(\.\d{1,3})?", text):
            raise InputError(f"{text!r} is not a version of torchtitan from 0.2 on.")
        return text or _NEWEST

    @classmethod
    def profiled_version(cls, text: str, notes: list[str]) -> str | None:
        return text if re.fullmatch(r"0\.[2-9](\.\d{1,3})?", text) else _NEWEST

    @property
    def _has_toml(self) -> bool:
        return self.target.version.split(".")[1] == "2"

    @property
    def _rules(self) -> str:
        return "0.2" if self._has_toml else _NEWEST

    def usual_training(self, stated: Training) -> dict[str, Any]:
        if self._has_toml:
            return {"compile": True} if stated.precision in ("fp8", *LOW_PRECISIONS) else {}
        # Its models compile the loss, the activation and the rotation, and its recipes chunk the loss.
        return {"compile": True, "fused_cross_entropy": True}

    def can_overlap_tp(self, problem: Problem) -> bool:
        return self._has_toml and bool(problem.job.training.compile)

    def can_recompute(self, strategy: Strategy) -> bool:
        return self._has_toml and recompute_interval(strategy) is not None

    def version_notes(self) -> Iterator[str]:
        if self.target.version.split(".")[1] not in ("2", "4"):
            yield f"The rules and the recipe are those of torchtitan {_NEWEST}, not of {self}."

    @property
    def schedules(self) -> tuple[str, ...]:
        return ("zb-1p", "zb-v", "dualpipev")

    def sharding_rejections(self, problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[str]:
        shape, tp = problem.profile.shape, sharding.tp
        if shape and shape.kv_heads % tp and not shape.mla:
            yield f"on {self}, tp {tp} must divide the {shape.kv_heads} KV heads"
        if tp > 1 and not sharding.sp and self._has_toml:
            yield f"{self} always runs sequence parallelism beside tp (--sp)"
        if problem.job.seq_len % (tp * 2 * sharding.cp):
            yield f"{self} needs a sequence length that tp x 2 x cp divides"
        # Without ep, tp cuts the experts. With it, only 0.2 can.
        allowed = (tp,) if sharding.ep == 1 else (1, tp) if self._has_toml else (1,)
        if has_experts and sharding.ep < tp and not self._has_toml:
            yield f"on {self}, ep must be at least tp {tp}"
        if has_experts and sharding.etp not in allowed:
            yield f"on {self}, etp must be {' or '.join(map(str, allowed))} at ep {sharding.ep}"
        if sharding.cp > 1 and self._has_toml and problem.job.training.cp_type == "all_to_all":
            yield f"{self} has no all-to-all context parallelism"
        flavor = flavor_of(shape, self._rules)
        if flavor and self._has_toml and sharding.cp > 1 and flavor.model not in ("llama3", "qwen3"):
            yield f"{self} has no context parallelism for {flavor.model}, whose attention is FlexAttention"
        if flavor and not self._has_toml and problem.job.seq_len > flavor.max_seq_len:
            yield f"{self} builds {flavor.model} for at most {flavor.max_seq_len} tokens"

    def grid_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        if problem.job.micro_batches(layout) < layout.pp:
            yield f"{self} needs at least as many micro-batches as the {layout.pp} stages"
        if layout.pp > 1 and problem.profile.shape and problem.profile.shape.tied_embeddings:
            yield f"{self} cannot tie the embedding to the head across stages"
        flavor = flavor_of(problem.profile.shape, self._rules)
        if layout.pp > 1 and self._has_toml and flavor and flavor.model in ("qwen3", "gpt_oss"):
            yield f"{self} has no pipeline for {flavor.model}; torchtitan@0.4 has"

    def schedule_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        if layout.schedule == "dualpipev" and problem.job.micro_batches(layout) < layout.chunks:
            yield f"torch's DualPipeV needs at least as many micro-batches as its {layout.chunks} chunks"

    def zero_rejections(self, pp: int, zero: int, overlap: bool) -> Iterator[str]:
        if zero == 1 or (zero == 0 and pp > 1):
            yield f"{self} {_ONLY_FSDP}"
        if zero == 2 and pp > 1:
            yield "in a pipeline the weights stay gathered anyway, so ZeRO 2 is the same plan as 3"

    def layout_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        is_plain = layout.tp * layout.cp * layout.pp * layout.ep == 1
        if layout.zero == 0 and not is_plain:
            yield f"{self} {_ONLY_FSDP}"
        if layout.dp_shard == layout.cp == 1 and self._has_toml:
            yield f"on {self}, --dp-shard 1 is DDP (--zero 0)"
        if layout.tp > 1 and layout.overlaps_tp and not self.can_overlap_tp(problem):
            yield "tensor-parallel overlap is planned only for torchtitan@0.2 with --compile"
        if layout.dp_shard and (layout.dp_shard * layout.cp * layout.tp) % (layout.ep * layout.etp):
            yield f"ep {layout.ep} x etp {layout.etp} must divide dp-shard x cp x tp"
        if layout.offload not in ("none", "parameters") or (layout.offload != "none" and layout.zero < 3):
            yield f"{self} offloads only all of FSDP's state (--zero 3 --offload parameters)"
        if layout.recompute_modules or (layout.selective and problem.profile.source != "estimated"):
            yield f"{self} recomputes by operation, which only an estimate prices (--recompute selective)"
        if layout.dispatcher not in (None, "alltoall", *["deepep"] * (self._has_toml and layout.etp == 1)):
            yield f"no setting of {self} is known for the dispatcher {layout.dispatcher}"
        if layout.ep_overlap and not (layout.schedule == "dualpipev" and self._has_toml):
            yield f"{self} overlaps expert traffic only under DualPipeV, in 0.2"
        yield from self._training_rejections(problem)

    def _training_rejections(self, problem: Problem) -> Iterator[str]:
        training = problem.job.training
        precisions = ("bf16", "mxfp8", "fp8-current") if self._has_toml else ("bf16", "mxfp8")
        if training.precision not in (None, *precisions) or problem.profile.dtype == "fp16":
            yield f"{self} trains in {', '.join(precisions)} or fp32"
        if training.optimizer not in (None, "adam") or training.grad_dtype not in (None, "fp32"):
            yield f"{self} is planned with Adam and fp32 gradients only"
        if training.cuda_graphs not in (None, "none"):
            yield f"CUDA graphs are not planned for {self}"
        if training.compile is False and (training.precision in LOW_PRECISIONS or not self._has_toml):
            yield f"{self} is planned with --compile" + " beside FP8, whose casts it fuses" * self._has_toml
        if self._has_toml and (training.lora_rank or training.fused_cross_entropy):
            yield f"{self} has neither LoRA nor a chunked loss; torchtitan@0.4 has both"

    def unsearchable(self, problem: Problem, layout: Layout) -> str | None:
        if layout.selective and not self._has_toml:
            return (
                "the default recompute of torchtitan 0.4 keeps more than the policy of 0.2, which is priced"
            )
        if layout.zero == 0:
            return "DDP holds every weight twice, and FSDP is as fast"
        if layout.dp * layout.cp == 1 and layout.zero == 2:
            return "with nothing to shard over, every ZeRO stage is the same plan"
        return None

    def advice_against(self, problem: Problem, layout: Layout) -> str | None:
        if self._has_toml and layout.devices > layout.dp * layout.cp == 1 and problem.profile.dtype != "fp32":
            return "torchtitan 0.2 trains in fp32 under tp or pp without FSDP, far slower than is priced"
        return None

    def split_rule(self, problem: Problem, pp: int, vpp: int) -> SplitRule:
        return SplitRule("any", 0, 0, recomputes_all_or_none=True)

    def can_split(self, problem: Problem, strategy: Strategy) -> bool:
        return min(strategy.layers_per_chunk[1:-1], default=1) > 0

    def flags(self, problem: Problem, strategy: Strategy) -> list[str]:
        return []

    def config_file(self, problem: Problem, strategy: Strategy) -> ConfigFile:
        if self._has_toml:
            return ConfigFile(
                "plan.toml", toml_config(problem, strategy), "-m torchtitan.train --job.config_file {path}"
            )
        return ConfigFile(
            "plan.py", python_recipe(problem, strategy), "-m torchtitan.train --module {module} --config plan"
        )

    def environment(self, problem: Problem, layout: Layout) -> Environment:
        return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}  # As in its own run_train.sh.

    def model_notes(self, shape: Model | None) -> Iterator[str]:
        if flavor_of(shape, self._rules) is None:
            name = shape.name if shape else "this model"
            yield f"Warning: {self} has no flavor known to be {name}. Add one, and name it in the export."
        elif shape and shape.mtp_layers:
            yield f"Warning: an MTP layer is priced, which the flavor in {self} lacks: it will run faster."

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        yield from self.model_notes(problem.profile.shape)
        if strategy.layout.selective and (why := self.unsearchable(problem, strategy.layout)):
            yield f"Warning: {why}."
        yield "Set your tokenizer, data set, learning rate, steps and starting checkpoint in the file."
