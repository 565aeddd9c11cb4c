"""Traces real training on two CPU ranks with planted faults, and prints what `compare` makes of the traces.

python experiments/history/cpu_traces.py [FOLDER]

The training is that of the profiler's closed-loop study: megatron-core's own model, schedule and optimizer.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pipeline.history.comparison import regressions
from pipeline.report.comparison_text import conclusions
from pipeline.store.store import Store
from pipeline.workflows.compare import compare
from pipeline.workflows.ingest import ingest_paths

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}
PLANS = {
    "dp2": {"tp": 1, "pp": 1, "dp": 2},
    "tp2": {"tp": 2, "pp": 1, "dp": 1},
    "pp2": {"tp": 1, "pp": 2, "dp": 1},
}
FAULTS = {
    "again": "nothing",
    "slow-op": "every MLP sorts its output 20 times, on both ranks",
    "slow-rank": "the same on rank 1 alone",
    "slow-loader": "rank 1 sleeps 150 ms before each step",
}
STEPS = 6


def trace_all(folder):
    """One rank's part."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "profiler"))
    import torch
    import train_plans
    from megatron.core import parallel_state
    from megatron.core.transformer.mlp import MLP

    torch.distributed.init_process_group("gloo")
    rank, now = torch.distributed.get_rank(), {"fault": None}

    def slow_mlp(module, _, output):
        if isinstance(module, MLP) and (
            now["fault"] == "slow-op" or (now["fault"], rank) == ("slow-rank", 1)
        ):
            for _ in range(20):
                output[0].detach().sort()

    torch.nn.modules.module.register_module_forward_hook(slow_mlp)
    job = {"model": str(folder / "model"), "seq_len": 128, "global_batch": 4}
    for name, degrees in PLANS.items():
        train_plans.drop_megatron_groups()
        parallel_state.initialize_model_parallel(degrees["tp"], degrees["pp"])
        plan = degrees | {"vpp": 1, "sp": False, "micro_batch": 1, "recompute": "none"}
        step = train_plans.build_step(job, plan | {"layers_per_chunk": [1, 1], "recompute_layers": [0, 0]})
        for now["fault"] in ("base", *FAULTS):
            schedule = torch.profiler.schedule(wait=0, warmup=1, active=STEPS, repeat=1)
            torch.distributed.barrier()
            with torch.profiler.profile(schedule=schedule, record_shapes=True) as profile:
                for _ in range(1 + STEPS):
                    with torch.profiler.record_function("load_batch"):
                        time.sleep(0.15 * ((now["fault"], rank) == ("slow-loader", 1)))
                    step()
                    profile.step()
            traces = folder / "traces" / f"{name}-{now['fault']}"
            traces.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(traces / f"rank{rank}_trace.json"))


def main(folder):
    if not (folder / "traces").exists():
        (folder / "model").mkdir(parents=True, exist_ok=True)
        (folder / "model" / "config.json").write_text(json.dumps(MODEL))
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
        ]
        quiet = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [*launcher, "--nproc-per-node", "2", __file__, folder]
        subprocess.run(command, env=os.environ | quiet | {"PYTHONWARNINGS": "ignore"}, check=True)
    store = Store(folder / "home")
    ingest_paths(store, [folder / "traces"])
    for plan in PLANS:
        for fault, planted in FAULTS.items():
            [comparison] = compare(store, [f"{plan}-base", f"{plan}-{fault}"])
            verdict = "fails" if regressions(comparison, 0.05) else "passes"
            print(f"\n{plan}, planted: {planted}. The gate at 5% {verdict}.")
            print(*(f"  {sentence}" for sentence in conclusions(comparison)), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (trace_all if "RANK" in os.environ else main)(Path(sys.argv[1] if sys.argv[1:] else scratch))
