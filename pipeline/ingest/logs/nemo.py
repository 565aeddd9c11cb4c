"""NeMo's console log: a line for each step, or Lightning's progress bar with the same fields."""

import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.ingest.logs.supplied import completed, logged_run
from pipeline.ingest.logs.timings import NUMBER, Printed, Timings, chunks_of, line_start
from pipeline.ingest.text import without_colours
from pipeline.spec.run import MeasuredRun, RunSetup

_TIME = re.compile(rf"train_step_timing(?: in s)?[:=]\s*+({NUMBER})(?=[\s|,\]])")
_STEP = re.compile(rf"global_step[:=]\s*+({NUMBER})")
_ITERATION = re.compile(r"iteration\s+(\d{1,12})/")
_BATCH = re.compile(r"global_batch_size[:=]\s*+(\d{1,12})\b")
_START = re.compile(r"All distributed processes registered\. Starting with (\d{1,7}) processes")
_RANK_LAG = 8


def is_nemo(head: str) -> bool:
    return "[NeMo I " in head or _TIME.search(head) is not None


def read_nemo(path: Path, supplied: RunSetup) -> tuple[list[MeasuredRun], list[str]]:
    timings, stated = Timings(_RANK_LAG), RunSetup("nemo")
    for chunk in map(without_colours, chunks_of(path)):
        at = 0
        for start in _START.finditer(chunk):
            _read(timings, chunk[at : start.start()])
            timings.restart()
            at, stated = start.end(), stated._replace(devices=int(start[1]) or None)
        _read(timings, chunk[at:])
    remarks: list[str] = []
    timed = timings.finish(remarks)
    setup = completed(stated._replace(global_batch=timed.global_batch), supplied, remarks)
    run, notices = logged_run(path, path.stem, setup, timed, {}, remarks)
    return [run], notices


def _read(timings: Timings, text: str) -> None:
    def printed() -> Iterator[Printed]:
        for match in _TIME.finditer(text):
            at = line_start(text, match.start())
            line = text[at : match.start()] + text[match.end() : match.end() + 400].partition("\n")[0]
            # The iteration starts again with each epoch; the global step does not.
            step, batch = _STEP.search(line) or _ITERATION.search(line), _BATCH.search(line)
            number = min(int(float(step[1])), 10**12) if step else None
            yield Printed(at, number, float(match[1]), int(batch[1]) if batch else 0)

    timings.read(text, printed())
