"""Stores calibrations under their names."""

import json
from dataclasses import fields

from pipeline.spec.calibration import Calibration, Corrections
from pipeline.spec.errors import did_you_mean
from pipeline.store.names import UnknownName
from pipeline.store.rows import content_id, has_row, insert_records, select_records, utc_now
from pipeline.store.runs import run_as_json, run_from_json
from pipeline.store.store import Store

_FIELDS = tuple(field.name for field in fields(Calibration) if field.name != "refitted")


def save_calibration(store: Store, calibration: Calibration) -> bool:
    """Returns whether it takes the name over from an earlier one."""
    record = {name: getattr(calibration, name) for name in _FIELDS}
    record["corrections"] = calibration.corrections._asdict()
    record["fitted_runs"] = [run_as_json(run) for run in calibration.fitted_runs]
    calibration_id = content_id(record)
    with store.write() as connection:
        replaces = has_row(connection, "raw.calibrations", "name", calibration.name)
        if not has_row(connection, "raw.calibrations", "calibration_id", calibration_id):
            own = {"calibration_id": calibration_id, "stored_at": utc_now()}
            insert_records(connection, "raw.calibrations", [record | own])
    return replaces


def calibration_names(store: Store) -> list[str]:
    with store.read() as connection:
        return [
            name
            for (name,) in connection.execute(
                "SELECT DISTINCT name FROM raw.calibrations ORDER BY 1"
            ).fetchall()
        ]


def load_calibration(store: Store, name: str) -> Calibration:
    """The newest of that name."""
    query = f"SELECT {', '.join(_FIELDS)} FROM raw.calibrations ORDER BY created_at DESC, stored_at DESC"
    with store.read() as connection:
        records = select_records(connection, query)
    for record in records:
        if record["name"] == name:
            record |= {key: tuple(value) for key, value in record.items() if isinstance(value, list)}
            record["corrections"] = Corrections(**json.loads(record["corrections"]))
            record["fitted_runs"] = tuple(map(run_from_json, json.loads(record["fitted_runs"])))
            return Calibration(**record)
    near = did_you_mean(name, (record["name"] for record in records))
    raise UnknownName(
        f"No calibration of training runs is named {name!r}.{near} "
        "Make one with stagewise calibrate RUNS.csv --name NAME."
    )
