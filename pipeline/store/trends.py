"""Reads the curves of many profiles at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.spec.curves import BlockPoint
from pipeline.store.records import POINT_COLUMNS, nest_sample
from pipeline.store.rows import to_json
from pipeline.store.store import Store

_OF_PROFILES = """
    FROM raw.block_points JOIN raw.profiles USING (block_curves_id)
    WHERE profile_id IN (SELECT unnest(?::JSON::VARCHAR[]))
"""


class Workload(NamedTuple):
    """A point of a curve, whatever the experts' grid."""

    tp: int
    sp: bool
    cp: int
    micro_batch: int
    seq_len: int


def model_ids(store: Store) -> dict[str, str]:
    """By profile id. The view `profiles` says what makes two models the same."""
    with store.read() as connection:
        return dict(connection.execute("SELECT profile_id, model_id FROM main.profiles").fetchall())


def commonest_workload(store: Store, profile_ids: Sequence[str], fixed: Mapping[str, int]) -> Workload | None:
    """The one at which most blocks of these profiles have a sample, among those with the `fixed` fields."""
    columns = ", ".join(Workload._fields)
    names = [name for name in Workload._fields if name in fixed]
    query = f"""
        SELECT {columns} {_OF_PROFILES} AND forward_us IS NOT NULL {"".join(f" AND {n} = ?" for n in names)}
        GROUP BY ALL ORDER BY count(DISTINCT (profile_id, block)) DESC, {columns} LIMIT 1
    """
    with store.read() as connection:
        row = connection.execute(query, [to_json(profile_ids), *(fixed[name] for name in names)]).fetchone()
    return Workload(*row) if row else None


def points_by_profile(store: Store, profile_ids: Sequence[str], at: Workload) -> dict[str, list[BlockPoint]]:
    """Each profile's points at the workload's tp, sp and cp."""
    query = f"SELECT profile_id, {', '.join(POINT_COLUMNS)} {_OF_PROFILES} AND tp = ? AND sp = ? AND cp = ?"
    with store.read() as connection:
        rows = connection.execute(query, [to_json(profile_ids), at.tp, at.sp, at.cp]).fetchall()
    points = defaultdict(list)
    for profile_id, *row in rows:
        points[profile_id].append(BlockPoint._make(nest_sample(row)))
    return points
