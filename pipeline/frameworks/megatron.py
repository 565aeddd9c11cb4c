"""Megatron-LM with Megatron core and Transformer Engine. T is its core/transformer/transformer_config.py."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from math import gcd
from types import MappingProxyType

from pipeline.frameworks.base import Environment, SplitRule
from pipeline.frameworks.megatron_family import (
    CONNECTIONS,
    SHARDING_STAGES,
    MegatronFamily,
    Settings,
    even_split,
    has_experts,
    mtp_layers,
    switches,
)
from pipeline.frameworks.megatron_options import (
    dispatcher_settings,
    graph_scopes,
    graph_settings,
    has_distributed_optimizer,
    offload_settings,
    optimizer_settings,
    precision_settings,
)
from pipeline.frameworks.megatron_rules import cp_type, layout_rules, model_rules, recompute_rule
from pipeline.spec.errors import InputError
from pipeline.spec.model import layer_pattern
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.target import CURRENT_MEGATRON

_CORE_VERSION = r"0\.\d{1,3}(?:\D.*)?"
_LIBRARIES = {"deepep": "DeepEP", "hybridep": "the HybridEP branch of DeepEP"}
_WITHOUT_MULTICAST = ("volta", "turing", "ampere", "ada")


class Megatron(MegatronFamily):
    name = "megatron-core"
    names = r"megatron(?:[-_ ]?(?:core|lm|llm))?|mcore"
    relatives = r"megatron|mcore|primus"
    has_lora = False
    has_dp_shard = True
    searches_dp_shard = False
    fused_kernels = True
    runtime = MappingProxyType({"placeholder_gradients": True})
    target_name = "megatron"
    usage = "megatron[@CORE_VERSION]"

    @classmethod
    def read_version(cls, text: str | None) -> str:
        if text and not re.fullmatch(_CORE_VERSION, text):
            raise InputError(f"{text!r} is not a Megatron core version, such as megatron@0.15.")
        return text or CURRENT_MEGATRON

    @classmethod
    def profiled_version(cls, text: str, notes: list[str]) -> str | None:
        core = re.fullmatch(rf"(?:core[_ -]?)?[rv]?({_CORE_VERSION})", text.lower())
        return core[1] if core else None

    @cached_property
    def core(self) -> tuple[int, int]:
        major, minor = re.findall(r"\d+", self.target.version)[:2]
        return int(major), int(minor)

    @property
    def has_fsdp(self) -> bool:
        return self.core >= (0, 14)  # --use-megatron-fsdp

    @property
    def loss_fusion(self) -> str:
        """Core 0.18 and 0.19 refuse Transformer Engine's loss, and it first ships in 0.12."""
        return "te" if (0, 12) <= self.core < (0, 18) or self.core >= (0, 20) else "native"

    def version_notes(self) -> Iterator[str]:
        if self.core > Megatron(CURRENT_MEGATRON).core:
            yield f"{self} is newer than the rules and flags, which are those of core {CURRENT_MEGATRON}."

    def sharding_rejections(self, problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[str]:
        yield from super().sharding_rejections(problem, sharding, has_experts)
        yield from model_rules(self.core, problem, sharding)

    def layout_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        return layout_rules(self.core, problem, layout)

    def recompute_rejection(self, problem: Problem, layout: Layout) -> str | None:
        return recompute_rule(self.core, problem, layout)

    def advice_against(self, problem: Problem, layout: Layout) -> str | None:
        if layout.zero > 1 and self.needs_one_queue(problem, layout):  # A:1453
            return (
                "before Blackwell, Megatron advises against FSDP beside tp or cp, since they want different "
                "values of CUDA_DEVICE_MAX_CONNECTIONS"
            )
        if layout.ep * layout.etp > problem.job.domain > problem.job.devices_per_node:  # Its MoE guide
            return "Megatron advises keeping the experts' traffic inside a rack's NVLink domain"
        if layout.zero > 1 and problem.job.training.precision == "nvfp4":  # fsdp/mcore_adapter_v2.py
            return "Megatron FSDP has no code for NVFP4 weights, and its newer version refuses them"
        return None

    def can_overlap_tp(self, problem: Problem) -> bool:
        return problem.job.training.precision != "nvfp4"  # Megatron-Bridge turns it off in every such recipe.

    def _has_layout_strings(self, problem: Problem) -> bool:
        """--pipeline-model-parallel-layout takes `m` one version later."""
        return self.core >= ((0, 14) if mtp_layers(problem) else (0, 13))

    def _has_first_last(self, vpp: int) -> bool:
        return self.core >= ((0, 12) if vpp > 1 else (0, 10))

    def split_rule(self, problem: Problem, pp: int, vpp: int) -> SplitRule:
        if _hybrid_pattern(problem):
            return SplitRule("any" if self.core >= (0, 17) else "even")
        if self._has_layout_strings(problem):
            return SplitRule("any", 0, 0)
        return SplitRule("first_last" if self._has_first_last(vpp) else "even")

    def _hybrid_split(self, problem: Problem, strategy: Strategy, pattern: str) -> Settings | None:
        """A hybrid model's pattern is cut into the chunks, and Megatron refuses every other flag for them."""
        split, shape = strategy.layers_per_chunk, problem.profile.shape
        if self.core < (0, 17):
            is_even = len(set(split)) == 1 and strategy.layout.vpp == 1
            return {"hybrid_override_pattern": pattern} if is_even else None
        chunks = [pattern[start:end] for start, end in pairwise([0, *accumulate(split)])]
        mtp = "/*E" if shape and shape.mtp_layer.moe else "/*-"
        return {"hybrid_layer_pattern": "|".join(chunks) + mtp * mtp_layers(problem)}

    def split_settings(self, problem: Problem, strategy: Strategy) -> Settings | None:
        split, pp, vpp = strategy.layers_per_chunk, strategy.layout.pp, strategy.layout.vpp
        if pattern := _hybrid_pattern(problem):
            return self._hybrid_split(problem, strategy, pattern)
        if len(set(split)) == 1:
            return even_split(strategy)
        if self._has_layout_strings(problem):
            # The string implies vpp, and a vpp flag beside it is refused.
            return {"pipeline_model_parallel_layout": layout_string(split, mtp_layers(problem))}
        # T:2304: a rank's chunks are equal, and so are the ranks between the first and the last.
        regular = split == split[:pp] * vpp and len(set(split[1 : pp - 1])) <= 1 and min(split) > 0
        if not (regular and self._has_first_last(vpp)):
            return None
        stages = strategy.layers_per_stage
        return {
            "decoder_first_pipeline_num_layers": str(stages[0]),
            # Given both counts and no stage between them, core 0.12 divides by zero.
            **({"decoder_last_pipeline_num_layers": str(stages[-1])} if pp > 2 else {}),
            **({"num_virtual_stages_per_pipeline_rank": str(vpp)} if vpp > 1 else {}),
        }

    def sharding_settings(self, problem: Problem, layout: Layout) -> Settings:
        # Before core 0.18, a sharded Muon is an optimizer of its own.
        own_sharding = problem.job.training.optimizer == "muon" and self.core < (0, 18)
        settings = switches(
            use_distributed_optimizer=has_distributed_optimizer(problem, layout) and not own_sharding
        )
        settings |= offload_settings(problem, layout)
        if layout.zero > 1:
            settings |= {
                "use_megatron_fsdp": None,
                "data_parallel_sharding_strategy": list(SHARDING_STAGES)[layout.zero],
                "ckpt_format": "fsdp_dtensor",
                "no_gradient_accumulation_fusion": None,
            }
        if (copies := layout.dp // (layout.dp_shard or layout.dp)) > 1:
            settings["num_distributed_optimizer_instances"] = str(copies)
        # Without it, a rank builds its whole tp shard on the device before FSDP shards that.
        on_meta = layout.zero == 3 and problem.job.training.transformer_engine is not False
        return settings | switches(init_model_with_meta_device=on_meta)

    def overlap_settings(self, problem: Problem, layout: Layout) -> Settings:
        return super().overlap_settings(problem, layout) | switches(
            tp_comm_overlap=layout.overlaps_tp and layout.sp,
            overlap_moe_expert_parallel_comm=layout.ep_overlap,
        )

    def training_settings(self, problem: Problem, layout: Layout) -> Settings:
        settings = super().training_settings(problem, layout)
        for more in (precision_settings, optimizer_settings, graph_settings):
            settings |= more(self.core, problem, layout)
        return settings

    def kernel_settings(self, problem: Problem, layout: Layout) -> Settings:
        training, shape, core = problem.job.training, problem.profile.shape, self.core
        has_engine = training.transformer_engine is not False
        settings: Settings = {}
        if has_experts(problem) and core >= (0, 6):
            settings |= dispatcher_settings(core, layout)
            settings |= switches(
                moe_grouped_gemm=has_engine, moe_permute_fusion=has_engine and core >= (0, 12)
            )
        if layout.cp > 1 and core >= (0, 10):
            settings["cp_comm_type"] = cp_type(problem, layout.sharding)
        if training.attention == "unfused" and has_engine and core >= (0, 10):
            settings["attention_backend"] = "unfused"
        if training.fused_cross_entropy and core >= (0, 8):
            settings["cross_entropy_loss_fusion"] = None
            if core >= (0, 12):
                settings["cross_entropy_fusion_impl"] = training.cross_entropy_fusion_impl or "native"
        return settings | switches(no_rope_fusion=shape and shape.indexer and not shape.compression)

    def environment(self, problem: Problem, layout: Layout) -> Environment:
        environment = super().environment(problem, layout)
        job = problem.job
        if layout.ep_overlap and CONNECTIONS not in environment:
            environment[CONNECTIONS] = "32"  # The traffic needs queues of its own to run beside the compute.
        if layout.overlaps_tp and layout.sp and job.generation in _WITHOUT_MULTICAST:
            environment["UB_SKIPMC"] = "1"  # Transformer Engine's module/base.py
        if layout.offloaded_modules:
            environment["NVTE_CPU_OFFLOAD_V1"] = "1"
        if graph_scopes(problem, layout):
            environment["NCCL_GRAPH_REGISTER"] = "0"  # Megatron demands it beside expandable segments.
        if layout.dispatcher == "hybridep":
            # As in Megatron-Bridge's recipes.
            environment |= {
                "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": str(gcd(layout.ep * layout.etp, job.domain)),
                "USE_MNNVL": str(int(job.domain > job.devices_per_node)),
            }
        return environment

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        if strategy.layout.zero > 1:
            yield "Megatron FSDP needs its own checkpoint format, so older checkpoints must be converted."
        if library := _LIBRARIES.get(str(strategy.layout.dispatcher)):
            yield f"The dispatcher needs {library} to be installed."
        training, shape = problem.job.training, problem.profile.shape
        if training.lora_rank and not self.has_lora:
            yield (
                "Warning: Megatron-LM has no flags for LoRA, so your entry point must add the adapters. "
                "--target megatron-bridge and mindspeed have their own."
            )
        if shape and shape.indexer and not shape.compression:
            # Not exported: Megatron refuses a backend whose packages are not installed.
            yield (
                "Warning: a fused sparse attention is priced, and Megatron's default computes every "
                "score. From core 0.19, add --dsa-kernel-backend cudnn or tilelang, whichever is installed."
            )
        if training.cuda_graphs == "full" and has_experts(problem) and not training.padded_experts:
            yield (
                "Warning: a graph of the whole step is priced with fused experts of a fixed size. With "
                "HybridEP, add --use-transformer-engine-op-fuser and --moe-expert-rank-capacity-factor."
            )
        if training.cross_entropy_fusion_impl == "te" and self.core >= (0, 20):
            yield "The fused loss needs Transformer Engine 2.19 or later."


def _hybrid_pattern(problem: Problem) -> str | None:
    shape = problem.profile.shape
    return layer_pattern(shape) if shape and shape.one_part_layers else None


def layout_string(chunks: tuple[int, ...], mtp_layers: int) -> str:
    """As 'Et*3|(t*4|)*6t*2mL'."""
    stages = [_repeated("t", layers) for layers in chunks]
    stages[0] = "E" + stages[0]
    stages[-1] += _repeated("m", mtp_layers) + "L"
    runs = [(stage + "|", len(list(run))) for stage, run in groupby(stages[:-1])]
    return "".join(f"({text})*{times}" if times > 3 else text * times for text, times in runs) + stages[-1]


def _repeated(letter: str, times: int) -> str:
    return f"{letter}*{times}" if times > 2 else letter * times
