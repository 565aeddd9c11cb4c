"""Writes made-up traces of a GPU job, in the form that Kineto gives them."""

import gzip
import json
import random

KERNELS_US = {
    "nvjet_tst_256x128_TNT": 4000,
    "void flash::flash_fwd_kernel<128>(Params)": 1000,
    "triton_poi_fused_mm_mul_7": 500,
}
"""Of the forward pass. The backward pass runs them again, twice as long."""
OPTIMIZER_US, ALL_REDUCE_US, ALL_REDUCE_BYTES = 300, 700, 2**27
MATMUL = 8192, 8192, 16384
STEP_US = 3 * sum(KERNELS_US.values()) + OPTIMIZER_US + ALL_REDUCE_US
_ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(category, name, start_us, time_us, thread=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 0,
        "tid": thread,
        "ts": start_us,
        "dur": time_us,
        "args": args,
    }


def document(events, rank=0, world_size=8):
    return {
        "schemaVersion": 1,
        "deviceProperties": [{"id": index, "name": "NVIDIA H100 80GB HBM3"} for index in range(8)],
        "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world_size},
        "traceEvents": events,
    }


def trace(
    rank=0, world_size=8, kernels_us=KERNELS_US, wait_us=0, loading_us=0, link_scale=1, steps=4, seed=0
):
    """The rank loads data, computes, and then spends `wait_us` in the all-reduce before its transfer."""
    rng, events, now = random.Random(seed), [], 1e9
    m, k, n = MATMUL
    shapes = {"Input Dims": [[m, k], [k, n]], "Input type": ["c10::BFloat16"] * 2}
    collective = {"Collective name": "allreduce", "In msg nelems": ALL_REDUCE_BYTES // 2, "dtype": "BFloat16"}
    collective |= {"Group size": world_size, "Process Group Ranks": str(list(range(world_size)))}

    def launch(name, time_us, operator="aten::op", shape=None, **args):
        nonlocal now
        ids = {"correlation": len(events), "External id": len(events)}
        events.append(event("cpu_op", operator, now, 3, **ids, **(shape or {})))
        events.append(event("cuda_runtime", "cudaLaunchKernel", now + 1, 1, **ids))
        time_us *= rng.uniform(0.998, 1.002)
        events.append(event("kernel", name, now + 2, time_us, 7, device=0, **ids, **args))
        now += time_us

    def within(category, name, start_us):
        events.append(event(category, name, start_us, now - start_us))

    for step in range(steps):
        step_us = now
        now += loading_us
        within("user_annotation", "enumerate(DataLoader)#__next__", step_us)
        for name, time_us in kernels_us.items():
            launch(name, time_us, *(("aten::mm", shapes) if name.startswith("nvjet") else ()))
        start_us = now
        for name, time_us in kernels_us.items():
            launch(name, 2 * time_us)
        within("cpu_op", "autograd::engine::evaluate_function: MmBackward0", start_us)
        launch(_ALL_REDUCE, ALL_REDUCE_US * link_scale + wait_us, **collective)
        start_us = now
        launch("void at::native::vectorized_elementwise_kernel<4, AddFunctor>", OPTIMIZER_US)
        within("user_annotation", "Optimizer.step#AdamW.step", start_us)
        within("user_annotation", f"ProfilerStep#{step + 5}", step_us)
    return document(events, rank, world_size)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(content, indent=1).encode()
    path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)
    return path


def write_job(folder, ranks=range(4), world_size=4, by_rank=None, seed=0, **options):
    """`by_rank` gives some ranks options of their own."""
    for rank in ranks:
        own = options | (by_rank or {}).get(rank, {})
        write(folder / f"rank{rank}_trace.json", trace(rank, world_size, seed=seed + rank, **own))
    return folder
