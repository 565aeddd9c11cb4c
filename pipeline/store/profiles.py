"""Stores profiles, and finds and loads them. Samples never change once stored; labels may."""

import json
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from duckdb import DuckDBPyConnection

from pipeline.spec.curves import Curves
from pipeline.spec.profile import BlockSample, LinkSample, Profile, ProfileInfo
from pipeline.spec.rates import KernelSample
from pipeline.store.curves import insert_curves, select_curves
from pipeline.store.filters import Filters
from pipeline.store.labels import Labels, Outcome, relabel
from pipeline.store.names import UnknownName, match_profile
from pipeline.store.profile_id import ID_RECIPE, profile_id_of
from pipeline.store.records import (
    SAMPLE_COLUMNS,
    flatten_sample,
    info_from_record,
    info_to_record,
    nest_sample,
)
from pipeline.store.rows import (
    has_row,
    insert_list,
    insert_records,
    select_list,
    select_records,
    utc_now,
)
from pipeline.store.store import Store


@dataclass(frozen=True)
class StoredProfile:
    profile_id: str
    info: ProfileInfo
    stored_at: datetime
    """In UTC."""
    block_samples: int
    link_samples: int
    notices: tuple[str, ...] = ()
    """What the user should be told about how the name was resolved."""


class Saved(NamedTuple):
    profile_id: str
    outcome: Outcome


def save_profile(store: Store, profile: Profile, curves: Curves, labels: Labels | None = None) -> Saved:
    """Store a profile once. `profile` is as its files describe it, and `labels` is what the user typed."""
    profile_id, labels = profile_id_of(profile), labels or Labels()
    with store.write() as connection:
        if has_row(connection, "raw.profiles", "profile_id", profile_id):
            return Saved(profile_id, label_profile(store, profile_id, labels))
        info = labels.applied_to(profile.info)
        record = {
            "profile_id": profile_id,
            "id_recipe": ID_RECIPE,
            "stored_at": utc_now(),
            # Typed labels outrank a file's when two stores are merged.
            "labelled_at": None if info == profile.info else utc_now(),
            "block_samples": len(profile.samples),
            "link_samples": len(profile.links),
            "kernel_samples": len(profile.kernels),
        }
        insert_records(
            connection, "raw.profiles", [record | insert_curves(connection, curves) | info_to_record(info)]
        )
        samples = map(flatten_sample, profile.samples)
        insert_list(connection, "raw.block_samples", SAMPLE_COLUMNS, samples, profile_id=profile_id)
        insert_list(connection, "raw.profile_links", LinkSample._fields, profile.links, profile_id=profile_id)
        insert_list(
            connection, "raw.kernel_samples", KernelSample._fields, profile.kernels, profile_id=profile_id
        )
    return Saved(profile_id, Outcome("stored"))


def label_profile(store: Store, profile_id: str, labels: Labels) -> Outcome:
    with store.write() as connection:
        stored = _stored(_record(connection, profile_id)).info
        before, after = info_to_record(stored), info_to_record(labels.applied_to(stored))
        return relabel(connection, "raw.profiles", before, after, profile_id=profile_id)


def find_profile(store: Store, reference: str) -> StoredProfile:
    """`reference` is an id or the start of one, a name (the newest of that name), or NAME@VERSION."""
    with store.read() as connection:
        match = match_profile(connection, reference)
        return replace(_stored(_record(connection, match.id)), notices=match.notices)


def load_curves(store: Store, profile_id: str) -> Curves:
    with store.read() as connection:
        record = _record(connection, profile_id)
        return select_curves(connection, record["block_curves_id"], record["link_curves_id"])


def load_profile(store: Store, profile_id: str) -> Profile:
    with store.read() as connection:
        info = _stored(_record(connection, profile_id)).info
        samples = select_list(connection, "raw.block_samples", SAMPLE_COLUMNS, profile_id=profile_id)
        links = select_list(connection, "raw.profile_links", LinkSample._fields, profile_id=profile_id)
        kernels = select_list(connection, "raw.kernel_samples", KernelSample._fields, profile_id=profile_id)
    return Profile(
        info,
        tuple(BlockSample._make(nest_sample(row)) for row in samples),
        tuple(map(LinkSample._make, links)),
        tuple(map(KernelSample._make, kernels)),
    )


def list_profiles(store: Store, filters: Filters | None = None) -> list[StoredProfile]:
    """Newest first. Dates are those of the measurement, or of storing where that is unknown."""
    condition, parameters = (filters or Filters()).condition("dated_at")
    query = f"""
        FROM raw.profiles WHERE profile_id IN (SELECT profile_id FROM main.profiles WHERE {condition})
        ORDER BY stored_at DESC, profile_id
    """
    with store.read() as connection:
        return [_stored(record) for record in select_records(connection, query, parameters)]


def _record(connection: DuckDBPyConnection, profile_id: str) -> dict[str, Any]:
    records = select_records(connection, "FROM raw.profiles WHERE profile_id = ?", [profile_id])
    if not records:
        raise UnknownName(f"No profile has the id {profile_id!r}. List them with stagewise profiles.")
    return records[0]


def _stored(record: dict[str, Any]) -> StoredProfile:
    info = info_from_record(record | {"shape": json.loads(record["shape"] or "null")})
    return StoredProfile(
        record["profile_id"], info, record["stored_at"], record["block_samples"], record["link_samples"]
    )
