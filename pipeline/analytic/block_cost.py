"""From a block's table to its cost: its operations, their traffic, and the host that issues both."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from pipeline.analytic.attention import selective_bytes
from pipeline.analytic.links import Fabric
from pipeline.analytic.roofline import OpCost, Roofline
from pipeline.analytic.table import Op, Table, Transfer
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.kernels import Kernels
from pipeline.spec.profile import BlockCost
from pipeline.spec.rates import ELEMENT_BYTES

_PERMUTATIONS = {"alltoall": 1.0, "allgather": 1.0, "deepep": 1.0, "hybridep": 0.5}
"""Passes over the routed copies on each way. HybridEP sorts them as they arrive; an all-to-all adds a second
pass where a rank holds several experts."""
_MOE_PARTS = ("router", "routed_experts", "shared_experts", "expert_projections")
_SCOPES = {
    "attention_projections": "attn", "attention_core": "attn", "indexer": "attn", "recurrent": "mamba",
    "mlp": "mlp", "router": "moe_router", "shared_experts": "moe_router", "routed_experts": "moe",
    "expert_projections": "moe",
}  # fmt: skip
"""The CUDA graph that each part of a layer is captured in."""
_UNFUSED_NORM_READERS = ("router", "q_down")
"""Transformer Engine fuses every other norm into the matrix behind it, where it cannot be recomputed."""
_NONE_WHEN_FROZEN = (
    "backward_us", "activation_bytes", "optimizer_us", "expert_weight_bytes", "selective_us",
    "selective_bytes", "expert_us", "expert_activation_bytes", "overlap_us",
)  # fmt: skip

Priced = list[tuple[Op, OpCost]]


class Passes(NamedTuple):
    forward_us: float = 0.0
    backward_us: float = 0.0

    def plus(self, other: "Passes", times: float = 1.0) -> "Passes":
        return Passes(
            self.forward_us + times * other.forward_us, self.backward_us + times * other.backward_us
        )

    @property
    def both_us(self) -> float:
        return self.forward_us + self.backward_us


class Traffic(NamedTuple):
    """What is left exposed of a block's transfers, but for the dispatch of tokens."""

    exposed: Passes
    hidden_by_overlap: Passes
    ring_forward_us: float
    experts: Passes


def _norm(first: float, second: float, exponent: float) -> float:
    return (first**exponent + second**exponent) ** (1 / exponent)  # type: ignore[no-any-return]


def _shorter(first: float, second: float) -> float:
    """About the minimum, and somewhat less where the two are close."""
    return first * second / _norm(first, second, 4)


class BlockPricer:
    def __init__(
        self,
        device: Device,
        dtype: str,
        kernels: Kernels,
        efficiency: Efficiency,
        devices_per_node: int,
        has_experts: bool,
    ) -> None:
        if has_experts:
            efficiency = replace(efficiency, throttling=efficiency.throttling * efficiency.moe_throttling)
        self.kernels, self.efficiency = kernels, efficiency
        self.roofline = Roofline(device, dtype, kernels, efficiency)
        self.fabric = Fabric(device, devices_per_node, efficiency)
        self._alone_us: dict[tuple[str, int, int, float], float] = {}

    def block_cost(self, table: Table, frozen: bool = False) -> BlockCost:
        """A block with experts is priced with the all-to-all dispatcher; the others are further figures."""
        priced = [(op, self.roofline.cost(op)) for op in table.operations]
        compute, traffic = _total(priced), self._traffic(table, priced)
        routed = [pair for pair in priced if pair[0].part == "routed_experts"]
        plain, calls = compute.plus(traffic.exposed), self._calls(table, priced)
        dispatch = self._dispatch(table, routed, "alltoall") if routed else Passes()
        device = plain.plus(dispatch)
        time = self._with_host(device, calls, routed, "alltoall")
        parameters = sum(op.parameters for op in table.operations)
        weight_bytes = self.roofline.weight_bytes
        workspace = max((op.workspace_bytes for op in table.operations), default=0.0)
        if frozen:
            return BlockCost(
                forward_us=time.forward_us,
                output_bytes=table.output_bytes,
                weight_bytes=parameters * weight_bytes,
                workspace_bytes=workspace,
                **dict.fromkeys(_NONE_WHEN_FROZEN, 0.0),
            )
        overlapped = self._with_host(device.plus(traffic.hidden_by_overlap, -1), calls, routed, "alltoall")
        core = [pair for pair in priced if pair[0].part == "attention_core"]
        # A part that is run again waits for the host as much as the whole forward pass does.
        stretch = time.forward_us / (device.forward_us + 1e-9)
        parts = _modules(priced, traffic.experts.forward_us + dispatch.forward_us, stretch)
        if routed and table.work.sharding.ep * table.work.sharding.etp > 1:
            for name in ("allgather", "deepep", "hybridep"):
                other = plain.plus(self._dispatch(table, routed, name))
                parts[f"{name}_us"] = self._with_host(other, calls, routed, name).both_us
            unsent = plain.plus(self._permutation(table, routed, "hybridep"))
            more_calls = calls + self.efficiency.ep_overlap_launch * (not self._is_graphed("full"))
            parts["ep_overlap_us"] = self._with_host(unsent, more_calls, routed, "hybridep").both_us
        selective_us, dropped = (
            _total(core).forward_us + traffic.ring_forward_us,
            sum(selective_bytes(op) for op, _ in core),
        )
        if self.kernels.per_op_recompute and core:
            kept_us, kept_bytes = _kept_by_operation(table, priced)
            selective_us, dropped = time.forward_us - kept_us, max(_saved(priced) - kept_bytes, 0)
        return BlockCost(
            forward_us=time.forward_us,
            backward_us=time.backward_us,
            output_bytes=table.output_bytes,
            weight_bytes=parameters * weight_bytes,
            activation_bytes=_saved(priced),
            workspace_bytes=workspace,
            optimizer_us=sum(cost.optimizer_us for _, cost in priced),
            expert_weight_bytes=sum(op.parameters for op, _ in routed) * weight_bytes,
            selective_us=selective_us,
            selective_bytes=dropped,
            expert_us=_total(routed).both_us + traffic.experts.both_us + dispatch.both_us,
            expert_activation_bytes=_saved(routed),
            overlap_us=time.both_us - overlapped.both_us,
            weight_gradient_us=sum(cost.weight_gradient_us for _, cost in priced),
            **parts,
        )

    def _transfer_us(self, transfer: Transfer, size_bytes: float) -> float:
        key = transfer.op, transfer.ranks, transfer.stride, size_bytes
        if key not in self._alone_us:
            alone_us = self.fabric.collective_us(*key)
            if transfer.op == "all_reduce":
                # Timed alone, one that NVSwitch reduces beats its two halves. No training run shows that.
                halves_us = 2 * self.fabric.collective_us("all_gather", *key[1:])
                alone_us = max(alone_us, halves_us - self.fabric.collective_us("all_gather", *key[1:3], 0))
            self._alone_us[key] = alone_us / self.efficiency.intra_node + self.efficiency.collective_us
        return self._alone_us[key]

    def _traffic(self, table: Table, priced: Priced) -> Traffic:
        efficiency, low, sp = self.efficiency, self.roofline.low, table.work.sharding.sp
        exposed = hidden = experts = Passes()
        ring_forward_us = 0.0
        by_name = {op.name: cost for op, cost in priced}
        for transfer in table.transfers:
            if transfer.axis == "ep":
                continue
            size_bytes, product = transfer.bytes, by_name.get(transfer.name)
            is_tp = transfer.axis == "tp"
            if low and is_tp and product and product.is_low and transfer.op == "all_gather":
                # What is gathered is cast first. Block scales need a gradient in both orientations.
                both = low.scaled_by_block and transfer.backward and not transfer.concurrent
                size_bytes *= (1 + both) * ELEMENT_BYTES[low.dtype] / table.work.element_bytes
            each = self._transfer_us(transfer, size_bytes)
            # A transfer can only hide behind the one product that runs beside it.
            beside_us = product.forward_us if product else 1e-3
            if transfer.axis == "cp" and transfer.concurrent:
                core = _total([pair for pair in priced if pair[0].part == "attention_core"])
                beside_us = core.both_us / (2 * transfer.ranks + transfer.forward)
                each = each - efficiency.ring_hidden * _shorter(each, beside_us)
            elif transfer.concurrent:
                each = each - efficiency.concurrent_hidden * _shorter(each, beside_us)
            runs = Passes(transfer.forward, transfer.backward)
            exposed = exposed.plus(runs, each)
            if transfer.axis == "cp":
                ring_forward_us = ring_forward_us + transfer.forward * each
            elif not is_tp:
                experts = experts.plus(runs, each)
            elif sp and product and not transfer.name.startswith("shared"):
                hidden = hidden.plus(runs, efficiency.overlap_hidden * _shorter(each, beside_us))
        return Traffic(exposed, hidden, ring_forward_us, experts)

    def _permutation(self, table: Table, routed: Priced, dispatcher: str) -> Passes:
        """What the dispatcher's passes over the routed copies add to the one that the table has."""
        sorted_again = dispatcher == "alltoall" and table.work.sharding.ep > 1 and _experts_held(routed) > 1
        once = _total([pair for pair in routed if pair[0].name in ("dispatch", "combine")])
        return Passes().plus(once, _PERMUTATIONS[dispatcher] + sorted_again - 1)

    def _dispatch(self, table: Table, routed: Priced, dispatcher: str) -> Passes:
        time = self._permutation(table, routed, dispatcher)
        for transfer in table.transfers:
            if transfer.axis == "ep":
                token_bytes = transfer.bytes / transfer.copies
                each = self.fabric.dispatch_us(
                    dispatcher, transfer.ranks, transfer.stride, token_bytes, transfer.copies
                )
                time = time.plus(
                    Passes(transfer.forward, transfer.backward), each + self.efficiency.collective_us
                )
        return time

    def _is_graphed(self, scope: str | None) -> bool:
        graphed = self.kernels.graphed
        return scope in graphed or "full" in graphed or ("moe" in graphed and str(scope).startswith("moe"))

    def _calls(self, table: Table, priced: Priced) -> float:
        """What the host issues in the forward pass, but for routing. A graph's replay is one call."""
        efficiency, kernels = self.efficiency, self.kernels
        if "full" in kernels.graphed:
            return 1e-3
        counts: dict[str | None, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
        scopes, scope = {}, None
        # Norms belong to the part behind them.
        for op, cost in reversed(priced):
            scope = scopes[op.name] = _SCOPES.get(op.part, scope)
            is_module = op.kind != "elementwise" and (op.kind != "matmul" or op.parameters)
            counts[scope][0 if is_module else 3] += 1
            counts[scope][1] += cost.is_low
        for transfer in table.transfers:
            counts[scopes.get(transfer.name)][2] += transfer.forward > 0
        eager = [count for scope, count in counts.items() if not self._is_graphed(scope)]
        modules, casts, transfers, bare = (sum(count[index] for count in eager) for index in range(4))
        calls = efficiency.module_launch * modules + len(counts) - len(eager) + efficiency.bare_launch * bare
        return calls + efficiency.cast_launch * casts + efficiency.transfer_launch * transfers

    def _with_host(self, device: Passes, calls: float, routed: Priced, dispatcher: str) -> Passes:
        """A pass is never quicker than the host can issue it. Near the crossing, each waits for the other."""
        efficiency, kernels = self.efficiency, self.kernels
        sharpness = efficiency.host_sharpness
        if routed and not self._is_graphed("moe"):
            captured = (self._is_graphed("moe_router") + self._is_graphed("moe_preprocess")) / 2
            routing = 1 - efficiency.graphed_routing * captured
            if dispatcher in ("deepep", "hybridep"):
                routing = routing * efficiency.fused_routing_launch
            each = efficiency.expert_launch if kernels.grouped_gemm else 3
            if self.roofline.low:
                each = each * (1 + efficiency.cast_launch)
            calls = calls + efficiency.routing_launch * routing + each * _experts_held(routed)
            sharpness = sharpness if kernels.padded_experts else efficiency.synced_sharpness
        host_us = calls * efficiency.launch_us
        return Passes(
            _norm(device.forward_us, host_us, sharpness),
            _norm(device.backward_us, host_us * efficiency.backward_launch, sharpness),
        )


def _total(priced: Priced) -> Passes:
    return Passes(sum(cost.forward_us for _, cost in priced), sum(cost.backward_us for _, cost in priced))


def _saved(priced: Priced) -> float:
    return sum(cost.saved_bytes for _, cost in priced)


def _kept_by_operation(table: Table, priced: Priced) -> tuple[float, float]:
    """The time and the bytes of what torchtitan's selective recompute does not rerun.

    That is attention, each reduce-scatter, and every second product: q and v, the gate, and the MLP's output.
    The backward pass does not need that last one, so a compiled layer drops it.
    """
    size, time_us, eager = table.work.element_bytes, 0.0, table.work.kernels.eager
    size_bytes = table.output_bytes * (1 + (1 + eager) * (table.work.sharding.tp > 1))
    for op, cost in priced:
        if op.shape and op.name == "attention_output":
            size_bytes += op.shape.m * op.shape.k * size
        elif op.kind == "attention":
            time_us = time_us + cost.forward_us
        elif op.shape and op.kind == "matmul" and op.part != "routed_experts":
            kept = {"qkv": 5 / 6, "mlp_down": 1.0}.get(op.name, 0.5)
            time_us, size_bytes = (
                time_us + kept * cost.forward_us,
                size_bytes + kept * (eager or op.name != "mlp_down") * op.shape.m * op.shape.n * size,
            )
    return time_us, size_bytes


def _experts_held(routed: Priced) -> int:
    return next(op.parameters // (op.shape.k * op.shape.n) for op, _ in routed if op.shape)


def _modules(priced: Priced, expert_traffic_us: float, stretch: float) -> dict[str, float]:
    """What recomputing each of Megatron's modules reruns and drops. A module keeps its own input."""
    rerun: dict[str, float] = dict.fromkeys(
        ("layernorm", "moe_act", "mla_up_proj", "feed_forward", "shared_experts"), 0.0
    )
    dropped = dict(rerun)
    is_latent = any(op.name == "kv_up" for op, _ in priced)
    is_moe = any(op.part == "routed_experts" for op, _ in priced)

    def add(module: str, time_us: float, size_bytes: float) -> None:
        rerun[module] = rerun[module] + time_us
        dropped[module] += size_bytes

    for (_, before), (op, cost) in zip(priced[:1] + priced, priced, strict=False):
        if op.name in _UNFUSED_NORM_READERS:
            add("layernorm", before.forward_us, cost.saved_bytes)
        if op.name == "experts_down":
            add("moe_act", before.forward_us, cost.saved_bytes)
        if is_latent and op.name in ("q_up", "kv_up", "rotary"):
            add("mla_up_proj", cost.forward_us, 0)
        if is_latent and op.name == "flash_attention":
            add("mla_up_proj", 0, op.saved_bytes - selective_bytes(op))
        if op.part in (_MOE_PARTS if is_moe else ("mlp",)):
            add("feed_forward", cost.forward_us, cost.saved_bytes * (op.name not in ("router", "mlp_up")))
        if op.part == "shared_experts":
            add("shared_experts", cost.forward_us, cost.saved_bytes)
    add("feed_forward", expert_traffic_us, 0)
    return {f"{name}_us": time_us * stretch for name, time_us in rerun.items()} | {
        f"{name}_bytes": size for name, size in dropped.items()
    }
