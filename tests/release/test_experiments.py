"""The scripts in experiments/ still fit the package: all of them load, and those with a small size run."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from pipeline.workflows.job_file import request_from
from tests.release.running import ROOT

SCRIPTS = sorted((ROOT / "experiments").rglob("*.py"))
LOAD_ALL = """
import pathlib, runpy, sys
for path in map(pathlib.Path, sys.argv[1:]):
    before, known = list(sys.path), set(sys.modules)
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path))
    sys.path[:] = before
    for sibling in {each.stem for each in path.parent.glob("*.py")} - known:
        sys.modules.pop(sibling, None)
"""
SMALL_RUNS = {
    "store/crashes.py --kills 5 --writers 2 --searches 1": "| all | 5 |",
    "startup.py --repeats 1 --only sql": "| `sql` |",
    "history/noise.py tests/release/format1/profile --pairs 1": "|",
}


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not find_spec("megatron"), reason="needs the megatron extra")
def test_every_script_loads():
    assert len(SCRIPTS) > 10
    python("-c", LOAD_ALL, *SCRIPTS)


@pytest.mark.parametrize("line", SMALL_RUNS)
def test_a_script_runs_at_a_small_size(line):
    assert SMALL_RUNS[line] in python(*f"experiments/{line}".split())


def test_the_gate_experiment_runs(data):
    assert "| every step 20% slower | 100.0%" in python("experiments/history/gate.py", data, "--pairs", "1")


def test_every_job_file_is_valid():
    assert all(request_from({}, path).model for path in (ROOT / "experiments" / "jobs").glob("*.toml"))
