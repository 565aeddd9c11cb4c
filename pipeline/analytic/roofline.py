"""The time and the saved bytes of one operation on one device, from that device's kernel rates.

Wherever a constant of `Efficiency` enters, here and in `block_cost.py`, the code is plain arithmetic without
branches. The fit relies on that: it passes arrays, and so prices many sets of constants at once.
"""

from typing import NamedTuple

from pipeline.analytic.rates import device_rates, power_w
from pipeline.analytic.table import FP32_BYTES, Op
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.kernels import Kernels
from pipeline.spec.precision import LOW_PRECISIONS, MOMENT_BYTES
from pipeline.spec.rates import ELEMENT_BYTES, Kernel, joined_us
from pipeline.spec.units import DTYPE_BYTES

_ALIGNMENT = 8
"""Tensor cores' fast paths need the sides of a 16-bit matrix to be multiples of this."""
_LOW_PARTS = (
    "attention_projections", "mlp", "routed_experts", "shared_experts", "mtp_projection", "recurrent",
    "expert_projections",
)  # fmt: skip
_SCAN_SHARE = 0.25
"""Of the rate of large products, for a recurrent layer's chunked scan, whose products are small."""
_EAGER_PASSES = 3.0
"""A norm, a rotation or a gated activation is several kernels without fusion, some of them in fp32."""
_NEWTON_SCHULZ_STEPS = 5


class OpCost(NamedTuple):
    forward_us: float
    backward_us: float
    weight_gradient_us: float
    """The part of the backward pass that no earlier layer waits for."""
    saved_bytes: float
    optimizer_us: float
    is_low: bool


def _sustained(device: Device, kernel: Kernel, efficiency: Efficiency) -> float:
    """Kernels are timed in short bursts. In a long run the clock falls until the power limit holds."""
    tflops_per_w = device_rates(device).rate(kernel, "bf16", 128).per_s / 1e12 / power_w(device)
    return 1 / (1 + efficiency.throttling * tflops_per_w**efficiency.throttling_exponent)  # type: ignore[no-any-return]


class Roofline:
    def __init__(self, device: Device, dtype: str, kernels: Kernels, efficiency: Efficiency) -> None:
        self.dtype, self.kernels, self.efficiency = dtype, kernels, efficiency
        self.rates, self.low = device_rates(device), LOW_PRECISIONS.get(kernels.precision)
        self.weight_bytes = DTYPE_BYTES[dtype]
        self.bytes_per_us = self.rates.memory_bytes_per_s * efficiency.memory / 1e6
        self.sustained = _sustained(device, "matmul", efficiency)
        self._attention_sustained = _sustained(device, "attention", efficiency)
        # Most operations recur from one sharding to the next.
        self._costs: dict[Op, OpCost] = {}

    def cost(self, op: Op) -> OpCost:
        if (known := self._costs.get(op)) is None:
            known = self._costs[op] = self._cost(op)
        return known

    def _cost(self, op: Op) -> OpCost:
        efficiency = self.efficiency
        is_low = bool(self.low and op.kind == "matmul" and op.parameters and op.part in _LOW_PARTS)
        saved_bytes, weight_us = op.saved_bytes, 0.0
        if op.kind == "matmul" and op.shape:
            forward, input_us, weight_us = self._products_us(op, is_low)
            backward = input_us + weight_us
        elif op.kind == "attention" and op.shape:
            forward, backward = self._attention_us(op)
        else:
            forward, backward = self._streaming_us(op)
        if self.low and is_low:
            # Only the low copy of the input is kept, but attention keeps its own output as it was.
            kept = ELEMENT_BYTES[self.low.dtype] / self.weight_bytes
            saved_bytes *= kept + (op.name == "attention_output" and not self.kernels.fp8_attention)
        summed_bytes = 2 * op.parameters_read * self.kernels.grad_bytes
        summing_us = summed_bytes * efficiency.accumulation_passes / self.bytes_per_us
        start_us = efficiency.routing_us if op.name == "routing" else efficiency.kernel_us
        return OpCost(
            forward + start_us,
            backward + summing_us + (2 if op.flops else 1) * start_us,
            weight_us + summing_us if op.parameters else 0.0,
            saved_bytes,
            self._optimizer_us(op, is_low),
            is_low,
        )

    def _products_us(self, op: Op, is_low: bool) -> tuple[float, float, float]:
        """The forward product, and those for the gradients of its input and of its weights."""
        assert op.shape
        efficiency, low, (count, m, k, n) = self.efficiency, self.low if is_low else None, op.shape
        dtype, reached = self.dtype, efficiency.matmul * self.sustained
        if self.weight_bytes < FP32_BYTES and (k % _ALIGNMENT or n % _ALIGNMENT):
            reached = reached * efficiency.misaligned
        if low:
            dtype = low.dtype
            relief = 1 / (self.sustained + efficiency.low_throttling * (1 - self.sustained))
            reached = reached * relief * efficiency.fp8_matmul * efficiency.block_matmul**low.scaled_by_block
        product_us = self._experts_us if op.part == "routed_experts" else self.rates.matmul_us
        sides = (m, k, n), (m, n, k), (k, m, n)
        forward, input_us, weight_us = (product_us(dtype, a, b, c, count) / reached for a, b, c in sides)
        if low:
            per_element = low.cast_bytes * efficiency.cast_passes / self.rates.rate("cast", "fp8").per_s * 1e6
            apart_us = efficiency.expert_kernel_us * count * (op.part == "routed_experts") * self.casts_apart
            forward = forward + count * m * k * per_element + apart_us
            input_us = input_us + count * m * n * per_element + apart_us
        return forward, input_us, weight_us

    @property
    def casts_apart(self) -> bool:
        """A graph of the whole step needs expert kernels that take their sizes from the device."""
        return self.kernels.graphed != ("full",)

    def _experts_us(self, dtype: str, m: float, k: float, n: float, experts: float) -> float:
        rates = self.rates
        if not self.kernels.grouped_gemm:
            return experts * rates.matmul_us(dtype, m, k, n)
        # The low-precision timings of experts are of kernels for inference, with casts that training does
        # otherwise. So what grouping costs is taken from the 16-bit ones.
        grouping_us = rates.grouped_us(self.dtype, experts, m, k, n) - rates.matmul_us(
            self.dtype, m, k, n, experts
        )
        return rates.matmul_us(dtype, m, k, n, experts) + max(grouping_us, 0.0) * self.efficiency.grouping

    def _attention_us(self, op: Op) -> tuple[float, float]:
        assert op.shape
        count, length, head_dim, _ = op.shape
        dtype = "fp8" if self.kernels.fp8_attention and self.low else self.dtype
        # As many keys as give the operation's FLOPs: that takes in masks, windows and narrower values.
        sizes = count * length, max(op.flops / (4 * count * length * head_dim), 1), head_dim, head_dim
        reached = self.efficiency.attention * self._attention_sustained
        backward_us = (
            self.rates.attention_us(dtype, *sizes, backward=True) / self.efficiency.attention_backward
        )
        if op.backward_flops < 2 * op.flops:  # An indexer learns only from the keys that it picked.
            backward_us = backward_us * op.backward_flops / (2 * op.flops)
        return self.rates.attention_us(dtype, *sizes) / reached, backward_us / reached

    def _streaming_us(self, op: Op) -> tuple[float, float]:
        efficiency = self.efficiency
        passes = efficiency.loss_passes if op.name == "loss" else efficiency.elementwise_passes
        if self.kernels.eager and op.name != "loss" and op.part != "residual":
            passes = passes * _EAGER_PASSES
        if op.part == "recurrent":
            passes = passes * efficiency.scan_passes
        if op.name in ("dispatch", "combine"):
            passes = efficiency.permute_passes
        weights = op.parameters_read * self.weight_bytes
        forward = (op.moved_bytes * passes + weights) / self.bytes_per_us
        backward = (op.backward_moved_bytes * passes + 2 * weights) / self.bytes_per_us
        if not op.flops:
            return forward, backward
        flops_per_us = _SCAN_SHARE * self.rates.rate("matmul", self.dtype).per_s / 1e6
        return joined_us(forward, op.flops / flops_per_us), joined_us(
            backward, op.backward_flops / flops_per_us
        )

    def _optimizer_us(self, op: Op, is_low: bool) -> float:
        """The unsharded step over the operation's parameters."""
        kernels = self.kernels
        by_muon = (
            kernels.optimizer == "muon" and op.shape is not None and op.part not in ("head", "embedding")
        )
        moments = MOMENT_BYTES["adam" if kernels.optimizer == "muon" and not by_muon else kernels.optimizer]
        # State is read and written. Gradients are read for the norm and the step, and cleared.
        moved = 2 * (FP32_BYTES + moments) + 3 * kernels.grad_bytes + self.weight_bytes
        if self.low and is_low:
            moved += self.low.cast_bytes
        time_us = op.parameters * moved * self.efficiency.optimizer_passes / self.bytes_per_us
        if by_muon and op.shape and op.parameters:
            short, long = sorted((op.shape.k, op.shape.n))
            products = (short, long, short), (short, short, short), (short, short, long)
            each_us = _NEWTON_SCHULZ_STEPS * sum(self.rates.matmul_us(self.dtype, *side) for side in products)
            time_us = time_us + op.parameters // (short * long) * each_us / self.sustained
        return time_us
