"""Stores measured training runs, each once, with the candidate that it carried out."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection

from pipeline.spec.model_dict import model_from_dict, model_to_dict
from pipeline.spec.run import MeasuredRun, Measurement, RunSetup, StoredRun, Widths
from pipeline.store.labels import Labels, Outcome, describe_changes, relabel
from pipeline.store.names import LAST, Item, Match, UnknownName, match_among
from pipeline.store.rows import (
    content_id,
    has_row,
    insert_records,
    select_records,
    to_json,
    update_record,
    utc_now,
)
from pipeline.store.run_steps import replace_steps
from pipeline.store.store import Store

_RUN_LABELS = ("name", "model", "cluster")
_SETUP_LABELS = ("device", "devices_per_node", "framework", "framework_version")
_AS_READ = ("source", "sweep", "note", "origin", "parameters")
_SELECT = """
    SELECT r.* REPLACE (v.search_id AS search_id, v.rank AS rank, v.profile_id AS profile_id)
    FROM raw.measured_runs AS r JOIN main.measured_runs AS v USING (run_id)
"""
"""The view drops the links to searches and profiles that have been deleted."""


class RunLink(NamedTuple):
    """What a run is known to belong to. None leaves a stored value as it is."""

    search_id: str | None = None
    rank: int | None = None
    profile_id: str | None = None


def run_ids(runs: Iterable[MeasuredRun]) -> list[str]:
    """Rows of one file that say the same are repeats, and each gets an id of its own.

    A log's id rests on what it printed, so that the options which supply the rest can be corrected.
    """
    seen: Counter[str] = Counter()
    ids = []
    for run in runs:
        stated = {name: value for name, value in run.measured._asdict().items() if value is not None}
        said = [run.model, run.source, run.sweep, run.cluster, run.arguments]
        setup = _setup_record(run.setup)
        if run.arguments and setup.get("framework") == "megatron-legacy":
            setup["framework"] = "megatron-lm"  # As in format 1, so that the same log is not stored twice.
        printed = run.log and [run.log.digest, run.measured.status, run.measured.peak_memory_bytes]
        content = content_id([printed, said] if printed else [setup, stated, said])
        ids.append(content_id([content, seen[content]]))
        seen[content] += 1
    return ids


def stored_ids(store: Store, runs: Sequence[MeasuredRun]) -> list[str]:
    """As `run_ids`, but a log that the first release stored, without its steps, keeps the id it had."""
    ids = run_ids(runs)
    query = """
        SELECT run_id FROM raw.measured_runs
        WHERE log_id = $id OR log_id IS NULL AND steps = $steps AND abs(step_time_s - $time_s) < 1e-8
            AND abs(step_spread_s - $spread_s) < 1e-8 AND peak_memory_bytes IS NOT DISTINCT FROM $peak
            AND (origin = $origin OR arguments::JSON = $arguments::JSON)
        ORDER BY log_id NULLS LAST, run_id
    """
    with store.read() as connection:
        for index, run in enumerate(runs):
            if run.log:
                measured = run.measured
                values = {
                    "id": ids[index],
                    "origin": run.origin,
                    "arguments": to_json(run.arguments),
                    "steps": measured.steps,
                    "time_s": measured.step_time_s,
                    "spread_s": measured.step_spread_s,
                    "peak": measured.peak_memory_bytes,
                }
                ids[index] = (connection.execute(query, values).fetchone() or (ids[index],))[0]
    return ids


def save_runs(
    store: Store, runs: Sequence[MeasuredRun], labels: Labels, links: Sequence[RunLink]
) -> list[tuple[str, Outcome]]:
    """Store the runs of one file as it describes them, with what the user typed as `labels`."""
    typed = {name: value for name, value in labels.typed().items() if name in _RUN_LABELS + _SETUP_LABELS}
    if labels.shape:
        typed["shape"] = model_to_dict(labels.shape)
    saved, new, now = [], [], utc_now()
    with store.write() as connection:
        stored = {row["run_id"]: row for row in select_records(connection, "FROM raw.measured_runs")}
        ids = zip(stored_ids(store, runs), run_ids(runs), strict=True)
        for position, ((run_id, log_id), run, link) in enumerate(zip(ids, runs, links, strict=True)):
            given = typed | {name: value for name, value in link._asdict().items() if value is not None}
            if before := stored.get(run_id):
                before["shape"] = before["shape"] and json.loads(before["shape"])
                changes = _read_again(connection, before, run, log_id) if run.log else ()
                if run.parameters and (labels.shape or not before["parameters"]):
                    update_record(
                        connection, "raw.measured_runs", {"parameters": run.parameters}, run_id=run_id
                    )
                after = given | {"tags": labels.merged_tags(before["tags"])}
                before = {name: before[name] for name in after}
                changes += relabel(connection, "raw.measured_runs", before, after, run_id=run_id).changes
                saved.append((run_id, Outcome("relabelled", changes) if changes else Outcome("unchanged")))
            else:
                own = {"run_id": run_id, "stored_at": now, "position": position}
                own["labelled_at"] = now if given or labels.tags else None
                own["log_id"] = log_id if run.log else None
                if run.log:
                    replace_steps(connection, run_id, run.log)
                new.append(_record(run) | own | given | {"tags": labels.merged_tags(run.tags)})
                saved.append((run_id, Outcome("stored")))
        insert_records(connection, "raw.measured_runs", new)
    return saved


def _read_again(
    connection: DuckDBPyConnection, before: dict[str, Any], run: MeasuredRun, log_id: str
) -> tuple[str, ...]:
    """Takes what is supplied for a stored log this time, and keeps what was supplied before."""
    assert run.log is not None
    record, old = _record(run), json.loads(before["setup"])
    new = json.loads(to_json(record["setup"]))
    setup = old | new | {"widths": old["widths"] | new["widths"]}
    unlabelled = ({name: each[name] for name in each if name not in _SETUP_LABELS} for each in (old, setup))
    changes = describe_changes(*unlabelled)
    if not has_row(connection, "raw.run_steps", "run_id", before["run_id"]):
        changes = ("added its steps",)
    if not changes:
        return ()
    values = {"setup": setup, "log_id": log_id, "labelled_at": utc_now()}
    values |= {name: record[name] for name in ("shape", *_SETUP_LABELS) if record[name] and not before[name]}
    # torchtitan's step times rest on the batch, so they change only if no less is known than before.
    if old.keys() <= new.keys() or "added its steps" in changes:
        values |= run.measured._asdict() | {"note": run.note}
        replace_steps(connection, before["run_id"], run.log)
    update_record(connection, "raw.measured_runs", values, run_id=before["run_id"])
    return changes


def match_run(store: Store, reference: str) -> Match:
    """`reference` is an id or the start of one, a name (the newest of that name), or `last`."""
    query = "SELECT run_id, name FROM raw.measured_runs ORDER BY stored_at DESC, position DESC"
    with store.read() as connection:
        items = connection.execute(query).fetchall()
    if reference == LAST and items:
        return Match((items[0][0],))
    if match := match_among("run", reference, [Item(*item) for item in items]):
        return match
    raise UnknownName(
        f"No measured run has the name or id {reference!r}. "
        'List them with stagewise sql "SELECT run_id, name, origin FROM measured_runs".'
    )


def find_run(store: Store, reference: str) -> StoredRun:
    with store.read():
        return _select(store, "run_id = ?", match_run(store, reference).id)[0]


def list_runs(store: Store) -> list[StoredRun]:
    """In the order in which they were ingested."""
    return _select(store, "true")


def runs_of_search(store: Store, search_id: str) -> list[StoredRun]:
    return _select(store, "v.search_id = ?", search_id)


def _select(store: Store, condition: str, *parameters: str) -> list[StoredRun]:
    with store.read() as connection:
        query = f"{_SELECT} WHERE {condition} ORDER BY r.stored_at, r.position"
        return [_stored_run(record) for record in select_records(connection, query, parameters)]


def _setup_record(setup: RunSetup) -> dict[str, Any]:
    """What is not stated is left out, so that a column added later changes no id."""
    values = setup._asdict() | {"shape": None}
    values["widths"] = {name: value for name, value in setup.widths._asdict().items() if value is not None}
    return {name: value for name, value in values.items() if value is not None}


def _record(run: MeasuredRun) -> dict[str, Any]:
    return {
        **{name: getattr(run, name) for name in (*_RUN_LABELS, *_AS_READ, "arguments")},
        **{name: getattr(run.setup, name) for name in _SETUP_LABELS},
        **run.measured._asdict(),
        **RunLink()._asdict(),
        "shape": run.setup.shape and model_to_dict(run.setup.shape),
        "setup": _setup_record(run.setup),
    }


def _stored_run(record: dict[str, Any]) -> StoredRun:
    values = json.loads(record["setup"]) | {name: record[name] for name in _SETUP_LABELS}
    values["widths"] = Widths(**values["widths"])
    values["shape"] = record["shape"] and model_from_dict(json.loads(record["shape"]))
    if "layers_per_stage" in values:
        values["layers_per_stage"] = tuple(values["layers_per_stage"])
    run = MeasuredRun(RunSetup(**values), Measurement(*(record[name] for name in Measurement._fields)))
    run = replace(run, **{name: record[name] for name in (*_RUN_LABELS, *_AS_READ, "arguments", "tags")})
    return StoredRun(record["run_id"], run, record["search_id"], record["rank"], record["profile_id"])


def run_as_json(stored: StoredRun) -> dict[str, Any]:
    """What prices and scores a run, for a calibration to keep. A log's dump and the notes are left out."""
    record = _record(replace(stored.run, arguments={}, note=None))
    return record | {"run_id": stored.run_id, "profile_id": stored.profile_id, "tags": {}}


def run_from_json(document: dict[str, Any]) -> StoredRun:
    shape = document["shape"] and json.dumps(document["shape"])
    later = Measurement()._asdict()
    return _stored_run(later | document | {"setup": json.dumps(document["setup"]), "shape": shape})
