"""Finds what a deletion would remove, and removes it."""

from duckdb import DuckDBPyConnection

from pipeline.spec.errors import InputError, did_you_mean
from pipeline.store.kinds import (
    CALIBRATIONS,
    CURVE_TABLES,
    INFERENCE_CALIBRATIONS,
    INFERENCE_RUNS,
    INFERENCES,
    LINK_RUNS,
    MEASURED_RUNS,
    PROFILES,
    SEARCHES,
    TRACES,
    Kind,
    Selection,
    among,
    curves_in_use,
)
from pipeline.store.names import Match, UnknownName, match_profile, match_search
from pipeline.store.rows import select_ids
from pipeline.store.runs import match_run
from pipeline.store.store import Store
from pipeline.store.traces import match_traces

# Word -> the kinds that it covers, the SQL that a reference must equal, and how to speak of that.
_DELETED_TOGETHER = {
    "links": ([LINK_RUNS], "cluster", "measured links of a cluster"),
    "runs": ([MEASURED_RUNS, INFERENCE_RUNS], r"regexp_replace(origin, ':\d+$', '')", "runs from a file"),
    "calibration": ([CALIBRATIONS, INFERENCE_CALIBRATIONS], "name", "calibration"),
    "inference": ([INFERENCES], "inference_id", "inference estimate with the id"),
}


def find_items(store: Store, word: str, reference: str) -> Selection:
    """What `delete WORD REFERENCE` means. It never guesses between profiles, searches or runs of one name."""
    with store.read() as connection:
        if word == "profile":
            return _only(PROFILES, match_profile(connection, reference), reference)
        if word == "search":
            return _only(SEARCHES, match_search(connection, reference), reference)
        if word == "run":
            return _only(MEASURED_RUNS, match_run(store, reference), reference)
        if word == "trace":
            return {TRACES: sorted(match_traces(store, reference).ids)}
        kinds, column, called = _DELETED_TOGETHER[word]
        found = {
            kind: select_ids(
                connection, f"SELECT {kind.key} FROM raw.{kind.table} WHERE {column} = ?", [reference]
            )
            for kind in kinds
        }
        if not any(found.values()):
            known = select_ids(
                connection, " UNION ".join(f"SELECT {column} FROM raw.{each.table}" for each in kinds)
            )
            raise UnknownName(f"The store has no {called} {reference!r}.{did_you_mean(reference, known)}")
        return found


def _only(kind: Kind, match: Match, reference: str) -> Selection:
    if len(match.ids) > 1:
        raise InputError(
            f"{len(match.ids)} {kind.name} are named {reference!r}. Give the ids to delete; newest first "
            f"they are {' '.join(match.ids)}."
        )
    return {kind: [match.id]}


def searches_resting_on(store: Store, profile_ids: list[str]) -> list[str]:
    with store.read() as connection:
        query = f"SELECT search_id FROM raw.searches WHERE {among('profile_id', '?')}"
        return select_ids(connection, query, [profile_ids])


def delete_items(store: Store, selection: Selection) -> None:
    """Delete all of them or none. A profile goes only with all its searches."""
    with store.write() as connection:
        resting = set(searches_resting_on(store, selection.get(PROFILES, [])))
        if left := sorted(resting - set(selection.get(SEARCHES, []))):
            raise InputError(
                f"Nothing was deleted: the search {left[0]} still rests on one of these profiles."
            )
        for kind, ids in selection.items():
            for table in (*kind.parts, kind.table):
                connection.execute(f"DELETE FROM raw.{table} WHERE {among(kind.key, '?')}", [ids])
        drop_unused_curves(connection)


def drop_unused_curves(connection: DuckDBPyConnection) -> None:
    for table, key in CURVE_TABLES.items():
        connection.execute(f"DELETE FROM raw.{table} WHERE {key} NOT IN ({curves_in_use(key)})")
