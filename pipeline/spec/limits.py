"""Sizes past which input is refused at once."""

from pipeline.spec.errors import InputError
from pipeline.spec.units import GIB, MIB

MAX_BLOCKS = 4096
MAX_DEVICES = 1_048_576
MAX_DOCUMENT_BYTES = 16 * MIB
MAX_SCRIPT_BYTES = MIB
MAX_EXPANDED_SCRIPT_BYTES = 16 * MIB
MAX_TABLE_ROWS = 5_000_000
MAX_LOG_BYTES = 4 * GIB
MAX_TIMERS = 256
MAX_TRAINER_STATE_BYTES = 128 * MIB
MAX_TRACE_BYTES = 4 * GIB
MAX_TRACE_EVENT_BYTES = 16 * MIB


def check_limit(subject: str, value: int, limit: int, unit: str) -> None:
    """Refuse `subject` (a file or an option) if it has more than `limit` of `unit`."""
    if value > limit:
        in_mib = f" ({limit // MIB:,} MiB)" if unit == "bytes" else ""
        raise InputError(f"{subject} has {value:,} {unit}; the limit is {limit:,} {unit}{in_mib}.")
