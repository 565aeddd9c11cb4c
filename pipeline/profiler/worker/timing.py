"""The times of one block. Every repeat is kept."""

from __future__ import annotations

import statistics
from typing import Any

import torch

from pipeline.profiler.worker.adapter import Adapter
from pipeline.profiler.worker.hardware import is_out_of_memory
from pipeline.profiler.worker.passes import Passes

_FROZEN_REPEATS = 5
_SPANS = {
    "forward_us": ("forward",),
    "backward_us": ("backward",),
    "selective_us": ("attention",),
    "expert_us": ("experts", "experts back"),
}


def time_pass(passes: Passes) -> dict[str, float]:
    """A fresh forward pass for each backward pass: fused kernels free what they saved as they go."""
    hardware = passes.adapter.hardware
    marks: dict[str, Any] = {}

    def note(name: str) -> None:
        marks[name] = hardware.mark()

    hardware.line_up()
    passes.backward(passes.forward(note), note)
    times = {"backward_us": 0.0}
    for column, spans in _SPANS.items():
        ended = [span for span in spans if span in marks and f"{span} end" in marks]
        if ended:
            times[column] = sum(hardware.elapsed_us(marks[span], marks[f"{span} end"]) for span in ended)
    return times


def time_passes(passes: Passes, repeats: int) -> dict[str, list[float]]:
    times = [time_pass(passes) for _ in range(repeats)]
    columns = {column: [one[column] for one in times] for column in times[0]}
    input_gradient_us = None if passes.frozen else _time_input_gradient(passes, min(repeats, _FROZEN_REPEATS))
    if input_gradient_us is not None:
        columns["weight_gradient_us"] = [max(0.0, us - input_gradient_us) for us in columns["backward_us"]]
    return columns


def _time_input_gradient(passes: Passes, repeats: int) -> float | None:
    """The backward pass with the weights frozen, as under LoRA. None if the framework cannot run that."""
    if passes.workload.input_shape is None:
        return 0.0
    weights = [weight for weight in passes.workload.module.parameters() if weight.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad_(False)
        # The first pass may compile kernels anew.
        return statistics.median([time_pass(passes)["backward_us"] for _ in range(1 + repeats)][1:])
    except (RuntimeError, AttributeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        return None
    finally:
        for weight in weights:
            weight.requires_grad_(True)


def time_optimizer(adapter: Adapter, module: Any) -> list[float] | None:
    """Adam's unsharded step. None if its state does not fit, as it need not where training shards it."""
    adapter.hardware.line_up()
    try:
        return _time_adam(adapter, [parameter.detach() for parameter in module.parameters()])
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def _time_adam(adapter: Adapter, weights: list[Any]) -> list[float]:
    hardware, plan = adapter.hardware, adapter.plan
    if not weights:
        return [0.0] * plan.repeats
    masters = [torch.nn.Parameter(weight.float()) for weight in weights]
    for master in masters:
        master.grad = torch.full_like(master, 1e-3)
    optimizer = adapter.optimizer(masters)
    times = []
    for _ in range(plan.warmup + plan.repeats):
        start = hardware.mark()
        optimizer.step()
        for weight, master in zip(weights, masters):
            if weight.dtype != master.dtype:
                weight.copy_(master.detach())
        times.append(hardware.elapsed_us(start, hardware.mark()))
    return times[plan.warmup :]
