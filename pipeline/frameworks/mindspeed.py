"""MindSpeed-LLM, once ModelLink, on Ascend. LLM is its features_manager at commit c77308a1.

MS is that of MindSpeed, at 028de58c.
"""

import re
from collections.abc import Iterator

from pipeline.frameworks.base import SplitRule
from pipeline.frameworks.megatron_family import (
    MegatronFamily,
    Settings,
    cp_by_heads,
    even_split,
    has_experts,
    switches,
)
from pipeline.frameworks.megatron_options import FLEX_DISPATCHERS, has_distributed_optimizer
from pipeline.spec.errors import InputError
from pipeline.spec.lora import megatron_names
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.recipe import Training
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import MIB

MINDSPEED_CORES = {
    "1.0": (0, 4),  # Megatron-LM commit bcce6f, from before core 0.5
    "1.1": (0, 6),
    "1.2": (0, 6),
    "1.0.0": (0, 6),
    "2.0.0": (0, 8),
    "2.1.0": (0, 8),
    "2.2.0": (0, 12),
    "2.3.0": (0, 12),
    "26.0.0": (0, 12),
    "26.1.0": (0, 12),
}
"""Each MindSpeed-LLM version, oldest first, and the Megatron core that it installs on."""
_NEWEST = list(MINDSPEED_CORES)[-1]
RECOMPUTE_SWITCHES = {
    "moe_act": "recompute_activation_function",
    "layernorm": "recompute_norm",
    "mla_up_proj": "recompute_mla_up_proj",
}
"""MindSpeed's switch for each of Megatron's modules. They exclude its selective recompute."""
_TINKER_VERSION = "1.1"


class MindSpeed(MegatronFamily):
    name = target_name = "mindspeed"
    names = r".*(?:mindspeed|modellink).*"
    usage = "mindspeed[@VERSION]"
    has_qlora = True
    usual_memory_limit_bytes = 57000 * MIB  # Tinker's default

    @classmethod
    def read_version(cls, text: str | None) -> str:
        version = _known_or_newer(text or _NEWEST)
        if version is None:
            raise InputError(f"Unknown MindSpeed version {text!r}. Known: {', '.join(MINDSPEED_CORES)}.")
        return version

    @classmethod
    def profiled_version(cls, text: str, notes: list[str]) -> str | None:
        if version := _known_or_newer(text):
            return version
        notes.append(
            f"The profile's MindSpeed version is unknown: {_TINKER_VERSION} is assumed; see --target."
        )
        return _TINKER_VERSION

    @property
    def core(self) -> tuple[int, int]:
        return MINDSPEED_CORES.get(self.target.version, MINDSPEED_CORES[_NEWEST])

    def version_notes(self) -> Iterator[str]:
        if self.target.version not in MINDSPEED_CORES:
            yield f"{self} is newer than the rules and flags, which are those of {_NEWEST}."

    @property
    def _plain_flags_only(self) -> bool:
        """Before 2.3.0, only the flags that Tinker's own scripts use are known to work."""
        return self.core < (0, 12) or self.target.version == "2.2.0"

    @property
    def can_interleave(self) -> bool:
        return not self._plain_flags_only

    @property
    def has_context_parallelism(self) -> bool:
        return not self._plain_flags_only

    @property
    def schedules(self) -> tuple[str, ...]:
        return () if self._plain_flags_only else ("dualpipev",)

    @property
    def defers_weight_gradients(self) -> bool:
        """Only --dualpipev-dw-detach does, which is off by default and not in every release."""
        return False

    def schedule_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        """MindSpeed's pipeline_parallel/dualpipev_feature.py."""
        if (shape := problem.profile.shape) and shape.tied_embeddings:
            yield f"on {self}, dualpipev needs untied embeddings"
        if layout.cp > 1:
            yield f"{self} refuses dualpipev with cp"

    def sharding_rejections(self, problem: Problem, sharding: Sharding, has_experts: bool) -> Iterator[str]:
        if (shape := problem.profile.shape) and sharding.cp > 1:  # LLM context_parallel
            narrow = shape.window is not None and shape.window.size < problem.job.seq_len
            if narrow or shape.position == "alibi":
                yield f"{self} refuses cp with ALiBi or a sliding window"
        yield from super().sharding_rejections(problem, sharding, has_experts)

    def grid_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        yield from super().grid_rejections(problem, layout)
        pp, layers, dense = layout.pp, problem.profile.layers, problem.profile.leading_dense_layers
        per_stage = layers // pp if self._plain_flags_only else -(-layers // pp)
        if pp > 1 and dense and dense >= per_stage:  # LLM transformer/transformer_block.py:19
            yield f"{self} needs more layers per stage than the {dense} dense ones"

    def zero_rejections(self, pp: int, zero: int, overlap: bool) -> Iterator[str]:
        yield from super().zero_rejections(pp, zero, overlap)
        if overlap and self._plain_flags_only:
            yield f"overlap is not known to work on {self}"

    def layout_rejections(self, problem: Problem, layout: Layout) -> Iterator[str]:
        training, modules = problem.job.training, set(layout.modules)
        has_muon = self.target.version not in MINDSPEED_CORES or self.target.version.startswith("26")
        unknown = {
            training.precision: training.precision not in (None, "bf16"),
            training.optimizer: training.optimizer not in (None, "adam", "muon" if has_muon else None),
            "--cuda-graphs": training.cuda_graphs not in (None, "none"),
            layout.dispatcher: layout.dispatcher in FLEX_DISPATCHERS,
            "offloading activations": layout.offload.startswith("activations"),
            f"recomputing {layout.recompute_modules}": layout.recompute_modules
            and not modules <= set(RECOMPUTE_SWITCHES),
        }
        if self._plain_flags_only:
            is_plain = not (layout.recompute_modules or layout.ep_overlap or layout.offload != "none")
            unknown["recompute by module, offload or overlap of expert traffic"] = not is_plain
        yield from (f"{what} is not known to work on {self}" for what, holds in unknown.items() if holds)
        if layout.schedule == "dualpipev" and layout.overlap:  # MS pipeline_parallel/dualpipev_feature.py
            yield f"{self} refuses dualpipev with overlapped gradient traffic (see --no-overlap)"
        is_sharded_adam = has_distributed_optimizer(problem, layout) and training.optimizer in (None, "adam")
        if layout.offload == "optimizer" and not is_sharded_adam:
            yield "--swap-optimizer needs Adam and ZeRO 1"
        if layout.ep_overlap:  # MS moe/fb_overlap.py
            faults = {
                "needs etp 1 and the alltoall dispatcher": layout.etp > 1 or layout.dispatcher == "allgather",
                "needs interleaving in a pipeline": layout.pp > 1 and layout.vpp == 1,
                "needs at least 2 x pp micro-batches": _interleaves(layout)
                and problem.job.micro_batches(layout) < 2 * layout.pp,
            }
            yield from (f"--moe-fb-overlap {fault}" for fault, holds in faults.items() if holds)

    def recompute_rejection(self, problem: Problem, layout: Layout) -> str | None:
        if layout.ep_overlap and layout.schedule != "dualpipev":
            return "--moe-fb-overlap is known to recompute whole layers only under dualpipev"
        return None

    def unsearchable(self, problem: Problem, layout: Layout) -> str | None:
        if layout.ep_overlap and _interleaves(layout):
            return "with --moe-fb-overlap only the last chunk may be short, which the search cannot keep to"
        return None

    def split_rule(self, problem: Problem, pp: int, vpp: int) -> SplitRule:
        if _is_patterned(problem):
            return SplitRule("even")
        return SplitRule("any", max(1, problem.profile.leading_dense_layers))

    def split_settings(self, problem: Problem, strategy: Strategy) -> Settings | None:
        """MindSpeed tells a layer's kind by its number, and numbers layers as if all chunks were equal.

        So no layer whose number matters may follow a short chunk (LLM transformer_block.py:167).
        """
        split, pp, vpp = strategy.layers_per_chunk, strategy.layout.pp, strategy.layout.vpp
        dense, largest = problem.profile.leading_dense_layers, max(split)
        numbered = sum(split) if _is_patterned(problem) else dense
        dense_fit = pp == 1 or not dense or dense < sum(split) // pp
        if dense_fit and len(set(split)) == 1:
            return even_split(strategy)
        if dense_fit and vpp == 1 and min(split) > 0 and split[0] >= numbered:  # LLM num_layer_list.py
            return {"num_layer_list": ",".join(map(str, split))}
        noop = [n * largest + slot for n, layers in enumerate(split) for slot in range(layers, largest)]
        if self._plain_flags_only or not noop or noop[0] < numbered or dense >= largest * vpp:
            return None
        # MS moe/fb_overlap.py:62
        if (
            strategy.layout.ep_overlap
            and _interleaves(strategy.layout)
            and noop[0] < largest * (len(split) - 1)
        ):
            return None
        padded = {"num_layers": str(largest * len(split)), "noop_layers": ",".join(map(str, noop))}
        return {**padded, **even_split(strategy)}

    def sharding_settings(self, problem: Problem, layout: Layout) -> Settings:
        return switches(
            use_distributed_optimizer=has_distributed_optimizer(problem, layout),
            swap_optimizer=layout.offload == "optimizer",
        )

    def recompute_settings(self, problem: Problem, strategy: Strategy) -> Settings:
        if strategy.layout.recompute_modules:
            return {RECOMPUTE_SWITCHES[module]: None for module in strategy.layout.modules}
        return super().recompute_settings(problem, strategy)

    def overlap_settings(self, problem: Problem, layout: Layout) -> Settings:
        # MC2 is for dense models. MindSpeed-LLM's own DeepSeek-V3 script takes CoC.
        beside_tp = "use_ascend_coc" if has_experts(problem) else "use_ascend_mc2"
        own = switches(**{beside_tp: layout.overlaps_tp and layout.sp}, moe_fb_overlap=layout.ep_overlap)
        return super().overlap_settings(problem, layout) | own

    def training_settings(self, problem: Problem, layout: Layout) -> Settings:
        muon: Settings = {"optimizer": "muon"} if problem.job.training.optimizer == "muon" else {}
        return super().training_settings(problem, layout) | muon | _lora_settings(problem.job.training)

    def kernel_settings(self, problem: Problem, layout: Layout) -> Settings:
        training, shape = problem.job.training, problem.profile.shape
        if self._plain_flags_only:
            return {}
        settings = switches(use_flash_attn=training.attention == "flash")
        if shape:
            settings |= switches(
                use_fused_rmsnorm=shape.norm == "rmsnorm",
                use_fused_swiglu=shape.gated_mlp and not shape.family.startswith("gemma"),
                use_fused_rotary_pos_emb=shape.position == "rope",
                use_sparse_flash_attn=shape.indexer,
            )
        if has_experts(problem):
            settings |= {
                "moe_token_dispatcher_type": layout.dispatcher or "alltoall",
                "moe_grouped_gemm": None,
            }
        if layout.cp > 1:
            by_heads = cp_by_heads(problem, layout.sharding) or bool(shape and shape.indexer)
            settings["context_parallel_algo"] = "ulysses_cp_algo" if by_heads else "megatron_cp_algo"
        return settings

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        if problem.job.training.fused_cross_entropy:
            yield "The price assumes a fused loss, for which no flag of MindSpeed's is known."
        if self._plain_flags_only and problem.profile.source == "estimated":
            yield "Add this version's flags for the flash attention, fusions and dispatcher that were priced."


def _interleaves(layout: Layout) -> bool:
    return layout.vpp > 1 and layout.schedule != "dualpipev"


def _known_or_newer(text: str) -> str | None:
    """26.1 stands for 26.1.0."""
    if known := next((version for version in (text, f"{text}.0") if version in MINDSPEED_CORES), None):
        return known
    is_number = re.fullmatch(r"\d{1,4}(\.\d{1,4}){1,2}", text)
    return text if is_number and _numbers(text) > _numbers(_NEWEST) else None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _is_patterned(problem: Problem) -> bool:
    """Whether the layers after the leading dense ones are of several kinds."""
    shape = problem.profile.shape
    return shape is not None and len(set(shape.stack[problem.profile.leading_dense_layers :])) > 1


def _lora_settings(training: Training) -> Settings:
    if not training.lora_rank:
        return {}
    modules = " ".join(megatron_names(str(training.lora_targets)))
    settings: Settings = {"lora_r": str(training.lora_rank), "lora_target_modules": modules}
    return settings | ({"qlora": None} if training.qlora else {})
