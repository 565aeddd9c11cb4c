"""From a block's table of operations to its times and bytes on one device."""

from pipeline.analytic.attention import selective_bytes
from pipeline.analytic.links import collective_us, nodes_spanned
from pipeline.analytic.table import FP32_BYTES, Op, Table, Transfer, share
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.profile import BlockCost
from pipeline.spec.units import DTYPE_BYTES

_ALIGNMENT = 8
"""Tensor cores' fast paths need the sides of a 16-bit matrix to be multiples of this."""
_HEAD_PADDING = 32
"""Flash attention pads a head to a multiple of this."""


class Roofline:
    """Each operation takes the longer of its arithmetic and its memory traffic, plus a kernel's start."""

    def __init__(self, device: Device, dtype: str, efficiency: Efficiency, devices_per_node: int) -> None:
        self.device, self.efficiency, self.devices_per_node = device, efficiency, devices_per_node
        self.weight_bytes = DTYPE_BYTES[dtype]
        self.flops_per_us = device.peak_flops_per_s(dtype) / 1e6
        self.bytes_per_us = device.memory_bytes_per_s * efficiency.memory / 1e6
        # Most operations recur from one sharding to the next.
        self._operation_us: dict[Op, tuple[float, float]] = {}
        self._transfer_us: dict[Transfer, float] = {}

    def peak_shares(self, op: Op) -> tuple[float, float]:
        """The share of peak FLOP/s that the forward and the backward pass reach."""
        efficiency = self.efficiency
        if op.shape is None:
            return 1.0, 1.0
        count, m, k, n = op.shape
        if op.kind == "attention":
            filled = (
                m / (m + efficiency.attention_half_length) * k / (share(k, _HEAD_PADDING) * _HEAD_PADDING)
            )
            return (
                efficiency.attention * filled,
                efficiency.attention * efficiency.attention_backward * filled,
            )
        reached = efficiency.matmul * (efficiency.grouped if op.part == "routed_experts" else 1)
        if self.weight_bytes < FP32_BYTES and (k % _ALIGNMENT or n % _ALIGNMENT):
            reached *= efficiency.misaligned

        def slowdown(outputs: float, depth: float) -> float:
            return (1 + efficiency.matmul_half_depth / depth) * (1 + efficiency.matmul_half_outputs / outputs)

        # The backward pass has two products: one for the input's gradient, one for the weights'.
        backward = (slowdown(count * m * k, n) + slowdown(count * k * n, m)) / 2
        return reached / slowdown(count * m * n, k), reached / backward

    def operation_us(self, op: Op) -> tuple[float, float]:
        """Forward and backward."""
        efficiency = self.efficiency
        forward_share, backward_share = self.peak_shares(op)
        weights = op.parameters_read * self.weight_bytes
        passes = 1.0
        if op.kind == "elementwise":
            passes = efficiency.loss_passes if op.name == "loss" else efficiency.elementwise_passes
        forward = max(
            op.flops / (self.flops_per_us * forward_share),
            (op.moved_bytes * passes + weights) / self.bytes_per_us,
        )
        backward = max(
            op.backward_flops / (self.flops_per_us * backward_share),
            (op.backward_moved_bytes * passes + 2 * weights) / self.bytes_per_us,
        )
        backward += op.parameters_read * efficiency.accumulation_bytes / self.bytes_per_us
        start_us = efficiency.routing_us if op.name == "routing" else efficiency.kernel_us
        return forward + start_us, backward + (2 if op.flops else 1) * start_us

    def transfer_us(self, transfer: Transfer) -> float:
        """What one run of it takes."""
        op, ranks, copies = transfer.op, transfer.ranks, transfer.copies
        nodes = nodes_spanned(ranks, transfer.stride, self.devices_per_node)
        crossing = nodes * (1 - (1 - 1 / nodes) ** copies) / copies if nodes > 1 else 1
        return collective_us(self.device, op, ranks, nodes, transfer.bytes * crossing, self.efficiency)

    def block_cost(self, table: Table, frozen: bool = False) -> BlockCost:
        forward = backward = saved = parameters = 0.0
        core_us = core_saved = expert_us = expert_saved = expert_parameters = 0.0
        for op in table.operations:
            times = self._operation_us.get(op) or self._operation_us.setdefault(op, self.operation_us(op))
            forward += times[0]
            backward += times[1]
            saved += op.saved_bytes
            parameters += op.parameters
            if op.part == "routed_experts":
                expert_us += times[0] + times[1]
                expert_saved += op.saved_bytes
                expert_parameters += op.parameters
            elif op.part == "attention_core":
                core_us += times[0]
                core_saved += selective_bytes(op)
        compute_us, hideable_forward, hideable_backward = forward + backward, 0.0, 0.0
        for transfer in table.transfers:
            each = self._transfer_us.get(transfer) or self._transfer_us.setdefault(
                transfer, self.transfer_us(transfer)
            )
            runs = transfer.forward + transfer.backward
            if transfer.concurrent:
                # A ring hides behind attention; a matrix's traffic behind its weight gradient.
                cover_us = 3 * core_us if transfer.axis == "cp" else compute_us / 8
                each -= self.efficiency.concurrent_hidden * min(each, cover_us / runs)
            forward += transfer.forward * each
            backward += transfer.backward * each
            if transfer.axis == "cp":
                core_us += transfer.forward * each
            elif transfer.axis != "tp":
                expert_us += runs * each
            if transfer.axis == "tp" and table.work.sharding.sp:
                hideable_forward += transfer.forward * each
                hideable_backward += transfer.backward * each
        hidden = self.efficiency.overlap_hidden * min(
            1, compute_us / (hideable_forward + hideable_backward or 1)
        )
        overlapped = self._with_host(
            table, forward - hidden * hideable_forward, backward - hidden * hideable_backward
        )
        forward, backward = self._with_host(table, forward, backward)
        weight_bytes = parameters * self.weight_bytes
        workspace = max((op.workspace_bytes for op in table.operations), default=0.0)
        if frozen:
            return BlockCost(**dict.fromkeys(BlockCost._fields, 0.0))._replace(
                forward_us=forward,
                output_bytes=table.output_bytes,
                weight_bytes=weight_bytes,
                workspace_bytes=workspace,
            )
        return BlockCost(
            forward_us=forward,
            backward_us=backward,
            output_bytes=table.output_bytes,
            weight_bytes=weight_bytes,
            activation_bytes=saved,
            workspace_bytes=workspace,
            optimizer_us=parameters * self.efficiency.optimizer_moved_bytes / self.bytes_per_us,
            expert_weight_bytes=expert_parameters * self.weight_bytes,
            selective_us=core_us,
            selective_bytes=core_saved,
            expert_us=expert_us,
            expert_activation_bytes=expert_saved,
            overlap_us=forward + backward - sum(overlapped),
        )

    def _with_host(self, table: Table, forward_us: float, backward_us: float) -> tuple[float, float]:
        """A pass is never quicker than the host can issue it. Near the crossing, each waits for the other."""
        efficiency = self.efficiency
        calls = len(table.operations) + efficiency.transfer_launch * len(table.transfers)
        calls += efficiency.routing_launch * any(op.name == "routing" for op in table.operations)
        host_us = calls * efficiency.launch_us
        return (
            _rounded_max(forward_us, host_us, efficiency.host_sharpness),
            _rounded_max(backward_us, host_us * efficiency.backward_launch, efficiency.host_sharpness),
        )


def _rounded_max(first: float, second: float, sharpness: float) -> float:
    low, high = (first, second) if first < second else (second, first)
    return float(high * (1 + (low / high) ** sharpness) ** (1 / sharpness)) if high else 0.0
