"""Kills real commands with SIGKILL at each system call by which they write to the store, and checks it after.

python experiments/store/every_call.py

crashes.py kills at random moments; this is the exhaustive and much slower version. It needs strace, whose
count of calls is per thread: a round kills at the first thread to make its Nth call of that kind.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.store.migrations import migrate_tables
from pipeline.store.store import Store, connect

CALLS = ("write", "pwrite64", "fsync", "fdatasync", "ftruncate", "fallocate", "link", "rename", "unlink")
MODEL = ["--model", "llama3-8b", "--device", "h100-sxm-80gb", "--seq-len", "2048"]
ESTIMATE = ["estimate", *MODEL, "--name", "base"]
SEARCH = ["search", "--profile", "base", "--nodes", "1", "--global-batch", "8", "--vpp", "1", "--tp", "4"]


def stagewise(arguments: list[str], home: Path, kill_at: tuple[str, int] | None = None) -> int:
    command = [sys.executable, str(Path(__file__).parents[2] / "cli.py"), *arguments, "--json"]
    if kill_at:
        call, number = kill_at
        inject = f"--inject={call}:signal=KILL:when={number}"
        command = ["strace", "-f", "-o", os.devnull, f"--trace={call}", inject, *command]
    environment = os.environ | {"STAGEWISE_HOME": str(home), "STAGEWISE_TRACK": "none"}
    return subprocess.run(command, env=environment, capture_output=True).returncode


def row_counts(home: Path) -> dict[str, int]:
    """Also proves that the store can still be opened for writing."""
    with Store(home).write() as connection:
        tables = connection.execute("SELECT table_name FROM duckdb_tables()").fetchall()
        return {name: len(connection.execute(f"FROM raw.{name}").fetchall()) for (name,) in tables}


def sweep(name: str, arguments: list[str], base: Path) -> None:
    def attempt(arguments: list[str], kill_at: tuple[str, int] | None = None) -> tuple[int, dict[str, int]]:
        with TemporaryDirectory() as folder:
            home = shutil.copytree(base, Path(folder) / "home")
            return stagewise(arguments, home, kill_at), row_counts(home)

    (_, before), (code, after) = attempt(["profiles"]), attempt(arguments)
    assert code == 0
    found = []
    for call in CALLS:
        for number in count(1):
            code, counts = attempt(arguments, (call, number))
            assert code in (0, -signal.SIGKILL) and counts in (before, after), (
                name,
                call,
                number,
                code,
                counts,
            )
            if code == 0:
                break
            found.append(counts == after)
    assert found, "strace killed nothing"
    print(f"| {name} | {len(found)} | {found.count(True)} | {found.count(False)} |", flush=True)


def main() -> None:
    with TemporaryDirectory() as folder:
        empty, old, base = (Path(folder) / name for name in ("empty", "old", "base"))
        empty.mkdir()
        old.mkdir()
        with closing(connect(Store(old).path)) as connection:
            migrate_tables(connection, up_to=1)
        assert stagewise(ESTIMATE, base) == 0
        print("| killed during | kills | item there entirely | item absent |\n|---|---|---|---|")
        sweep("a search", SEARCH, base)
        sweep("creating the store with a first profile", ESTIMATE, empty)
        sweep("a migration", ["profiles"], old)


if __name__ == "__main__":
    main()
