import signal
import subprocess
import sys
from itertools import count

import pytest

from pipeline.store.store import Store
from pipeline.workflows.tracking import track_search
from tests.at_once import run_at_once
from tests.tracking.runs import ROOT, add_small_search, logged_ranks, logged_runs

KILL_AFTER = """
import os, signal, sys
from {module} import {owner} as owner
original, calls = owner.{method}, []
def then_die(*arguments, **keywords):
    result = original(*arguments, **keywords)
    calls.append(1)
    if len(calls) == {calls}:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
owner.{method} = then_die
from pipeline.commands.app import main
main(["track"])
"""


def track_and_die(**place):
    program = KILL_AFTER.format(**place)
    environment = {"MLFLOW_DISABLE_TELEMETRY": "true", "STAGEWISE_HOME": str(Store().home)}
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=False)
    assert ended.returncode == -signal.SIGKILL


@pytest.mark.thorough
def test_kill_9_while_the_database_is_created_and_then_in_mid_run(cli):
    search = add_small_search(Store())
    track_and_die(
        module="alembic.runtime.migration", owner="HeadMaintainer", method="update_to_step", calls=5
    )
    assert not (Store().home / "mlflow.db").exists()
    track_and_die(module="mlflow", owner="MlflowClient", method="log_batch", calls=3)
    assert sorted(run.info.status for run in logged_runs(Store(), kind="candidate")) == [
        "FINISHED",
        "RUNNING",
    ]
    cli("track")
    assert logged_ranks(Store(), search) == [1, 2, 3]


class Interrupted(BaseException):
    pass


def test_an_interruption_after_every_single_write(store, monkeypatch):
    """Each attempt gets one write further than the last."""
    search = add_small_search(store, 2)
    assert logged_runs(store) == []
    from mlflow import MlflowClient

    done = set()

    def once_then_stop(name, original):
        def write(client, *arguments):
            result = original(client, *arguments)
            place = (name, result.info.run_id if name == "create_run" else arguments[0])
            if place not in done:
                done.add(place)
                raise Interrupted
            return result

        return write

    for name in ("create_experiment", "create_run", "log_batch", "log_text", "set_terminated"):
        monkeypatch.setattr(MlflowClient, name, once_then_stop(name, getattr(MlflowClient, name)))
    monkeypatch.setattr("pipeline.tracking.sync.search_html", lambda _: "report")
    for attempt in count():
        assert attempt < 30
        try:
            track_search(store, search.search_id)
            break
        except Interrupted:
            continue
    assert attempt == 15
    assert logged_ranks(store, search) == [1, 2]
    [first, _] = logged_runs(store, kind="candidate")
    assert (
        len(MlflowClient(f"sqlite:///{store.home}/mlflow.db").get_metric_history(first.info.run_id, "rank"))
        == 1
    )


@pytest.mark.thorough
def test_eight_processes_on_a_new_home():
    """Two for each search, and all for one profile and one experiment."""
    store = Store()
    searches = [add_small_search(store) for _ in range(4)]
    lines = [["track", search.search_id] for search in searches * 2]
    imports = ["mlflow.store.tracking.sqlalchemy_store", "pipeline.workflows.track"]
    assert run_at_once(lines, imports) == [0] * 8
    assert [logged_ranks(store, search) for search in searches] == [[1, 2, 3]] * 4
    assert len(logged_runs(store, kind="profile")) == 1
