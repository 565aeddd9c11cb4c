"""Profile, search, then really train several plans on two CPU ranks: predicted against measured.

Linux only. Times mean something only on a quiet machine; memory does not depend on the load.
Usage: python experiments/profiler/closed_loop.py [--steps 5]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
}
SEQ_LEN, GLOBAL_BATCH = 256, 8
PLANS = {
    "pp2, 4+4 layers": "--pp 2 --layers-per-stage 4,4",
    "pp2, 5+3 layers": "--pp 2 --layers-per-stage 5,3",
    "pp2, 3+5 layers": "--pp 2 --layers-per-stage 3,5",
    "pp2 vpp2": "--pp 2 --vpp 2",
    "pp2, recompute 3+0": "--pp 2 --layers-per-stage 4,4 --recompute 3,0",
    "tp2": "--tp 2 --no-sp",
    "tp2 sp mb2": "--tp 2 --sp --micro-batch 2",
    "dp2": "--tp 1 --pp 1",
    "dp2 mb2, full recompute": "--micro-batch 2 --recompute full",
    "dp2 mb2, selective": "--micro-batch 2 --recompute selective",
}
QUIET = {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONWARNINGS": "ignore",
}


def stagewise(folder, *words):
    command = [
        sys.executable,
        "-c",
        "from pipeline.commands.app import main; main()",
        *map(str, words),
        "--json",
    ]
    environment = os.environ | QUIET | {"STAGEWISE_HOME": str(folder / "home"), "STAGEWISE_TRACK": "none"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else sys.exit(done.stderr)


def predict(folder):
    """The search's best plan, and the fixed ones. Megatron's sharded optimizer does not run on a CPU."""
    stagewise(folder, "profile", "--model", folder / "model", "--seq-len", SEQ_LEN, "--framework", "megatron",
              "--micro-batch", "1,2", "--name", "study")  # fmt: skip
    job = f"--profile study --nodes 1 --devices-per-node 2 --global-batch {GLOBAL_BATCH} --zero 0".split()
    plans = {name: stagewise(folder, "simulate", *job, *options.split()) for name, options in PLANS.items()}
    best = stagewise(folder, "search", *job)["candidates"][0]
    return plans | {"search's best: tp{tp} pp{pp} dp{dp} mb{micro_batch}".format(**best): best}


def train(folder, what):
    """Each rank's results. For memory, glibc is told to hand every freed tensor back to the kernel."""
    environment = os.environ | QUIET | ({"MALLOC_MMAP_THRESHOLD_": "16384"} if what == "memory" else {})
    script = Path(__file__).with_name("train_plans.py")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher += ["--nproc-per-node", "2"]
    subprocess.run([*launcher, script, folder / "job.json", what], env=environment, check=True)
    return [json.loads((folder / f"{what}-{rank}.json").read_text()) for rank in (0, 1)]


def report(plans, times_s, peaks):
    print("| plan | predicted s | measured s | error | predicted MiB | measured MiB | error |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    time_errors, memory_errors = [], []
    for (name, plan), steps_s, peak in zip(plans.items(), times_s, map(max, *peaks), strict=True):
        step_s = statistics.median(steps_s)
        time_errors.append(plan["step_time_s"] / step_s - 1)
        memory_errors.append(plan["peak_memory_bytes"] / peak - 1)
        print(
            f"| {name} | {plan['step_time_s']:.3f} | {step_s:.3f} | {time_errors[-1]:+.1%} "
            f"| {plan['peak_memory_bytes'] / 2**20:.1f} | {peak / 2**20:.1f} | {memory_errors[-1]:+.1%} |"
        )
    for subject, errors in (("Time", time_errors), ("Memory", memory_errors)):
        sizes = [abs(error) for error in errors]
        print(f"\n{subject}: median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}.", end="")
    print(f"\nLoad average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores; the study itself adds 2.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each plan")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "model").mkdir()
        (folder / "model" / "config.json").write_text(json.dumps(MODEL))
        plans = predict(folder)
        job = {"model": str(folder / "model"), "seq_len": SEQ_LEN, "global_batch": GLOBAL_BATCH}
        (folder / "job.json").write_text(
            json.dumps(job | {"steps": arguments.steps, "plans": list(plans.values())})
        )
        report(plans, train(folder, "time")[0], train(folder, "memory"))


if __name__ == "__main__":
    main()
