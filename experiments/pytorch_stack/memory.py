"""Predicted memory for torchtitan 0.2 against torch's FSDPMemTracker on the exported plans.

Llama 3 8B on 64 devices, with fake tensors: about 20 CPU seconds a plan. It counts tensors only, so it is
set beside the prediction of allocated memory. --write renews the figures that the tests use.

    python -m experiments.pytorch_stack.memory
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.spec.units import GIB
from tests.pytorch_stack.packages import environment
from tests.pytorch_stack.plans import exported, simulated

TRACKED = Path(__file__).parents[2] / "tests" / "pytorch_stack" / "tracked_memory.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--only", default="", help="Text in the options of the plans to run.")
    arguments = parser.parse_args()
    document = json.loads(TRACKED.read_text())
    plans = [plan for plan in document["plans"] if arguments.only in str(plan["options"])]
    simulations = [simulated(**document["job"] | plan["options"]) for plan in plans]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.toml" for number in range(len(plans))]
        for path, simulation in zip(paths, simulations, strict=True):
            path.write_text(exported(simulation).text)
        command = [sys.executable, "-m", "tests.pytorch_stack.track_memory", "64", *paths]
        print("| plan | tracker GiB | predicted GiB | error |\n|---|---|---|---|")
        with subprocess.Popen(command, env=environment("torchtitan-0.2"), stdout=subprocess.PIPE) as tracker:
            for plan, simulation, line in zip(plans, simulations, tracker.stdout, strict=True):
                plan["peak_bytes"] = json.loads(line)
                tracked, predicted = plan["peak_bytes"]["total"], simulation.candidate.peak_memory_bytes
                figures = f"{tracked / GIB:.2f} | {predicted / GIB:.2f} | {predicted / tracked - 1:+.1%}"
                print(f"| {plan['options']} | {figures} |", flush=True)
    if arguments.write:
        rows = ",\n".join(f"  {json.dumps(plan)}" for plan in document["plans"])
        TRACKED.write_text(f'{{"job": {json.dumps(document["job"])},\n "plans": [\n{rows}\n]}}\n')


if __name__ == "__main__":
    main()
