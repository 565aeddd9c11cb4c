"""How `stagewise ingest` grows with ten times the rows, and how soon it refuses what is past a limit.

Run: python experiments/ingest/scaling.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.spec.limits import MAX_DOCUMENT_BYTES, MAX_LOG_BYTES, MAX_TABLE_ROWS

CLI = Path(__file__).resolve().parents[2] / "cli.py"
HEADER = "block,tp,micro_batch,seq_len,forward_us,backward_us,output_bytes,weight_bytes,activation_bytes\n"
INFO = {"format": 1, "name": "p", "model": "m", "dtype": "bf16", "device": None}


def profile(folder: Path, rows: int) -> Path:
    folder.mkdir()
    blocks = [{"name": "layer", "role": "layer", "count": 32}]
    (folder / "profile.json").write_text(json.dumps(INFO | {"blocks": blocks}))
    with (folder / "blocks.csv").open("w") as file:
        file.write(HEADER)
        file.writelines(
            f"layer,1,{row % 64 + 1},2048,{1000 + row % 997}.5,2000,8,9,10\n" for row in range(rows)
        )
    return folder


def grown(path: Path, size_bytes: int) -> Path:
    with path.open("ab") as file:
        file.truncate(size_bytes)
    return path


def measure(case: str, path: Path, expected_exit: int) -> None:
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, CLI, "ingest", path, "--home", home, "--track", "none"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        _, status, usage = os.wait4(process.pid, 0)
        message = process.communicate()[1]
    if os.waitstatus_to_exitcode(status) != expected_exit or (expected_exit and "limit" not in message):
        sys.exit(f"{case}: {message}")
    print(
        f"{case:<28}{usage.ru_utime + usage.ru_stime:6.2f} CPU s{usage.ru_maxrss / 1024:7.0f} MiB", flush=True
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for rows in (100, 10_000, 100_000):
            measure(f"{rows:,} rows", profile(scratch / str(rows), rows), 0)
        measure("refuse a long table", profile(scratch / "long", MAX_TABLE_ROWS + 1), 2)
        document = profile(scratch / "json", 1) / "profile.json"
        measure("refuse a large JSON file", grown(document, MAX_DOCUMENT_BYTES + 1), 2)
        measure("refuse a large log", grown(scratch / "train.log", MAX_LOG_BYTES + 1), 2)


if __name__ == "__main__":
    main()
