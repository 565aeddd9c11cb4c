"""Stores searches with all that they were priced with, and finds and loads them."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from secrets import token_hex
from typing import Any

from duckdb import DuckDBPyConnection

from pipeline.spec.budget import Budget
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.spec.problem import Problem
from pipeline.spec.result import Candidate, Search, SearchResult
from pipeline.spec.runtime import Runtime
from pipeline.store.curves import insert_curves, select_curves
from pipeline.store.filters import Filters
from pipeline.store.labels import Labels, Outcome, relabel
from pipeline.store.names import LAST, Match, UnknownName, match_search
from pipeline.store.records import info_from_record, info_to_record, job_from_record, space_from_record
from pipeline.store.results import insert_result, select_candidates, select_rejections
from pipeline.store.rows import ID_LENGTH, has_row, insert_records, select_records, utc_now
from pipeline.store.store import Store

_AS_THEY_ARE = (
    "search_id",
    "created_at",
    "author",
    "profile_id",
    "cost_model_version",
    "cluster",
    "calibration",
    "name",
    "tags",
)


@dataclass(frozen=True)
class SearchSummary:
    """A row of the view `searches`. The last five are the best candidate's, and None if nothing fit."""

    search_id: str
    name: str | None
    created_at: datetime
    author: str
    profile_id: str
    profile: str
    model: str
    device: str | None
    cluster: str | None
    framework_version: str | None
    calibration: str | None
    tags: Mapping[str, str]
    nodes: int
    devices_per_node: int
    global_batch: int
    seq_len: int
    lora_rank: int | None
    packed_mean_len: int | None
    memory_limit_bytes: int
    candidates: int
    rejections: int
    best_strategy: str | None
    best_step_time_s: float | None
    best_peak_memory_bytes: int | None
    best_tokens_per_device_s: float | None
    best_mfu: float | None


def new_search_id() -> str:
    """64 random bits, so that ids from different stores do not meet."""
    return token_hex(ID_LENGTH // 2)


def save_search(store: Store, search: Search) -> None:
    """Store a search whose profile is stored."""
    check_search_name(search.name)
    problem, result = search.problem, search.result
    record = {name: getattr(search, name) for name in _AS_THEY_ARE} | {
        "stored_at": utc_now(),
        "profile": info_to_record(problem.profile),
        "job": asdict(problem.job),
        "runtime": asdict(problem.runtime),
        "space": asdict(search.space),
        "options": search.options,
        "budget": search.budget and search.budget._asdict(),
        "model_flops_per_step": problem.model_flops_per_step,
        "peak_flops_per_device_s": problem.peak_flops_per_device_s,
        "notes": result.notes,
        "input_notes": search.input_notes,
        "search_seconds": result.search_seconds,
        "candidates": len(result.candidates),
        "rejections": len(result.rejections),
    }
    with store.write() as connection:
        if not has_row(connection, "raw.profiles", "profile_id", search.profile_id):
            raise StagewiseError(
                f"The search was not stored: its profile {search.profile_id} is not in the store."
            )
        insert_records(connection, "raw.searches", [record | insert_curves(connection, problem.curves)])
        insert_result(connection, search.search_id, result)


def check_search_name(name: str | None) -> None:
    if name == LAST:
        raise InputError(f"A search cannot be named {LAST!r}: that always means the newest one.")


def find_search(store: Store, reference: str) -> Match:
    """`reference` is an id or the start of one, a name (the newest of that name), or `last`."""
    with store.read() as connection:
        return match_search(connection, reference)


def load_search(store: Store, reference: str, rejections: bool = True) -> Search:
    """The search as it was saved. Leaving out the rejections, which may be 100,000, is quicker."""
    with store.read() as connection:
        record = _record(connection, match_search(connection, reference).id)
        curves = select_curves(connection, record["block_curves_id"], record["link_curves_id"])
        candidates = select_candidates(connection, record["search_id"])
        rejected = select_rejections(connection, record["search_id"]) if rejections else ()
    problem = Problem(
        info_from_record(json.loads(record["profile"])),
        curves,
        job_from_record(json.loads(record["job"])),
        Runtime(**json.loads(record["runtime"])),
        record["model_flops_per_step"],
        record["peak_flops_per_device_s"],
    )
    return Search(
        problem=problem,
        space=space_from_record(json.loads(record["space"])),
        result=SearchResult(candidates, rejected, tuple(record["notes"]), record["search_seconds"]),
        options=json.loads(record["options"]),
        budget=record["budget"] and Budget(**json.loads(record["budget"])),
        input_notes=tuple(record["input_notes"]),
        **{name: record[name] for name in _AS_THEY_ARE},
    )


def find_candidate(store: Store, reference: str) -> tuple[Match, int]:
    """The search and the rank in SEARCH[:RANK] or SEARCH:recommended. A name may hold a colon itself."""
    with store.read() as connection:
        try:
            return match_search(connection, reference), 1
        except UnknownName:
            search, colon, rank = reference.rpartition(":")
            if not colon:
                raise
        match = match_search(connection, search)
        if rank.lower() == "recommended":
            query = "SELECT coalesce(min(rank), 1) FROM raw.candidates WHERE search_id = ? AND recommended"
            return match, connection.execute(query, [match.id]).fetchall()[0][0]
    if not re.fullmatch(r"[0-9]{1,9}", rank):
        raise InputError(
            f"{rank!r} in {reference!r} is not a rank. Write {search}:1, or {search}:recommended."
        )
    return match, int(rank)


def load_candidate(store: Store, reference: str, rejections: bool = True) -> tuple[Search, Candidate]:
    """`reference` is SEARCH or SEARCH:RANK. Without a rank it means the best candidate."""
    with store.read():
        match, rank = find_candidate(store, reference)
        search = load_search(store, match.id, rejections)
    candidates = search.result.candidates
    for candidate in candidates:
        if candidate.rank == rank:
            return search, candidate
    if not candidates:
        raise InputError(
            f"Search {match.id} has no candidates: nothing fit. "
            f"See why with stagewise sql --named rejection_reasons --param search={match.id}"
        )
    raise InputError(f"Search {match.id} has no rank {rank}. Its ranks run from 1 to {len(candidates)}.")


def list_searches(store: Store, filters: Filters | None = None) -> list[SearchSummary]:
    """Newest first."""
    condition, parameters = (filters or Filters()).condition("created_at")
    columns = ", ".join(field.name for field in fields(SearchSummary))
    query = f"SELECT {columns} FROM main.searches WHERE {condition} ORDER BY recency"
    with store.read() as connection:
        return [SearchSummary(*row) for row in connection.execute(query, parameters).fetchall()]


def label_search(store: Store, search_id: str, labels: Labels) -> Outcome:
    """Change a search's name or tags, and say what changed."""
    typed = labels.typed()
    if others := [f"--{name.replace('_', '-')}" for name in typed if name != "name"]:
        raise InputError(f"A search takes only a name and tags. Set {', '.join(others)} on its profile.")
    check_search_name(labels.name)
    with store.write() as connection:
        record = _record(connection, search_id)
        before = {"name": record["name"], "tags": record["tags"] or {}}
        after = before | typed | {"tags": labels.merged_tags(before["tags"])}
        return relabel(connection, "raw.searches", before, after, search_id=search_id)


def _record(connection: DuckDBPyConnection, search_id: str) -> dict[str, Any]:
    records = select_records(connection, "FROM raw.searches WHERE search_id = ?", [search_id])
    if not records:
        raise UnknownName(f"No search has the id {search_id!r}. List them with stagewise searches.")
    return records[0]
