"""The errors on fine-tuning runs and on the PyTorch stack, with each model left out of the fit.

python experiments/accuracy/fine_tuning.py ../shared/data
"""

import sys
from pathlib import Path

import numpy as np
from batch import Batch
from fitting import MemoryFit, TimeFit, family
from refit import Solved, merged, read_all, sample, scored_with

from pipeline.planning.constants import shipped_constants

GROUPS = {
    "SFT and LoRA": lambda run: run.setup.task in ("sft", "lora"),
    "torchtitan and Automodel": lambda run: run.setup.framework.startswith(("torchtitan", "automodel")),
    "torchtitan on Hopper": lambda run: run.setup.framework == "torchtitan" and run.setup.device[0] == "h",
    "torchtitan on B200 and MI300X": lambda run: (
        run.setup.framework == "torchtitan" and run.setup.device[0] != "h"
    ),
    "Automodel": lambda run: run.setup.framework.startswith("automodel"),
}


def main() -> None:
    by_file = read_all(Path(sys.argv[1]))
    batches = list(map(Batch, sample([run for own in by_file.values() for run in own])))
    solved = [Solved(fit(batches), shipped_constants().tables, 1) for fit in (TimeFit, MemoryFit)]
    runs = [run for run in by_file["modern.csv"] if any(belongs(run) for belongs in GROUPS.values())]
    scored = []
    for model in dict.fromkeys(map(family, runs)):
        tables = merged(solved, lambda run, model=model: family(run) == model, rounds=2)
        scored += scored_with([run for run in runs if family(run) == model], tables)
    print("| runs | count | median error | 90th percentile | bias | said to fit |\n" + "|---" * 6 + "|")
    for name, belongs in GROUPS.items():
        own = [one for one in scored if belongs(one.run)]
        errors = np.array([one.prediction.step_time_s / one.run.measured.step_time_s - 1 for one in own])
        median, p90 = np.percentile(np.abs(errors), [50, 90])
        fit = sum(bool(one.prediction.fits) for one in own)
        print(f"| {name} | {len(own)} | {median:.1%} | {p90:.0%} | {np.median(errors):+.0%} | {fit} |")


if __name__ == "__main__":
    main()
