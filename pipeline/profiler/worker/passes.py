# mypy: allow-subclassing-any
"""Runs a block as if it stood between two others, without keeping anything alive that they would not."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch

from pipeline.profiler.worker.adapter import Adapter, Workload, tensor_bytes

Note = Callable[[str], None]


class _Source(torch.autograd.Function):
    """The block before: it hands over a fresh tensor, and takes its gradient away."""

    @staticmethod
    def forward(ctx: Any, anchor: Any, template: Any) -> Any:
        return template.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[None, None]:
        return None, None


class _Sink(torch.autograd.Function):
    """The block after: it saves nothing, and later hands back a fresh gradient."""

    @staticmethod
    def forward(ctx: Any, output: Any, gradient: Any, note: Note) -> Any:
        ctx.gradient, ctx.note = gradient, note
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Any, None, None]:
        gradient = ctx.gradient.clone()
        ctx.note("backward")
        return gradient, None, None


def _first_tensor(value: Any) -> Any:
    return value[0] if isinstance(value, (tuple, list)) else value


class Passes:
    """`note` hears of each moment by name, so that a clock or a memory counter can be read there."""

    def __init__(self, adapter: Adapter, workload: Workload, frozen: bool) -> None:
        self.adapter, self.workload, self.frozen = adapter, workload, frozen
        self.output_bytes = 0
        hardware, shape = adapter.hardware, workload.input_shape
        self._anchor = torch.zeros((), device=hardware.device, requires_grad=not frozen)
        self._input = shape and torch.randn(shape, device=hardware.device, dtype=hardware.dtype)
        self._gradient = None

    def forward(self, note: Note) -> Any:
        """Returns a scalar that alone keeps the graph, and so the saved activations, alive."""
        with torch.set_grad_enabled(not self.frozen), self._watched(note):
            hidden = None if self._input is None else _Source.apply(self._anchor, self._input)
            note("forward")
            output = self.workload.forward(hidden)
            note("forward end")
            if self._gradient is None:
                self._gradient = torch.randn_like(output) / output.numel()
                self.output_bytes = tensor_bytes(output)
            return _Sink.apply(output, self._gradient, note)

    def backward(self, loss: Any, note: Note) -> None:
        if not self.frozen:
            self.adapter.backward(loss)
            note("backward end")

    @contextlib.contextmanager
    def _watched(self, note: Note) -> Iterator[None]:
        def mark(name: str, gradient_name: str | None, tensors: Any) -> None:
            note(name)
            if gradient_name and _first_tensor(tensors).requires_grad:
                _first_tensor(tensors).register_hook(lambda _: note(gradient_name))

        attention, experts = self.workload.attention, self.workload.experts
        hooks = []
        if attention is not None:
            hooks += [
                attention.register_forward_pre_hook(lambda *_: note("attention")),
                attention.register_forward_hook(lambda *_: note("attention end")),
            ]
        if experts is not None:
            hooks += [
                experts.register_forward_pre_hook(lambda _, args: mark("experts", "experts back end", args)),
                experts.register_forward_hook(lambda _, __, out: mark("experts end", "experts back", out)),
            ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
