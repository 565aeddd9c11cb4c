"""`--framework torch`: transformers' layer classes, or plain ones where transformers is absent."""

from __future__ import annotations

from typing import Any

import torch

from pipeline.profiler.worker.adapter import Adapter, Workload
from pipeline.profiler.worker.hardware import Hardware, is_installed
from pipeline.profiler.worker.mixed_layers import mixer_notes
from pipeline.profiler.worker.plan import BlockShape, Plan, Point
from pipeline.profiler.worker.torch_blocks import TorchBlock, strided_group
from pipeline.profiler.worker.transformers_layers import load_transformers, transformers_version


class TorchAdapter(Adapter):
    builds_mixed_layers = True

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        super().__init__(plan, hardware)
        if transformers_version():
            load_transformers()

    @classmethod
    def refusal(cls, plan: Plan, point: Point, device_kind: str) -> str | None:
        shape = plan.shapes[point.block]
        if point.cp > 1:
            return "the torch adapter has no context parallelism; Megatron with Transformer Engine has"
        if point.etp != point.tp:
            return "the torch adapter cuts experts by tp; the megatron adapter can vary etp"
        if not transformers_version() and (
            shape.experts or shape.mla or shape.parts or plan.attention == "unfused"
        ):
            return "all but dense layers with flash attention need transformers 5 or later"
        if shape.experts and plan.trace and plan.dtype != "bf16":
            return "torch traces grouped experts in bf16 only"
        return None

    def describe(self) -> dict[str, Any]:
        version, shapes = transformers_version(), self.plan.shapes.values()
        # The CPU's fused kernel has no dropout, and torch then falls back without a word.
        real_cpu = self.hardware.kind == "cpu" and not self.plan.trace
        falls_back = real_cpu and any(shape.attention_dropout for shape in shapes)
        unfused = self.plan.attention == "unfused" or falls_back
        notes = ["These are plain torch layers. Megatron's fused kernels take less time and memory."]
        notes += mixer_notes(list(shapes), is_installed, self.hardware.kind == "cuda")
        if not version:
            notes.append("transformers 5 was not installed, so the layers are Stagewise's own.")
        return {
            "framework_version": str(torch.__version__),
            "library_versions": {"transformers": version} if version else {},
            "attention": "unfused" if unfused else "flash",
            "tags": {
                "attention_kernel": "eager" if self.plan.attention == "unfused" else "sdpa",
                **({"routing": "forced even"} if any(shape.experts for shape in shapes) else {}),
            },
            "notes": notes,
        }

    def enter(self, point: Point) -> None:
        strided_group(point.tp, 1)
        strided_group(point.ep, point.tp)

    def build(self, shape: BlockShape, point: Point) -> Workload:
        return TorchBlock(self.plan, self.hardware, shape, point).build()
