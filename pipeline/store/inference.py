"""Stores inference estimates, measured inference runs and the calibrations fitted to them."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pipeline.spec.errors import did_you_mean
from pipeline.spec.inference_run import (
    InferenceCalibration,
    InferenceRun,
    Latencies,
    fits_from_json,
    fits_to_json,
    setup_from_json,
    setup_to_json,
)
from pipeline.store.names import UnknownName
from pipeline.store.rows import content_id, has_row, insert_records, update_record, utc_now
from pipeline.store.store import Store


class StoredInference(NamedTuple):
    inference_id: str
    stored_at: datetime
    author: str
    tags: Mapping[str, str]
    result: Mapping[str, Any]


def save_inference(store: Store, result: Mapping[str, Any], author: str, tags: Mapping[str, str]) -> str:
    """Returns the result's id. A result that is already there stays as it is."""
    inference_id = content_id([result, tags])
    record = {"inference_id": inference_id, "stored_at": utc_now(), "author": author, "tags": tags}
    with store.write() as connection:
        if not has_row(connection, "raw.inferences", "inference_id", inference_id):
            insert_records(connection, "raw.inferences", [{**record, "result": result}])
    return inference_id


def list_inferences(store: Store, inference_id: str | None = None) -> list[StoredInference]:
    """All of them, oldest first, or only the one with this id."""
    query = f"""SELECT {", ".join(StoredInference._fields)} FROM raw.inferences
        WHERE inference_id = coalesce(?, inference_id) ORDER BY stored_at"""
    with store.read() as connection:
        rows = connection.execute(query, [inference_id]).fetchall()
    return [StoredInference._make((*row[:-1], json.loads(row[-1]))) for row in rows]


def save_inference_runs(store: Store, runs: Sequence[InferenceRun], origin: str) -> int:
    """Returns how many were new. Equal rows of one file are repeats, and each is kept."""
    now, repeats, records = utc_now(), Counter[InferenceRun](), []
    for position, run in enumerate(runs):
        content = {
            "setup": setup_to_json(run.setup),
            "source": run.source,
            "note": run.note,
            **run.measured._asdict(),
        }
        # Only a throughput that was measured is hashed, so that runs without one keep their ids.
        throughput = {"output_tokens_per_s": run.output_tokens_per_s}
        repeats[run] += 1
        run_id = content_id([content | (throughput if run.output_tokens_per_s else {}), repeats[run]])
        records.append(
            {
                "inference_run_id": run_id,
                "stored_at": now,
                "position": position,
                "origin": origin,
                **content,
                **throughput,
            }
        )
    with store.write() as connection:
        stored = {
            row[0] for row in connection.execute("SELECT inference_run_id FROM raw.inference_runs").fetchall()
        }
        new = [record for record in records if record["inference_run_id"] not in stored]
        insert_records(connection, "raw.inference_runs", new)
    return len(new)


def list_inference_runs(store: Store) -> list[InferenceRun]:
    query = """SELECT setup, source, note, output_tokens_per_s, ttft_ms, tpot_ms, total_ms
        FROM raw.inference_runs ORDER BY stored_at, position"""
    with store.read() as connection:
        rows = connection.execute(query).fetchall()
    return [
        InferenceRun(setup_from_json(json.loads(setup)), Latencies(*measured), source, note, throughput)
        for setup, source, note, throughput, *measured in rows
    ]


def save_inference_calibration(store: Store, calibration: InferenceCalibration) -> None:
    """It becomes the newest of its name."""
    content = {"name": calibration.name, "fits": fits_to_json(calibration.fits)}
    table, key = "raw.inference_calibrations", {"inference_calibration_id": content_id(content)}
    with store.write() as connection:
        if has_row(connection, table, *key, *key.values()):
            update_record(connection, table, {"stored_at": utc_now()}, **key)
        else:
            insert_records(connection, table, [{**key, "stored_at": utc_now(), **content}])


def list_inference_calibrations(store: Store) -> dict[str, InferenceCalibration]:
    """The newest of each name."""
    with store.read() as connection:
        rows = connection.execute(
            "SELECT name, fits FROM raw.inference_calibrations ORDER BY stored_at"
        ).fetchall()
    return {name: InferenceCalibration(name, fits_from_json(json.loads(fits))) for name, fits in rows}


def load_inference_calibration(store: Store, name: str) -> InferenceCalibration:
    stored = list_inference_calibrations(store)
    if name not in stored:
        raise UnknownName(
            f"No inference calibration is named {name!r}.{did_you_mean(name, stored)} Make one from measured "
            "inference runs with stagewise calibrate RUNS.csv --name NAME."
        )
    return stored[name]
