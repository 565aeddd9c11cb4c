"""Checks the estimated activation bytes of full-size layers against traces with fake tensors.

The estimate describes Megatron with fused kernels, and a trace transformers' unfused layers. So each
layer is traced twice: as it is, and with each group of ops that Megatron fuses made to keep only its inputs.
"""

import functools
import resource
import time

import torch
from torch.utils.checkpoint import checkpoint

from pipeline.analytic.estimate import estimate_profile
from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.memory import measure_sizes
from pipeline.profiler.worker.passes import Passes
from pipeline.profiler.worker.plan import Point
from pipeline.profiler.worker.torch_adapter import TorchAdapter
from pipeline.profiler.worker.trace import fake_tensors, join_fake_world
from pipeline.spec.profile import Sharding
from pipeline.workflows.catalog import find_device, find_model
from pipeline.workflows.profile_plan import ProfileRequest, find_subject, make_plan

SEQ_LEN = 4096
CASES = [
    ("llama3-70b", "layer", Sharding(8, etp=8)),
    ("llama3-70b", "layer", Sharding()),
    ("qwen3-8b", "layer", Sharding()),
    ("mixtral-8x7b", "moe_layer", Sharding()),
    ("deepseek-v3", "layer", Sharding()),
    ("deepseek-v3", "moe_layer", Sharding()),
]


def fused(function):
    return functools.partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


@fused
def swiglu(gate, up, weights=1):
    return torch.nn.functional.silu(gate) * up * weights


def fused_mlp(mlp, hidden):
    return mlp.down_proj(swiglu(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def fused_experts(experts, tokens, chosen, weights):
    """Megatron applies the router's weights inside the activation, so the experts' output is not kept."""
    ends = torch.empty(experts.num_experts, dtype=torch.int32)
    rows = tokens.repeat_interleave(chosen.shape[-1], 0)
    inner = torch._grouped_mm(rows, experts.gate_up_proj.transpose(1, 2), ends)
    inner = swiglu(*inner.chunk(2, -1), weights.reshape(-1, 1).to(inner.dtype))
    return torch._grouped_mm(inner, experts.down_proj.transpose(1, 2), ends).view(*chosen.shape, -1).sum(1)


def fuse(layer):
    # In MLA the values are a view that keeps the keys' half alive too. Megatron copies them out.
    layer.self_attn.inner.core.register_forward_pre_hook(
        lambda _, args: (*args[:3], args[3].contiguous(), *args[4:])
    )
    for module in layer.modules():
        if type(module).__name__.endswith(("RMSNorm", "Router")):
            module.forward = fused(module.forward)
        elif hasattr(module, "gate_proj"):
            module.forward = functools.partial(fused_mlp, module)
        elif hasattr(module, "gate_up_proj"):
            module.forward = functools.partial(fused_experts, module)


def traced_bytes(name, block, sharding, with_fusions):
    request = ProfileRequest(model=name, seq_lens=(SEQ_LEN,), dtype="bf16", trace_only=True)
    plan = make_plan(request, find_subject(request))
    adapter = TorchAdapter(plan, Hardware("cpu", 0, 1, "bf16"))
    point = Point(block, *sharding, 1, SEQ_LEN)
    adapter.enter(point)
    with fake_tensors():
        workload = adapter.build(plan.shapes[block], point)
        if with_fusions:
            fuse(workload.module)
        passes = Passes(adapter, workload, frozen=False)
        passes.backward(passes.forward(lambda _: None), lambda _: None)
        return measure_sizes(passes)["activation_bytes"]


def estimated_bytes(name, block, sharding):
    device = find_device("h100-sxm-80gb")
    profile = estimate_profile(find_model(name), device, SEQ_LEN, shardings=[sharding], micro_batches=[1])
    return next(sample.cost.activation_bytes for sample in profile.samples if sample.block == block)


def main():
    start_s = time.monotonic()
    join_fake_world(8)
    print(
        "| layer | traced MiB | traced with fusions MiB | estimated MiB | error |\n|---|---:|---:|---:|---:|"
    )
    for case in CASES:
        sizes = [traced_bytes(*case, False), traced_bytes(*case, True), estimated_bytes(*case)]
        cells = " | ".join(f"{size / 2**20:,.1f}" for size in sizes)
        print(f"| {case[0]} {case[1]} tp{case[2].tp} | {cells} | {sizes[2] / sizes[1] - 1:+.1%} |")
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"\n{2 * len(CASES)} traces in {time.monotonic() - start_s:.0f} s and {peak_mib:.0f} MiB.")


if __name__ == "__main__":
    main()
