"""One rank of the closed-loop study: really trains plans with megatron-core's own schedules and optimizer.

Run by closed_loop.py, as: torchrun --nproc-per-node 2 train_plans.py JOB.json time|memory
"""

import gc
import json
import os
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from pipeline.profiler.shapes import block_shapes
from pipeline.profiler.worker.cpu_shim import install_cpu_shim
from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.megatron_adapter import (
    drop_megatron_groups,
    layer_spec,
    megatron_config,
    padded_vocab,
)
from pipeline.profiler.worker.megatron_blocks import random_batch
from pipeline.profiler.worker.plan import Point
from pipeline.workflows.catalog import find_model

install_cpu_shim()

from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402


def plan_fields(plan, layers):
    """What the launcher's flags would set for this rank."""
    fields = {
        "num_layers": layers,
        "pipeline_model_parallel_size": plan["pp"],
        "pipeline_dtype": torch.float32,
    }
    fields |= {
        # Interleaving sends in the background, and gloo reads from a tensor that Megatron would have freed.
        "deallocate_pipeline_outputs": plan["vpp"] == 1,
        "finalize_model_grads_func": distributed.finalize_model_grads,
    }
    if plan["pp"] > 1:
        fields["pipeline_model_parallel_layout"] = (
            "E" + "|".join("t" * n for n in plan["layers_per_chunk"]) + "L"
        )
    if plan["vpp"] > 1:
        fields |= {
            "virtual_pipeline_model_parallel_size": plan["vpp"],
            "overlap_p2p_comm": True,
            "batch_p2p_comm": False,
        }
    count = -(-plan["recompute_layers"][parallel_state.get_pipeline_model_parallel_rank()] // plan["vpp"])
    if plan["recompute"] == "selective":
        fields["recompute_granularity"] = "selective"
    elif count:
        fields |= {
            "recompute_granularity": "full",
            "recompute_method": "block",
            "recompute_num_layers": count,
        }
    return fields


def build_step(job, plan):
    """Returns a function that trains one step. The groups must exist."""
    model = find_model(job["model"])
    point = Point("layer", plan["tp"], plan["sp"], 1, 1, plan["tp"], plan["micro_batch"], job["seq_len"])
    hardware = Hardware("cpu", 0, 2, "fp32")
    shape = block_shapes(model, None)["layer"]
    config = megatron_config(shape, point, hardware, False, **plan_fields(plan, model.layers))
    chunks = []
    for lap in range(plan["vpp"]):
        place = lap * plan["pp"] + parallel_state.get_pipeline_model_parallel_rank()
        chunk = GPTModel(
            config,
            layer_spec(config, False),
            padded_vocab(model.vocab, plan["tp"]),
            job["seq_len"],
            pre_process=place == 0,
            post_process=place == plan["pp"] * plan["vpp"] - 1,
            position_embedding_type="rope",
            vp_stage=lap if plan["vpp"] > 1 else None,
        )
        chunks.append(
            distributed.DistributedDataParallel(config, distributed.DistributedDataParallelConfig(), chunk)
        )
    adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1e-4, clip_grad=0), chunks)
    batch = random_batch(model.vocab, point, "cpu", with_mask=True)

    def forward(_, chunk):
        output = chunk(batch.tokens, batch.positions, batch.mask, labels=batch.labels)
        return output, lambda losses: (losses.mean(), {})

    def step():
        for chunk in chunks:
            chunk.zero_grad_buffer()
        adam.zero_grad()
        pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[None] * len(chunks) if len(chunks) > 1 else None,
            model=chunks if len(chunks) > 1 else chunks[0],
            num_microbatches=job["global_batch"] // (plan["dp"] * plan["micro_batch"]),
            seq_length=job["seq_len"],
            micro_batch_size=plan["micro_batch"],
            forward_only=False,
        )
        adam.step()

    return step


def step_times_s(job, plan):
    step, times = build_step(job, plan), []
    for _ in range(1 + job["steps"]):
        dist.barrier()
        start = time.perf_counter()
        step()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return times[1:]


def status_bytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_bytes(job, plan):
    """The kernel's count of resident pages: it shares nothing with the profiler's way of counting."""
    before = status_bytes("RssAnon")
    step = build_step(job, plan)
    step()  # Adam makes its state in the first step.
    Path("/proc/self/clear_refs").write_text("5")
    step()
    return status_bytes("VmHWM") - status_bytes("RssFile") - status_bytes("RssShmem") - before


def main(job_path, what):
    job = json.loads(job_path.read_text())
    dist.init_process_group("gloo")
    results = []
    # The first plan runs twice, so that the libraries' own first-use allocations are not charged to it.
    for plan in [job["plans"][0]] * (what == "memory") + job["plans"]:
        drop_megatron_groups()
        parallel_state.initialize_model_parallel(
            plan["tp"], plan["pp"], plan["vpp"] if plan["vpp"] > 1 else None
        )
        gc.collect()
        results.append((peak_bytes if what == "memory" else step_times_s)(job, plan))
    job_path.with_name(f"{what}-{os.environ['RANK']}.json").write_text(
        json.dumps(results[-len(job["plans"]) :])
    )
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
