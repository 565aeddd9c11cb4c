"""What LoRA changes in a block whose cost in full training is known, whether measured or estimated."""

from collections.abc import Callable
from typing import NamedTuple

from pipeline.analytic.table import Op, Table
from pipeline.spec.profile import WEIGHT_GRADIENT_SHARE, BlockCost

NF4_BYTES = 0.516
"""Per weight: four bits, and a scale for each 64 that is itself quantised (Dettmers et al. 2023)."""
_KERNEL_US = 4.0
_KERNELS = (4, 7)
"""That an adapter adds to the forward and the backward pass."""
_PEAK_SHARE = 0.4
"""That its narrow products reach."""
_FEED_FORWARD = ("mlp", "routed_experts", "shared_experts")


class Adapters(NamedTuple):
    rank: int
    matrices: tuple[str, ...]
    """Keys of `spec.lora.MATRICES`."""
    quantised: bool = False

    def adapts(self, op: Op) -> bool:
        return _matrix_of(op) in self.matrices

    def parameters(self, op: Op) -> int:
        if not (op.shape and self.adapts(op)):
            return 0
        return op.parameters // (op.shape.k * op.shape.n) * self.rank * (op.shape.k + op.shape.n)


class Speeds(NamedTuple):
    bytes_per_us: float
    flops_per_us: float


def has_weights(op: Op) -> bool:
    return op.kind == "matmul" and op.parameters_read > 0


def _matrix_of(op: Op) -> str | None:
    if not has_weights(op):
        return None
    if op.part in ("attention_projections", "recurrent"):
        return "linear_proj" if "output" in op.name else "linear_qkv"
    if op.part in _FEED_FORWARD and op.name.endswith(("_up", "_down")):
        return "linear_fc1" if op.name.endswith("_up") else "linear_fc2"
    return None


def with_adapters(
    cost: BlockCost, table: Table, adapters: Adapters, speeds: Speeds, kept_share: float
) -> BlockCost:
    """`kept_share` is the size of the input that a layer's matrix keeps, over that of the 16-bit one.

    A frozen matrix skips its weights' gradient, and so need not keep its input. It still passes gradients on.
    """
    skipped_us = cost.weight_gradient_us
    skipped_us = WEIGHT_GRADIENT_SHARE * cost.backward_us if skipped_us is None else skipped_us
    products = [op for op in table.operations if has_weights(op)]
    added = [_added_us(op, adapters, speeds, table.work.element_bytes) for op in products]
    forward_us = cost.forward_us + sum(forward for forward, _ in added)
    # The input gradients alone take as long as the forward pass, on the device and on the host.
    backward_us = max(cost.backward_us - skipped_us, min(cost.forward_us, cost.backward_us))
    backward_us += sum(backward for _, backward in added)

    def less(size_bytes: float | None, among: Callable[[Op], bool]) -> float | None:
        freed = sum(_freed_bytes(op, adapters, kept_share) for op in products if among(op))
        return size_bytes and max(size_bytes - freed, 0)

    change_us = forward_us + backward_us - cost.forward_us - cost.backward_us
    routed_flops = sum(op.flops for op in products if op.part == "routed_experts")
    routed_change_us = change_us * routed_flops / max(sum(op.flops for op in products), 1)
    unpacked_bytes = max((op.parameters for op in products), default=0) * table.work.element_bytes
    return cost._replace(
        forward_us=forward_us,
        backward_us=backward_us,
        weight_gradient_us=0.0,
        workspace_bytes=cost.workspace_bytes + adapters.quantised * unpacked_bytes,
        activation_bytes=less(cost.activation_bytes, lambda op: True) or 0.0,
        expert_activation_bytes=less(cost.expert_activation_bytes, lambda op: op.part == "routed_experts"),
        moe_act_bytes=less(cost.moe_act_bytes, lambda op: op.name == "experts_down"),
        shared_experts_bytes=less(cost.shared_experts_bytes, lambda op: op.part == "shared_experts"),
        feed_forward_bytes=less(
            cost.feed_forward_bytes, lambda op: op.part in _FEED_FORWARD and op.name != "mlp_up"
        ),
        layernorm_bytes=less(cost.layernorm_bytes, lambda op: op.name in ("router", "q_down")),
        expert_us=cost.expert_us and max(cost.expert_us + routed_change_us, 0),
        allgather_us=cost.allgather_us and cost.allgather_us + change_us,
        deepep_us=cost.deepep_us and cost.deepep_us + change_us,
        hybridep_us=cost.hybridep_us and cost.hybridep_us + change_us,
    )


def _freed_bytes(op: Op, adapters: Adapters, kept_share: float) -> float:
    """Negative where an adapter keeps in 16 bits what the matrix kept in fewer."""
    if op.name == "attention_output":  # Attention keeps its own output anyway.
        return op.saved_bytes * kept_share * (kept_share < 1)
    kept_share = kept_share if _matrix_of(op) else 1
    return op.saved_bytes * (kept_share - adapters.adapts(op))


def _added_us(op: Op, adapters: Adapters, speeds: Speeds, element_bytes: float) -> tuple[float, float]:
    """To the forward and the backward pass. An adapter's products are narrow, so memory sets their time."""
    assert op.shape
    unpacking_us = 0.0
    if adapters.quantised and _matrix_of(op):
        unpacking_us = op.parameters_read * (NF4_BYTES + element_bytes) / speeds.bytes_per_us + _KERNEL_US
    if not adapters.adapts(op):
        return unpacking_us, unpacking_us
    rows, k, n = op.shape.products * op.shape.m, op.shape.k, op.shape.n
    # Forward: read the input; write, scale and add the output. Backward: the same for the gradients.
    moved = rows * (k + 6 * n), rows * (5 * k + 4 * n)
    product_us = 2 * rows * adapters.rank * (k + n) / (_PEAK_SHARE * speeds.flops_per_us)
    forward_us, backward_us = (
        max(elements * element_bytes / speeds.bytes_per_us, times * product_us) + kernels * _KERNEL_US
        for elements, times, kernels in zip(moved, (1, 2), _KERNELS, strict=True)
    )
    return forward_us + unpacking_us, backward_us + unpacking_us
