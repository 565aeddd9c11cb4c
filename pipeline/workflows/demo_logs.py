"""Two made-up Megatron logs for `stagewise demo`, with two faults planted in the second."""

from pathlib import Path
from random import Random

from pipeline.store.store import Store
from pipeline.workflows.files import write_files
from pipeline.workflows.ingest import IngestOptions, ingest_paths

OLD, NEW = "demo-monday", "demo-tuesday"
STEPS, SLOW_LOADER_MS, STALL_MS, STALL_EVERY = 60, 250.0, 2000.0, 20
PLANTED = (
    f"The logs are synthetic: in {NEW}, one rank's data loader takes {SLOW_LOADER_MS:.0f} ms longer, and "
    f"every {STALL_EVERY}th step stalls for {STALL_MS / 1e3:.0f} s."
)


def store_logs(store: Store) -> Path:
    """Returns their folder. They have no argument dump, so no calibration can take them for measurements."""
    folder = store.home / "demo"
    texts = {f"{OLD}.log": _log(Random(1), 0.0, 0.0), f"{NEW}.log": _log(Random(2), SLOW_LOADER_MS, STALL_MS)}
    write_files(folder, texts, None)
    ingest_paths(store, [folder / name for name in texts], IngestOptions(tags={"demo": "synthetic"}))
    return folder


def _log(rng: Random, loader_ms: float, stall_ms: float) -> str:
    lines = []
    for step in range(1, STEPS + 1):
        forward, backward = (rng.gauss(mean, 8) * (3 if step == 1 else 1) for mean in (1000, 2000))
        passes = forward + backward + loader_ms + 60
        timers = {
            "forward-backward": (passes, passes),
            "forward-compute": (forward - 10, forward + loader_ms),
            "backward-compute": (backward - 20, backward),
            # The other ranks wait here for the slow one.
            "all-grads-sync": (60, 90 + loader_ms),
            "batch-generator": (4, 6 + loader_ms),
            "optimizer": (40, 41),
        }
        step_ms = passes + 50 + stall_ms * (step % STALL_EVERY == 0)
        lines.append(f" iteration {step:8d}/{STEPS:8d} | elapsed time per iteration (ms): {step_ms:.1f} |")
        lines.append("(min, max) time across ranks (ms):")
        lines += [
            f"    {name + ' ':.<48}: ({least:.2f}, {most:.2f})" for name, (least, most) in timers.items()
        ]
    return "\n".join(lines) + "\n"
