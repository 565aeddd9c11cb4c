"""Reads a table of measured inference runs: static batches, continuous batching, or both."""

from functools import cache, partial
from pathlib import Path

from pipeline.ingest.hf.config import CONFIG_NAME, read_config
from pipeline.ingest.hf.quantization import read_quantization
from pipeline.ingest.table import Row, find_header, keyword, read_table
from pipeline.ingest.text import read_head
from pipeline.spec.errors import InputError
from pipeline.spec.inference_run import InferenceRun, InferenceSetup, Latencies
from pipeline.spec.model import Model
from pipeline.spec.quantization import Quantization

REQUIRED = ("device", "batch", "input_len", "output_len")
_ALIASES = {"batch_size": "batch", "generate_len": "output_len", "seq_len": "input_len"}
_TEXTS = ("engine", "engine_version", "device", "model")
_WORDS = ("dtype", "weight_dtype", "kv_dtype")
_COUNTS = (
    *("devices", "devices_per_node", "tp", "pp", "ep", "attention_dp", "batch", "concurrency"),
    *("input_len", "output_len", "layers", "hidden", "ffn_hidden", "heads", "kv_heads", "vocab", "head_dim"),
)
_MEANS = ("input_len", "output_len")
_THROUGHPUT = "output_tokens_per_s"
_COLUMNS = (*_TEXTS, *_WORDS, *_COUNTS, "gated_mlp", *Latencies._fields, _THROUGHPUT, "source", "note")


def looks_like_inference_runs(path: Path) -> bool:
    """Any column that only inference has decides, so that a missing one is reported by the right reader."""
    marks = ("output_len", "generate_len", "input_len", "concurrency", *Latencies._fields)
    return path.is_file() and find_header(read_head(path), marks) is not None


def read_inference_runs(path: Path) -> tuple[list[InferenceRun], list[str]]:
    """The runs in the file's order, and notices about the file."""
    has_concurrency = find_header(read_head(path), ["concurrency"]) is not None
    required = [column for column in REQUIRED if column != "batch" or not has_concurrency]
    table, notices = read_table(path, required, _ALIASES), list[str]()
    beside = cache(partial(_read_beside, path.parent, notices))
    runs = [_read_run(row, *beside(row.optional_text("model"))) for row in table]
    return runs, table.unused_notices(_COLUMNS) + notices


def _read_beside(
    folder: Path, notices: list[str], name: str | None
) -> tuple[Model | None, Quantization | None]:
    """A model that cannot be read leaves its own rows unpriced, and the others as they are."""
    model = None
    try:
        if name and (folder / name / CONFIG_NAME).is_file():
            model = read_config(folder / name, name)
            return model, read_quantization(folder / name, model)
    except InputError as error:
        unused = (
            f"the quantisation of {name}, so its rows need a weight_dtype" if model else f"the folder {name}"
        )
        notices.append(f"Warning: could not read {unused}. {error}")
    except (OSError, ValueError):
        pass  # No folder can have such a name.
    return model, None


def _read_run(row: Row, shape: Model | None, checkpoint: Quantization | None) -> InferenceRun:
    if row.has("batch") and row.has("concurrency"):
        raise row.error("batch", "a run has either a static batch or a concurrency. Empty one of the cells.")
    is_continuous = "concurrency" in row.table.columns and not row.has("batch")
    cells = {
        **{column: row.optional_text(column) for column in _TEXTS},
        **{column: _read_format(row, column) for column in _WORDS},
        **{column: _read_count(row, column, is_continuous) for column in _COUNTS},
    }
    setup = InferenceSetup(
        gated_mlp=row.optional_flag("gated_mlp"),
        is_continuous=is_continuous or None,
        shape=shape,
        checkpoint=checkpoint,
    )._replace(**cells)  # type: ignore[arg-type]
    measured = Latencies(*(_read_measurement(row, column) for column in Latencies._fields))
    source, note = row.optional_text("source"), row.optional_text("note")
    return InferenceRun(setup, measured, source, note, _read_measurement(row, _THROUGHPUT))


def _read_format(row: Row, column: str) -> str | None:
    """The engines' word auto leaves it to the checkpoint, as an empty cell does."""
    word = keyword(row.cell(column)) if row.has(column) else ""
    return None if word in ("", "auto") else word


def _read_count(row: Row, column: str, is_continuous: bool) -> int | None:
    """Under continuous batching the lengths are means, which need not be whole."""
    try:
        return row.optional_integer(column)
    except InputError:
        if not (is_continuous and column in _MEANS):
            raise
        return round(row.number(column, 1))


def _read_measurement(row: Row, column: str) -> float | None:
    value = row.optional_number(column)
    if value == 0:
        what = "a throughput" if column == _THROUGHPUT else "a latency"
        raise row.error(column, f"{what} cannot be 0. Leave the cell empty if it was not measured.")
    return value
