"""Reads plans by name, and prints their layers' sizes. It is rank 0 of a world whose other ranks are
pretended."""

import json
import sys

from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.memory import measure_sizes
from pipeline.profiler.worker.passes import Passes
from pipeline.profiler.worker.plan import plan_from_json
from pipeline.profiler.worker.timing import time_passes
from pipeline.profiler.worker.torch_adapter import TorchAdapter
from pipeline.profiler.worker.trace import join_fake_world


def layer_sizes(plan):
    # As a trace, so that the memory counter does not wait for collectives.
    adapter, sizes = TorchAdapter(plan._replace(trace=True), Hardware("cpu", 0, 1, None)), {}
    for point in plan.points():
        if plan.shapes[point.block].kind in ("layer", "mtp") and point.etp == point.tp:
            adapter.plan = plan
            passes = Passes(adapter, adapter.build(plan.shapes[point.block], point), frozen=False)
            assert "weight_gradient_us" in time_passes(passes, 1)
            adapter.plan = plan._replace(trace=True)
            sizes.setdefault(point.block, []).append(measure_sizes(passes))
    return sizes


if __name__ == "__main__":
    import gc

    join_fake_world(2)
    plans = {name: plan_from_json(values) for name, values in json.load(sys.stdin).items()}
    results = {}
    for name, plan in plans.items():
        results[name] = layer_sizes(plan)
        gc.freeze()
    print(json.dumps(results))
