"""Run under torchrun with sweep folders as arguments. Writes what torch itself says of their blocks."""

import gc
import json
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed._tools.mem_tracker import MemTracker

from pipeline.profiler.worker.adapter import tensor_bytes
from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.plan import Point, plan_from_json
from pipeline.profiler.worker.registry import find_adapter

CPU = torch.device("cpu")


def tracked_sizes(workload):
    def run():
        hidden = workload.input_shape and torch.randn(workload.input_shape, requires_grad=True).clone()
        return workload.forward(hidden)

    run().sum().backward()
    tracker = MemTracker()
    tracker.track_external(workload.module)
    weight_bytes = tracker.get_tracker_snapshot()[CPU]["Parameter"]
    leaf = workload.input_shape and torch.randn(workload.input_shape, requires_grad=True)
    # The tracker would count an old tensor as new when an op returns a view of it.
    old = [one for one in gc.get_objects() if type(one) is torch.Tensor]
    tracker.track_external(*old)
    with tracker:
        before = tracker.get_tracker_snapshot()[CPU]["Total"]
        output = workload.forward(None if leaf is None else leaf.clone())
        time.sleep(0.05)  # Gloo's threads hold a collective's tensors for a moment after it returns.
        after = tracker.get_tracker_snapshot()[CPU]["Total"]
    return weight_bytes, after - before - tensor_bytes(output)


def copy_shard(part, whole, point, rank):
    """Give `part` this rank's slice of each of `whole`'s weights."""
    for (name, mine), full in zip(part.named_parameters(), whole.parameters(), strict=True):
        full = full.detach()
        if "gate_up_proj" in name and point.tp > 1:
            full = torch.cat([half.chunk(2, 1)[rank] for half in full.chunk(2, 1)], 1)
        elif "experts" in name and point.ep > 1:
            full = full[: len(mine)]
        for axis, size in enumerate(mine.shape):
            full = full.chunk(full.shape[axis] // size, axis)[rank if full.shape[axis] > size else 0]
        mine.data.copy_(full)


def sharding_error(adapter, shape, point):
    """How far a sharded torch block's output and input gradient are from the whole block's."""
    rank, whole_point = dist.get_rank(), point._replace(tp=1, sp=False, ep=1, etp=1)
    torch.manual_seed(1)
    whole = adapter.build(shape, whole_point)
    for name, weight in whole.module.named_parameters():
        weight.data.mul_(10)
        if "experts" in name and point.ep > 1:  # Equal experts: ep changes which one a token meets.
            weight.data[1:] = weight.data[0]
    part = adapter.build(shape, point)
    copy_shard(part.module, whole.module, point, rank)

    def own(tensor):
        return tensor.chunk(2, 1)[rank] if point.sp and tensor.dim() == 3 else tensor

    hidden = whole.input_shape and torch.randn(whole.input_shape, requires_grad=True)
    local = whole.input_shape and own(hidden).detach().requires_grad_()
    expected, got = whole.forward(hidden), part.forward(local)
    errors = [(own(expected) - got).abs().max() / expected.abs().max()]
    if hidden is not None:
        gradient = torch.randn_like(expected)
        expected.backward(gradient)
        got.backward(own(gradient))
        errors.append((own(hidden.grad) - local.grad).abs().max() / hidden.grad.abs().max())
    return max(errors).item()


def main(folders):
    dist.init_process_group("gloo")
    gc.freeze()
    for folder in folders:
        plan = plan_from_json(runpy.run_path(str(folder / "stagewise_worker.py"))["PLAN"])
        adapter = find_adapter(plan.framework)(plan, Hardware("cpu", 0, 2, None))
        records = map(json.loads, (folder / "journal.jsonl").read_text().splitlines())
        rows, setting = [], None
        for point in [
            Point(*one["task"]) for one in records if len(one.get("task", ())) == len(Point._fields)
        ]:
            if point.setting != setting:
                adapter.enter(point)
                setting = point.setting
            shape = plan.shapes[point.block]
            sizes = tracked_sizes(adapter.build(shape, point))
            error = (
                sharding_error(adapter, shape, point)
                if plan.framework == "torch" and point.ranks > 1
                else None
            )
            rows.append([point, *sizes, error])
        (folder.parent / f"{folder.name}-rank{dist.get_rank()}.json").write_text(json.dumps(rows))
    dist.barrier()


if __name__ == "__main__":
    main([Path(word) for word in sys.argv[1:]])
