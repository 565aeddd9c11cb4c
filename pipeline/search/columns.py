"""Blocks, layouts and their data-parallel groups as arrays, so that many layouts are priced at once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.search.chain import Chain, Floats
from pipeline.spec.strategy import DISPATCHERS, OFFLOADED_MODULES, RECOMPUTE_MODULES, Layout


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


def given(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0.0, values)


def boundary_bytes(chain: Chain, blocks: Blocks) -> Floats:
    """[layout, 1]: the hidden state that a layer takes in, and that a stage sends on."""
    return np.asarray(blocks.output_bytes[:, : chain.layer_kinds].max(axis=1, keepdims=True))
