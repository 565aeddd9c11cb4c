"""Measures the error of continuous batching on runs left out of the fit, and can refit the shipped presets.

python experiments/inference/serving.py ../shared/data/serving/runs.csv [--write]
"""

import argparse
import json
from pathlib import Path

import numpy as np

from pipeline.accuracy import inference_engines
from pipeline.accuracy.serving_fit import Array, ServingRuns, fit_serving
from pipeline.ingest.inference_runs import read_inference_runs
from pipeline.spec.inference_run import fits_to_json
from pipeline.store.store import Store
from pipeline.workflows.inference.runs import price_runs, serving_observations


def _row(name: str, errors: Array) -> str:
    known = (np.abs(row[np.isfinite(row)]) for row in errors)
    cells = (
        f"{np.median(row):.1%} / {np.percentile(row, 90):.0%} ({len(row)})" if len(row) else ""
        for row in known
    )
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the presets with a fit to all the runs")
    arguments = parser.parse_args()
    priced, _ = price_runs(Store(), read_inference_runs(arguments.runs)[0])
    runs = ServingRuns(serving_observations(priced))
    print(
        "| left out: median / 90th percentile (runs) | TPOT | TTFT | offline throughput |\n|---|---|---|---|"
    )
    everything = np.arange(len(runs.models))
    print(_row("nothing", runs.errors(everything, runs.fit(everything, {}))))
    devices = [run.service.deployment.device.name for run in runs.observations]
    print(_row("a whole device", runs.left_out_errors(devices, {})[0]))
    print(_row("a whole engine", runs.left_out_errors(runs.engines, {})[0]))
    errors = runs.left_out_errors(runs.models, {})[0]
    print(_row("a whole model", errors))
    for model in sorted(set(runs.models)):
        print(_row(f"... {model}", errors[:, np.equal(runs.models, model)]))
    if arguments.write:
        fits, _ = fit_serving(runs, runs.models, {})
        presets = Path(inference_engines.__file__).with_name(inference_engines.SERVING_PRESETS_FILE)
        presets.write_text(json.dumps(fits_to_json(fits), indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
