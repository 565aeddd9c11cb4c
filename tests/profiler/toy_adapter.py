"""An adapter as a user would plug it in. $TOY_FOLDER/faults.json says which layer points misbehave."""

import json
import os
import subprocess
import time
from pathlib import Path

import torch

from pipeline.profiler.worker.adapter import Adapter, Workload


def misbehave(point):
    folder = Path(os.environ["TOY_FOLDER"])
    with (folder / "built.txt").open("a") as built:
        built.write(f"{point.describe()}\n" * (torch.distributed.get_rank() == 0))
    fault = json.loads((folder / "faults.json").read_text()).get(point.describe())
    if fault == "hang" and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        subprocess.Popen(["sleep", "600"])  # As a data loader would outlive its parent.
        (folder / "hanging.part").write_text(str(os.getpid()))
        (folder / "hanging.part").rename(folder / "hanging")
        time.sleep(600)
    return fault


class ToyAdapter(Adapter):
    def describe(self):
        return {"framework_version": os.environ.get("TOY_VERSION", "1"), "attention": "unfused"}

    def build(self, shape, point):
        fault = misbehave(point)
        width = shape.hidden
        core = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU())
        block = torch.nn.Sequential(torch.nn.Linear(width, width), core, torch.nn.Linear(width, width))

        def forward(hidden):
            if fault == "raise":
                raise ValueError("a toy fault")
            if fault == "allocate":
                torch.empty(2**31, dtype=torch.uint8)
            return block(hidden)

        return Workload(block, forward, (point.seq_len, point.micro_batch, width), attention=core)
