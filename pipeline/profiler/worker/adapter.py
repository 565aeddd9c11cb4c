"""What the profiler asks of a framework. To add one, subclass `Adapter`; see docs/profiling.md."""

from __future__ import annotations

from typing import Any, Callable, Hashable, NamedTuple

import torch

from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.plan import BlockShape, Plan, Point


class Workload(NamedTuple):
    """One block with random weights, ready for one micro-batch."""

    module: Any
    """Its parameters are the block's weights on this rank."""
    forward: Callable[[Any], Any]
    """From the hidden states (None if `input_shape` is) to one tensor."""
    input_shape: tuple[int, ...] | None
    attention: Any = None
    """The submodule that selective recompute reruns."""
    experts: Any = None
    """The submodule of routed experts. Its first argument and first result are the tokens."""
    held_bytes: Callable[[], int] = int
    """Buffers that all blocks share and that stay allocated, such as the attention mask."""


class Adapter:
    """One instance lives in each worker process."""

    builds_mixed_layers = False
    """Whether `build` honours `BlockShape.parts`. If not, such layers are refused."""
    precisions: tuple[str, ...] = ()
    """The values of `Plan.precision` that it honours. Others are refused."""

    def __init__(self, plan: Plan, hardware: Hardware) -> None:
        """Import the framework here. The process group does not exist yet."""
        self.plan = plan
        self.hardware = hardware

    @classmethod
    def refusal(cls, plan: Plan, point: Point, device_kind: str) -> str | None:
        """Why this point cannot be measured on this machine. It must not import the framework."""
        return None

    @classmethod
    def process_key(cls, point: Point, device_kind: str) -> Hashable:
        """Points with equal keys share processes. NCCL never returns a group's memory; gloo's is small."""
        return None if device_kind == "cpu" else point.setting

    def start(self, point: Point) -> None:
        """Called once, with the process group up, and with the first of this process's points."""

    def describe(self) -> dict[str, Any]:
        """For profile.json: any of framework_version, library_versions, attention, tags and notes."""
        return {}

    def enter(self, point: Point) -> None:
        """Make the process groups of this point's setting. The world is a multiple of `point.ranks`."""

    def build(self, shape: BlockShape, point: Point) -> Workload:
        """Every framework overrides this. It is not abstract, as links are timed with a bare `Adapter`."""
        raise NotImplementedError

    def backward(self, loss: Any) -> None:
        loss.backward()

    def optimizer(self, parameters: list[Any]) -> Any:
        """Adam as the framework would run it, over fp32 parameters."""
        try:
            return torch.optim.AdamW(parameters, fused=True)
        except (RuntimeError, TypeError):  # This torch has no fused kernel for this device.
            return torch.optim.AdamW(parameters)


def tensor_bytes(*tensors: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)
