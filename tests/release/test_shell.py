"""The command behaves in a real shell: completion, closed pipes and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import pipeline
from pipeline.store import store

STAGEWISE = Path(sys.executable).with_name("stagewise")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("se", ["search", "searches"]),
        ("search --global", ["--global-batch"]),
        ("bundle im", ["import"]),
        ("delete cal", ["calibration"]),
    ],
)
def test_bash_completes(typed, offered, monkeypatch):
    monkeypatch.setenv("PATH", str(STAGEWISE.parent), prepend=os.pathsep)
    script = f"""
        eval "$(stagewise --show-completion)"
        completer=$(complete -p stagewise | sed -E 's/.*-F ([^ ]+).*/\\1/')
        COMP_WORDS=(stagewise {typed}) COMP_CWORD={len(typed.split())}
        $completer stagewise
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == offered


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["models"],
        ["models", "--json"],
        ["sql", "FROM range(3)", "--json"],
        ["sql", "FROM range(100000)", "--csv"],
    ],
    ids=" ".join,
)
def test_a_closed_pipe_ends_it_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([STAGEWISE, *arguments], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


def interrupted_on_import(module, *arguments):
    """Ctrl-C at a moment that does not depend on the machine's speed."""
    program = f"""
import runpy, signal, sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
runpy.run_path({str(STAGEWISE)!r}, run_name="__main__")
"""
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("module", ["pipeline.commands.plan_options", "duckdb", "pipeline.search.search"])
def test_ctrl_c_gives_no_traceback(module, interruptible):
    done = interrupted_on_import(module, "search", "--profile", "any")
    assert (done.returncode, done.stderr.strip()) == (130, "")


def test_ctrl_c_stops_a_long_query_even_on_one_thread(interruptible, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    query = "SELECT sum(hash(a.range * b.range)) FROM range(10000000) a, range(10000000) b"
    process = subprocess.Popen([STAGEWISE, "sql", query], stderr=subprocess.PIPE, text=True)
    try:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(timeout=4)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, err.strip()) == (-signal.SIGINT, "")


def test_ctrl_c_stops_a_long_query_from_python_and_the_store_still_answers(interruptible, monkeypatch):
    monkeypatch.setitem(store._SETTINGS, "threads", 1)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pipeline.query("SELECT sum(hash(a.range * b.range)) FROM range(10000000) a, range(10000000) b")
    assert pipeline.query("SELECT 1 AS one") == [{"one": 1}]


@pytest.mark.parametrize(("options", "shown"), [([], rb"\u5c42"), (["--csv"], "层".encode())])
def test_sql_in_an_ascii_locale(options, shown):
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    command = [STAGEWISE, "sql", "SELECT '层' AS name", *options]
    assert shown in subprocess.check_output(command, env=os.environ | locale)
