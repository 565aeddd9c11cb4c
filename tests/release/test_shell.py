"""The command behaves in a real shell: completion, closed pipes and Ctrl-C."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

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
