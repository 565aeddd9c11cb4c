"""Runs several commands at the same moment, each in its own process, forked after the imports."""

import importlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

from pipeline.commands.app import main


def run_at_once(lines, imports):
    """The exit codes. `lines` are lists of words, and `imports` the modules that take long to load."""
    command = [sys.executable, "-m", "tests.at_once", json.dumps(lines), *imports]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def _run_when_released(words, gate):
    code = 1
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.read(gate, 1)
        main(words)
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


if __name__ == "__main__":
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for module in sys.argv[2:]:
        importlib.import_module(module)
    gate, opener = os.pipe()
    children = []
    for words in json.loads(sys.argv[1]):
        if not (child := os.fork()):
            os.close(opener)
            _run_when_released(words, gate)
        children.append(child)
    os.close(opener)
    print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
