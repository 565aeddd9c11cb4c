"""CPU time of one whole inference estimate for every preset model, and of ranking DeepSeek-R1 as a command.

python experiments/inference/speed.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import process_time

from pipeline.store.store import Store
from pipeline.workflows.catalog import device_names, model_names
from pipeline.workflows.infer import run_infer
from pipeline.workflows.inference.request import InferRequest

_RANKING = (
    "infer --model deepseek-r1 --device b200-sxm-180gb --devices 64 --input-len 2000 --output-len 1000 "
    "--max-ttft-ms 2000 --max-tpot-ms 40"
)


def _command_s(words: str) -> float:
    """With start-up and storing."""
    with tempfile.TemporaryDirectory() as home:
        command = [
            sys.executable,
            Path(__file__).parents[2] / "cli.py",
            *words.split(),
            "--home",
            home,
            "--track",
            "none",
        ]
        before = os.times()
        subprocess.run(command, check=True, capture_output=True)
        return sum(os.times()[2:4]) - sum(before[2:4])


def main() -> None:
    store, times_ms = Store(), {}
    run_infer(store, InferRequest())  # Loads the presets.
    for model in model_names():
        for device in device_names():
            started = process_time()
            run_infer(store, InferRequest(model=model, device=device))
            times_ms[model, device] = (process_time() - started) * 1e3
    ordered, slowest = sorted(times_ms.values()), max(times_ms, key=times_ms.__getitem__)
    print(f"{len(ordered):,} estimates: median {median(ordered):.1f} ms,", end=" ")
    print(
        f"99th percentile {ordered[len(ordered) * 99 // 100]:.1f} ms, slowest {ordered[-1]:.1f} ms {slowest}"
    )
    for load in ("--concurrency max", "--concurrency 1024", ""):
        time_s = median(_command_s(f"{_RANKING} {load}") for _ in range(3))
        print(f"Ranking with {load or 'static batches'}: {time_s:.2f} s")


if __name__ == "__main__":
    main()
