"""Stores profiler traces, a file at a time, and finds the ranks of a job again by its name."""

import re
from typing import Any

from duckdb import DuckDBPyConnection

from pipeline.spec.profile import LinkSample
from pipeline.spec.rates import KernelSample
from pipeline.spec.trace import (
    ClassTime,
    GroupTime,
    KernelTime,
    Totals,
    Trace,
    TracedJob,
    TraceStep,
    is_same_job,
)
from pipeline.store.labels import Labels, Outcome, relabel
from pipeline.store.names import LAST, Item, Match, UnknownName, match_among
from pipeline.store.rows import content_id, insert_list, insert_records, select_list, select_records, utc_now
from pipeline.store.store import Store

_LABELS = ("name", "model", "cluster", "device", "framework", "framework_version")
_AS_READ = ("origin", "rank", "world_size", "started_s", "on_device", "names_groups", "libraries")
_TOTALS_AT = TraceStep._fields.index("totals")
_STEP_COLUMNS = (*TraceStep._fields[:_TOTALS_AT], *Totals._fields, *TraceStep._fields[_TOTALS_AT + 1 :])
_LISTS: dict[str, tuple[str, Any]] = {
    "classes": ("raw.trace_classes", ClassTime),
    "kernels": ("raw.trace_kernels", KernelTime),
    "groups": ("raw.trace_groups", GroupTime),
    "kernel_samples": ("raw.trace_samples", KernelSample),
    "link_samples": ("raw.trace_links", LinkSample),
}


def save_traces(store: Store, job: TracedJob, labels: Labels) -> list[tuple[str, Outcome]]:
    """Each file is stored once. Given again, it takes the labels and the link that were typed."""
    given = {name: value for name, value in labels.typed().items() if name in _LABELS}
    if not given.get("name", True):
        del given["name"]
    if job.search_id:
        given |= {"search_id": job.search_id, "candidate_rank": job.candidate_rank}
    with store.write() as connection:
        return [_save(connection, trace, given, labels) for trace in job.traces]


def _save(
    connection: DuckDBPyConnection, trace: Trace, given: dict[str, Any], labels: Labels
) -> tuple[str, Outcome]:
    # Only what no better sorting of kernels into classes would change.
    trace_id = content_id(
        [trace.rank, trace.started_s, [round(time, 9) for time in trace.whole], len(trace.steps)]
    )
    for before in select_records(connection, "FROM raw.traces WHERE trace_id = ?", [trace_id]):
        if labels.devices_per_node:
            connection.execute("DELETE FROM raw.trace_links WHERE trace_id = ?", [trace_id])
            insert_list(
                connection, "raw.trace_links", LinkSample._fields, trace.link_samples, trace_id=trace_id
            )
        after = given | {"tags": labels.merged_tags(before["tags"])}
        before = {name: before[name] for name in after}
        return trace_id, relabel(connection, "raw.traces", before, after, trace_id=trace_id)
    now = utc_now()
    record = {name: getattr(trace, name) for name in (*_LABELS, *_AS_READ)} | trace.whole._asdict() | given
    record |= {"trace_id": trace_id, "stored_at": now, "labelled_at": now if given or labels.tags else None}
    insert_records(connection, "raw.traces", [record | {"steps": len(trace.steps), "tags": labels.tags}])
    steps = ((*step[:_TOTALS_AT], *step.totals, *step[_TOTALS_AT + 1 :]) for step in trace.steps)
    insert_list(connection, "raw.trace_steps", _STEP_COLUMNS, steps, trace_id=trace_id)
    for field, (table, row) in _LISTS.items():
        insert_list(connection, table, row._fields, getattr(trace, field), trace_id=trace_id)
    return trace_id, Outcome("stored")


def match_traces(store: Store, reference: str) -> Match:
    """Every file that `reference` can mean, newest first: a job's name, NAME:RANK, a file's name or an id."""
    query = "SELECT trace_id, name, rank, origin FROM raw.traces ORDER BY stored_at DESC"
    with store.read() as connection:
        rows = connection.execute(query).fetchall()
    if reference == LAST and rows:
        reference = rows[0][1]
    for items in (
        [Item(id_, name) for id_, name, _, _ in rows],
        [Item(id_, f"{name}:{rank}") for id_, name, rank, _ in rows],
        [Item(id_, origin) for id_, _, _, origin in rows],
        [Item(id_, re.sub(r"(\.json)?(\.gz)?$", "", origin, count=1)) for id_, _, _, origin in rows],
    ):
        if match := match_among("trace", reference, items):
            return Match(match.ids)
    raise UnknownName(
        f"No trace has the name or id {reference!r}. "
        'List them with stagewise sql "SELECT name, rank, origin FROM traces".'
    )


def find_traces(store: Store, reference: str) -> tuple[TracedJob, tuple[str, ...]]:
    """The newest job of that name, with all its ranks, and what the user should know of the choice."""
    with store.read() as connection:
        ids = match_traces(store, reference).ids
        chosen: dict[str, Trace] = {}
        for trace_id in ids:
            trace = _load(connection, trace_id)
            if all(is_same_job(trace, other) for other in chosen.values()):
                chosen[trace_id] = trace
        link = connection.execute(
            "SELECT search_id, candidate_rank FROM main.traces WHERE trace_id = ?", [ids[0]]
        ).fetchall()[0]
    notice = f"The trace name {reference!r} is used by several jobs; taking the newest ({ids[0]})."
    in_order = sorted(chosen, key=lambda trace_id: chosen[trace_id].rank)
    job = TracedJob(tuple(chosen[trace_id] for trace_id in in_order), tuple(in_order), *link)
    return job, (notice,) * (len(chosen) < len(ids))


def _load(connection: DuckDBPyConnection, trace_id: str) -> Trace:
    [record] = select_records(connection, "FROM raw.traces WHERE trace_id = ?", [trace_id])
    after = _TOTALS_AT + len(Totals._fields)
    steps = tuple(
        TraceStep._make((*row[:_TOTALS_AT], Totals._make(row[_TOTALS_AT:after]), *row[after:]))
        for row in select_list(connection, "raw.trace_steps", _STEP_COLUMNS, trace_id=trace_id)
    )
    values = {name: record[name] for name in (*_LABELS, *_AS_READ, "tags")}
    for field, (table, row) in _LISTS.items():
        values[field] = tuple(map(row._make, select_list(connection, table, row._fields, trace_id=trace_id)))
    return Trace(whole=Totals._make(record[name] for name in Totals._fields), steps=steps, **values)
