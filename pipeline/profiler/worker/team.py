"""The supervisors of a sweep, and the worker processes of each.

On one machine a single supervisor starts every rank. Under torchrun or Slurm each launched process
supervises one rank, so that a worker's crash never reaches the launcher, which would end the job.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import torch

from pipeline.profiler.worker.plan import SweepError


class Team(NamedTuple):
    kind: str
    """Of the devices: cuda, npu or cpu."""
    ranks: int
    per_node: int
    own: tuple[int, ...]
    """The ranks whose processes this supervisor starts."""
    store: Any
    host: str | None = None
    """Rank 0's address; None on one machine, where no port is opened to the network."""

    def post(self, key: str, value: Any) -> None:
        self.store.set(key, json.dumps(value))
        self.store.add(f"{key}/posted", 1)

    def has(self, key: str) -> bool:
        return bool(self.store.add(f"{key}/posted", 0))

    def read(self, key: str) -> Any:
        return json.loads(self.store.get(key))


def local_team(kind: str, ranks: int) -> Team:
    return Team(kind, ranks, ranks, tuple(range(ranks)), torch.distributed.HashStore())


def _adopt_slurm_variables() -> None:
    environment = os.environ
    ranks = int(environment["SLURM_NTASKS"])
    environment.update(
        RANK=environment["SLURM_PROCID"],
        WORLD_SIZE=str(ranks),
        LOCAL_RANK=environment["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(ranks // int(environment["SLURM_NNODES"])),
    )
    environment.setdefault("MASTER_PORT", str(20000 + int(environment["SLURM_JOB_ID"]) % 10000))
    if "MASTER_ADDR" not in environment:
        try:
            nodes = environment.get("SLURM_STEP_NODELIST") or environment["SLURM_JOB_NODELIST"]
            names = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True)
        except (KeyError, OSError, subprocess.CalledProcessError):
            raise SweepError("scontrol did not name the first node. Set MASTER_ADDR to its name.") from None
        environment["MASTER_ADDR"] = names.split()[0]


def launched_team(kind: str) -> Team | None:
    """The team that torchrun or srun started this process in, if either did."""
    environment = os.environ
    in_a_step = "SLURM_STEP_ID" in environment and int(environment.get("SLURM_NTASKS", "1")) > 1
    if "RANK" not in environment and in_a_step:
        _adopt_slurm_variables()
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= set(environment):
        return None
    per_node = int(environment["LOCAL_WORLD_SIZE"])
    store, rank, ranks = next(torch.distributed.rendezvous("env://", timeout=datetime.timedelta(minutes=30)))
    if ranks % per_node or rank % per_node != int(environment["LOCAL_RANK"]):
        raise SweepError("Start the same number of processes on each node, numbered node by node.")
    # torchrun keeps its store when it restarts the job.
    store = torch.distributed.PrefixStore(f"sweep{environment.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
    return Team(kind, ranks, per_node, (rank,), store, environment["MASTER_ADDR"])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _worker_environment(team: Team, rank: int, ranks: int) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
    environment.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(rank % team.per_node))
    defaults = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if team.host is None:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if team.kind == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        defaults.update(OMP_NUM_THREADS=str(max(1, cores // team.per_node)), TORCHDYNAMO_DISABLE="1")
    return {**defaults, **environment}


class Workers:
    """This supervisor's processes in one round."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def failures(self) -> dict[int, dict[str, Any]]:
        """By rank. A worker that is done waits to be ended, so any exit is a failure."""
        ended = {rank: process.poll() for rank, process in self.processes.items()}
        return {rank: self._failure(rank, code) for rank, code in ended.items() if code is not None}

    def _failure(self, rank: int, code: int) -> dict[str, Any]:
        try:
            report: dict[str, Any] = json.loads((self.scratch / f"failure-{rank}.json").read_text("utf-8"))
        except (OSError, ValueError):
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            return {"status": "failed", "detail": f"rank {rank} {how}", "time": 0}
        return report

    def end(self) -> None:
        for process in self.processes.values():
            # The whole group: a framework may have started data loaders or compilers.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self.processes.values():
            process.communicate()


@contextlib.contextmanager
def running_workers(team: Team, order: dict[str, Any], program: Path, folder: Path) -> Iterator[Workers]:
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="stagewise-") as scratch:
        order_path = Path(scratch, "order.json")
        order = {**order, "folder": str(folder.resolve()), "store_file": str(Path(scratch, "store"))}
        order_path.write_text(json.dumps(order), encoding="utf-8")
        workers = Workers(Path(scratch))
        try:
            for rank in (rank for rank in team.own if rank < order["ranks"]):
                with (folder / "logs" / f"rank-{rank}.log").open("ab") as log:
                    log.write(f"--- {time.strftime('%Y-%m-%d %H:%M:%S')} {order['tasks'][0]}\n".encode())
                    log.flush()
                    workers.processes[rank] = subprocess.Popen(
                        [sys.executable, str(program), "--order", str(order_path)],
                        env=_worker_environment(team, rank, order["ranks"]),
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
            yield workers
        finally:
            workers.end()
