"""How long the README's search keeps the prompt, by how it logs to MLflow.

python experiments/search/prompt.py [ROUNDS]

The ways take turns, and each starts once the background process of the one before has ended.
"""

import os
import pty
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

CLI = Path(__file__).resolve().parents[2] / "cli.py"
SEARCH = "search --model llama3-70b --device h100-sxm-80gb --seq-len 8192 --nodes 8 --global-batch 512"
WAYS = {
    "--track none, at a terminal": (["--track", "none"], True),
    "default, at a terminal": ([], True),
    "default, in a script": ([], False),
}


def run(home: str, options: list[str], at_terminal: bool) -> tuple[float, float]:
    """Seconds on the clock until the command ends, and the CPU seconds that it used itself."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("STAGEWISE_", "MLFLOW_"))}
    ours, theirs = pty.openpty() if at_terminal else os.pipe()
    command = [sys.executable, CLI, *SEARCH.split(), *options, "--home", home]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=theirs, stderr=subprocess.DEVNULL, env=environment)
    _, status, used = os.wait4(process.pid, 0)  # Its screen of output fits the terminal's buffer.
    wall_s, process.returncode = time.perf_counter() - started, status
    assert status == 0
    os.close(ours)
    os.close(theirs)
    while any(Path(home).glob("tracking/*/*.queued")):
        time.sleep(0.2)
    return wall_s, used.ru_utime + used.ru_stime


def main() -> None:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    with TemporaryDirectory() as home:
        run(home, ["--track", "1"], at_terminal=False)  # Creates the store and MLflow's database.
        times = [{name: run(home, *way) for name, way in WAYS.items()} for _ in range(rounds)]
    first = next(iter(WAYS))
    print(f"{f'median of {rounds}':30}{'clock s':>9}{'ratio':>7}{'CPU s':>8}{'ratio':>7}")
    for name in WAYS:
        cells = (
            f"{median(each[name][kind] for each in times):8.2f}"
            f"{median(each[name][kind] / each[first][kind] for each in times):7.2f}"
            for kind in (0, 1)
        )
        print(f"{name:31}{''.join(cells)}")


if __name__ == "__main__":
    main()
