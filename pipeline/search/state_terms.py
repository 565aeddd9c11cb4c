"""The cost terms of a block's training state: weights, gradients, the optimizer and their traffic."""

from math import log2
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Chain, Floats
from pipeline.search.columns import Blocks, Grids, Layouts, Replicas, given
from pipeline.search.layout_costs import CostTerm
from pipeline.search.transients import keep_transients_apart
from pipeline.spec.problem import Problem
from pipeline.spec.profile import LAYER_ROLES, LEADING_ROLES
from pipeline.spec.runtime import Runtime
from pipeline.spec.units import DTYPE_BYTES

# Gradient and Adam bytes per parameter (Megatron-LM, docs/user-guide/features/dist_optimizer.md).
_MEGATRON_STATE_BYTES = {"bf16": (4, 12), "fp16": (2, 16), "fp32": (4, 8)}
_FP32_BYTES = 4
_LEAST_SHARDED_PARAMETERS = 100_000
"""A smaller block, such as the final norm, travels with its neighbour."""


class State(NamedTuple):
    """Bytes per parameter, for each kind of block."""

    weight: Floats
    low_copies: Floats
    """Those beside the 16-bit weights, or all of them where they take their place."""
    replaces_weight: Floats
    gathered: Floats
    gradient: float
    optimizer: Floats


def state_bytes(dtype: str, runtime: Runtime) -> tuple[float, float, float]:
    """Weight, gradient and optimizer bytes per parameter, before sharding."""
    gradient, optimizer = _MEGATRON_STATE_BYTES[dtype]
    return (
        DTYPE_BYTES[dtype],
        gradient if runtime.gradient_bytes is None else runtime.gradient_bytes,
        optimizer if runtime.optimizer_bytes is None else runtime.optimizer_bytes,
    )


def add_state_terms(
    terms: Floats,
    problem: Problem,
    chain: Chain,
    blocks: Blocks,
    layouts: Layouts,
    grids: Grids,
    micro_batches: Floats,
) -> None:
    """`terms` has its compute and activations already, which hide traffic and share the workspace."""
    trained = np.array([not kind.frozen for kind in chain.kinds])
    weight_bytes = _weights_held(problem, chain, blocks, layouts)
    parameters = weight_bytes / DTYPE_BYTES[problem.profile.dtype]
    expert = given(blocks.expert_weight_bytes) / DTYPE_BYTES[problem.profile.dtype]
    expert = np.minimum(expert, parameters)
    state, runtime = _state(problem, chain), problem.runtime
    # FSDP2 in a pipeline gathers and reduces once a step, as ZeRO 1 does, and keeps its fp32 shards besides.
    stays_whole = runtime.fsdp2 * (layouts.pp > 1) * (layouts.zero > 1)
    layouts = layouts._replace(
        zero=np.where(stays_whole, 1, layouts.zero), overlap=np.maximum(layouts.overlap, stays_whole)
    )
    dense_updated, expert_updated = _updated_shares(problem, chain)
    for share, replicas, updated in (
        (parameters - expert, grids.dense, dense_updated),
        (expert, grids.expert, expert_updated),
    ):
        _add_state(terms, problem, blocks, layouts, share, replicas, updated, state)
        terms[..., CostTerm.SYNC_S] += _sync_s(
            problem, layouts, share * trained, updated, replicas, micro_batches, state
        )
    _hide_sync(terms, problem.runtime, layouts, micro_batches)
    _add_replica_wait(terms, problem, layouts, micro_batches)
    _add_shared_table(terms, problem, chain, parameters * dense_updated, grids)
    _add_gathered(terms, problem, chain, layouts, parameters, dense_updated)
    if problem.runtime.placeholder_gradients and problem.profile.source == "estimated":
        _add_placeholders(terms, chain, blocks)
    terms[..., CostTerm.WORKSPACE_BYTES] += runtime.bucket_bytes * (layouts.dp > 1)
    if runtime.transients_apart:
        # FSDP2 fetches the last layer only when the loss has freed its buffers.
        is_early = (layouts.zero == 3) & (layouts.dp * layouts.cp > 1) & (not runtime.fsdp2)
        prefetched = (parameters * state.gathered * is_early)[:, : chain.layer_kinds].max(axis=1)
        once = (micro_batches == 1) & (layouts.pp == 1) & runtime.fsdp2
        keep_transients_apart(terms, chain, prefetched, once[:, 0].astype(np.float64))


def _state(problem: Problem, chain: Chain) -> State:
    runtime = problem.runtime
    weight, gradient, optimizer = state_bytes(problem.profile.dtype, runtime)
    is_layer = np.array([kind.role in (*LAYER_ROLES, "mtp") for kind in chain.kinds])
    replaces = is_layer & (runtime.low_gather_bytes is not None)
    held = np.where(is_layer, runtime.frozen_weight_bytes or weight, float(weight))
    return State(
        held,
        is_layer * runtime.low_weight_bytes,
        replaces,
        np.where(replaces, runtime.low_gather_bytes or 0, held),
        gradient,
        np.where(is_layer, optimizer, runtime.table_optimizer_bytes or optimizer),
    )


def _updated_shares(problem: Problem, chain: Chain) -> tuple[Floats, Floats]:
    """For each kind of block, the parameters that learn over those that it holds: dense, and of experts."""
    runtime = problem.runtime
    if runtime.adapter_share is None:
        trained = np.array([float(not kind.frozen) for kind in chain.kinds])
        return trained, trained
    is_layer = np.array([float(kind.role in (*LAYER_ROLES, "mtp")) for kind in chain.kinds])
    return is_layer * runtime.adapter_share, is_layer * runtime.expert_adapter_share


def _weights_held(problem: Problem, chain: Chain, blocks: Blocks, layouts: Layouts) -> Floats:
    """A tied head shares the embedding's table on one stage; on several, MTP needs a copy of that table."""
    weights = blocks.weight_bytes.copy()
    embedding, head, mtp = chain.first("embedding"), chain.first("head"), chain.first("mtp")
    shape = problem.profile.shape
    if embedding is None or head is None:
        return weights
    table, one_stage = np.minimum(weights[:, embedding], weights[:, head]), layouts.pp[:, 0] == 1
    if shape and shape.tied_embeddings:
        weights[:, head] -= table * one_stage
    elif mtp is not None:
        weights[:, mtp] += table * ~one_stage / chain.kinds[mtp].count
    return weights


def _add_state(
    terms: Floats,
    problem: Problem,
    blocks: Blocks,
    layouts: Layouts,
    parameters: Floats,
    replicas: Replicas,
    trained: Floats,
    state: State,
) -> None:
    runtime, on_host = problem.runtime, layouts.offloads_optimizer

    def held(sharded_from: int) -> Floats:
        return np.asarray(parameters / np.where(layouts.zero >= sharded_from, replicas.size, 1))

    # Only a sharded optimizer gathers weights, and so only it can do without the 16-bit ones.
    wide = state.weight * (1 - state.replaces_weight * (layouts.zero > 0))
    weights, optimizer = held(3) * (wide + state.low_copies), held(1) * state.optimizer * trained
    buffers = np.where(layouts.zero == 0, runtime.replica_buffer_bytes, runtime.shard_buffer_bytes)
    gradients = held(2) * (state.gradient + buffers * (replicas.size > 1)) * trained
    if runtime.fsdp2:
        # The shards are the fp32 weights, frozen ones too. A 16-bit copy exists only while it is gathered.
        has_shards = (layouts.zero > 0) * (state.weight < _FP32_BYTES) * runtime.fp32_shards
        weights = weights * (1 - has_shards * (layouts.zero == 3)) + has_shards * held(1) * _FP32_BYTES
        optimizer = optimizer - has_shards * held(1) * _FP32_BYTES * trained
        gradients = gradients + (layouts.zero == 1) * (replicas.size > 1) * held(1) * state.gradient * trained
    if runtime.steps_in_parts:
        optimizer = optimizer - (layouts.zero == 3) * held(1) * (_FP32_BYTES - state.gradient) * trained
    # Offload takes only the shards, and leaves what a pipeline keeps gathered.
    resident = parameters * wide * (layouts.zero < 3)
    terms[..., CostTerm.WEIGHT_BYTES] += np.where(layouts.offloads_parameters, resident, weights)
    terms[..., CostTerm.GRADIENT_BYTES] += gradients * (
        1 - on_host * runtime.offloads_gradients * (layouts.zero > 1)
    )
    terms[..., CostTerm.OPTIMIZER_BYTES] += optimizer * (1 - on_host)
    timed = blocks.optimizer_us * 1e-6 * state.weight / np.maximum(blocks.weight_bytes, 1)
    each_s = np.where(np.isnan(timed), runtime.optimizer_s_per_parameter, timed) * runtime.compute_scale
    # Gradients go to the host and weights come back, both in fp32.
    host_s = runtime.host_optimizer_s_per_parameter + 8 / runtime.host_bytes_per_s
    terms[..., CostTerm.OPTIMIZER_S] += held(1) * np.where(on_host, host_s, each_s) * trained


def _sync_s(
    problem: Problem,
    layouts: Layouts,
    parameters: Floats,
    updated: Floats,
    replicas: Replicas,
    micro_batches: Floats,
    state: State,
) -> Floats:
    """From ZeRO 2 gradients leave after every micro-batch; at ZeRO 3 weights arrive for both its passes."""
    runtime = problem.runtime
    scatters = np.where(layouts.zero >= 2, micro_batches, 1)
    gathers = np.where(layouts.zero == 3, 2 * micro_batches, np.where(runtime.fsdp2, scatters, 1))
    # Frozen weights have no gradients, and are gathered only where they are sharded.
    gradient, gathered = state.gradient * updated, state.gathered * np.where(layouts.zero == 3, 1, updated)
    sharded = scatters * gradient * replicas.reduce_scatter + gathers * gathered * replicas.all_gather
    sharded = sharded * np.where(layouts.zero == 1, runtime.sharded_sync_scale, 1)
    per_parameter = np.where(layouts.zero == 0, gradient * replicas.all_reduce, sharded)
    # Each block is then a collective of its own, and a ring takes a step for each rank however small it is.
    rings = (layouts.zero >= 2) * (scatters + gathers) * (parameters > _LEAST_SHARDED_PARAMETERS)
    latency_s = rings * replicas.ring_hops * runtime.ring_hop_s
    if runtime.offloads_gradients:
        # Each rank copies its own shard over the host link, every time that it is reduced or gathered.
        copied = (
            layouts.offloads_optimizer * scatters * gradient
            + layouts.offloads_parameters * gathers * gathered
        )
        per_parameter = per_parameter + copied / replicas.size / runtime.host_bytes_per_s
    return np.asarray((parameters * per_parameter + latency_s) * runtime.sync_scale)


def _hide_sync(terms: Floats, runtime: Runtime, layouts: Layouts, micro_batches: Floats) -> None:
    """A block's traffic hides behind as much compute as the block has in the passes that it runs beside."""
    # Interleaving finishes a chunk's gradients while a whole group of micro-batches is still to come.
    once = np.where(layouts.vpp > 1, layouts.pp * (1 - 1 / layouts.vpp), 1)
    cover_s = terms[..., CostTerm.BACKWARD_S] * np.where(layouts.zero >= 2, micro_batches, once)
    cover_s += terms[..., CostTerm.FORWARD_S] * np.where(
        layouts.zero == 3, micro_batches, once * (layouts.zero > 0)
    )
    # FSDP always prefetches; otherwise overlap is a choice.
    overlapped = np.maximum(layouts.overlap, layouts.zero >= 2)
    sync_s = terms[..., CostTerm.SYNC_S]
    sync_s -= overlapped * runtime.hidden_share * np.minimum(sync_s, cover_s)


def _add_replica_wait(terms: Floats, problem: Problem, layouts: Layouts, micro_batches: Floats) -> None:
    turns = micro_batches + (layouts.pp - 1) / layouts.vpp
    busy_s = turns * (terms[..., CostTerm.FORWARD_S] + terms[..., CostTerm.BACKWARD_S])
    share = problem.runtime.replica_wait * log2(problem.job.nodes)
    terms[..., CostTerm.SYNC_S] += share * busy_s * (layouts.dp > 1)


def _add_shared_table(
    terms: Floats, problem: Problem, chain: Chain, parameters: Floats, grids: Grids
) -> None:
    embedding, head = chain.first("embedding"), chain.first("head")
    if embedding is None or head is None:
        return
    ends = np.array([embedding, head])
    table_bytes = parameters[:, ends].min(axis=1, keepdims=True)
    table_bytes *= state_bytes(problem.profile.dtype, problem.runtime)[1]
    terms[:, ends, CostTerm.SYNC_S] += table_bytes * grids.tied_s_per_byte * problem.runtime.sync_scale


def _add_placeholders(terms: Floats, chain: Chain, blocks: Blocks) -> None:
    """All layers share one set. The embedding's own peak comes when little else is left in memory."""
    dense_bytes = (blocks.weight_bytes - given(blocks.expert_weight_bytes))[:, : chain.layer_kinds]
    after_embedding = np.array([kind.role not in LEADING_ROLES for kind in chain.kinds])
    terms[..., CostTerm.WORKSPACE_BYTES] += dense_bytes.max(axis=1, keepdims=True) * after_embedding


def _add_gathered(
    terms: Floats, problem: Problem, chain: Chain, layouts: Layouts, parameters: Floats, trained: Floats
) -> None:
    """A sharded block's gradients are whole while it runs; at ZeRO 3 so are its weights and the next's."""
    weight, gradient, _ = state_bytes(problem.profile.dtype, problem.runtime)
    whole = gradient * trained * (layouts.zero >= 2) + 2 * weight * (layouts.zero == 3)
    gathered = parameters * whole * ((layouts.dp * layouts.cp > 1) | (layouts.offloads_parameters > 0))
    if problem.runtime.transients_apart and (head := chain.first("head")) is not None:
        # The head's gradient is made only once the loss has freed its buffers.
        own = parameters[:, head] * weight * (layouts.zero[:, 0] == 3) * (gathered[:, head] > 0)
        loss = terms[:, head, CostTerm.WORKSPACE_BYTES] + terms[:, head, CostTerm.ACTIVATION_BYTES]
        gathered[:, head] = np.maximum(own, gathered[:, head] - loss)
        if (
            first := chain.first("embedding")
        ) is not None:  # Its backward pass is the last: nothing is fetched.
            gathered[:, first] -= (
                parameters[:, first] * weight * (layouts.zero[:, 0] == 3) * (gathered[:, first] > 0)
            )
    terms[..., CostTerm.WORKSPACE_BYTES] += gathered
