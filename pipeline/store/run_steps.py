"""Every timing of a stored log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from pipeline.spec.steps import PHASES, Pause, StepLog, Timer
from pipeline.store.kinds import MEASURED_RUNS
from pipeline.store.rows import insert_columns, insert_list, select_list
from pipeline.store.store import Store

_ROWS_AT_ONCE = 200_000
"""A long log has millions of timings, and each insert holds its rows as text."""


def replace_steps(connection: DuckDBPyConnection, run_id: str, log: StepLog) -> None:
    for table in MEASURED_RUNS.parts:
        connection.execute(f"DELETE FROM raw.{table} WHERE run_id = ?", [run_id])
    steps = {"step": log.step, "time_s": log.time_s.round(9), "skipped": log.skipped}
    steps |= {"position": np.arange(log.step.size), "phase": np.array(PHASES, object)[log.phase]}
    _insert(connection, "raw.run_steps", steps, run_id=run_id)
    for name, timer in log.timers.items():
        position = np.flatnonzero(~np.isnan(timer.most_s))
        least_s, most_s, rank = (column[position] for column in timer)
        values = {"position": position, "most_s": most_s.round(9)}
        values["least_s"] = np.where(np.isnan(least_s), None, least_s.round(9))  # type: ignore[call-overload]
        values["slowest_rank"] = np.where(rank < 0, None, rank)  # type: ignore[call-overload]
        _insert(connection, "raw.run_timers", values, run_id=run_id, timer=name)
    insert_list(connection, "raw.run_pauses", Pause._fields, log.pauses, run_id=run_id)


def _insert(connection: DuckDBPyConnection, table: str, columns: Mapping[str, Any], **shared: str) -> None:
    for start in range(0, len(columns["position"]), _ROWS_AT_ONCE):
        part = {name: column[start : start + _ROWS_AT_ONCE] for name, column in columns.items()}
        insert_columns(connection, table, part, **shared)


def load_steps(store: Store, run_id: str) -> StepLog | None:
    """None for a row of a runs file, and for a log that was stored before steps were."""
    with store.read() as connection:
        query = """
            SELECT step, time_s, list_position(?, phase)::BIGINT - 1 AS phase, skipped
            FROM raw.run_steps WHERE run_id = ? ORDER BY position
        """
        steps = connection.execute(query, [list(PHASES), run_id]).fetchnumpy()
        size = len(steps["step"])
        if not size:
            return None
        names = connection.execute("SELECT DISTINCT timer FROM raw.run_timers WHERE run_id = ?", [run_id])
        timers = {name: _timer(connection, run_id, name, size) for (name,) in sorted(names.fetchall())}
        pauses = tuple(
            map(Pause._make, select_list(connection, "raw.run_pauses", Pause._fields, run_id=run_id))
        )
    return StepLog(
        run_id, **{name: np.asarray(column) for name, column in steps.items()}, timers=timers, pauses=pauses
    )


def _timer(connection: DuckDBPyConnection, run_id: str, name: str, size: int) -> Timer:
    query = """
        SELECT position, coalesce(least_s, 'nan') AS least_s, most_s,
            coalesce(slowest_rank, -1) AS slowest_rank
        FROM raw.run_timers WHERE run_id = ? AND timer = ?
    """
    rows, timer = connection.execute(query, [run_id, name]).fetchnumpy(), Timer.unknown(size)
    for field, column in timer._asdict().items():
        column[rows["position"]] = rows[field]
    return timer
