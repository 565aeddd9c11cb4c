"""How fast one device runs each kind of kernel: raw timings, the rates fitted to them, and lookups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Literal, NamedTuple

Kernel = Literal[
    "copy", "cast", "matmul", "grouped", "attention", "attention_backward",
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "deepep", "hybridep",
]  # fmt: skip
COMPUTE_KERNELS: tuple[Kernel, ...] = ("matmul", "grouped", "attention", "attention_backward")
MEMORY_KERNELS: tuple[Kernel, ...] = ("copy", "cast")

ELEMENT_BYTES = {
    "fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "fp8-block": 1, "mxfp8": 1 + 1 / 32,
    "nvfp4": 0.5 + 1 / 16,
}  # fmt: skip
"""The types that a kernel's inputs can have, with their block scales. `fp8` has one scale a tensor."""

_BACKWARD_SHARE = 0.75
"""Of attention's forward rate, where the backward pass was not timed: it does 2.5 products for 2 counted."""
_HEAD_PADDING = 32
"""Flash attention pads a head to a multiple of this."""
_NARROWEST_HEAD = 64
"""Below this the softmax is the limit, and it does not shrink with the head."""
_NARROW_HEAD_LOSS = 0.2
"""For heads narrower than any that was timed: on the H100, 64 reaches 2 ** -0.2 of the rate of 128."""


class KernelSample(NamedTuple):
    """One timing of one kernel, run alone.

    | kernel | count | m | k | n |
    |---|---|---|---|---|
    | copy, cast (from 16 bits to `dtype`) | 1 | rows | columns | 1 |
    | matmul, grouped | products | an m x k matrix by a k x n one | | |
    | attention and its backward pass, causal | batch x heads | length | query head size | value head size |
    | collectives, deepep, hybridep | ranks | bytes, as nccl-tests counts them | 1 | 1 |
    """

    kernel: Kernel
    dtype: str
    count: int  # type: ignore[assignment]
    m: int
    k: int
    n: int
    time_us: float
    includes_cast: bool = False
    """A low-precision product that was timed together with the cast of its input."""

    @property
    def work(self) -> float:
        """What `Rate.per_s` counts of it: FLOPs, bytes read and written, or bytes that a rank sends."""
        kernel, dtype, count, m, k, n = self[:6]
        if kernel.startswith("attention"):
            return count * m * m * (k + n) * (2 if kernel == "attention_backward" else 1)
        if kernel in COMPUTE_KERNELS:
            return 2 * count * m * k * n
        if kernel in MEMORY_KERNELS:
            return m * k * (ELEMENT_BYTES[dtype] + (2 if kernel == "cast" else ELEMENT_BYTES[dtype]))
        return m * (1 if kernel in ("deepep", "hybridep") else bus_share(kernel, count))


def median_samples(samples: Iterable[KernelSample]) -> tuple[KernelSample, ...]:
    """One sample for all the repeats of a size."""
    repeats: dict[KernelSample, list[float]] = {}
    for sample in samples:
        repeats.setdefault(sample._replace(time_us=0), []).append(sample.time_us)
    return tuple(point._replace(time_us=median(times)) for point, times in repeats.items())


class Rate(NamedTuple):
    """A kernel's speed on large inputs, and how it falls on small ones."""

    kernel: Kernel
    dtype: str
    size: int
    """Attention's head size, or a collective's ranks; otherwise 0."""
    per_s: float
    """FLOP/s; for copies and casts bytes/s, read plus written; for collectives the bus bandwidth."""
    start_us: float = 0.0
    half_depth: float = 0.0
    """A product that sums over so few terms, or attention over so few keys, reaches half of `per_s`."""
    half_outputs: float = 0.0
    """So does one with so few outputs (for attention, queries), which leave processors idle."""
    ramp_us: float = 0.0
    """What a collective loses before its pipeline is full."""

    def compute_us(self, flops: float, depth: float, outputs: float) -> float:
        return flops / self.per_s * 1e6 * (1 + self.half_depth / depth) * (1 + self.half_outputs / outputs)

    def transfer_us(self, size_bytes: float) -> float:
        wire_us = size_bytes / self.per_s * 1e6
        return self.start_us + wire_us + self.ramp_us * wire_us / (wire_us + self.ramp_us / 4 + 1e-9)


def product_bytes(dtype: str, count: float, m: float, k: float, n: float) -> float:
    """Both inputs are read in `dtype`; the output is written in at least 16 bits."""
    size = ELEMENT_BYTES[dtype]
    return count * ((m + n) * k * size + m * n * max(size, 2))


def joined_us(compute_us: float, memory_us: float) -> float:
    """A kernel takes about the longer of the two, and somewhat more where they are close."""
    return (compute_us**4 + memory_us**4) ** 0.25  # type: ignore[no-any-return]


def bus_share(op: str, ranks: float) -> float:
    """The bytes that a rank sends, as a share of the buffer (nccl-tests, doc/PERFORMANCE.md)."""
    return (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


@dataclass(frozen=True)
class KernelRates:
    """One device's rates; `analytic.rates.device_rates` gives a full set. Times are of kernels run alone."""

    rates: tuple[Rate, ...]
    source: Literal["measured", "published", "borrowed"] = "measured"
    """Of the 16-bit matrix products: the user's own timings, public ones, or another device's, scaled."""
    relative: str | None = None
    """The device whose public timings were used."""

    @cached_property
    def _by_kind(self) -> dict[tuple[str, str], list[Rate]]:
        kinds: dict[tuple[str, str], list[Rate]] = {}
        for rate in sorted(self.rates):
            kinds.setdefault((rate.kernel, rate.dtype), []).append(rate)
        return kinds

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.rates)

    def has(self, kernel: Kernel, dtype: str) -> bool:
        return (kernel, dtype) in self._by_kind

    def rate(self, kernel: Kernel, dtype: str = "bf16", size: float = 0) -> Rate:
        """Between two sizes, a line; beyond them, the nearest."""
        return _at_size(self._by_kind[kernel, dtype], size)

    @cached_property
    def memory_bytes_per_s(self) -> float:
        """What a large copy reaches."""
        return self.rate("copy").per_s

    def matmul_us(self, dtype: str, m: float, k: float, n: float, count: float = 1) -> float:
        """`count` products of an m x k matrix by a k x n one, in one kernel. No cast is included."""
        return self._product_us(self.rate("matmul", dtype), dtype, count, m, k, n)

    def grouped_us(self, dtype: str, experts: float, m: float, k: float, n: float) -> float:
        """One matrix of each of `experts` experts, with m tokens each. No permutation is included."""
        return self._product_us(self.rate("grouped", dtype), dtype, experts, m, k, n)

    def _product_us(self, rate: Rate, dtype: str, count: float, m: float, k: float, n: float) -> float:
        memory_us = product_bytes(dtype, count, m, k, n) / self.memory_bytes_per_s * 1e6
        return rate.start_us + joined_us(rate.compute_us(2 * count * m * k * n, k, count * m * n), memory_us)

    def attention_us(
        self, dtype: str, queries: float, keys: float, head_dim: int, v_head_dim: int, backward: bool = False
    ) -> float:
        """`queries` counts batch x heads x length, and each attends to `keys` keys on average."""
        timed = backward and self.has("attention_backward", dtype)
        kernel: Kernel = "attention_backward" if timed else "attention"
        padded = -(-head_dim // _HEAD_PADDING) * _HEAD_PADDING
        rate, least = self.rate(kernel, dtype, padded), self._by_kind[kernel, dtype][0].size
        flops = 2 * queries * keys * (head_dim + v_head_dim) * max(padded, _NARROWEST_HEAD) / head_dim
        flops *= max(least / max(padded, _NARROWEST_HEAD), 1) ** _NARROW_HEAD_LOSS
        if backward:
            flops *= 2 if timed else 2 / _BACKWARD_SHARE
        return rate.start_us + rate.compute_us(flops, 2 * keys, queries)

    def cast_us(self, dtype: str, elements: float) -> float:
        """One pass from 16 bits to `dtype`."""
        rate = self.rate("cast", dtype if self.has("cast", dtype) else "fp8")
        return rate.transfer_us(elements * (2 + ELEMENT_BYTES[dtype]))

    def collective_us(self, op: Kernel, ranks: float, size_bytes: float) -> float:
        """Inside one NVLink domain; `analytic.links` adds the network. The size is the whole buffer."""
        return self.rate(op, "bf16", ranks).transfer_us(size_bytes * bus_share(op, ranks))

    def dispatch_us(self, dispatcher: Literal["deepep", "hybridep"], size_bytes: float) -> float:
        """One dispatch or combine inside a domain. A token counts once for each rank that it goes to."""
        return self.rate(dispatcher if self.has(dispatcher, "bf16") else "deepep").transfer_us(size_bytes)


def _at_size(rates: Sequence[Rate], size: float) -> Rate:
    high = next((rate for rate in rates if rate.size >= size), rates[-1])
    low = next((rate for rate in reversed(rates) if rate.size <= size), rates[0])
    if low.size >= high.size:
        return low
    way = (size - low.size) / (high.size - low.size)
    figures = (first + way * (second - first) for first, second in zip(low[3:], high[3:], strict=True))
    return Rate(low.kernel, low.dtype, round(size), *figures)
