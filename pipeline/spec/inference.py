"""A deployment that serves a model, the constants of its engine, and what is estimated for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline.spec.device import Device
from pipeline.spec.model import Model
from pipeline.spec.quantization import Quantization
from pipeline.spec.units import DTYPE_BYTES

INFERENCE_MODEL_VERSION = 2
"""Raised whenever the same deployment and constants would get another estimate."""

Bound = Literal["compute", "memory", "link", "latency"]
PARTS = (
    "attention",
    "mlp",
    "norm",
    "embedding",
    "head",
    "tp_traffic",
    "ep_traffic",
    "pp_traffic",
    "zero_traffic",
    "overhead",
)
"""What a phase's time is split into."""


class EngineConstants(NamedTuple):
    """How near a serving engine gets to a spec sheet. The defaults are where a fit starts from."""

    flops_efficiency: float = 0.75
    memory_efficiency: float = 0.85
    intra_node_efficiency: float = 0.7
    inter_node_efficiency: float = 0.7
    cache_reread: float = 0.2
    """Query heads that share a KV head each read it: the cost of a repeated read, beside the first."""
    step_overhead_us: float = 1000.0
    """Host work in each forward pass."""
    layer_overhead_us: float = 40.0
    """Kernel launches and the gaps between them, in each layer of each pass."""
    sequence_overhead_us: float = 30.0
    """Sampling and scheduling, for each sequence in each pass."""
    context_overhead_ns: float = 2.0
    """In each layer, for each cached token: the part of attention that walks one sequence serially."""
    collective_us: float = 10.0
    """What each collective costs to start."""
    intra_node_latency_us: float = 1.5
    inter_node_latency_us: float = 12.0
    """For each hop of a collective."""


EFFICIENCIES = EngineConstants._fields[:4]
"""The constants that are a share of a peak, and that users may set."""
SHARES = EngineConstants._fields[:5]
"""The constants that cannot exceed 1."""


@dataclass(frozen=True)
class Deployment:
    """`dp` replicas, each on `tp` x `pp` x `attention_dp` devices. `batch` is one replica's static batch."""

    model: Model
    device: Device
    dtype: str
    """The type that matrices are multiplied in; it selects the peak."""
    memory_limit_bytes: int
    batch: int
    seq_len: int
    generate_len: int
    tp: int = 1
    pp: int = 1
    dp: int = 1
    sp: bool = False
    zero: int = 0
    kv_cache: bool = True
    bytes_per_param: float = 2
    norm_bytes: float = 2
    kv_bytes: float = 2
    ep: int = 1
    """The experts are dealt out to so many groups of a stage's devices, and split within each."""
    attention_dp: int = 1
    """Groups of `tp` devices that each attend to their own sequences, and share one set of experts."""
    quantization: Quantization | None = None
    """With it, `bytes_per_param` is the width of only the weights that it leaves alone."""
    kv_dtype: str | None = None
    """None where only the width is known."""

    @property
    def stage_devices(self) -> int:
        return self.tp * self.attention_dp

    @property
    def replica_devices(self) -> int:
        return self.stage_devices * self.pp

    @property
    def devices(self) -> int:
        return self.replica_devices * self.dp

    @property
    def weight_dtype(self) -> str | None:
        """None where only the width is known."""
        if self.quantization:
            return self.quantization.dtype
        return self.dtype if DTYPE_BYTES.get(self.dtype, 1) == self.bytes_per_param else None

    @property
    def total_len(self) -> int:
        return self.seq_len + self.generate_len

    @property
    def shards_weights(self) -> bool:
        return self.zero == 3 and self.dp > 1


def total_latency(first_token: Any, later_token: Any, generate_len: Any) -> Any:
    """The prompt's pass yields the first token. Takes numbers or arrays, in any one unit of time."""
    return first_token + (generate_len - 1) * later_token


class StageMemory(NamedTuple):
    """One device of a pipeline stage."""

    layers: int
    weight_bytes: int
    kv_cache_bytes: int
    activation_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_cache_bytes + self.activation_bytes


class OperationTime(NamedTuple):
    """One operation in all its layers, as one device runs it for one token (decode) or the prompt."""

    name: str
    part: str
    flops: float
    moved_bytes: float
    time_s: float
    bound: Bound


class Phase(NamedTuple):
    """The prompt's pass, or the mean pass of a later token."""

    time_s: float
    time_s_by_part: dict[str, float]
    operations: tuple[OperationTime, ...]


@dataclass(frozen=True)
class InferenceEstimate:
    deployment: Deployment
    prefill: Phase
    decode: Phase
    stages: tuple[StageMemory, ...]
    max_batch: int
    """The largest batch that fits at these lengths; 0 if not even one sequence does."""
    max_tokens: int
    """How many tokens one replica can hold at once."""

    @property
    def total_s(self) -> float:
        return float(total_latency(self.prefill.time_s, self.decode.time_s, self.deployment.generate_len))

    @property
    def latencies_s(self) -> tuple[float, float, float]:
        return self.prefill.time_s, self.decode.time_s, self.total_s

    @property
    def tokens_per_s(self) -> float:
        """New tokens, over all replicas."""
        deployment = self.deployment
        return deployment.dp * deployment.batch * deployment.generate_len / self.total_s

    @property
    def fullest(self) -> StageMemory:
        return max(self.stages, key=lambda stage: stage.total_bytes)

    @property
    def fits(self) -> bool:
        return self.fullest.total_bytes <= self.deployment.memory_limit_bytes


class Targets(NamedTuple):
    """The most that each latency may be. None leaves it open."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    total_ms: float | None = None

    def missed_by(self, times_s: Sequence[float]) -> list[str]:
        """The names of the targets that these three latencies do not meet."""
        return [
            name
            for name, target_ms, time_s in zip(self._fields, self, times_s, strict=True)
            if target_ms is not None and time_s * 1e3 > target_ms
        ]
