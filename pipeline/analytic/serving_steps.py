"""The time of one step of a serving engine, which decodes some sequences and reads some prompt tokens.

`step_costs` reads the table of operations and the device's kernel rates once. `step_parts` is then plain
arithmetic on numbers or arrays, so that one formula serves an estimate, a ranking and a fit.
"""

from collections import defaultdict
from collections.abc import Mapping
from math import log2
from typing import Any, NamedTuple

import numpy as np

from pipeline.analytic.inference_passes import (
    Pass,
    cache_read_bytes,
    decode_passes,
    forward_table,
    served_blocks,
)
from pipeline.analytic.inference_weights import matmul_dtype, products, weight_width
from pipeline.analytic.links import nodes_spanned, reached
from pipeline.analytic.rates import device_rates
from pipeline.analytic.table import Op, Transfer, share
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.inference import Deployment
from pipeline.spec.profile import LAYER_ROLES
from pipeline.spec.rates import bus_share
from pipeline.spec.serving import WIDEST_UNBALANCED_EP, ServingConstants

Numbers = Any
"""A number, or an array with one for each case."""
_NETWORK_HOP_US = Efficiency.inter_node_latency_us
_CAST_BYTES = 3
"""Read and written to narrow one activation."""


class StepCosts(NamedTuple):
    """Seconds on one device at its kernel rates, summed over all layers; from `kernels` on, counts.

    A `token` is one of the attention rank's own. The experts' costs are for a token on every rank.
    """

    matrix_read_s: Numbers = 0.0
    matrix_token_s: Numbers = 0.0
    widened_token_s: Numbers = 0.0
    matrix_waves_s: Numbers = 0.0
    """What products lose because their last wave of tiles leaves processors idle."""
    expert_read_s: Numbers = 0.0
    """If a step reached every expert."""
    expert_token_s: Numbers = 0.0
    widened_expert_token_s: Numbers = 0.0
    expert_moved_token_s: Numbers = 0.0
    elementwise_token_s: Numbers = 0.0
    head_read_s: Numbers = 0.0
    head_sequence_s: Numbers = 0.0
    cache_sequence_s: Numbers = 0.0
    attention_sequence_s: Numbers = 0.0
    attention_prompt_token_s: Numbers = 0.0
    tp_link_token_s: Numbers = 0.0
    tp_network_token_s: Numbers = 0.0
    tp_known_s: Numbers = 0.0
    ep_link_token_s: Numbers = 0.0
    ep_network_token_s: Numbers = 0.0
    ep_known_s: Numbers = 0.0
    pp_token_s: Numbers = 0.0
    pp_known_s: Numbers = 0.0
    """The `known` ones are the network's latency."""
    kernels: Numbers = 0.0
    prefill_kernels: Numbers = 0.0
    """Those that multiply or cast. Engines fuse most other work into these."""
    expert_layers: Numbers = 0.0
    tp_doublings: Numbers = 0.0
    ep_doublings: Numbers = 0.0
    experts: Numbers = 1.0
    top_k: Numbers = 1.0
    ep: Numbers = 1.0
    attention_dp: Numbers = 1.0
    pp: Numbers = 1.0
    stage_stretch: Numbers = 1.0
    """The longest stage over the mean one."""
    prompt_network_share: Numbers = 1.0
    """In a step of prompts alone, a token crosses the network once for each node and not for each rank."""


def with_shares_of_peak(
    constants: ServingConstants, device: Device, shares: Mapping[str, float]
) -> ServingConstants:
    """Users give efficiencies as shares of the spec sheet, and these constants are shares of kernel rates."""
    rates, dtype = device_rates(device), device.default_dtype
    peak_over_rate = {
        "flops_efficiency": device.peak_flops_per_s(dtype) / rates.rate("matmul", dtype).per_s,
        "memory_efficiency": device.memory_bytes_per_s / rates.memory_bytes_per_s,
        "intra_node_efficiency": device.intra_node_bytes_per_s / rates.rate("all_reduce", "bf16", 8).per_s,
    }
    followers = {
        "flops_efficiency": ("expert_efficiency", "attention_efficiency"),
        "memory_efficiency": ("cache_efficiency",),
    }
    changes: dict[str, float] = {}
    for name, given in shares.items():
        scale = given * peak_over_rate.get(name, 1) / getattr(constants, name)
        changes |= {each: scale * getattr(constants, each) for each in (name, *followers.get(name, ()))}
    return constants._replace(**changes)


def step_costs(deployment: Deployment) -> StepCosts:
    costs, model = defaultdict[str, float](float), deployment.model
    prompt = Pass(deployment.seq_len, 0)
    for block in served_blocks(model):
        count = block.count
        # With one prompt for each tp rank, no share of the tokens is rounded up.
        table = forward_table(deployment, block, deployment.tp, prompt)
        tokens = table.rows
        for op in table.operations:
            if block.role == "head":
                _add_head(costs, deployment, op, tokens)
            elif block.role != "final_norm":
                _add_operation(costs, deployment, op, count, tokens)
        for transfer in table.transfers:
            _add_transfer(costs, deployment, transfer, count * transfer.forward, tokens)
        if block.role in LAYER_ROLES:
            costs["prefill_kernels"] += count * sum(bool(op.flops) for op in table.operations)
            costs["expert_layers"] += count * (block.role == "moe_layer")
            for step in decode_passes(deployment):
                for op in forward_table(deployment, block, 1, step).operations:
                    _add_decode(costs, deployment, op, count * step.weight)
                    costs["kernels"] += count * step.weight * bool(op.flops)
    _add_sends(costs, deployment)
    if model.experts:
        costs.update(experts=model.experts.count, top_k=model.experts.top_k)
        nodes = nodes_spanned(deployment.stage_devices, 1, deployment.device.domain())
        costs["prompt_network_share"] = min(
            1, reached(nodes, model.experts.top_k) / reached(deployment.ep, model.experts.top_k)
        )
    costs["stage_stretch"] = share(model.layers, deployment.pp) * deployment.pp / model.layers
    return StepCosts(**costs, ep=deployment.ep, attention_dp=deployment.attention_dp, pp=deployment.pp)


def _attention_dtype(deployment: Deployment) -> str:
    """Kernels multiply in the cache's type where the device can."""
    device = deployment.device
    return "fp8" if deployment.kv_bytes <= 1 and "fp8" in dict(device.peaks) else device.default_dtype


def _add_operation(costs: dict[str, float], deployment: Deployment, op: Op, count: int, tokens: int) -> None:
    rates, is_routed = device_rates(deployment.device), op.part == "routed_experts"
    moved = "expert_moved_token_s" if is_routed else "elementwise_token_s"
    moved_s = count * op.moved_bytes / tokens / rates.memory_bytes_per_s
    if op.kind == "scan":
        costs["attention_prompt_token_s"] += moved_s
    elif op.shape is None:
        costs[moved] += moved_s
    elif op.kind == "attention":
        queries, head_dim = op.shape.products * op.shape.m, op.shape.k
        keys = max(0.5, op.flops / (4 * queries * head_dim))
        time_us = rates.attention_us(_attention_dtype(deployment), queries, keys, head_dim, head_dim)
        costs["attention_prompt_token_s"] += count * time_us / 1e6 / tokens
    else:
        read_s = count * op.parameters * weight_width(deployment, op) / rates.memory_bytes_per_s
        costs["expert_read_s" if is_routed else "matrix_read_s"] += read_s
        for product in products(deployment, op):
            rate = rates.rate("matmul", product.dtype)
            if product.dtype != deployment.dtype:
                cast_bytes = _CAST_BYTES * op.shape.products * op.shape.m * op.shape.k / tokens
                costs[moved] += product.share * count * cast_bytes / rates.memory_bytes_per_s
                costs["kernels"] += product.share * count
            token_s = product.share * count * rate.compute_us(op.flops / tokens, op.shape.k, np.inf) / 1e6
            names = ("expert", "widened_expert") if is_routed else ("matrix", "widened")
            costs[f"{names[product.is_widened]}_token_s"] += token_s
            if not is_routed:
                costs["matrix_waves_s"] += token_s * rate.half_outputs / op.shape.n


def _add_head(costs: dict[str, float], deployment: Deployment, op: Op, sequences: int) -> None:
    rates = device_rates(deployment.device)
    costs["head_read_s"] += op.parameters * deployment.bytes_per_param / rates.memory_bytes_per_s
    costs["head_sequence_s"] += op.flops / sequences / rates.rate("matmul", deployment.dtype).per_s


def _add_decode(costs: dict[str, float], deployment: Deployment, op: Op, count: float) -> None:
    if read_bytes := cache_read_bytes(deployment, op):
        rates = device_rates(deployment.device)
        costs["cache_sequence_s"] += count * read_bytes / rates.memory_bytes_per_s
        rate = rates.rate("attention", _attention_dtype(deployment), 128)
        costs["attention_sequence_s"] += count * op.flops / rate.per_s


def _add_transfer(
    costs: dict[str, float], deployment: Deployment, transfer: Transfer, count: int, tokens: int
) -> None:
    device, axis, ranks = deployment.device, transfer.axis, transfer.ranks
    nodes = nodes_spanned(ranks, 1, device.domain())
    local, size_bytes = ranks / nodes, count * transfer.bytes / tokens
    is_direct = transfer.op == "all_to_all"
    if is_direct:
        # Tokens travel to the experts in the type that those multiply in, and come back in 16 bits.
        size_bytes *= 1 if matmul_dtype(deployment) == deployment.dtype else 0.75
        link_bytes, network_bytes = size_bytes * (local - 1) / ranks, size_bytes * (ranks - local) / ranks
    else:
        # A ring leaves each node over as many network cards as it has ranks there.
        link_bytes = size_bytes * bus_share(transfer.op, local)
        network_bytes = size_bytes * bus_share(transfer.op, nodes) / local
    rate = device_rates(device).rate("all_to_all" if is_direct else "all_reduce", "bf16", local)
    costs[f"{axis}_link_token_s"] += link_bytes / rate.per_s
    costs[f"{axis}_network_token_s"] += network_bytes / device.inter_node_bytes_per_s
    # An all-to-all sends to every peer at once, so its latency does not grow with the ranks.
    costs[f"{axis}_doublings"] += count * (min(3, log2(ranks)) if is_direct else log2(ranks))
    hops = min(1, nodes - 1) if is_direct else 2 * log2(nodes)
    costs[f"{axis}_known_s"] += count * hops * (device.inter_node_latency_us or _NETWORK_HOP_US) / 1e6


def _add_sends(costs: dict[str, float], deployment: Deployment) -> None:
    device, pp = deployment.device, deployment.pp
    crossings = share(pp, max(1, device.domain() // deployment.stage_devices)) - 1
    # The hidden state and the residual, of which each tp rank sends its share.
    size_bytes = 2 * deployment.model.hidden * 2 / deployment.tp
    costs["pp_token_s"] = size_bytes * (
        crossings / device.inter_node_bytes_per_s + (pp - 1 - crossings) / device.intra_node_bytes_per_s
    )
    costs["pp_known_s"] = (pp - 1) * (device.inter_node_latency_us or _NETWORK_HOP_US) / 1e6


def _joined(first: Numbers, second: Numbers) -> Numbers:
    """Two times that overlap, but not perfectly."""
    return np.sqrt(first**2 + second**2)


def experts_reached(costs: StepCosts, tokens: Numbers, evenness: Numbers) -> Numbers:
    """The share of the experts that `tokens` tokens reach. One token reaches exactly its top k."""
    chance = costs.top_k / costs.experts
    return 1 - (1 - chance) * (1 + np.maximum(tokens - 1, 0) * chance / evenness) ** -evenness


def _busiest(ranks: Numbers) -> Numbers:
    """The largest of so many normal draws lies about this many deviations above their mean."""
    return np.sqrt(1.1 * np.log(ranks) * (1 - 1 / ranks))


def _expert_s(costs: StepCosts, constants: ServingConstants, all_tokens: Numbers) -> Numbers:
    """On the rank with the most work, for which the others wait."""
    hit = experts_reached(costs, all_tokens, constants.routing_evenness)
    read = np.minimum(1, hit + _busiest(costs.ep) * np.sqrt(hit * (1 - hit) * costs.ep / costs.experts))
    ranks = np.minimum(costs.ep, WIDEST_UNBALANCED_EP)
    imbalance = _busiest(ranks) * np.sqrt(ranks / costs.experts / constants.routing_evenness)
    tokens = all_tokens / costs.attention_dp * (1 + imbalance)
    tile_tokens = read * costs.experts / costs.top_k / costs.attention_dp * constants.tile_rows
    token_s = costs.expert_token_s + costs.widened_expert_token_s / constants.widening_efficiency
    return (
        _joined(
            read * costs.expert_read_s / constants.memory_efficiency,
            (tokens + tile_tokens) * token_s / constants.expert_efficiency,
        )
        + tokens * costs.expert_moved_token_s / constants.memory_efficiency
        + costs.expert_layers * constants.routing_us / 1e6
    )


def step_parts(
    costs: StepCosts,
    constants: ServingConstants,
    sequences: Numbers,
    prompt_tokens: Numbers,
    all_tokens: Numbers,
) -> dict[str, Numbers]:
    """Seconds by part. The first two sizes are the busiest attention rank's, the last that of all ranks."""
    tokens, memory = sequences + prompt_tokens, constants.memory_efficiency
    token_s = costs.matrix_token_s + costs.widened_token_s / constants.widening_efficiency
    compute_s = (tokens * token_s + costs.matrix_waves_s) / constants.flops_efficiency
    cache_s = _joined(
        costs.cache_sequence_s / constants.cache_efficiency,
        costs.attention_sequence_s / constants.attention_efficiency,
    )

    def traffic_s(link_s: Numbers, network_s: Numbers, known_s: Numbers, doublings: Numbers) -> Numbers:
        token_s = _joined(
            link_s / constants.intra_node_efficiency, network_s / constants.inter_node_efficiency
        )
        return tokens * token_s + known_s + doublings * constants.collective_us / 1e6

    parts = {
        "matrices": _joined(costs.matrix_read_s / memory, compute_s),
        "experts": _expert_s(costs, constants, all_tokens),
        "attention": sequences * cache_s
        + prompt_tokens * costs.attention_prompt_token_s / constants.attention_efficiency,
        "elementwise": tokens * costs.elementwise_token_s / memory
        + costs.kernels * constants.kernel_us / 1e6,
        "head": _joined(costs.head_read_s / memory, sequences * costs.head_sequence_s),
        "tp_traffic": traffic_s(
            costs.tp_link_token_s, costs.tp_network_token_s, costs.tp_known_s, costs.tp_doublings
        ),
        "ep_traffic": traffic_s(
            costs.ep_link_token_s,
            costs.ep_network_token_s * np.where(sequences, 1, costs.prompt_network_share),
            costs.ep_known_s,
            costs.ep_doublings,
        ),
        "pp_traffic": tokens * costs.pp_token_s + costs.pp_known_s,
    }
    parts = {part: time_s * costs.stage_stretch for part, time_s in parts.items()}
    device_s = sum(parts.values())
    launch_s = (prompt_tokens > 0) * costs.prefill_kernels * constants.launch_us / 1e6
    host_us = costs.pp * constants.step_overhead_us + sequences * constants.sequence_overhead_us
    return {**parts, "host": _joined(device_s, launch_s) - device_s + host_us / 1e6}
