"""The physics of one block under a layout: compute, training state, and gradient traffic.

Each function works on arrays of [layout, kind of block].
"""

from math import log2
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Chain, Floats
from pipeline.search.layout_costs import BYTE_TERMS, CostTerm
from pipeline.spec.problem import Problem
from pipeline.spec.profile import LEADING_ROLES, WEIGHT_GRADIENT_SHARE
from pipeline.spec.runtime import Runtime
from pipeline.spec.units import DTYPE_BYTES

# Gradient and Adam bytes per parameter (Megatron-LM, docs/user-guide/features/dist_optimizer.md).
_MEGATRON_STATE_BYTES = {"bf16": (4, 12), "fp16": (2, 16), "fp32": (4, 8)}
_LEAST_STRETCH = 0.1
"""No correction takes a block's time below this share of itself."""


class Blocks(NamedTuple):
    """`BlockCost` as arrays. NaN stands for a figure that the profile does not have."""

    forward_us: Floats
    backward_us: Floats
    output_bytes: Floats
    weight_bytes: Floats
    activation_bytes: Floats
    workspace_bytes: Floats
    optimizer_us: Floats
    expert_weight_bytes: Floats
    selective_us: Floats
    selective_bytes: Floats
    expert_us: Floats
    expert_activation_bytes: Floats
    overlap_us: Floats
    weight_gradient_us: Floats


class Layouts(NamedTuple):
    """`Layout` as columns of [layout, 1]."""

    tp: Floats
    sp: Floats
    cp: Floats
    ep: Floats
    etp: Floats
    pp: Floats
    vpp: Floats
    dp: Floats
    micro_batch: Floats
    zero: Floats
    selective: Floats
    overlap: Floats


class Replicas(NamedTuple):
    """A data-parallel group: its size, and seconds per byte of each collective over it."""

    size: Floats
    all_reduce: Floats
    reduce_scatter: Floats
    all_gather: Floats


class Grids(NamedTuple):
    dense: Replicas
    expert: Replicas
    tied_s_per_byte: Floats
    """The all-reduce between the two copies of a tied embedding; 0 where there is none."""


def state_bytes(dtype: str, runtime: Runtime) -> tuple[float, float, float]:
    """Weight, gradient and optimizer bytes per parameter, before sharding."""
    gradient, optimizer = _MEGATRON_STATE_BYTES[dtype]
    return (
        DTYPE_BYTES[dtype],
        gradient if runtime.gradient_bytes is None else runtime.gradient_bytes,
        optimizer if runtime.optimizer_bytes is None else runtime.optimizer_bytes,
    )


def boundary_bytes(chain: Chain, blocks: Blocks) -> Floats:
    """[layout, 1]: the hidden state that a layer takes in, and that a stage sends on."""
    return np.asarray(blocks.output_bytes[:, : chain.layer_kinds].max(axis=1, keepdims=True))


def sent_bytes(runtime: Runtime, chain: Chain, blocks: Blocks, layouts: Layouts) -> Floats:
    """[layout, 1]: what each rank sends to the next stage."""
    split_over = np.where(layouts.sp, 1, layouts.tp) if runtime.splits_sends else 1
    return np.asarray(boundary_bytes(chain, blocks) / split_over)


def block_terms(
    problem: Problem, chain: Chain, blocks: Blocks, layouts: Layouts, grids: Grids, micro_batches: Floats
) -> Floats:
    """[layout, kind, CostTerm]"""
    terms = np.zeros((*blocks.forward_us.shape, len(CostTerm)))
    trained = np.array([not kind.frozen for kind in chain.kinds])
    _add_compute(terms, problem, blocks, layouts, trained)
    _add_activations(terms, problem, chain, blocks, layouts, trained)
    weight_bytes = _weights_held(problem, chain, blocks, layouts)
    parameters = weight_bytes / DTYPE_BYTES[problem.profile.dtype]
    expert = _given(blocks.expert_weight_bytes) / DTYPE_BYTES[problem.profile.dtype]
    expert = np.minimum(expert, parameters)
    for share, replicas in ((parameters - expert, grids.dense), (expert, grids.expert)):
        _add_state(terms, problem, blocks, layouts, share, replicas, trained)
        terms[..., CostTerm.SYNC_S] += _sync_s(problem, layouts, share * trained, replicas, micro_batches)
    _hide_sync(terms, problem.runtime, layouts, micro_batches)
    _add_replica_wait(terms, problem, layouts, micro_batches)
    _add_shared_table(terms, problem, chain, parameters * trained, grids)
    _add_gathered(terms, problem, layouts, parameters, trained)
    if problem.runtime.placeholder_gradients and problem.profile.source == "estimated":
        _add_placeholders(terms, chain, blocks)
    terms[..., CostTerm.WEIGHT_GRADIENT_S] = terms[..., CostTerm.BACKWARD_S] * _weight_gradient_share(blocks)
    terms[..., BYTE_TERMS] = np.rint(terms[..., BYTE_TERMS])
    return terms


def _given(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0.0, values)


def _weight_gradient_share(blocks: Blocks) -> Floats:
    share = np.minimum(blocks.weight_gradient_us / np.maximum(blocks.backward_us, 1e-12), 1)
    return np.where(np.isnan(share), WEIGHT_GRADIENT_SHARE, share)


def _extra_routed(problem: Problem, layouts: Layouts) -> Floats:
    """Uneven routing loads the busiest rank, with at most its group's tokens, and all wait for it."""
    return np.asarray(np.minimum(problem.job.imbalance, layouts.ep) - 1.0)


def _add_compute(terms: Floats, problem: Problem, blocks: Blocks, layouts: Layouts, trained: Floats) -> None:
    both_us = blocks.forward_us + blocks.backward_us
    change_us = _extra_routed(problem, layouts) * _given(blocks.expert_us)
    change_us -= layouts.overlap * _given(blocks.overlap_us)
    runtime, attention_us = problem.runtime, _given(blocks.selective_us)
    # Attention is timed in the forward pass only; it is taken to have the same share of the backward one.
    change_us += (runtime.attention_scale - 1) * both_us * attention_us / np.maximum(blocks.forward_us, 1e-12)
    scale = 1e-6 * runtime.compute_scale * (1 + runtime.straggling * log2(problem.job.nodes))
    stretch = scale + (scale * change_us + runtime.block_overhead_s) / np.maximum(both_us, 1e-12)
    stretch = np.maximum(stretch, scale * _LEAST_STRETCH)
    terms[..., CostTerm.FORWARD_S] = blocks.forward_us * stretch
    terms[..., CostTerm.BACKWARD_S] = blocks.backward_us * stretch * trained
    terms[..., CostTerm.SELECTIVE_S] = (
        attention_us * runtime.attention_scale * scale * layouts.selective * trained
    )


def _add_activations(
    terms: Floats, problem: Problem, chain: Chain, blocks: Blocks, layouts: Layouts, trained: Floats
) -> None:
    scale = problem.runtime.activation_scale
    saved = blocks.activation_bytes + _extra_routed(problem, layouts) * _given(blocks.expert_activation_bytes)
    saved = saved * scale * trained
    rebuilt = np.minimum(_given(blocks.selective_bytes) * scale * layouts.selective, saved)
    terms[..., CostTerm.ACTIVATION_BYTES] = saved - rebuilt
    terms[..., CostTerm.DROPPED_BYTES] = np.maximum(saved - rebuilt - boundary_bytes(chain, blocks), 0)
    terms[..., CostTerm.WORKING_BYTES] = rebuilt
    terms[..., CostTerm.WORKSPACE_BYTES] = blocks.workspace_bytes * scale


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
) -> None:
    weight, gradient, optimizer = state_bytes(problem.profile.dtype, problem.runtime)

    def held(sharded_from: int) -> Floats:
        return np.asarray(parameters / np.where(layouts.zero >= sharded_from, replicas.size, 1))

    terms[..., CostTerm.WEIGHT_BYTES] += held(3) * weight
    runtime = problem.runtime
    buffers = np.where(layouts.zero == 0, runtime.replica_buffer_bytes, runtime.shard_buffer_bytes)
    terms[..., CostTerm.GRADIENT_BYTES] += held(2) * (gradient + buffers * (replicas.size > 1)) * trained
    terms[..., CostTerm.OPTIMIZER_BYTES] += held(1) * optimizer * trained
    timed = blocks.optimizer_us * 1e-6 * weight / np.maximum(blocks.weight_bytes, 1)
    per_parameter = np.where(np.isnan(timed), problem.runtime.optimizer_s_per_parameter, timed)
    terms[..., CostTerm.OPTIMIZER_S] += held(1) * per_parameter * trained * runtime.compute_scale


def _sync_s(
    problem: Problem, layouts: Layouts, parameters: Floats, replicas: Replicas, micro_batches: Floats
) -> Floats:
    """From ZeRO 2 gradients leave after every micro-batch; at ZeRO 3 weights arrive for both its passes."""
    weight, gradient, _ = state_bytes(problem.profile.dtype, problem.runtime)
    scatters = np.where(layouts.zero >= 2, micro_batches, 1)
    gathers = np.where(layouts.zero == 3, 2 * micro_batches, 1)
    sharded = scatters * gradient * replicas.reduce_scatter + gathers * weight * replicas.all_gather
    sharded = sharded * np.where(layouts.zero == 1, problem.runtime.sharded_sync_scale, 1)
    per_parameter = np.where(layouts.zero == 0, gradient * replicas.all_reduce, sharded)
    return np.asarray(parameters * per_parameter * problem.runtime.sync_scale)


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
    dense_bytes = (blocks.weight_bytes - _given(blocks.expert_weight_bytes))[:, : chain.layer_kinds]
    after_embedding = np.array([kind.role not in LEADING_ROLES for kind in chain.kinds])
    terms[..., CostTerm.WORKSPACE_BYTES] += dense_bytes.max(axis=1, keepdims=True) * after_embedding


def _add_gathered(
    terms: Floats, problem: Problem, layouts: Layouts, parameters: Floats, trained: Floats
) -> None:
    """A sharded block's gradients are whole while it runs; at ZeRO 3 so are its weights and the next's."""
    weight, gradient, _ = state_bytes(problem.profile.dtype, problem.runtime)
    whole = gradient * trained * (layouts.zero >= 2) + 2 * weight * (layouts.zero == 3)
    terms[..., CostTerm.WORKSPACE_BYTES] += parameters * whole * (layouts.dp * layouts.cp > 1)
