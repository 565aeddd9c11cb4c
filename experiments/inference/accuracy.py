"""Measures the inference model's error on runs left out of the fit, and can refit the shipped presets.

python experiments/inference/accuracy.py ../shared/data/runs/inference.csv [--write]
"""

import argparse
import json
from pathlib import Path

from pipeline.accuracy import inference_engines
from pipeline.accuracy.inference_errors import Errors, summarise, summarise_by
from pipeline.accuracy.inference_fit import fit_with_evidence, left_out_errors, row_folds
from pipeline.ingest.inference_runs import read_inference_runs
from pipeline.spec.inference_run import fits_to_json
from pipeline.store.store import Store
from pipeline.workflows.inference.runs import observations, price_runs


def _row(name: str, known: Errors, unknown: Errors) -> str:
    cells = (f"{errors.median:.1%} / {errors.p90:.1%}" for errors in (known, unknown))
    return f"| {name} | {known.runs} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the presets with a fit to all the runs")
    arguments = parser.parse_args()
    priced, _ = price_runs(Store(), read_inference_runs(arguments.runs)[0])
    runs, observed = [run.run for run in priced if run.error is not None], observations(priced)
    sources = [run.source for run in runs]
    print("| left out of the fit | runs | engine given: median / 90th percentile | engine not given |")
    print("|---|---|---|---|")
    for name, groups in {
        "a fifth of the rows": row_folds(len(runs)),
        "a whole model": [run.setup.model for run in runs],
        "a whole device": [run.setup.device for run in runs],
        "a whole source": sources,
    }.items():
        errors = left_out_errors(observed, groups)
        print(_row(name, *map(summarise, errors)))
    known, unknown = (summarise_by(sources, each) for each in errors)
    for source in known:
        print(_row(f"... {source}", known[source], unknown[source]))
    if arguments.write:
        fits, _ = fit_with_evidence(observed)
        presets = Path(inference_engines.__file__).with_name(inference_engines.PRESETS_FILE)
        presets.write_text(json.dumps(fits_to_json(fits), indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
