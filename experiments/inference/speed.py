"""CPU time of one whole inference estimate, from names to the JSON document, for every preset model.

python experiments/inference/speed.py
"""

from statistics import median
from time import process_time

from pipeline.store.store import Store
from pipeline.workflows.catalog import device_names, model_names
from pipeline.workflows.infer import run_infer
from pipeline.workflows.inference.request import InferRequest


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


if __name__ == "__main__":
    main()
