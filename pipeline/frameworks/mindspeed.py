"""MindSpeed-LLM, once ModelLink, on Ascend. LLM is its features_manager at commit c77308a1."""

from collections.abc import Iterator

from pipeline.frameworks.base import SplitRule
from pipeline.frameworks.megatron_family import MegatronFamily, Settings, even_split
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.profile import Sharding
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import MIB

MINDSPEED_CORES = {
    "1.0": (0, 4),  # Megatron-LM commit bcce6f, from before core 0.5
    "1.1": (0, 6),
    "1.2": (0, 6),
    "1.0.0": (0, 6),
    "2.0.0": (0, 8),
    "2.3.0": (0, 12),
}
"""Each MindSpeed-LLM version, oldest first, and the Megatron core that it installs on."""
_TINKER_VERSION = "1.1"


class MindSpeed(MegatronFamily):
    name = target_name = "mindspeed"
    names = r".*(?:mindspeed|modellink).*"
    usage = "mindspeed[@VERSION]"
    usual_memory_limit_bytes = 57000 * MIB  # Tinker's default

    @classmethod
    def read_version(cls, text: str | None) -> str:
        if text and text not in MINDSPEED_CORES:
            raise InputError(f"Unknown MindSpeed version {text!r}. Known: {', '.join(MINDSPEED_CORES)}.")
        return text or list(MINDSPEED_CORES)[-1]

    @classmethod
    def profiled_version(cls, text: str, notes: list[str]) -> str | None:
        if text in MINDSPEED_CORES:
            return text
        notes.append(
            f"The profile's MindSpeed version is unknown: {_TINKER_VERSION} is assumed; see --target."
        )
        return _TINKER_VERSION

    @property
    def core(self) -> tuple[int, int]:
        return MINDSPEED_CORES[self.target.version]

    @property
    def _plain_flags_only(self) -> bool:
        """Before 2.3.0, only the flags that Tinker's own scripts use are known to work."""
        return self.core < (0, 12)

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
        if layout.overlap:
            yield f"{self} refuses dualpipev with overlapped gradient traffic (see --no-overlap)"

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

    def split_rule(self, problem: Problem, pp: int, vpp: int) -> SplitRule:
        dense = problem.profile.leading_dense_layers
        padded = vpp > 1 or dense >= problem.profile.layers // pp
        # No-op layers take layer numbers, so none may come before the last dense layer.
        return SplitRule("any", max(1, dense) if padded else 1)

    def split_settings(self, problem: Problem, strategy: Strategy) -> Settings | None:
        split, pp, vpp = strategy.layers_per_chunk, strategy.layout.pp, strategy.layout.vpp
        dense, largest = problem.profile.leading_dense_layers, max(split)
        dense_fit = pp == 1 or not dense or dense < sum(split) // pp
        if dense_fit and len(set(split)) == 1:
            return even_split(strategy)
        if dense_fit and vpp == 1 and min(split) > 0:  # LLM pipeline_parallel/num_layer_list.py
            return {"num_layer_list": ",".join(map(str, split))}
        if self._plain_flags_only or split[0] < dense or dense >= largest * vpp:
            return None
        noop = [n * largest + slot for n, layers in enumerate(split) for slot in range(layers, largest)]
        padded = {"num_layers": str(largest * len(split)), "noop_layers": ",".join(map(str, noop))}
        return {**padded, **even_split(strategy)}

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        if strategy.layout.overlap and strategy.layout.sp:
            yield "The plan counts on overlapped tp traffic: switch on MindSpeed's own feature for that."
