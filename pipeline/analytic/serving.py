"""The steady state of continuous batching. docs/inference.md explains the model."""

from math import ceil
from typing import NamedTuple

import numpy as np

from pipeline.analytic.inference import check_deployment
from pipeline.analytic.inference_memory import CachePool
from pipeline.analytic.serving_steps import Numbers, StepCosts, step_costs, step_parts
from pipeline.analytic.table import share
from pipeline.spec.serving import MOST_RUNNING, Service, ServingConstants, ServingEstimate


class Load(NamedTuple):
    """What one replica is asked to do."""

    requests: Numbers
    """In flight, whether running or queued."""
    running: Numbers
    input_len: Numbers
    output_len: Numbers
    step_tokens: Numbers
    mixes_prefill: Numbers
    is_offline: Numbers


class Steady(NamedTuple):
    ttft_s: Numbers
    steady_ttft_s: Numbers
    queue_s: Numbers
    tpot_s: Numbers
    tokens_per_s: Numbers
    prefill_step_share: Numbers
    decode_step_s: dict[str, Numbers]
    prefill_step_s: dict[str, Numbers]


def steady_state(costs: StepCosts, load: Load, constants: ServingConstants) -> Steady:
    """One replica's means. While a request runs, each other running one has its prompt read once."""
    _, running, input_len, output_len, step_tokens, mixes, is_offline = load
    # Attention ranks step together, and so do a pipeline's micro-batches: a prompt in one lane holds up all.
    lanes = np.minimum(running, costs.attention_dp * costs.pp)
    own, groups = running / lanes, np.minimum(running, costs.pp)
    chunks = np.ceil(input_len / step_tokens)
    steps = output_len - 1 + chunks
    decoding = np.where(output_len > 1, 1.0, 0.0)
    sequences, all_sequences = np.ceil(own) * decoding, running / groups * decoding
    # Clients arrive at random. Offline, requests finish in waves, and their successors fill whole steps.
    idle = 1 - chunks / steps
    full = np.minimum(1, own * input_len / np.minimum(step_tokens, own * input_len) / steps)
    lane_share = np.where(is_offline, full, np.maximum(1 - idle**own, full))
    prefill_share = np.where(is_offline, full, np.maximum(1 - idle**running, full))
    prompt_tokens = own * input_len / steps / lane_share
    all_prompt_tokens = np.maximum(prompt_tokens, running / groups * input_len / steps / prefill_share)
    decode = step_parts(costs, constants, sequences, 0, all_sequences)
    prefill = step_parts(
        costs, constants, sequences * mixes, prompt_tokens, all_sequences * mixes + all_prompt_tokens
    )
    decode_s, prefill_s = sum(decode.values()), sum(prefill.values())
    decode_steps = np.where(mixes, steps * (1 - prefill_share), output_len - 1)
    cycle_s = steps * prefill_share * prefill_s + decode_steps * decode_s
    own_prompt_s = chunks * prefill_s
    tpot_s = np.maximum(decode_s, (cycle_s - own_prompt_s) / np.maximum(1, output_len - 1))
    # By Little's law, each queued request waits for its share of a running one's life.
    queue_s = (load.requests / running - 1) * cycle_s
    steady_ttft_s = (
        queue_s + own_prompt_s + constants.waiting_steps * tpot_s + constants.request_overhead_ms / 1e3
    )
    # At the start every client sends at once, and the mean request waits for half of the other prompts.
    burst_tokens = np.minimum(step_tokens, own * input_len)
    burst_step_s = sum(step_parts(costs, constants, 0, burst_tokens, burst_tokens * lanes / groups).values())
    burst_s = burst_step_s * (own * input_len / burst_tokens + 1) / 2
    burst_wait_s = constants.burst_share * np.maximum(0, burst_s - own_prompt_s) * (1 - is_offline)
    # The prompts that a request waits for there do not interrupt it later.
    ttft_s = steady_ttft_s + burst_wait_s
    tpot_s = np.maximum(decode_s, tpot_s - burst_wait_s / np.maximum(1, output_len - 1))
    tokens_per_s = running * output_len / cycle_s
    return Steady(ttft_s, steady_ttft_s, queue_s, tpot_s, tokens_per_s, prefill_share, decode, prefill)


class Replica:
    """One layout, ready to be priced under any load."""

    def __init__(self, service: Service) -> None:
        deployment = service.deployment
        check_deployment(deployment)
        self.service, self.costs = service, step_costs(deployment)
        self.pool = CachePool(deployment, service.step_tokens)
        self.capacity = self.pool.sequences * deployment.attention_dp
        lanes = deployment.attention_dp * deployment.pp
        # More sequences than this would finish faster than steps of this size can read new prompts.
        steps = deployment.generate_len - 1 + ceil(deployment.seq_len / service.step_tokens)
        fed = max(1, service.step_tokens * steps // (deployment.total_len - 1)) * lanes
        self.most_running = min(self.capacity or fed, fed)
        """A layout that does not fit is priced as if it did."""
        self.offline_running = min(self.most_running, MOST_RUNNING * deployment.attention_dp)

    def load(self, requests: Numbers | None) -> Load:
        service, deployment = self.service, self.service.deployment
        asked = self.offline_running if requests is None else requests
        lengths = (deployment.seq_len, deployment.generate_len, service.step_tokens)
        return Load(
            asked, np.minimum(asked, self.most_running), *lengths, service.mixes_prefill, requests is None
        )

    def estimate(self, service: Service, constants: ServingConstants) -> ServingEstimate:
        """`service` may differ from this layout's own in its concurrency and its replicas."""
        deployment, concurrency = service.deployment, service.concurrency
        load = self.load(concurrency and share(concurrency, deployment.dp))
        steady = steady_state(self.costs, load, constants)
        replicas = deployment.dp if concurrency is None else concurrency / load.requests
        return ServingEstimate(
            service=service,
            running=int(load.running),
            capacity=self.capacity,
            ttft_s=float(steady.ttft_s),
            steady_ttft_s=float(steady.steady_ttft_s),
            queue_s=float(steady.queue_s),
            tpot_s=float(steady.tpot_s),
            tokens_per_s=float(steady.tokens_per_s * replicas),
            prefill_step_share=float(steady.prefill_step_share),
            decode_step_s={part: float(time_s) for part, time_s in steady.decode_step_s.items()},
            prefill_step_s={part: float(time_s) for part, time_s in steady.prefill_step_s.items()},
            stages=self.pool.stages(
                share(int(load.running), deployment.attention_dp) if self.capacity else 1
            ),
            cache_pool_bytes=self.pool.size_bytes,
        )


def estimate_serving(service: Service, constants: ServingConstants) -> ServingEstimate:
    return Replica(service).estimate(service, constants)
