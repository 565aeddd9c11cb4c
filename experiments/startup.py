"""Times whole commands beside the time that Python takes only to import what each of them needs.

python experiments/startup.py [--repeats 7]

"Libraries" leaves out Stagewise's own modules. The three are run in turns, so that a busy spell slows all
alike, with bytecode cached as after an install, in a home that has a store, and without MLflow.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
JOB = "--model llama3-70b --device h100-sxm-80gb --seq-len 8192 --nodes 8 --global-batch 512"
COMMANDS = {
    "search": f"search {JOB}",
    "simulate": f"simulate {JOB} --tp 8 --pp 4",
    "show": "show last",
    "export": "export last",
    "searches": "searches",
    "sql": "sql --named best_plan_per_cluster",
    "infer": "infer --model llama3-70b --device h100-sxm-80gb --tp 4",
}
LIST_MODULES = """
import sys
from pipeline.commands.app import main
try:
    main(sys.argv[1:])
finally:
    print("\\nMODULES", *(name for name, module in sys.modules.items() if getattr(module, "__file__", None)))
"""


def seconds(arguments: list[str], environment: dict[str, str]) -> tuple[float, float]:
    """On the clock, and of CPU."""
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *arguments], env=environment, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime


def imports_of(words: list[str], environment: dict[str, str]) -> tuple[str, str]:
    """Two programs: one imports every module that the command loads, and one only those of libraries."""
    printed = subprocess.run(
        [sys.executable, "-c", LIST_MODULES, *words],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    names = [
        name for name in printed.stdout.rpartition("MODULES")[2].split() if re.fullmatch(r"[\w.]+", name)
    ]
    libraries = [name for name in names if name.partition(".")[0] != "pipeline"]
    return f"import {', '.join(names)}", f"import {', '.join(libraries)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", choices=COMMANDS, action="append", help="may be repeated")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        environment = os.environ | {
            "STAGEWISE_HOME": f"{folder}/home",
            "STAGEWISE_TRACK": "none",
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        print(f"Medians of {arguments.repeats}, in seconds; load {os.getloadavg()[0]:.1f}.\n")
        print(
            "| command | whole | imports | ratio | ratio of CPU time | libraries | ratio |\n|---"
            + "|--:" * 6
            + "|"
        )
        for name in arguments.only or COMMANDS:
            words = COMMANDS[name].split()
            everything, libraries = imports_of(words, environment)
            programs = ([str(ROOT / "cli.py"), *words], ["-c", everything], ["-c", libraries])
            rounds = [[seconds(each, environment) for each in programs] for _ in range(arguments.repeats)]
            (whole_s, whole_cpu_s), (imports_s, imports_cpu_s), (libraries_s, _) = (
                tuple(map(median, zip(*times, strict=True))) for times in zip(*rounds, strict=True)
            )
            print(
                f"| `{name}` | {whole_s:.2f} | {imports_s:.2f} | {whole_s / imports_s:.1f} "
                f"| {whole_cpu_s / imports_cpu_s:.1f} | {libraries_s:.2f} | {whole_s / libraries_s:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
