"""Tells the formats of training logs apart."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pipeline.ingest.logs import nemo, torchtitan, trainer
from pipeline.ingest.megatron.bridge import is_bridge
from pipeline.ingest.megatron.log import read_log
from pipeline.ingest.megatron.log_scan import has_log_marks
from pipeline.ingest.text import HEAD_BYTES, read_head
from pipeline.spec.run import MeasuredRun, RunSetup
from pipeline.spec.units import MIB

_LONG_HEAD_BYTES = 64 * MIB


class LogFormat(NamedTuple):
    name: str
    marks: Callable[[str], bool]
    """Whether the start of a file is in this format."""
    read: Callable[[Path, RunSetup], tuple[list[MeasuredRun], list[str]]]
    """The runs and the notices. The setup holds what the user supplied."""


_MEGATRON = LogFormat("Megatron log", has_log_marks, read_log)
_FORMATS = (
    LogFormat("Trainer state", trainer.is_trainer_state, trainer.read_trainer_state),
    LogFormat("Megatron-Bridge log", is_bridge, read_log),
    _MEGATRON,
    LogFormat("torchtitan log", torchtitan.is_torchtitan, torchtitan.read_torchtitan),
    LogFormat("NeMo log", nemo.is_nemo, nemo.read_nemo),
    LogFormat("Trainer output", trainer.is_trainer_output, trainer.refuse_output),
)


def log_format(file: Path) -> LogFormat | None:
    """NCCL's and the launcher's chatter can push a log's first mark far down."""
    head = read_head(file)
    is_long_text = len(head) > HEAD_BYTES // 2 and "\0" not in head and file.suffix.lower() != ".csv"
    found = _format_of(head)
    if is_long_text and (found is None or found.read is nemo.read_nemo):
        # Megatron-Bridge and Megatron-LM jobs can start with lines of NeMo's logger.
        return _format_of(read_head(file, _LONG_HEAD_BYTES))
    return found


def _format_of(head: str) -> LogFormat | None:
    return next((known for known in _FORMATS if known.marks(head)), None)


def log_format_name(file: Path) -> str:
    return (log_format(file) or _MEGATRON).name


def read_any_log(file: Path, supplied: RunSetup) -> tuple[list[MeasuredRun], list[str]]:
    return (log_format(file) or _MEGATRON).read(file, supplied)
