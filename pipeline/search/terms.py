"""The physics of one block under a layout: compute, training state, and gradient traffic.

Each function works on arrays of [layout, kind of block].
"""

from collections.abc import Sequence
from functools import lru_cache
from math import log2
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Chain, Floats
from pipeline.search.layout_costs import BYTE_TERMS, CostTerm
from pipeline.search.transients import keep_transients_apart
from pipeline.spec.problem import Problem
from pipeline.spec.profile import LAYER_ROLES, LEADING_ROLES, WEIGHT_GRADIENT_SHARE
from pipeline.spec.runtime import Runtime
from pipeline.spec.strategy import DISPATCHERS, OFFLOADED_MODULES, RECOMPUTE_MODULES, Layout
from pipeline.spec.units import DTYPE_BYTES

# Gradient and Adam bytes per parameter (Megatron-LM, docs/user-guide/features/dist_optimizer.md).
_MEGATRON_STATE_BYTES = {"bf16": (4, 12), "fp16": (2, 16), "fp32": (4, 8)}
_FP32_BYTES = 4
_LEAST_STRETCH = 0.1
"""No correction takes a block's time below this share of itself."""
_OFFLOAD_DRAG = 0.1
"""The share of an offload's time that shows even beside compute: it takes memory bandwidth and host calls."""
_LEAST_SHARDED_PARAMETERS = 100_000
"""A smaller block, such as the final norm, travels with its neighbour."""
MODULE_FIGURES = {name: name for name in RECOMPUTE_MODULES} | {
    "core_attn": "selective", "mlp": "feed_forward", "moe": "feed_forward"
}  # fmt: skip
"""How the fields of `BlockCost` begin that describe each module."""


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
    layernorm_us: Floats
    layernorm_bytes: Floats
    moe_act_us: Floats
    moe_act_bytes: Floats
    mla_up_proj_us: Floats
    mla_up_proj_bytes: Floats
    shared_experts_us: Floats
    shared_experts_bytes: Floats
    feed_forward_us: Floats
    feed_forward_bytes: Floats
    ep_overlap_us: Floats
    allgather_us: Floats
    deepep_us: Floats
    hybridep_us: Floats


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
    ep_overlap: Floats
    overlaps_tp: Floats
    offloads_optimizer: Floats
    offloads_parameters: Floats
    offloaded_layers: Floats
    """As a share of all layers."""
    offloaded_modules: Floats
    """As a share of the two that can be."""
    modules: dict[str, Floats]
    dispatchers: dict[str, Floats]
    """By name, 1 for the layouts that use it. A name that none uses is left out."""


_NUMBERS = Layouts._fields[: Layouts._fields.index("overlaps_tp")]


def layout_columns(layouts: Sequence[Layout], layers: int) -> Layouts:
    axes = dict(zip(Layout._fields, zip(*layouts, strict=True), strict=True))
    choices = ("overlap", "tp_overlap", "selective", "recompute_modules", "dispatcher", "offload", "pp")
    rows = [_choices(layers, *row) for row in zip(*(axes[name] for name in choices), strict=True)]
    overlaps_tp, optimizer, parameters, by_layer, by_module, *switches = np.array(rows, np.float64).T[
        :, :, None
    ]
    used = {name: on for name, on in zip(RECOMPUTE_MODULES + DISPATCHERS, switches, strict=True) if on.any()}
    return Layouts(
        **{name: np.array(axes[name], np.float64)[:, None] for name in _NUMBERS},
        overlaps_tp=overlaps_tp,
        offloads_optimizer=optimizer,
        offloads_parameters=parameters,
        offloaded_layers=by_layer,
        offloaded_modules=by_module,
        modules={name: on for name, on in used.items() if name in RECOMPUTE_MODULES},
        dispatchers={name: on for name, on in used.items() if name in DISPATCHERS},
    )


@lru_cache(maxsize=4096)
def _choices(
    layers: int,
    overlap: bool,
    tp_overlap: bool | None,
    selective: bool,
    modules: str,
    dispatcher: str | None,
    offload: str,
    pp: int,
) -> tuple[float, ...]:
    layout = Layout(
        pp=pp,
        selective=selective,
        overlap=overlap,
        tp_overlap=tp_overlap,
        recompute_modules=modules,
        offload=offload,
    )
    # `moe` takes in the modules inside it.
    recomputed = set(layout.modules) - ({"moe_act", "shared_experts"} if "moe" in layout.modules else set())
    return (
        layout.overlaps_tp,
        offload in ("optimizer", "parameters"),
        offload == "parameters",
        layout.offloaded_layers(layers) / layers,
        len(layout.offloaded_modules) / len(OFFLOADED_MODULES),
        *(name in recomputed for name in RECOMPUTE_MODULES),
        *(name == dispatcher for name in DISPATCHERS),
    )


class Replicas(NamedTuple):
    """A data-parallel group: its size, and seconds per byte of each collective over it."""

    size: Floats
    ring_hops: Floats
    """The steps of a ring that crosses the network; 0 for one that does not."""
    all_reduce: Floats
    reduce_scatter: Floats
    all_gather: Floats


class Grids(NamedTuple):
    dense: Replicas
    expert: Replicas
    tied_s_per_byte: Floats
    """The all-reduce between the two copies of a tied embedding; 0 where there is none."""


class State(NamedTuple):
    """Bytes per parameter, for each kind of block."""

    weight: Floats
    low_copies: Floats
    """Those beside the 16-bit weights, or all of them where they take their place."""
    replaces_weight: Floats
    gathered: Floats
    gradient: float
    optimizer: Floats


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
    _add_compute(terms, problem, blocks, layouts, trained, micro_batches)
    _add_activations(terms, problem, chain, blocks, layouts, trained)
    weight_bytes = _weights_held(problem, chain, blocks, layouts)
    parameters = weight_bytes / DTYPE_BYTES[problem.profile.dtype]
    expert = _given(blocks.expert_weight_bytes) / DTYPE_BYTES[problem.profile.dtype]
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
    _add_expert_buffers(terms, problem, chain, blocks, layouts)
    if problem.runtime.placeholder_gradients and problem.profile.source == "estimated":
        _add_placeholders(terms, chain, blocks)
    terms[..., CostTerm.WORKSPACE_BYTES] += runtime.bucket_bytes * (layouts.dp > 1)
    if runtime.transients_apart:
        # FSDP2 fetches the last layer only when the loss has freed its buffers.
        is_early = (layouts.zero == 3) & (layouts.dp * layouts.cp > 1) & (not runtime.fsdp2)
        prefetched = (parameters * state.gathered * is_early)[:, : chain.layer_kinds].max(axis=1)
        once = (micro_batches == 1) & (layouts.pp == 1) & runtime.fsdp2
        keep_transients_apart(terms, chain, prefetched, once[:, 0].astype(np.float64))
    terms[..., CostTerm.WEIGHT_GRADIENT_S] = terms[..., CostTerm.BACKWARD_S] * _weight_gradient_share(blocks)
    terms[..., BYTE_TERMS] = np.rint(terms[..., BYTE_TERMS])
    return terms


def _updated_shares(problem: Problem, chain: Chain) -> tuple[Floats, Floats]:
    """For each kind of block, the parameters that learn over those that it holds: dense, and of experts."""
    runtime = problem.runtime
    if runtime.adapter_share is None:
        trained = np.array([float(not kind.frozen) for kind in chain.kinds])
        return trained, trained
    is_layer = np.array([float(kind.role in (*LAYER_ROLES, "mtp")) for kind in chain.kinds])
    return is_layer * runtime.adapter_share, is_layer * runtime.expert_adapter_share


def _given(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0.0, values)


def _weight_gradient_share(blocks: Blocks) -> Floats:
    share = np.minimum(blocks.weight_gradient_us / np.maximum(blocks.backward_us, 1e-12), 1)
    return np.where(np.isnan(share), WEIGHT_GRADIENT_SHARE, share)


def _extra_routed(problem: Problem, layouts: Layouts) -> Floats:
    """Uneven routing loads the busiest rank, with at most its group's tokens, and all wait for it."""
    return np.asarray(np.minimum(problem.job.imbalance, layouts.ep) - 1.0)


def _recomputed(blocks: Blocks, layouts: Layouts, unit: str) -> Floats:
    """The time that selective recompute reruns, or the bytes that it drops, but for attention's."""
    total, is_moe = np.zeros_like(blocks.forward_us), _given(blocks.expert_weight_bytes) > 0
    for name, used in layouts.modules.items():
        if name != "core_attn":
            applies = is_moe if name == "moe" else ~is_moe if name == "mlp" else True
            total += used * applies * _given(getattr(blocks, f"{MODULE_FIGURES[name]}_{unit}"))
    return total


def _dispatch_change_us(
    problem: Problem, blocks: Blocks, layouts: Layouts, micro_batches: Floats
) -> tuple[Floats, Floats]:
    """What the dispatcher changes in forward plus backward, and what expert overlap then hides."""
    both_us, change_us = blocks.forward_us + blocks.backward_us, np.zeros_like(blocks.forward_us)
    for name, used in layouts.dispatchers.items():
        if name != "alltoall":
            change_us += used * _given(getattr(blocks, f"{name}_us") - both_us)
    # Below 0 where the host is the limit: overlap then costs time.
    traffic_us = _given(both_us + change_us - blocks.ep_overlap_us)
    # A forward pass is paired with another micro-batch's backward pass, so the warm-up has no partner.
    alone = np.where(layouts.pp > 1, layouts.pp * (1 + 1 / layouts.vpp), 1)
    paired = np.maximum(1 - alone / np.maximum(micro_batches, 1), 0)
    hidden_us = (
        problem.runtime.ep_overlap_hidden * paired * np.minimum(traffic_us, _given(blocks.ep_overlap_us))
    )
    hidden_us = np.minimum(hidden_us, traffic_us)
    return change_us, layouts.ep_overlap * hidden_us


def _add_compute(
    terms: Floats, problem: Problem, blocks: Blocks, layouts: Layouts, trained: Floats, micro_batches: Floats
) -> None:
    both_us = blocks.forward_us + blocks.backward_us
    dispatcher_us, hidden_us = _dispatch_change_us(problem, blocks, layouts, micro_batches)
    expert_us = np.maximum(_given(blocks.expert_us) + dispatcher_us, 0)
    change_us = _extra_routed(problem, layouts) * expert_us + dispatcher_us - hidden_us
    change_us -= layouts.overlaps_tp * _given(blocks.overlap_us)
    runtime, attention_us = problem.runtime, _given(blocks.selective_us)
    # Attention is timed in the forward pass only; it is taken to have the same share of the backward one.
    change_us += (runtime.attention_scale - 1) * both_us * attention_us / np.maximum(blocks.forward_us, 1e-12)
    scale = 1e-6 * runtime.compute_scale * (1 + runtime.straggling * log2(problem.job.nodes))
    stretch = scale + (scale * change_us + runtime.block_overhead_s) / np.maximum(both_us, 1e-12)
    stretch = np.maximum(stretch, scale * _LEAST_STRETCH)
    terms[..., CostTerm.FORWARD_S] = blocks.forward_us * stretch
    terms[..., CostTerm.BACKWARD_S] = blocks.backward_us * stretch * trained
    rerun_s = attention_us * runtime.attention_scale * scale * layouts.modules.get("core_attn", 0)
    terms[..., CostTerm.SELECTIVE_S] = (rerun_s + _recomputed(blocks, layouts, "us") * stretch) * trained


def _add_activations(
    terms: Floats, problem: Problem, chain: Chain, blocks: Blocks, layouts: Layouts, trained: Floats
) -> None:
    scale, extra = problem.runtime.activation_scale, _extra_routed(problem, layouts)
    saved = (blocks.activation_bytes + extra * _given(blocks.expert_activation_bytes)) * scale * trained
    dropped = _given(blocks.selective_bytes) * layouts.modules.get("core_attn", 0)
    dropped = dropped + _recomputed(blocks, layouts, "bytes")
    if "moe" in layouts.modules:
        dropped += layouts.modules["moe"] * extra * _given(blocks.expert_activation_bytes)
    rebuilt = np.minimum(dropped * scale, saved)
    offloaded, returned = _add_offload(terms, problem, chain, blocks, layouts, saved - rebuilt)
    kept = saved - rebuilt - offloaded
    terms[..., CostTerm.ACTIVATION_BYTES] = kept
    terms[..., CostTerm.DROPPED_BYTES] = np.maximum(kept - boundary_bytes(chain, blocks), 0)
    terms[..., CostTerm.WORKING_BYTES] = rebuilt + returned
    terms[..., CostTerm.WORKSPACE_BYTES] = blocks.workspace_bytes * scale


def _add_offload(
    terms: Floats, problem: Problem, chain: Chain, blocks: Blocks, layouts: Layouts, kept: Floats
) -> tuple[Floats, Floats]:
    """Adds its time. Returns the bytes that the host keeps, and those that are on their way at once.

    Offloading some of the layers is priced as offloading that share of each, since the copies of those
    layers run beside the compute of all.
    """
    if not (layouts.offloaded_layers.any() or layouts.offloaded_modules.any()):
        return np.zeros(()), np.zeros(())
    whole = kept * (np.arange(len(chain.kinds)) < chain.layer_kinds)
    inputs = np.minimum(_given(blocks.expert_activation_bytes) - _given(blocks.moe_act_bytes), whole)
    by_module = layouts.offloaded_modules * inputs * (1 - layouts.modules.get("moe", 0))
    offloaded = layouts.offloaded_layers * whole + by_module
    copy_s = offloaded / problem.runtime.host_bytes_per_s
    for term in (CostTerm.FORWARD_S, CostTerm.BACKWARD_S):
        compute_s = terms[..., term]
        terms[..., term] = np.maximum(compute_s, copy_s) + _OFFLOAD_DRAG * np.minimum(compute_s, copy_s)
    # Layers come back into the room that the others leave, but two are always on the device.
    short = np.maximum(2 - chain.layers * (1 - layouts.offloaded_layers), 0) * (layouts.offloaded_layers > 0)
    return offloaded, short * whole + 2 * by_module


def _add_expert_buffers(
    terms: Floats, problem: Problem, chain: Chain, blocks: Blocks, layouts: Layouts
) -> None:
    """Expert overlap has one more chunk in flight (at pp 1, a layer). An all-gather holds all ep's tokens."""
    layers = np.where(layouts.pp > 1, np.ceil(chain.layers / (layouts.pp * layouts.vpp)), 1)
    saved = terms[:, : chain.layer_kinds, CostTerm.ACTIVATION_BYTES].max(axis=1, keepdims=True)
    terms[..., CostTerm.WORKSPACE_BYTES] += layouts.ep_overlap * layers * saved
    if "allgather" in layouts.dispatchers:
        gathered = (
            2 * layouts.ep * layouts.etp * blocks.output_bytes * (_given(blocks.expert_weight_bytes) > 0)
        )
        terms[..., CostTerm.WORKSPACE_BYTES] += layouts.dispatchers["allgather"] * gathered
    if "hybridep" in layouts.dispatchers:
        # It keeps room, for the whole run, for every token of its group to choose one rank.
        shape, group = problem.profile.shape, layouts.ep * layouts.etp
        width = (shape.experts.latent or shape.hidden) / shape.hidden if shape and shape.experts else 1
        room = (group > 1) * group * width * boundary_bytes(chain, blocks)
        terms[..., CostTerm.WORKSPACE_BYTES] += layouts.dispatchers["hybridep"] * room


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
    dense_bytes = (blocks.weight_bytes - _given(blocks.expert_weight_bytes))[:, : chain.layer_kinds]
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
