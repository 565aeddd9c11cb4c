"""Every timing of a stored log."""

from collections.abc import Iterator
from typing import Any, cast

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
    for part in _parts(log.step.size):
        steps = {"step": log.step[part], "time_s": log.time_s[part].round(9), "skipped": log.skipped[part]}
        steps |= {
            "position": np.arange(part.start, part.stop),
            "phase": np.array(PHASES, object)[log.phase[part]],
        }
        insert_columns(connection, "raw.run_steps", cast(Any, steps), run_id=run_id)
    for name, timer in log.timers.items():
        for part in _parts(timer.position.size):
            position, least_s, most_s, rank = (column[part] for column in timer)
            values: dict[str, Any] = {"position": position, "most_s": most_s.round(9)}
            # A masked value travels as NULL.
            values |= {
                "least_s": np.ma.masked_invalid(least_s.round(9)),
                "slowest_rank": np.ma.masked_less(rank, 0),
            }
            insert_columns(connection, "raw.run_timers", values, run_id=run_id, timer=name)
    insert_list(connection, "raw.run_pauses", Pause._fields, log.pauses, run_id=run_id)


def _parts(rows: int) -> Iterator[slice]:
    return (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))


def load_steps(store: Store, run_id: str) -> StepLog | None:
    """None for a row of a runs file, and for a log that was stored before steps were."""
    with store.read() as connection:
        query = """
            SELECT step, time_s, list_position(?, phase)::BIGINT - 1 AS phase, skipped
            FROM raw.run_steps WHERE run_id = ? ORDER BY position
        """
        steps = connection.execute(query, [list(PHASES), run_id]).fetchnumpy()
        if not len(steps["step"]):
            return None
        names = connection.execute("SELECT DISTINCT timer FROM raw.run_timers WHERE run_id = ?", [run_id])
        timers = {name: _timer(connection, run_id, name) for (name,) in sorted(names.fetchall())}
        pauses = tuple(
            map(Pause._make, select_list(connection, "raw.run_pauses", Pause._fields, run_id=run_id))
        )
    return StepLog(
        run_id, **{name: np.asarray(column) for name, column in steps.items()}, timers=timers, pauses=pauses
    )


def _timer(connection: DuckDBPyConnection, run_id: str, name: str) -> Timer:
    query = """
        SELECT position, coalesce(least_s, 'nan') AS least_s, most_s,
            coalesce(slowest_rank, -1) AS slowest_rank
        FROM raw.run_timers WHERE run_id = ? AND timer = ? ORDER BY position
    """
    return Timer._make(map(np.asarray, connection.execute(query, [run_id, name]).fetchnumpy().values()))
