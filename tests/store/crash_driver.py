"""Kills writers at spread moments: `python -m tests.store.crash_driver OPERATION HOME ROUNDS ID`.

Each round works on its own copy of HOME. Writers are forked from here, so that no time goes into imports;
this process itself never opens a store.
"""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

from pipeline.store.store import Store
from tests.store.values import add_profile, add_search, make_profile

BASE_PROFILE = make_profile("base")
SEARCH = {"search_id": "5ea4c4" * 2, "candidates": 100, "pp": 16, "rejections": 3000}


def ingest(store, _):
    with store.write():
        for name, scale in (("first", 2.0), ("second", 3.0)):
            add_profile(store, name, scale, micro_batches=range(1, 30))


def search(store, profile_id):
    add_search(store, profile_id, BASE_PROFILE, **SEARCH)


def migrate(store, _):
    with store.read():
        pass


def run(operation, base, home, profile_id, kill_after_s):
    if base.exists():
        shutil.copytree(base, home)
    started = time.monotonic()
    child = os.fork()
    if child == 0:
        try:
            operation(Store(home), profile_id)
            os._exit(0)
        finally:
            os._exit(1)
    if kill_after_s is not None:
        time.sleep(kill_after_s)
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    print(home, code)
    return time.monotonic() - started


if __name__ == "__main__":
    name, base, rounds, profile_id = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    operation = {"ingest": ingest, "search": search, "migrate": migrate}[name]
    whole_s = run(operation, base, base.with_name("whole"), profile_id, None)
    for number in range(rounds):
        run(
            operation,
            base,
            base.with_name(f"killed-{number}"),
            profile_id,
            whole_s * (number + 1) / (rounds + 1),
        )
