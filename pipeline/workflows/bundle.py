"""Carries profiles, searches and what goes with them from one store to another."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.spec.errors import InputError
from pipeline.store.bundle_export import everything, with_dependencies, write_tables
from pipeline.store.bundle_files import check_replaceable, new_bundle
from pipeline.store.filters import Filters
from pipeline.store.kinds import Selection
from pipeline.store.links import clusters_with_links
from pipeline.store.profiles import find_profile, list_profiles
from pipeline.store.searches import find_search, list_searches
from pipeline.store.store import Store
from pipeline.workflows.files import drafted, refuse_own_files, require_folder


class Exported(NamedTuple):
    path: Path
    counts: dict[str, int]
    """Items, by kind."""
    notices: tuple[str, ...]


def export_bundle(
    store: Store,
    path: Path,
    profiles: Sequence[str] = (),
    searches: Sequence[str] = (),
    filters: Filters | None = None,
    replace: bool = False,
) -> Exported:
    """Export what is named and what matches the filters; with neither, the whole store."""
    path = path.expanduser().resolve()
    refuse_own_files(path, store.home)
    check_replaceable(path, replace)
    require_folder(path)
    zipped = path.suffix.lower() == ".zip"
    with drafted(path, store.home) as draft, new_bundle(draft, zipped) as folder, store.read():
        if profiles or searches or filters:
            selection, notices = _choose(store, profiles, searches, filters)
        else:
            selection, notices = everything(store), []
        if not any(selection.values()):
            cause = "nothing matches the filters" if filters else f"the store in {store.home} is empty"
            raise InputError(f"No bundle was written: {cause}.")
        write_tables(store, selection, folder, path)
    return Exported(path, {kind.name: len(ids) for kind, ids in selection.items()}, tuple(notices))


def _choose(
    store: Store, profiles: Sequence[str], searches: Sequence[str], filters: Filters | None
) -> tuple[Selection, list[str]]:
    named_profiles = [find_profile(store, reference) for reference in profiles]
    named_searches = [find_search(store, reference) for reference in searches]
    notices = [text for each in named_profiles for text in each.notices]
    notices += [text for each in named_searches for text in each.notices]
    profile_ids = [each.profile_id for each in named_profiles]
    search_ids = [each.id for each in named_searches]
    clusters = []
    if filters:
        profile_ids += [each.profile_id for each in list_profiles(store, filters)]
        search_ids += [each.search_id for each in list_searches(store, filters)]
        # A cluster may have links and nothing else.
        clusters = [name for name in clusters_with_links(store) if name == filters.cluster]
    return with_dependencies(store, profile_ids, search_ids, clusters), notices
