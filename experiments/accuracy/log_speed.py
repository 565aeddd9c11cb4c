"""Times the log reader on logs of a gigabyte, beside a plain read of the same file.

python experiments/accuracy/log_speed.py ../shared/data
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from pipeline.ingest.megatron.log import read_log

STEP = b"elapsed time per iteration"


def write_log(path: Path, sample: bytes, repeated: bytes, size_bytes: int) -> None:
    with path.open("wb") as file:
        file.write(sample)
        while file.tell() < size_bytes:
            file.write(repeated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds megatron-logs/")
    parser.add_argument("--bytes", type=int, default=10**9)
    options = parser.parse_args()
    logs = options.data / "megatron-logs"
    plain, coloured = (next(logs.glob(pattern)).read_bytes() for pattern in ("2021_*", "*primus*"))
    cases = {
        "nothing but steps": (plain, b"".join(line for line in plain.splitlines(True) if STEP in line)),
        "a coloured log, restarted over and over": (coloured, coloured),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "long.log"
        for name, (sample, repeated) in cases.items():
            write_log(path, sample, repeated, options.bytes)
            start = time.process_time()
            with path.open(encoding="utf-8") as file:
                lines = sum(1 for _ in file)
            between = time.process_time()
            (run,), _ = read_log(path)
            cpu_s = time.process_time() - between
            print(
                f"{name}: {lines:,} lines, {run.measured.steps:,} steps, {cpu_s:.1f} s of CPU "
                f"({cpu_s / (between - start):.1f} times a plain read), "
                f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB"
            )


if __name__ == "__main__":
    main()
