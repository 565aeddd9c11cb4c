"""Times single kernels on one device: copies, casts, matrix products, experts and attention."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Callable

import torch

from pipeline.profiler.worker.hardware import Hardware, is_out_of_memory
from pipeline.profiler.worker.plan import KernelPoint, Plan

Call = Callable[[], Any]

_LOW_PRECISIONS = ("fp8", "fp8-block", "mxfp8", "nvfp4")
_LEAST_BURST_US = 3000
"""Calls run back to back for this long, so that the device never waits for the host."""
_MOST_IN_A_BURST = 200
_CPU_DIVISOR = 16
"""A CPU is a thousand times slower, so each side of its matrices is this much shorter."""


def plan_kernels(device_kind: str, dtype: str | None) -> list[KernelPoint]:
    """The sizes run from those of a small shard to those at which a kernel reaches its full rate."""
    on_cpu = device_kind == "cpu"
    main, cut = dtype or ("fp32" if on_cpu else "bf16"), _CPU_DIVISOR if on_cpu else 1
    points = [
        KernelPoint(kernel, kind, 1, rows // cut, 8192, 1)
        for kernel, kind in (("copy", "bf16"), ("cast", "fp8"))
        for rows in (4096, 16384, 65536)
    ]
    # Estimates are scaled by the rate of 16-bit products, so those are always timed.
    wide = [main] if main != "fp32" else [main, "bf16"]
    points += [
        KernelPoint("matmul", kind, 1, m // cut, k // cut, n // cut)
        for kind in (*wide, *(_LOW_PRECISIONS[:1] if on_cpu else _LOW_PRECISIONS))
        for m in (1024, 4096, 16384)[: 1 if on_cpu and kind in _LOW_PRECISIONS else 3]
        for k, n in ((512, 4096), (4096, 1024), (4096, 4096), (4096, 14336), (14336, 4096))
    ]
    points += [
        KernelPoint("grouped", main, experts, m // cut, k // cut, n // cut)
        for experts, m in ((32, 128), (16, 512), (8, 2048))
        for k, n in ((2048, 1536), (768, 2048), (7168, 4096))
    ]
    points += [
        KernelPoint(kernel, main, 2**18 // length // (4 if on_cpu else 1), length // cut, head_dim, value_dim)
        for head_dim, value_dim in ((64, 64), (128, 128), (192, 128), (256, 256))
        for length in (1024, 4096, 16384)
        for kernel in ("attention", "attention_backward")
        if not on_cpu or (head_dim <= 128 and length <= 4096)
    ]
    return points


def _fp8_type() -> Any:
    """AMD's MI300 has a variant of its own."""
    is_mi300 = torch.version.hip and "gfx94" in torch.cuda.get_device_properties(0).gcnArchName
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


class _Kernels:
    """Each method named after a kernel gives the ways to run it; the quickest counts, as in a framework.

    The inputs are random, since a device draws less power on zeros, and then runs faster.
    """

    def __init__(self, point: KernelPoint, hardware: Hardware) -> None:
        self.point, self.device = point, hardware.device

    def _random(self, *sizes: int) -> Any:
        kind = {"fp32": torch.float32, "fp16": torch.float16}.get(self.point.dtype, torch.bfloat16)
        return torch.randn(sizes, dtype=kind, device=self.device)

    def copy(self) -> list[Call]:
        source = self._random(self.point.m, self.point.k)
        return [functools.partial(torch.empty_like(source).copy_, source)]

    def cast(self) -> list[Call]:
        source = self._random(self.point.m, self.point.k)
        return [functools.partial(torch.empty_like(source, dtype=_fp8_type()).copy_, source)]

    def matmul(self) -> list[Call]:
        _, dtype, _, m, k, n = self.point
        if dtype not in _LOW_PRECISIONS:
            return [functools.partial(torch.mm, self._random(m, k), self._random(n, k).t())]
        if dtype == "nvfp4":  # Two to a byte.
            left, right = (
                torch.randint(256, (rows, k // 2), dtype=torch.uint8, device=self.device).view(
                    torch.float4_e2m1fn_x2
                )
                for rows in (m, n)
            )
        else:
            left, right = (self._random(rows, k).to(_fp8_type()) for rows in (m, n))
        scales = self._scales()
        return [lambda: torch._scaled_mm(left, right.t(), scales[0], scales[1], out_dtype=torch.bfloat16)]

    def _scales(self) -> list[Any]:
        _, dtype, _, m, k, n = self.point
        ones = functools.partial(torch.ones, device=self.device)
        if dtype == "fp8":
            return [ones(()), ones(())]
        if dtype == "fp8-block":  # 1 x 128 tiles of the input, and 128 x 128 of the weights.
            return [ones((k // 128, m)).t(), ones((n // 128, k // 128)).t()]
        block, kind = (32, torch.float8_e8m0fnu) if dtype == "mxfp8" else (16, torch.float8_e4m3fn)
        return [ones(rows * k // block).to(kind) for rows in (m, n)]

    def grouped(self) -> list[Call]:
        _, _, experts, m, k, n = self.point
        tokens, weights = self._random(experts, m, k), self._random(experts, n, k).transpose(1, 2)
        ends = torch.arange(1, experts + 1, dtype=torch.int32, device=self.device) * m
        # Not a batched product: real experts get unequal shares of the tokens, which that cannot take.
        return [
            lambda: torch._grouped_mm(tokens.flatten(0, 1), weights, ends),
            lambda: [rows @ weight for rows, weight in zip(tokens, weights)],
        ]

    def _attentions(self) -> tuple[list[Any], list[Call]]:
        _, _, count, length, head_dim, value_dim = self.point
        heads = math.gcd(count, 16)
        inputs = [
            self._random(count // heads, length, heads, width).transpose(1, 2).requires_grad_()
            for width in (head_dim, head_dim, value_dim)
        ]

        def attend(backend: str | None) -> Any:
            chosen: Any = contextlib.nullcontext()
            if backend:
                chosen = torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend))
            with chosen:
                return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)

        has_choice = self.device.type == "cuda" and hasattr(torch.nn, "attention")
        backends = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION") if has_choice else (None,)
        return inputs, [functools.partial(attend, backend) for backend in backends]

    def attention(self) -> list[Call]:
        return self._attentions()[1]

    def attention_backward(self) -> list[Call]:
        inputs, forwards = self._attentions()
        gradient = torch.randn_like(inputs[2])

        def backward(output: Call) -> Any:
            return torch.autograd.grad(output(), inputs, gradient, retain_graph=True)

        # The first call, which is not timed, runs the forward pass.
        return [functools.partial(backward, functools.lru_cache(None)(forward)) for forward in forwards]


def _burst_us(call: Call, count: int, hardware: Hardware) -> float:
    start = hardware.mark()
    for _ in range(count):
        call()
    return hardware.elapsed_us(start, hardware.mark()) / count


def time_kernel(point: KernelPoint, plan: Plan, hardware: Hardware) -> dict[str, Any]:
    """A kernel that this device or this torch lacks is `unsupported`, which is no failure."""
    errors: list[Exception] = []

    @contextlib.contextmanager
    def tried() -> Any:
        try:
            yield
        except (RuntimeError, AttributeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)

    calls, working = [], []
    with tried():
        calls = getattr(_Kernels(point, hardware), point.kernel)()
    for call in calls:
        with tried():
            call()
            working.append((_burst_us(call, 1, hardware), call))
    if not working:
        return {
            "status": "unsupported",
            "detail": " ".join(str(errors[0]).split())[:200],
            "times": {},
            "sizes": {},
        }
    once_us, quickest = min(working, key=lambda timed: timed[0])
    count = min(_MOST_IN_A_BURST, math.ceil(_LEAST_BURST_US / max(once_us, 1)))
    times = [_burst_us(quickest, count, hardware) for _ in range(plan.warmup + plan.repeats)]
    return {"times": {"time_us": times[plan.warmup :]}, "sizes": {}}
