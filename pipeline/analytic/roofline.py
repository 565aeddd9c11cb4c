"""From a block's table of operations to its times and bytes on one device."""

from pipeline.analytic.attention import selective_bytes
from pipeline.analytic.links import collective_us, nodes_spanned
from pipeline.analytic.table import FP32_BYTES, Op, Table, Transfer
from pipeline.spec.device import Device
from pipeline.spec.efficiency import Efficiency
from pipeline.spec.profile import BlockCost
from pipeline.spec.units import DTYPE_BYTES


class Roofline:
    """Each operation takes the longer of its arithmetic and its memory traffic, plus a kernel's start."""

    def __init__(self, device: Device, dtype: str, efficiency: Efficiency, devices_per_node: int) -> None:
        self.device, self.efficiency, self.devices_per_node = device, efficiency, devices_per_node
        self.weight_bytes = DTYPE_BYTES[dtype]
        self.flops_per_us = device.peak_flops_per_s(dtype) / 1e6
        self.bytes_per_us = device.memory_bytes_per_s * efficiency.memory / 1e6
        # Most operations recur from one setting to the next.
        self._operation_us: dict[Op, tuple[float, float]] = {}
        self._transfer_us: dict[Transfer, float] = {}

    def peak_shares(self, op: Op) -> tuple[float, float]:
        """The share of peak FLOP/s that the forward and the backward pass reach."""
        efficiency = self.efficiency
        if op.shape is None:
            return 1.0, 1.0
        _, m, k, n = op.shape
        if op.kind == "attention":
            # The kernel pads a head to a multiple of 32.
            filled = m / (m + efficiency.attention_half_length) * k / (-(-k // 32) * 32)
            return efficiency.attention * filled, efficiency.attention_backward * filled
        reached = efficiency.matmul / (1 + efficiency.matmul_half_side * (1 / m + 1 / k + 1 / n))
        reached *= efficiency.misaligned if k % 8 or n % 8 else 1
        return reached, reached

    def operation_us(self, op: Op) -> tuple[float, float]:
        """Forward and backward."""
        forward_share, backward_share = self.peak_shares(op)
        weights = op.parameters_read * self.weight_bytes
        # The backward pass reads the weights again, and adds to their fp32 gradient.
        backward_bytes = op.backward_moved_bytes + weights + 2 * FP32_BYTES * op.parameters_read
        forward = max(
            op.flops / (self.flops_per_us * forward_share), (op.moved_bytes + weights) / self.bytes_per_us
        )
        backward = max(
            op.backward_flops / (self.flops_per_us * backward_share), backward_bytes / self.bytes_per_us
        )
        kernel_us = self.efficiency.kernel_us
        return forward + kernel_us, backward + (2 if op.flops else 1) * kernel_us

    def transfer_us(self, transfer: Transfer) -> float:
        """What one run of it adds to the block's time."""
        nodes = nodes_spanned(transfer.ranks, transfer.stride, self.devices_per_node)
        return collective_us(self.device, transfer.op, transfer.ranks, nodes, transfer.bytes, self.efficiency)

    def block_cost(self, table: Table, frozen: bool = False) -> BlockCost:
        forward = backward = saved = workspace = parameters = 0.0
        core_us = core_saved = expert_us = expert_saved = expert_parameters = 0.0
        for op in table.operations:
            times = self._operation_us.get(op) or self._operation_us.setdefault(op, self.operation_us(op))
            forward += times[0]
            backward += times[1]
            saved += op.saved_bytes
            parameters += op.parameters
            if op.workspace_bytes > workspace:
                workspace = op.workspace_bytes
            if op.part == "routed_experts":
                expert_us += times[0] + times[1]
                expert_saved += op.saved_bytes
                expert_parameters += op.parameters
            elif op.part == "attention_core":
                core_us += times[0]
                core_saved += selective_bytes(op)
        compute_us, hideable_us = forward + backward, 0.0
        for transfer in table.transfers:
            each = self._transfer_us.get(transfer) or self._transfer_us.setdefault(
                transfer, self.transfer_us(transfer)
            )
            runs = transfer.forward + transfer.backward
            if transfer.concurrent:
                each -= self.efficiency.concurrent_hidden * min(each, compute_us / 4 / runs)
            forward += transfer.forward * each
            backward += transfer.backward * each
            if transfer.axis == "cp":
                core_us += transfer.forward * each
            elif transfer.axis != "tp":
                expert_us += runs * each
            if transfer.axis == "ep" or (transfer.axis == "tp" and table.work.setting.sp):
                hideable_us += runs * each
        host_us = (len(table.operations) + len(table.transfers)) * self.efficiency.launch_us
        forward, backward = max(forward, host_us), max(backward, host_us)
        weight_bytes = parameters * self.weight_bytes
        if frozen:
            return BlockCost(forward, 0.0, table.output_bytes, weight_bytes, 0.0, workspace, *[0.0] * 7)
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
            overlap_us=min(hideable_us, compute_us, forward + backward - 2 * host_us),
        )
