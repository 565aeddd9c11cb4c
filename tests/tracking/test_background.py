"""The background process, and when a command leaves its logging to it."""

import os
import pty
import re
import subprocess
import sys

import pytest

from pipeline.tracking import background
from pipeline.tracking.background import Task
from pipeline.tracking.destination import Destination
from pipeline.tracking.run_writer import RunWriter
from pipeline.workflows import tracking
from pipeline.workflows.track import item_link
from pipeline.workflows.tracking import track_search
from tests.tracking.runs import ROOT, add_small_search, logged_ranks

SEARCH_THEN_LIST_MODULES = """
import sys
from pipeline.commands.app import main
try:
    main("search --model llama3-8b --device h100-sxm-80gb --seq-len 2048 --nodes 1 --global-batch 8 --tp 8 "
         "--keep 1 --alternatives 0".split())
finally:
    print("loaded:", sorted({"mlflow", "filelock", "sqlalchemy"} & set(sys.modules)), file=sys.stderr)
"""


def test_at_a_terminal_the_command_loads_nothing_of_mlflow_and_a_link_waits_for_the_run(store, cli):
    ours, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "STAGEWISE_TRACK"}
    command = [sys.executable, "-c", SEARCH_THEN_LIST_MODULES]
    ended = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=terminal, stderr=subprocess.PIPE, text=True, check=True
    )
    os.close(ours)
    os.close(terminal)
    assert "in the background" in ended.stderr and "loaded: []" in ended.stderr
    [search] = cli("searches", "--json").json
    assert "viewStateShareKey" in item_link(store, "", "search", [search["search_id"]])
    assert cli("track", "--status", "--json").json["searches"][0]["logged"] == search["candidates"] > 0


@pytest.mark.thorough
def test_a_script_waits_for_the_leaders_and_one_process_logs_the_rest(store, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(tracking, "AT_ONCE", 2)
    (tmp_path / "pipeline.py").write_text("raise SystemExit('a module of the user, with our name')")
    monkeypatch.chdir(tmp_path)
    search = add_small_search(store, 5)
    track_search(store, search.search_id)
    said = capsys.readouterr().err
    assert "Logged 2 of 5" in said
    assert os.waitpid(int(re.search(r"pid (\d+)", said)[1]), 0)[1] == 0
    assert logged_ranks(store, search) == [1, 2, 3, 4, 5]


def test_a_long_search_gives_way_to_the_leaders_of_the_next(store, monkeypatch):
    destination, long, short = Destination(store.home), add_small_search(store, 4), add_small_search(store, 1)
    destination.state.mkdir(parents=True)
    (destination.state / f"{long.search_id}.queued").touch()  # As the first release queued it.
    write, added = RunWriter.write, []

    def write_and_queue(writer, record, *arguments):
        run_id, outcome = write(writer, record, *arguments)
        if (record.kind, outcome) == ("candidate", "added"):
            added.append(record.key)
            if len(added) == 2:
                background.enqueue(destination, [Task("search", short.search_id, 1)])
        return run_id, outcome

    monkeypatch.setattr(RunWriter, "write", write_and_queue)
    tracking.work(str(store.home))
    assert added.index(f"{short.search_id}:1") == 2
    assert logged_ranks(store, long) == [1, 2, 3, 4]


def test_a_failure_in_the_background_is_told_once_by_the_next_command(store, monkeypatch, capsys):
    search = add_small_search(store)
    (store.home / "mlflow.db").write_text("not a database" * 100)
    monkeypatch.setattr(background, "start_worker", lambda *_: 0)
    track_search(store, search.search_id, "background")
    tracking.work(str(store.home))
    capsys.readouterr()
    for is_told in (True, False):
        track_search(store, search.search_id, "background")
        assert ("is damaged" in " ".join(capsys.readouterr().err.split())) == is_told
