"""Measures the CPU time and the memory that `stagewise ingest` takes for a large trace.

python experiments/history/trace_speed.py TRACE [--bytes 500000000]

The trace's events are repeated, with later times, steps and ids, until the file has that size.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_ID = re.compile(r'("(?:correlation|External id)": ?|ProfilerStep#)(\d+)')
_START = re.compile(r'("ts": ?)(\d+)')


def write_long(sample, path, size_bytes):
    text = (gzip.open if sample.suffix == ".gz" else open)(sample, "rt").read()
    timed = [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"]
    span_us = int(max(each["ts"] + each["dur"] for each in timed) - min(each["ts"] for each in timed)) + 1
    first, last = text.index("[", text.index('"traceEvents"')) + 1, text.rindex("]")
    events, copies = text[first:last].rstrip(), 0
    with path.open("w") as file:
        file.write(text[:first])
        while file.tell() < size_bytes:
            later = _START.sub(lambda found, n=copies: f"{found[1]}{int(found[2]) + n * span_us}", events)
            file.write(
                "," * bool(copies)
                + _ID.sub(lambda found, n=copies: f"{found[1]}{int(found[2]) + n * 10**6}", later)
            )
            copies += 1
        file.write(text[last:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--bytes", type=int, default=500 * 10**6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "long.json"
        write_long(options.trace, path, options.bytes)
        start = time.process_time()
        with path.open() as file:
            # In pieces: a child's peak memory starts at its parent's.
            while file.read(2**20):
                pass
        plain_s = time.process_time() - start
        command = [sys.executable, "-c", "from pipeline.commands.app import main; main()", "ingest", path]
        child = subprocess.Popen([*command, "--home", Path(folder) / "home", "--track", "none"])
        _, status, used = os.wait4(child.pid, 0)
        cpu_s = used.ru_utime + used.ru_stime
        print(
            f"{path.stat().st_size / 1e6:.0f} MB: {cpu_s:.1f} s of CPU ({cpu_s / plain_s:.0f} times a plain "
            f"read), peak {used.ru_maxrss * 1024 / 1e6:.0f} MB, exit status {status}"
        )


if __name__ == "__main__":
    main()
