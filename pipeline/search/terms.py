"""The cost terms of one block under a layout: compute and activations here, its state in `state_terms`.

Each function works on arrays of [layout, kind of block].
"""

from math import log2

import numpy as np

from pipeline.search.chain import Chain, Floats
from pipeline.search.columns import Blocks, Grids, Layouts, boundary_bytes, given
from pipeline.search.layout_costs import BYTE_TERMS, CostTerm
from pipeline.search.state_terms import add_state_terms
from pipeline.spec.problem import Problem
from pipeline.spec.profile import WEIGHT_GRADIENT_SHARE
from pipeline.spec.runtime import Runtime
from pipeline.spec.strategy import RECOMPUTE_MODULES

_LEAST_STRETCH = 0.1
"""No correction takes a block's time below this share of itself."""
_OFFLOAD_DRAG = 0.1
"""The share of an offload's time that shows even beside compute: it takes memory bandwidth and host calls."""
MODULE_FIGURES = {name: name for name in RECOMPUTE_MODULES} | {
    "core_attn": "selective", "mlp": "feed_forward", "moe": "feed_forward"
}  # fmt: skip
"""How the fields of `BlockCost` begin that describe each module."""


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
    _add_expert_buffers(terms, problem, chain, blocks, layouts)
    add_state_terms(terms, problem, chain, blocks, layouts, grids, micro_batches)
    terms[..., CostTerm.WEIGHT_GRADIENT_S] = terms[..., CostTerm.BACKWARD_S] * _weight_gradient_share(blocks)
    terms[..., BYTE_TERMS] = np.rint(terms[..., BYTE_TERMS])
    return terms


def _weight_gradient_share(blocks: Blocks) -> Floats:
    share = np.minimum(blocks.weight_gradient_us / np.maximum(blocks.backward_us, 1e-12), 1)
    return np.where(np.isnan(share), WEIGHT_GRADIENT_SHARE, share)


def _extra_routed(problem: Problem, layouts: Layouts) -> Floats:
    """Uneven routing loads the busiest rank, with at most its group's tokens, and all wait for it."""
    return np.asarray(np.minimum(problem.job.imbalance, layouts.ep) - 1.0)


def _recomputed(blocks: Blocks, layouts: Layouts, unit: str) -> Floats:
    """The time that selective recompute reruns, or the bytes that it drops, but for attention's."""
    total, is_moe = np.zeros_like(blocks.forward_us), given(blocks.expert_weight_bytes) > 0
    for name, used in layouts.modules.items():
        if name != "core_attn":
            applies = is_moe if name == "moe" else ~is_moe if name == "mlp" else True
            total += used * applies * given(getattr(blocks, f"{MODULE_FIGURES[name]}_{unit}"))
    return total


def _dispatch_change_us(
    problem: Problem, blocks: Blocks, layouts: Layouts, micro_batches: Floats
) -> tuple[Floats, Floats]:
    """What the dispatcher changes in forward plus backward, and what expert overlap then hides."""
    both_us, change_us = blocks.forward_us + blocks.backward_us, np.zeros_like(blocks.forward_us)
    for name, used in layouts.dispatchers.items():
        if name != "alltoall":
            change_us += used * given(getattr(blocks, f"{name}_us") - both_us)
    # Below 0 where the host is the limit: overlap then costs time.
    traffic_us = given(both_us + change_us - blocks.ep_overlap_us)
    # A forward pass is paired with another micro-batch's backward pass, so the warm-up has no partner.
    alone = np.where(layouts.pp > 1, layouts.pp * (1 + 1 / layouts.vpp), 1)
    paired = np.maximum(1 - alone / np.maximum(micro_batches, 1), 0)
    hidden_us = (
        problem.runtime.ep_overlap_hidden * paired * np.minimum(traffic_us, given(blocks.ep_overlap_us))
    )
    hidden_us = np.minimum(hidden_us, traffic_us)
    return change_us, layouts.ep_overlap * hidden_us


def _add_compute(
    terms: Floats, problem: Problem, blocks: Blocks, layouts: Layouts, trained: Floats, micro_batches: Floats
) -> None:
    both_us = blocks.forward_us + blocks.backward_us
    dispatcher_us, hidden_us = _dispatch_change_us(problem, blocks, layouts, micro_batches)
    expert_us = np.maximum(given(blocks.expert_us) + dispatcher_us, 0)
    change_us = _extra_routed(problem, layouts) * expert_us + dispatcher_us - hidden_us
    change_us -= layouts.overlaps_tp * given(blocks.overlap_us)
    runtime, attention_us = problem.runtime, given(blocks.selective_us)
    # Attention is timed in the forward pass only; it is taken to have the same share of the backward one.
    change_us += (runtime.attention_scale - 1) * both_us * attention_us / np.maximum(blocks.forward_us, 1e-12)
    scale = 1e-6 * runtime.compute_scale * (1 + runtime.straggling * log2(problem.job.nodes))
    stretch = scale + (scale * change_us + runtime.block_overhead_s) / np.maximum(both_us, 1e-12)
    stretch = np.maximum(stretch, scale * _LEAST_STRETCH)
    terms[..., CostTerm.FORWARD_S] = blocks.forward_us * stretch
    terms[..., CostTerm.BACKWARD_S] = blocks.backward_us * stretch * trained
    recompute_s = attention_us * runtime.attention_scale * scale * layouts.modules.get("core_attn", 0)
    terms[..., CostTerm.SELECTIVE_S] = (recompute_s + _recomputed(blocks, layouts, "us") * stretch) * trained


def _add_activations(
    terms: Floats, problem: Problem, chain: Chain, blocks: Blocks, layouts: Layouts, trained: Floats
) -> None:
    scale, extra = problem.runtime.activation_scale, _extra_routed(problem, layouts)
    saved = (blocks.activation_bytes + extra * given(blocks.expert_activation_bytes)) * scale * trained
    dropped = given(blocks.selective_bytes) * layouts.modules.get("core_attn", 0)
    dropped = dropped + _recomputed(blocks, layouts, "bytes")
    if "moe" in layouts.modules:
        dropped += layouts.modules["moe"] * extra * given(blocks.expert_activation_bytes)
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
    inputs = np.minimum(given(blocks.expert_activation_bytes) - given(blocks.moe_act_bytes), whole)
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
            2 * layouts.ep * layouts.etp * blocks.output_bytes * (given(blocks.expert_weight_bytes) > 0)
        )
        terms[..., CostTerm.WORKSPACE_BYTES] += layouts.dispatchers["allgather"] * gathered
    if "hybridep" in layouts.dispatchers:
        # It keeps room, for the whole run, for every token of its group to choose one rank.
        shape, group = problem.profile.shape, layouts.ep * layouts.etp
        width = (shape.experts.latent or shape.hidden) / shape.hidden if shape and shape.experts else 1
        room = (group > 1) * group * width * boundary_bytes(chain, blocks)
        terms[..., CostTerm.WORKSPACE_BYTES] += layouts.dispatchers["hybridep"] * room
