"""Turns what a user calls a profile or a search into its id."""

from collections.abc import Sequence
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from pipeline.spec.errors import InputError, did_you_mean

SHORTEST_PREFIX = 4
LAST = "last"


class UnknownName(InputError):
    """Nothing of that name or id is stored."""


class Match(NamedTuple):
    ids: tuple[str, ...]
    """Newest first. There are several when a name has been used again."""
    notices: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.ids[0]


class Item(NamedTuple):
    id: str
    name: str | None
    version: str | None = None


def match_profile(connection: DuckDBPyConnection, reference: str) -> Match:
    """`reference` is an id, a name, NAME@VERSION, or the start of an id."""
    query = "SELECT profile_id, name, framework_version FROM raw.profiles ORDER BY stored_at DESC, profile_id"
    items = [Item(*row) for row in connection.execute(query).fetchall()]
    if match := match_among("profile", reference, items):
        return match
    name, _, version = reference.rpartition("@")
    if named := _named(name, items):
        if chosen := [item for item in named if item.version == version]:
            return _newest("profile", reference, chosen)
        versions = ", ".join(sorted({item.version for item in named if item.version})) or "none recorded"
        raise UnknownName(f"No profile {name!r} has framework version {version!r}. Its versions: {versions}.")
    if not items:
        raise UnknownName(
            f"No profile {reference!r}: this store has none yet. Add one with stagewise ingest, estimate or "
            "profile, or check --home."
        )
    raise _unknown("profile", "profiles", reference, items)


def match_search(connection: DuckDBPyConnection, reference: str) -> Match:
    """`reference` is an id, `last`, a name, or the start of an id."""
    query = """
        SELECT search_id, name FROM raw.searches
        ORDER BY created_at::TIMESTAMP DESC, stored_at DESC, search_id
    """
    items = [Item(*row) for row in connection.execute(query).fetchall()]
    if not items:
        raise UnknownName(
            f"No search {reference!r}: this store has none yet. Run stagewise search, or check --home."
        )
    if reference == LAST:
        return Match((items[0].id,))
    if match := match_among("search", reference, items):
        return match
    raise _unknown("search", "searches", reference, items)


def match_among(kind: str, reference: str, items: Sequence[Item]) -> Match | None:
    """By id, then by name, then by the start of an id. `items` come newest first."""
    if any(item.id == reference for item in items):
        return Match((reference,))
    if named := _named(reference, items):
        return _newest(kind, reference, named)
    if len(reference) < SHORTEST_PREFIX:
        return None
    ids = [item.id for item in items if item.id.startswith(reference.lower())]
    if len(ids) > 1:
        raise InputError(
            f"Several {kind} ids start with {reference!r}: {', '.join(ids[:5])}. Give more of the id."
        )
    return Match((ids[0],)) if ids else None


def _named(name: str, items: Sequence[Item]) -> list[Item]:
    """Those with exactly this name, or else with it in another letter case."""
    exact = [item for item in items if item.name == name]
    return exact or [item for item in items if item.name and item.name.casefold() == name.casefold()]


def _newest(kind: str, reference: str, items: Sequence[Item]) -> Match:
    ids = tuple(item.id for item in items)
    if len(ids) == 1:
        return Match(ids)
    by_version = " or as NAME@VERSION" if len({item.version for item in items}) > 1 else ""
    version = f", version {items[0].version}" if items[0].version else ""
    notice = (
        f"The {kind} name {reference!r} is used {len(ids)} times; taking the newest ({ids[0]}{version}). "
        f"Pick another by its id{by_version}."
    )
    return Match(ids, (notice,))


def _unknown(kind: str, listing: str, reference: str, items: Sequence[Item]) -> UnknownName:
    near = did_you_mean(reference, (item.name for item in items if item.name))
    return UnknownName(
        f"No {kind} has the name or id {reference!r}.{near} List them with stagewise {listing}."
    )
