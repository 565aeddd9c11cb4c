"""Kills real commands with SIGKILL while they use the store, then lets many write at once. Checks every row.

python experiments/store/crashes.py [--kills 500] [--writers 16]

Commands are forked from this process, so no time goes into imports. Each starts from its own copy of a
store, says in shared memory what it is doing, and is killed at a random moment of a chosen phase. The table
counts kills by the phase in which they really fell. every_call.py kills at each system call instead.
"""

import argparse
import gzip
import mmap
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pipeline.workflows.ingest
import pipeline.workflows.plan  # noqa: F401 (loaded once, before the forks)
from pipeline.commands import app
from pipeline.store import store as store_module
from pipeline.store.rows import column_types, select_ids
from pipeline.store.store import Store

RELEASE = Path(__file__).resolve().parents[2] / "tests" / "release"
SEARCH = "search --profile dense --nodes 2 --global-batch 64 --tp 2,4 --pp 1,2,4 --vpp 1 --zero 1 --json"
PHASES = ("outside", "migration", "transaction", "commit")
OUTSIDE, MIGRATION, TRANSACTION, COMMIT = range(len(PHASES))
# What differs between two runs of one command.
VARYING = {"search_id", "stored_at", "labelled_at", "created_at", "search_seconds"}

PHASE = mmap.mmap(-1, 1)


def announce_phases(pipe: int) -> None:
    """In a child. The commit lasts until the file is closed, so it includes DuckDB's checkpoint."""
    migrate, transaction = store_module.migrate, Store._transaction

    def enter(phase: int) -> None:
        PHASE[0] = phase
        os.write(pipe, bytes([phase]))

    def announced_migrate(connection, documented=True):
        enter(MIGRATION if documented else OUTSIDE)  # The other kind is an empty store in memory.
        migrate(connection, documented)

    @contextmanager
    def announced_transaction(store):
        with transaction(store) as connection:
            enter(TRANSACTION)
            yield connection
            enter(COMMIT)
        enter(OUTSIDE)

    store_module.migrate, Store._transaction = announced_migrate, announced_transaction


def start(lines: list[list[str]], home: Path, prepare=lambda: None) -> int:
    if child := os.fork():
        return child
    code = 1
    try:
        os.environ.update(STAGEWISE_HOME=str(home), STAGEWISE_TRACK="none")
        with (home.parent / f"{os.getpid()}.log").open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        prepare()
        for words in lines:
            try:
                app.main(words)
            except SystemExit as stop:
                assert not stop.code, words
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def was_killed(child: int, home: Path) -> bool:
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL), (home.parent / f"{child}.log").read_text()
    return code != 0


def run(words: list[str], home: Path, kill_at: tuple[int, float] | None = None):
    """Returns the phase that it was killed in, if it was, and how long each phase that it finished took."""
    reader, writer = os.pipe()
    PHASE[0] = OUTSIDE
    child = start([words], home, lambda: announce_phases(writer))
    os.close(writer)
    seconds, phase, since = {}, OUTSIDE, time.monotonic()
    while announced := os.read(reader, 1):
        now = time.monotonic()
        seconds[phase], phase, since = now - since, announced[0], now
        if kill_at and phase == kill_at[0]:
            time.sleep(kill_at[1])
            os.kill(child, signal.SIGKILL)
            break
    killed = was_killed(child, home)
    os.close(reader)
    return PHASE[0] if killed else None, seconds


def contents(home: Path) -> dict[str, tuple[int, int]]:
    """Each table's count and hash of rows. It also proves that the store can still be written."""
    found = {}
    with Store(home).write() as connection:
        for table in select_ids(connection, "SELECT table_name FROM duckdb_tables()"):
            columns = ", ".join(
                f'"{name}"' for name in column_types(connection, f"raw.{table}") if name not in VARYING
            )
            [found[table]] = connection.execute(
                f"SELECT count(*), sum(hash({columns})) FROM raw.{table}"
            ).fetchall()
    assert {path.name for path in home.iterdir()} <= {"store.duckdb", "store.duckdb.wal"}
    return found


def check_later_commit(home: Path) -> None:
    """A torn log may stay until the next write. A commit that is appended to it must survive a replay."""
    with Store(home).write() as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown")
        connection.execute("CREATE TABLE raw.later AS SELECT 1 AS one")
    with Store(home).write() as connection:
        assert connection.execute("FROM raw.later").fetchall() == [(1,)]
        connection.execute("DROP TABLE raw.later")


def kill_often(name: str, words: list[str], base: Path, phases: tuple[int, ...], kills: int) -> Counter:
    def fresh() -> Path:
        home = base.with_name("home")
        shutil.rmtree(home, ignore_errors=True)
        return shutil.copytree(base, home)

    before, home = contents(fresh()), fresh()
    seconds = run(words, home)[1]
    after = contents(home)
    assert before != after or phases == (MIGRATION,), "the command stored nothing"
    tally, rng = Counter(), random.Random(name)
    while tally["kills"] < kills:
        home, phase = fresh(), phases[tally["kills"] % len(phases)]
        fell_in, _ = run(words, home, (phase, rng.uniform(0, seconds[phase])))
        # The machine's load changes, so the window follows it.
        seconds[phase] *= 1.05 if fell_in == phase else 0.7
        found = contents(home)
        assert found == after or (found == before and fell_in not in (None, OUTSIDE)), (name, fell_in, found)
        if (home / "store.duckdb.wal").exists():
            check_later_commit(home)
            assert contents(home) == found
        if fell_in is not None:
            tally.update(["kills", PHASES[fell_in], "whole" if found == after else "absent"])
    print_row(name, tally)
    return tally


def print_row(name: str, tally: Counter) -> None:
    print(
        f"| {name} | {' | '.join(str(tally[key]) for key in ('kills', *PHASES, 'whole', 'absent'))} |",
        flush=True,
    )


def write_at_once(old: Path, writers: int, each: int) -> None:
    """They also race to migrate the store. It must end as if they had taken turns."""
    jobs = [[[*SEARCH.split(), "--name", f"w{writer}-{n}"] for n in range(each)] for writer in range(writers)]
    together, in_turn = (shutil.copytree(old, old.with_name(name)) for name in ("together", "in-turn"))
    children = [start(lines, together) for lines in jobs]
    assert not any([was_killed(child, together) for child in children])  # noqa: C419 (wait for all)
    assert not was_killed(start([words for lines in jobs for words in lines], in_turn), in_turn)
    assert contents(together) == contents(in_turn)
    print(f"\n{writers} writers stored {writers * each} searches at once; the rows are as if in turn.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--writers", type=int, default=16)
    parser.add_argument("--searches", type=int, default=3, help="of each writer")
    arguments = parser.parse_args()
    app.build_app()
    with TemporaryDirectory() as folder:
        none, empty, old, current = (Path(folder, name) for name in ("none", "empty", "old", "current"))
        none.mkdir()
        old.mkdir()
        (old / "store.duckdb").write_bytes(
            gzip.decompress((RELEASE / "format1/store.duckdb.gz").read_bytes())
        )
        contents(empty), contents(shutil.copytree(old, current))
        ingest = ["ingest", str(RELEASE / "format1/profile"), str(RELEASE / "inputs/runs.csv")]
        writing = (TRANSACTION, COMMIT, COMMIT)
        cases = {
            "a search": (SEARCH.split(), current, writing),
            "upgrading the first release's store": (["profiles"], old, (MIGRATION,)),
            "a first ingest, which creates the store": (ingest, none, (MIGRATION, *writing)),
            "a bundle import": (["bundle", "import", str(RELEASE / "format1/bundle.zip")], empty, writing),
            "a deletion": (["delete", "search", "calibrated", "tight", "--yes"], current, writing),
        }
        print(f"| killed during | kills | {' | '.join(PHASES)} | whole | absent |\n|---{'|--:' * 7}|")
        sys.stdout.flush()
        share = -(-arguments.kills // len(cases))
        print_row("all", sum((kill_often(name, *case, share) for name, case in cases.items()), Counter()))
        write_at_once(old, arguments.writers, arguments.searches)


if __name__ == "__main__":
    main()
