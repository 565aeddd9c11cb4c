"""Crashes, hangs, full memory and interruptions, with an adapter that is plugged in by an entry point."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pipeline.ingest.native import read_folder
from tests.profiler.tiny import DENSE, REPEATS, check_contract, model_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
STAGEWISE = [sys.executable, "-c", "from pipeline.commands.app import main; main()"]


class Bench:
    def __init__(self, folder):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("toy_adapter.py"), folder)
        (folder / "toy-1.dist-info").mkdir()
        (folder / "toy-1.dist-info" / "METADATA").write_text("Name: toy\nVersion: 1\n")
        (folder / "toy-1.dist-info" / "entry_points.txt").write_text(
            "[stagewise.adapters]\ntoy = toy_adapter:ToyAdapter\n"
        )
        self.options = [
            "profile",
            "--model",
            str(model_folder(folder, DENSE)),
            "--framework",
            "toy",
            "--tp",
            "1",
        ]
        self.options += ["--seq-len", "8,16", "--micro-batch", "1,2", "--repeats", str(REPEATS), "--no-links"]
        self.set_faults({})

    def set_faults(self, faults, tp=1):
        (self.folder / "faults.json").write_text(
            json.dumps({f"layer tp{tp} {k}": v for k, v in faults.items()})
        )
        for name in ("built.txt", "hanging"):
            (self.folder / name).unlink(missing_ok=True)

    def start_and_hang(self, *options):
        """Returns the command's process, and the id of the worker that hangs."""
        self.set_faults({"mb2 seq8": "hang"})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(
            [*STAGEWISE, *self.options, "--json", *map(str, options)],
            # A shell makes its background jobs ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **pipes,
        )
        wait_until(lambda: (self.folder / "hanging").exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()
        assert len(self.processes()) >= 3
        return process, int((self.folder / "hanging").read_text())

    def built(self):
        return (self.folder / "built.txt").read_text().splitlines()

    def processes(self):
        """All that inherited this bench's environment."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                found += [path.parent.name] * (f"TOY_FOLDER={self.folder}\0".encode() in path.read_bytes())
            except OSError:
                continue
        return found


def wait_until(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def lost_points(document):
    return {
        f"{one['block']} mb{one['micro_batch']} seq{one['seq_len']}": (one["status"], one["detail"])
        for one in document["points"]
        if one["status"] != "ok"
    }


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_FOLDER", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    bench = Bench(tmp_path)
    yield bench
    wait_until(lambda: not bench.processes())


@pytest.mark.thorough
def test_a_killed_worker_costs_its_point_and_a_rerun_makes_up_for_it(bench, cli):
    folder = bench.folder / "out"
    process, worker = bench.start_and_hang("--output", folder)
    assert "Another sweep is running" in cli(*bench.options, "--output", folder, code=1).err
    os.kill(worker, signal.SIGKILL)
    document = json.loads(process.communicate(timeout=120)[0])
    assert lost_points(document) == {"layer mb2 seq8": ("failed", "rank 1 was killed by signal 9")}
    assert len(document["points"]) == len(bench.built()) == 16

    bench.set_faults({})
    cli(*bench.options, "--output", folder)
    assert bench.built() == ["layer tp1 mb2 seq8"]
    check_contract(folder, "toy")


@pytest.mark.thorough
def test_a_hang_and_an_error_each_cost_one_point(bench, cli):
    bench.set_faults({"mb1 seq8": "hang", "mb1 seq16": "raise"})
    document = cli(*bench.options, "--timeout", 6, "--devices", 1, "--json").json
    assert lost_points(document) == {
        "layer mb1 seq8": ("failed", "no result within 6 s (--timeout)"),
        "layer mb1 seq16": ("failed", "ValueError: a toy fault"),
    }
    assert "a toy fault" in Path(document["folder"], "logs", "rank-0.log").read_text()


def test_running_out_of_memory_prunes_only_what_must_need_more(bench, cli):
    bench.set_faults({"mb2 seq8": "allocate"})
    document = cli(*bench.options, "--memory-limit", "1GiB", "--output", bench.folder / "out", "--json").json
    lost = lost_points(document)
    assert {point: status for point, (status, _) in lost.items()} == {
        "layer mb2 seq8": "oom",
        "layer mb2 seq16": "oom",
    }
    assert "allocate" in lost["layer mb2 seq8"][1]
    assert "layer tp1 mb2 seq16" not in bench.built()
    assert sum(sample.cost is None for sample in read_folder(bench.folder / "out").samples) == 2


@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.thorough)])
def test_an_interrupted_sweep_leaves_no_process_and_resumes(bench, cli, home, monkeypatch, ending):
    process, _ = bench.start_and_hang("--devices", 1)
    process.send_signal(ending)
    message = process.communicate(timeout=120)[1]
    wait_until(lambda: not bench.processes())
    if ending == signal.SIGINT:
        assert process.returncode == 130
        assert "5 of 16 points done" in message and "Traceback" not in message
    else:
        with monkeypatch.context() as patch:
            patch.setenv("TOY_VERSION", "2")
            assert "begun with framework_version 1" in cli(*bench.options, "--devices", 1, code=1).err

    bench.set_faults({})
    document = cli(*bench.options, "--devices", 1, "--json").json
    assert (document["resumed_points"], len(bench.built()), lost_points(document)) == (5, 11, {})
    assert not any((home / "sweeps").iterdir())


@pytest.mark.thorough
def test_the_one_file_on_two_slurm_nodes_outlives_a_worker_on_the_second(bench, cli):
    program = bench.folder / "worker.py"
    # With one rank a node, only a block at tp 2 reaches the second node.
    cli(*bench.options, "--links", "--tp", 2, "--no-sp", "--write-worker", program)
    bench.set_faults({"mb2 seq8": "hang"}, tp=2)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"SLURM_STEP_ID": 0, "SLURM_JOB_ID": 1, "SLURM_NTASKS": 2, "SLURM_NNODES": 2, "SLURM_LOCALID": 0}
    shared |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
    }
    nodes = [
        subprocess.Popen(
            [sys.executable, program, "--output", bench.folder / f"node{rank}"],
            env=os.environ | {name: str(value) for name, value in (shared | {"SLURM_PROCID": rank}).items()},
        )
        for rank in (0, 1)
    ]
    wait_until(lambda: (bench.folder / "hanging").exists())
    os.kill(int((bench.folder / "hanging").read_text()), signal.SIGKILL)
    assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    profile = read_folder(bench.folder / "node0")
    lost = [sample for sample in profile.samples if sample.cost is None]
    assert [(sample.block, sample.micro_batch, sample.seq_len) for sample in lost] == [("layer", 2, 8)]
    assert "rank 1 was killed by signal 9" in (bench.folder / "node0" / "blocks.csv").read_text()
    assert {(link.ranks, link.nodes) for link in profile.links} == {(2, 2)}
