"""The forward passes that serve a batch, read from the table of operations.

What a pass asks of the hardware is worked out once, at the spec sheet's peaks. `seconds` then applies an
engine's constants to whole arrays, so that an estimate and a fit to hundreds of runs share one formula.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.analytic.inference_weights import PEAK_OF, products, weight_width
from pipeline.analytic.links import nodes_spanned, reached
from pipeline.analytic.operations import block_table
from pipeline.analytic.parameters import UNPADDED
from pipeline.analytic.table import Op, Table, Transfer, Work, share
from pipeline.spec.device import Device
from pipeline.spec.inference import SHARES, Deployment, EngineConstants
from pipeline.spec.model import Model, distinct_blocks
from pipeline.spec.profile import LAYER_ROLES, Block, LinkOp, Sharding
from pipeline.spec.units import DTYPE_BYTES

_PARTS = {
    "attention_projections": "attention",
    "attention_core": "attention",
    "recurrent": "attention",
    "indexer": "attention",
    "residual": "norm",
} | dict.fromkeys(("router", "routed_experts", "shared_experts", "expert_projections"), "mlp")
_DECODE_SAMPLES = 8
_WIDEST_REREAD = 8
"""A kernel serves more query heads than this from one read."""


class Demand(NamedTuple):
    """Seconds at the hardware's peaks; from `steps` on, how often each of the engine's delays is paid."""

    compute_s: float = 0
    memory_s: float = 0
    reread_s: float = 0
    intra_node_s: float = 0
    inter_node_s: float = 0
    known_latency_s: float = 0
    """Where a device file gives its own latencies."""
    steps: float = 0
    layers: float = 0
    sequences: float = 0
    context_tokens: float = 0
    collectives: float = 0
    intra_node_hops: float = 0
    inter_node_hops: float = 0


class Task(NamedTuple):
    """An operation, a transfer or an overhead, and how many times it lies on the path of a pass."""

    name: str
    part: str
    repeats: float
    demand: Demand
    flops: float = 0
    moved_bytes: float = 0


class Pass(NamedTuple):
    tokens: int
    cached_tokens: int
    weight: float = 1
    """The share of a phase's passes that this one stands for."""


class Terms(NamedTuple):
    compute_s: NDArray[np.float64]
    memory_s: NDArray[np.float64]
    link_s: NDArray[np.float64]
    latency_s: NDArray[np.float64]

    @property
    def seconds(self) -> NDArray[np.float64]:
        # Arithmetic and memory traffic overlap, but not perfectly: the roofline's corner is rounded.
        return np.hypot(self.compute_s, self.memory_s) + self.link_s + self.latency_s


def demands(tasks: Sequence[Task]) -> NDArray[np.float64]:
    """One row for each field of `Demand`, and one column for each task, its count included."""
    counts = np.array([task.repeats for task in tasks], dtype=float)
    return np.ascontiguousarray(np.array([task.demand for task in tasks], dtype=float).T * counts)


def terms(demand: NDArray[np.float64], constants: EngineConstants) -> Terms:
    compute_s, memory_s, reread_s, intra_s, inter_s, known_latency_s = demand[: Demand._fields.index("steps")]
    delays = list(zip(EngineConstants._fields, constants, strict=True))[len(SHARES) :]
    delays_s = np.array([delay * (1e-9 if name.endswith("_ns") else 1e-6) for name, delay in delays])
    return Terms(
        compute_s / constants.flops_efficiency,
        (memory_s + constants.cache_reread * reread_s) / constants.memory_efficiency,
        np.maximum(intra_s / constants.intra_node_efficiency, inter_s / constants.inter_node_efficiency),
        known_latency_s + delays_s @ demand[-len(delays) :],
    )


def prefill_pass(deployment: Deployment) -> Pass:
    return Pass(deployment.seq_len, 0)


def decode_passes(deployment: Deployment) -> list[Pass]:
    """Passes whose weighted mean is that of all later tokens. One is enough while the cost is linear."""
    steps, window, indexer = (
        max(1, deployment.generate_len - 1),
        deployment.model.window,
        deployment.model.indexer,
    )
    limits = (window.size if window else 0, indexer.top_k if indexer else 0)
    is_linear = deployment.kv_cache and not any(
        deployment.seq_len < size < deployment.total_len for size in limits
    )
    samples = 1 if is_linear else min(steps, _DECODE_SAMPLES)
    before = [deployment.seq_len + int((index + 0.5) * steps / samples) for index in range(samples)]
    if deployment.kv_cache:
        return [Pass(1, tokens, 1 / samples) for tokens in before]
    return [Pass(tokens + 1, 0, 1 / samples) for tokens in before]


def micro_batch(deployment: Deployment, batch: int) -> int:
    """Of one attention rank. A pipeline cuts it into one part for each stage, so that all have work."""
    return share(batch, deployment.pp * deployment.attention_dp)


@lru_cache(maxsize=64)
def served_blocks(model: Model) -> tuple[Block, ...]:
    """Each kind of block once, with its whole count. MTP is for training, and no images are served."""
    return tuple(block for block in distinct_blocks(model.blocks()) if block.role != "mtp")


def forward_table(deployment: Deployment, block: Block, batch: int, step: Pass) -> Table:
    """A block's table with sizes at the deployment's widths. Only a sequence's last token needs logits."""
    tokens = 1 if block.role in ("final_norm", "head") else step.tokens
    sharding = Sharding(
        tp=deployment.tp, sp=deployment.sp, ep=deployment.ep, etp=deployment.stage_devices // deployment.ep
    )
    width = DTYPE_BYTES.get(deployment.dtype, 2)
    work = Work(batch, tokens, sharding, width, UNPADDED, cached_tokens=step.cached_tokens)
    table = block_table(deployment.model, block, work)
    table.operations = [
        op._replace(moved_bytes=op.moved_bytes * deployment.norm_bytes / width) if op.part == "norm" else op
        for op in table.operations
        if op.name != "loss"
    ]
    table.transfers = [
        transfer for transfer in table.transfers if transfer.forward and transfer.name != "loss"
    ]
    if block.role == "moe_layer" and deployment.ep * deployment.attention_dp > 1:
        _reroute_experts(table, deployment)
    return table


def _reroute_experts(table: Table, deployment: Deployment) -> None:
    """The ranks of a tp group all hold every token, so only attention dp needs an all-to-all."""
    model, ep, ranks = deployment.model, deployment.ep, deployment.stage_devices
    assert model.experts, "only a model with experts has such a layer"
    table.transfers = [each for each in table.transfers if each.axis == "tp" and each.name != "experts_down"]
    if not model.experts.shared_ffn_hidden:
        table.leave("experts_down", model.hidden)
    if deployment.attention_dp > 1:
        # A token is sent once to each device that holds one of its experts, or a slice of one.
        copies = reached(ep, model.experts.top_k) * ranks / ep
        size = table.rows / deployment.tp * copies * (model.experts.latent or model.hidden)
        table.transfer(
            Transfer("dispatch", "ep", "all_to_all", ranks, 1, size * table.work.element_bytes, 2, 0)
        )


def cache_read_bytes(deployment: Deployment, op: Op) -> float:
    """A recurrent state is written as well as read."""
    return (op.cache_elements_read * deployment.kv_bytes + 2 * op.state_bytes) * deployment.kv_cache


def part_of(op: Op) -> str:
    return _PARTS.get(op.part, op.part)


def phase_tasks(deployment: Deployment) -> tuple[list[Task], list[Task]]:
    """What the first token waits for, and what each later token does on average."""
    batch, pp, layers = (
        share(deployment.batch, deployment.attention_dp),
        deployment.pp,
        deployment.model.layers,
    )
    parts, slowest = min(batch, pp), share(layers, pp) / layers
    # The prompts' parts follow each other through the stages. Later the parts circle, each in another stage.
    prefill = list(_tasks(deployment, prefill_pass(deployment), 1 + (parts - 1) * slowest))
    circle = max(1, parts * slowest)
    decode = [task for step in decode_passes(deployment) for task in _tasks(deployment, step, circle)]
    return prefill, decode


def _tasks(deployment: Deployment, step: Pass, repeats: float) -> Iterator[Task]:
    device, tp, pp = deployment.device, deployment.tp, deployment.pp
    batch, weight = micro_batch(deployment, deployment.batch), step.weight * repeats
    per_node, sent_bytes = device.domain(), 0.0
    for block in served_blocks(deployment.model):
        table, count = forward_table(deployment, block, batch, step), block.count * weight
        for op in table.operations:
            yield _operation(deployment, op, count, step)
        for transfer in table.transfers:
            nodes = nodes_spanned(transfer.ranks, 1, per_node)
            axis = "ep" if transfer.axis == "ep" else "tp"
            demand = _link_demand(device, transfer.op, transfer.ranks, nodes, transfer.bytes)
            yield Task(
                f"{axis}_{transfer.op}",
                f"{axis}_traffic",
                count * transfer.forward,
                demand,
                0,
                transfer.bytes,
            )
        if deployment.shards_weights:
            size = sum(op.parameters * weight_width(deployment, op) for op in table.operations)
            nodes = nodes_spanned(deployment.dp, deployment.stage_devices, per_node)
            demand = _link_demand(device, "all_gather", deployment.dp, nodes, size)
            yield Task("weight_all_gather", "zero_traffic", count, demand, 0, size)
        if block.role in LAYER_ROLES:
            sent_bytes = table.output_bytes / (1 if deployment.sp else tp)
    # A node holds as many whole stages as it can. Each rank sends its share of the hidden state onwards.
    crossings = share(pp, max(1, per_node // deployment.stage_devices)) - 1
    for nodes, sends in ((1, pp - 1 - crossings), (2, crossings)):
        if sends:
            demand = _link_demand(device, "send_recv", 2, nodes, sent_bytes)
            yield Task("stage_send", "pp_traffic", sends * weight, demand, 0, sent_bytes)
    yield Task("kernel_launches", "overhead", weight, Demand(layers=deployment.model.layers))
    yield Task(
        "scheduling",
        "overhead",
        step.weight,
        Demand(steps=1, sequences=share(deployment.batch, deployment.attention_dp)),
    )


def _operation(deployment: Deployment, op: Op, count: float, step: Pass) -> Task:
    device, model = deployment.device, deployment.model
    cache_bytes = cache_read_bytes(deployment, op)
    moved_bytes = op.moved_bytes + op.parameters_read * weight_width(deployment, op) + cache_bytes
    if not op.flops:
        flop_s = 0.0
    elif op.kind != "matmul" and deployment.dtype not in DTYPE_BYTES:
        # Attention stays in 16 bits when the weights' products are narrower.
        flop_s = 1 / device.peak_flops_per_s(device.default_dtype)
    else:
        flop_s = sum(
            each.share / device.peak_flops_per_s(PEAK_OF.get(each.dtype, each.dtype))
            for each in products(deployment, op)
        )
    demand = Demand(op.flops * flop_s, moved_bytes / device.memory_bytes_per_s)
    if cache_bytes and step.cached_tokens and op.shape:
        readers = (
            1 if model.mla else share(model.heads // deployment.tp, share(model.kv_heads, deployment.tp))
        )
        reread_s = (min(readers, _WIDEST_REREAD) - 1) * cache_bytes / device.memory_bytes_per_s
        demand = demand._replace(reread_s=reread_s, context_tokens=op.shape.n)
    return Task(op.name, part_of(op), count, demand, op.flops, moved_bytes)


def _link_demand(device: Device, op: LinkOp, ranks: int, nodes: int, size_bytes: float) -> Demand:
    byte = _byte_demand(device, op, ranks, nodes)
    return byte._replace(
        intra_node_s=byte.intra_node_s * size_bytes, inter_node_s=byte.inter_node_s * size_bytes
    )


@lru_cache(maxsize=256)
def _byte_demand(device: Device, op: LinkOp, ranks: int, nodes: int) -> Demand:
    """From the spec sheet: a latency for each hop, and each byte's time on the two kinds of link."""
    if ranks == 1:
        return Demand()
    if op == "send_recv":
        ranks, nodes = 2, min(nodes, 2)
    local, passes = ranks / nodes, 2 if op == "all_reduce" else 1
    intra, inter = device.intra_node_bytes_per_s, device.inter_node_bytes_per_s
    if device.mesh and 1 < local < device.devices_per_node:
        intra *= (local - 1) / (device.devices_per_node - 1)
    if op == "all_to_all":
        intra_s, inter_s = (local - 1) / ranks / intra, (ranks - local) / ranks / inter
    else:
        sent = passes * (1 if op == "send_recv" else (ranks - 1) / ranks)
        intra_s, inter_s = (local > 1) * sent / intra, (nodes > 1) * sent / (local * inter)
    intra_hops, inter_hops = passes * (local - 1), passes * log2(nodes)
    intra_us, inter_us = device.intra_node_latency_us or 0, device.inter_node_latency_us or 0
    return Demand(
        intra_node_s=intra_s,
        inter_node_s=inter_s,
        known_latency_s=(intra_hops * intra_us + inter_hops * inter_us) / 1e6,
        collectives=1,
        intra_node_hops=intra_hops * (not intra_us),
        inter_node_hops=inter_hops * (not inter_us),
    )
