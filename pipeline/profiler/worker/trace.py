"""Exact sizes and FLOPs of a block, from fake tensors: nothing is allocated and nothing is computed."""

from __future__ import annotations

from typing import Any

import torch

from pipeline.profiler.worker.memory import measure_sizes
from pipeline.profiler.worker.passes import Passes


def join_fake_world(ranks: int) -> None:
    """Be rank 0 of a group whose collectives only check shapes."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def fake_tensors() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def _attention_flops(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
    return int(2 * query[0] * query[1] * query[2] * key[2] * (query[3] + value[3]))


def _attention_backward_flops(_: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
    return int(2 * query[0] * query[1] * query[2] * key[2] * (3 * query[3] + 2 * value[3]))


def _grouped_flops(left: Any, right: Any, *args: Any, **kwargs: Any) -> int:
    return int(2 * left[-2] * left[-1] * right[-1])


def trace_sizes(passes: Passes) -> dict[str, int]:
    """As in torch, attention counts the whole square, not its causal half."""
    from torch.utils.flop_counter import FlopCounterMode

    aten = torch.ops.aten
    # Without these, torch silently counts no FLOPs for them.
    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward_flops,
        aten._grouped_mm: _grouped_flops,
    }
    # This pass is also the warm-up, which makes the gradients.
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        passes.backward(passes.forward(lambda name: None), lambda name: None)
    return {**measure_sizes(passes), "flops": counter.get_total_flops()}
