"""A deployment under continuous batching: its load, its engine's constants, and its steady state."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.spec.inference import Deployment, StageMemory, total_latency

DEFAULT_STEP_TOKENS = 8192
"""What vLLM, SGLang and TensorRT-LLM put in one step on large devices, unless told otherwise."""
MOST_RUNNING = 2048
"""The sequences that an attention rank runs at once when the load is unlimited: TensorRT-LLM's default."""
WIDEST_UNBALANCED_EP = 8
"""Beyond this, engines run a load balancer for the experts (EPLB), which is taken to keep ranks this even."""
POOL_SHARE = 0.9
"""The cache's share of the free memory. The rest is for CUDA graphs, logits and kernels' buffers."""


class ServingConstants(NamedTuple):
    """How near an engine gets to the device's kernel rates. The defaults are where a fit starts from."""

    flops_efficiency: float = 1.0
    """Of the rate of a matrix product that is timed alone."""
    expert_efficiency: float = 0.8
    """The same for the experts' products."""
    attention_efficiency: float = 0.9
    widening_efficiency: float = 0.7
    """What is left of a product's rate when its weights must first be widened to 16 bits."""
    memory_efficiency: float = 0.9
    """Of a large copy's rate, in reading weights and activations."""
    cache_efficiency: float = 0.85
    """The same in reading the paged cache."""
    intra_node_efficiency: float = 0.8
    """Of the bandwidth that collectives reach when timed alone."""
    inter_node_efficiency: float = 0.85
    """Of the network's speed."""
    routing_evenness: float = 1.0
    """The shape of the gamma distribution of the experts' popularity: lower is more uneven."""
    tile_rows: float = 16.0
    """The rows of padding that each expert's product gets, since kernels work in whole tiles."""
    kernel_us: float = 3.0
    """What each kernel adds on the device, whatever its size."""
    routing_us: float = 20.0
    """The same for each layer of experts: choosing them, and sorting the tokens."""
    collective_us: float = 6.0
    """The same for each doubling of a collective's ranks."""
    launch_us: float = 60.0
    """What the host needs to issue one kernel of a step with prompts, which no CUDA graph covers."""
    step_overhead_us: float = 300.0
    sequence_overhead_us: float = 10.0
    """Host work in each step, and for each of its sequences."""
    request_overhead_ms: float = 15.0
    """Outside the engine's steps: the HTTP server and the tokeniser."""
    waiting_steps: float = 2.0
    """The steps that pass before a request is scheduled, and before its first token is sent."""
    burst_share: float = 0.1
    """The share of a benchmark's requests that arrive together at its start."""


@dataclass(frozen=True)
class Service:
    """Clients that each send their next request as soon as the last one is answered."""

    deployment: Deployment
    concurrency: int | None
    """Over all replicas. None is offline: requests never run out, and only throughput counts."""
    step_tokens: int = DEFAULT_STEP_TOKENS
    """The most tokens in one step of one attention rank. Longer prompts are cut into chunks."""
    mixes_prefill: bool = True
    """Prompts share steps with running sequences. Otherwise those wait, as in SGLang."""


@dataclass(frozen=True)
class ServingEstimate:
    service: Service
    running: int
    """The sequences that the fullest replica runs at once. Its other requests wait in a queue."""
    capacity: int
    """The sequences that one replica's cache holds at their full length; 0 if the weights leave no room."""
    ttft_s: float
    """The mean that a benchmark reports, with its opening burst."""
    steady_ttft_s: float
    queue_s: float
    """The part of both that is spent waiting for room."""
    tpot_s: float
    tokens_per_s: float
    """New tokens, over all replicas."""
    prefill_step_share: float
    decode_step_s: dict[str, float]
    prefill_step_s: dict[str, float]
    """A step without prompts and the mean one with them, by part."""
    stages: tuple[StageMemory, ...]
    """With the cache that the running sequences need."""
    cache_pool_bytes: int
    """What the fullest stage has for its cache."""

    @property
    def deployment(self) -> Deployment:
        return self.service.deployment

    @property
    def concurrency(self) -> int:
        return self.service.concurrency or self.running * self.deployment.dp

    @property
    def total_s(self) -> float:
        return float(total_latency(self.ttft_s, self.tpot_s, self.deployment.generate_len))

    @property
    def latencies_s(self) -> tuple[float, float, float]:
        return self.ttft_s, self.tpot_s, self.total_s

    @property
    def fullest(self) -> StageMemory:
        return max(self.stages, key=lambda stage: stage.total_bytes)

    @property
    def fits(self) -> bool:
        return self.capacity > 0
