"""A search's candidates, stages and rejections as rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from duckdb import DuckDBPyConnection

from pipeline.spec.result import Candidate, RejectedLayout, SearchResult, Stage
from pipeline.spec.strategy import Layout, Strategy
from pipeline.store.rows import insert_list, select_list

_LAYOUT_END = len(Layout._fields)
_SPLIT = ("layers_per_chunk", "recompute_counts")
_SPELLED_OUT = ("recompute", "layers_per_stage", "recompute_layers")
_FIGURES = tuple(field.name for field in fields(Candidate) if field.name not in ("strategy", "stages"))
_CANDIDATE_COLUMNS = (*Layout._fields, *_SPLIT, *_FIGURES)
_STAGE_COLUMNS = ("rank", *Stage._fields)
_REJECTION_COLUMNS = (*Layout._fields, *RejectedLayout._fields[1:])


def insert_result(connection: DuckDBPyConnection, search_id: str, result: SearchResult) -> None:
    candidates = result.candidates
    assert len({each.rank for each in candidates}) == len(candidates), "stages find their candidate by rank"
    split, figures, spelled_out = attrgetter(*_SPLIT), attrgetter(*_FIGURES), attrgetter(*_SPELLED_OUT)
    rows = (
        (*plan.layout, *split(plan), *figures(each), *spelled_out(plan), plan.describe())
        for each in candidates
        for plan in [each.strategy]
    )
    names = (*_CANDIDATE_COLUMNS, *_SPELLED_OUT, "strategy")
    insert_list(connection, "raw.candidates", names, rows, search_id=search_id)
    stages = ((each.rank, *stage) for each in candidates for stage in each.stages)
    insert_list(connection, "raw.stages", _STAGE_COLUMNS, stages, search_id=search_id)
    rejections = (rejection.layout + rejection[1:] for rejection in result.rejections)
    insert_list(connection, "raw.rejections", _REJECTION_COLUMNS, rejections, search_id=search_id)


def select_candidates(connection: DuckDBPyConnection, search_id: str) -> tuple[Candidate, ...]:
    stages = defaultdict(list)
    for row in select_list(connection, "raw.stages", _STAGE_COLUMNS, search_id=search_id):
        stages[row[0]].append(Stage._make(row[1:]))
    rows = select_list(connection, "raw.candidates", _CANDIDATE_COLUMNS, search_id=search_id)
    return tuple(_candidate(row, stages) for row in rows)


def _candidate(row: Sequence[Any], stages: dict[int, list[Stage]]) -> Candidate:
    layers_per_chunk, recompute_counts, *values = row[_LAYOUT_END:]
    strategy = Strategy(Layout._make(row[:_LAYOUT_END]), tuple(layers_per_chunk), tuple(recompute_counts))
    figures = dict(zip(_FIGURES, values, strict=True))
    return Candidate(strategy=strategy, stages=tuple(stages[figures["rank"]]), **figures)


def select_rejections(connection: DuckDBPyConnection, search_id: str) -> tuple[RejectedLayout, ...]:
    rows = select_list(connection, "raw.rejections", _REJECTION_COLUMNS, search_id=search_id)
    return tuple(RejectedLayout(Layout._make(row[:_LAYOUT_END]), *row[_LAYOUT_END:]) for row in rows)
