"""Freezes what this release stores, from estimates and made-up runs: `python -m tests.release.freeze 2`.

The folder formatN stands for what users of release N have on disk. Once that is out, it never changes.
STEPS must put a row in every table and view; a test holds it to that.
"""

import contextlib
import getpass
import gzip
import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import duckdb

from tests.accuracy import logs
from tests.ingest import traces
from tests.ingest.files import kernels_folder, native_folder, nccl_log
from tests.release.running import HERE, INPUTS, ROOT, run

FORMAT_1 = HERE / "format1"
FROZEN = sorted(HERE.glob("format[0-9]*"))
ENVIRONMENT = {"STAGEWISE_HOME": "home", "STAGEWISE_AUTHOR": "example", "STAGEWISE_TRACK": "none"}
JOB = "--nodes 2 --global-batch 64 --tp 2,4 --pp 1,2,4 --vpp 1,2 --zero 1 --micro-batch 1 --keep 6"
STEPS = (
    "estimate --model llama3-8b --device h100-sxm-80gb --seq-len 4096 --tp 2,4 --cp 1 --micro-batch 1,2"
    " --name dense --cluster east --tag made=estimated -o profile",
    "estimate --model llama3-8b --device a100-sxm-80gb --seq-len 4096 --tp 2,4 --cp 1 --micro-batch 1,2"
    " --name slower --cluster west",
    "ingest tiny --cluster west --framework-version 0.16.1 --tag made=up",
    "ingest card --cluster north",
    "ingest all_reduce.log --cluster east",
    "ingest runs.csv --profile dense --cluster east",
    "ingest inference.csv serving.csv",
    "calibrate --name ours",
    "calibrate --inference --name serving",
    f"search --profile dense {JOB} --calibration ours --name calibrated --tag team=text",
    f"search --profile slower {JOB} --memory-limit 30GiB --name tight",
    "search --model qwen3-30b-a3b --device h100-sxm-80gb --seq-len 4096 --nodes 2 --global-batch 64"
    " --tp 1 --cp 1 --ep 8 --pp 2 --vpp 1 --micro-batch 1 --keep 2 --name experts",
    "search --model qwen2.5-vl-7b --device h100-sxm-80gb --seq-len 4096 --images 2 --nodes 1"
    " --global-batch 16 --tp 2 --cp 1 --pp 2 --vpp 1 --micro-batch 1 --keep 2 --name vision",
    "ingest train.log --candidate calibrated:1",
    "ingest traces --name traced --cluster east --candidate calibrated:1",
    "infer --model llama3-8b --device a100-sxm-80gb --tp 2 --calibration serving",
    "infer --model gpt-oss-20b --device h100-sxm-80gb --devices 2 --concurrency 8 --calibration serving",
    "bundle export bundle.zip",
    "snapshot store.duckdb",
)


def thaw(home, frozen=FORMAT_1):
    """A home that holds a copy of the frozen store."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "store.duckdb").write_bytes(gzip.decompress((frozen / "store.duckdb.gz").read_bytes()))
    return home


def view_rows(view, columns="*"):
    """In an order that does not depend on how they were stored."""
    rows = json.loads(run(["sql", f"SELECT {columns} FROM {view}", "--json"]))
    return sorted(rows, key=json.dumps)


def _check_tables(store, private_words):
    with duckdb.connect(str(store), read_only=True) as connection:
        tables = connection.sql("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'raw'").fetchall()
        for (table,) in tables:
            rows = connection.sql(f"SELECT t::VARCHAR FROM raw.{table} t").fetchall()
            assert rows, f"No step fills the table {table}."
            for word in private_words:
                assert not any(word in row for (row,) in rows), f"The table {table} holds {word!r}."


def freeze(work, frozen):
    """`work` is the working folder, and ENVIRONMENT is set."""
    shutil.copytree(INPUTS, work, dirs_exist_ok=True)
    native_folder(work / "tiny")
    kernels_folder(work / "card", device="mi300x-192gb")
    times_us = {2**20: 60.0, 2**24: 190.0, 2**28: 2100.0}
    (work / "all_reduce.log").write_text(nccl_log(times_us, name="all_reduce", factor=1.5))
    timers = logs.timers(forward_backward=2000, forward_compute=(600, 650), backward_compute=(1300, 1340))
    steps = "".join(logs.steps([2100.0], first=step, batch=64) + timers for step in range(1, 13))
    steps += logs.timers(save_checkpoint=9000)
    traces.write_job(work / "traces", ranks=(0, 1), world_size=16)
    (work / "train.log").write_text(logs.dump(world_size=16, global_batch_size=64) + steps)
    for step in STEPS:
        run(step)
    private = (str(work), str(ROOT), str(Path.home()), f"{getpass.getuser()}@", socket.gethostname())
    _check_tables(work / "store.duckdb", private)

    views = {row["name"]: view_rows(row["name"]) for row in json.loads(run("sql 'SHOW TABLES' --json"))}
    assert all(views.values()), f"No step fills the views {[name for name in views if not views[name]]}."
    shutil.copytree(work / "profile", frozen / "profile")
    shutil.copy(work / "bundle.zip", frozen)
    for name, data in (
        ("store.duckdb.gz", (work / "store.duckdb").read_bytes()),
        ("views.json.gz", json.dumps(views).encode()),
    ):
        (frozen / name).write_bytes(gzip.compress(data, mtime=0))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].isdigit():
        sys.exit("Give the number of the release: python -m tests.release.freeze 2")
    target = HERE / f"format{sys.argv[1]}"
    if target.exists():
        sys.exit(f"{target} exists. Remove it first, but only if that release is not out yet.")
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        freeze(Path(folder), target)
    print(f"Wrote {target}")
