"""Megatron-LM with Megatron core and Transformer Engine. T is its core/transformer/transformer_config.py."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from types import MappingProxyType

from pipeline.frameworks.base import SplitRule
from pipeline.frameworks.megatron_family import MegatronFamily, Settings, even_split, mtp_layers
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Problem
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.target import CURRENT_MEGATRON

_CORE_VERSION = r"0\.\d{1,3}(?:\D.*)?"


class Megatron(MegatronFamily):
    name = "megatron-core"
    names = r"megatron(?:[-_ ]?(?:core|lm|llm))?|mcore"
    relatives = r"megatron|mcore|nemo|primus"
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
    def _has_layout_strings(self) -> bool:
        return self.core >= (0, 13)  # --pipeline-model-parallel-layout

    def _has_first_last(self, vpp: int) -> bool:
        return self.core >= ((0, 12) if vpp > 1 else (0, 10))

    def split_rule(self, problem: Problem, pp: int, vpp: int) -> SplitRule:
        if self._has_layout_strings:
            return SplitRule("any", 0, 0)
        return SplitRule("first_last" if self._has_first_last(vpp) else "even")

    def split_settings(self, problem: Problem, strategy: Strategy) -> Settings | None:
        split, pp, vpp = strategy.layers_per_chunk, strategy.layout.pp, strategy.layout.vpp
        if len(set(split)) == 1:
            return even_split(strategy)
        if self._has_layout_strings:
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

    def overlap_settings(self, layout: Layout) -> Settings:
        settings = super().overlap_settings(layout)
        return settings | {"tp_comm_overlap": None} if layout.overlap and layout.sp else settings

    def launch_notes(self, problem: Problem, strategy: Strategy) -> Iterator[str]:
        layout = strategy.layout
        if layout.zero > 1:
            yield "Megatron FSDP needs its own checkpoint format, so older checkpoints must be converted."
        spans_nodes = layout.ep > 1 and layout.ep * layout.etp > problem.job.devices_per_node
        if spans_nodes and problem.profile.source == "estimated":
            yield (
                "Experts span nodes, and the estimate assumes that a token crosses the network once a node: "
                "add --moe-token-dispatcher-type flex --moe-enable-deepep if DeepEP is installed."
            )


def layout_string(chunks: tuple[int, ...], mtp_layers: int) -> str:
    """As 'Et*3|(t*4|)*6t*2mL'."""
    stages = [_repeated("t", layers) for layers in chunks]
    stages[0] = "E" + stages[0]
    stages[-1] += _repeated("m", mtp_layers) + "L"
    runs = [(stage + "|", len(list(run))) for stage, run in groupby(stages[:-1])]
    return "".join(f"({text})*{times}" if times > 3 else text * times for text, times in runs) + stages[-1]


def _repeated(letter: str, times: int) -> str:
    return f"{letter}*{times}" if times > 2 else letter * times
