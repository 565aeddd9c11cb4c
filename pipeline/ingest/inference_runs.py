"""Reads a table of measured inference runs."""

from pathlib import Path

from pipeline.ingest.table import Row, find_header, keyword, read_table
from pipeline.ingest.text import read_head
from pipeline.spec.inference_run import InferenceRun, InferenceSetup, Latencies

REQUIRED = ("device", "batch", "input_len", "output_len")
_ALIASES = {"batch_size": "batch", "generate_len": "output_len", "seq_len": "input_len"}
_COLUMNS = (*InferenceSetup._fields, *Latencies._fields, "source", "note")
_TEXTS = ("engine", "device", "model")
_COUNTS = InferenceSetup._fields[InferenceSetup._fields.index("tp") :]


def looks_like_inference_runs(path: Path) -> bool:
    """Any column that only inference has decides, so that a missing one is reported by the right reader."""
    marks = ("output_len", "generate_len", "input_len", *Latencies._fields)
    return path.is_file() and find_header(read_head(path), marks) is not None


def read_inference_runs(path: Path) -> tuple[list[InferenceRun], list[str]]:
    """The runs in the file's order, and notices about the file."""
    table = read_table(path, REQUIRED, _ALIASES)
    return [_read_run(row) for row in table], table.unused_notices(_COLUMNS)


def _read_run(row: Row) -> InferenceRun:
    engine, device, model = (row.optional_text(column) for column in _TEXTS)
    dtype = keyword(row.optional_text("dtype") or "") or None
    counts = (row.optional_integer(column) for column in _COUNTS)
    setup = InferenceSetup(engine, device, model, dtype, row.optional_flag("gated_mlp"), *counts)
    measured = Latencies(*(_read_latency(row, column) for column in Latencies._fields))
    return InferenceRun(setup, measured, row.optional_text("source"), row.optional_text("note"))


def _read_latency(row: Row, column: str) -> float | None:
    time_ms = row.optional_number(column)
    if time_ms == 0:
        raise row.error(column, "a latency cannot be 0. Leave the cell empty if it was not measured.")
    return time_ms
