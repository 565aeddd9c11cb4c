"""Gives each pipeline stage its own recompute count: COUNT,COUNT,... train.py FLAGS..."""

import os
import sys


def setting(*names: str) -> int:
    for name in names:
        if name in os.environ:
            return int(os.environ[name])
    sys.exit(f"Per-stage recompute needs {names[0]}: start this with torchrun, srun or mpirun.")


def main() -> None:
    # Some launchers put --local-rank=N in front of our arguments.
    at = next(index for index, word in enumerate(sys.argv) if index and not word.startswith("-"))
    counts, command = sys.argv[at].split(","), sys.argv[at + 1 :] + sys.argv[1:at]
    rank = setting("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    world = setting("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")
    if world % len(counts):
        sys.exit(f"{len(counts)} pipeline stages do not divide {world} ranks.")
    count = counts[rank * len(counts) // world]  # the pipeline is the slowest axis of Megatron's ranks
    if count != "0":
        command += ["--recompute-granularity", "full", "--recompute-method", "block"]
        command += ["--recompute-num-layers", count]
    os.execv(sys.executable, [sys.executable, "-u", *command])


if __name__ == "__main__":
    main()
