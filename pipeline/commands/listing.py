"""`profiles` and `searches`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import typer

from pipeline.commands import filters, options

TABLE_LIMIT = 50
Limit = Annotated[
    int | None,
    typer.Option(
        "--limit", min=1, metavar="N", help=f"Only the newest N. Default: {TABLE_LIMIT}, or all as JSON."
    ),
]
Item = TypeVar("Item")


def profiles(
    model: filters.ModelFilter = None,
    cluster: filters.ClusterFilter = None,
    device: filters.DeviceFilter = None,
    framework_version: filters.VersionFilter = None,
    since: filters.Since = None,
    until: filters.Until = None,
    tags: filters.TagFilter = None,
    limit: Limit = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """List the stored profiles, newest first.

    Example: stagewise profiles --model 'llama*' --since 2026-03-01
    """
    from pipeline.report.listing import print_profiles, profile_json
    from pipeline.store.profiles import list_profiles
    from pipeline.store.store import Store

    store = Store(home)
    wanted = filters.build_filters(model, cluster, device, framework_version, since, until, tags)
    empty = f"No profiles in {store.home}. Add one with stagewise ingest, estimate or profile."
    found = list_profiles(store, wanted)
    _show(found, limit, as_json, profile_json, print_profiles, _none_match("profile") if wanted else empty)


def searches(
    profile: Annotated[
        str | None, typer.Option("--profile", metavar="NAME", help="Only searches of this profile.")
    ] = None,
    model: filters.ModelFilter = None,
    cluster: filters.ClusterFilter = None,
    device: filters.DeviceFilter = None,
    framework_version: filters.VersionFilter = None,
    since: filters.Since = None,
    until: filters.Until = None,
    tags: filters.TagFilter = None,
    limit: Limit = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """List the stored searches with their best plans, newest first.

    Example: stagewise searches --cluster east --tag team=vision
    """
    from pipeline.report.listing import print_searches, search_summary_json
    from pipeline.report.terminal import notice
    from pipeline.store.profiles import find_profile
    from pipeline.store.searches import list_searches
    from pipeline.store.store import Store

    store = Store(home)
    wanted = filters.build_filters(model, cluster, device, framework_version, since, until, tags)
    if profile is not None:
        chosen = find_profile(store, profile)
        wanted = replace(wanted, profile_id=chosen.profile_id)
        for text in chosen.notices:
            notice(text)
    empty = f"No searches in {store.home}. Run stagewise search, or stagewise demo."
    found = list_searches(store, wanted)
    _show(
        found,
        limit,
        as_json,
        search_summary_json,
        print_searches,
        _none_match("search") if wanted else empty,
    )


def _none_match(kind: str) -> str:
    return f"No {kind} matches. A name must match whole, unless it has a *, as in --device 'h100*'."


def _show(
    items: Sequence[Item],
    limit: int | None,
    as_json: bool,
    to_json: Callable[[Item], Any],
    print_items: Callable[[Sequence[Item]], None],
    empty: str,
) -> None:
    from pipeline.report.terminal import notice, print_json

    shown = items[: limit or (None if as_json else TABLE_LIMIT)]
    if as_json:
        print_json([to_json(item) for item in shown])
    elif shown:
        print_items(shown)
    if not items:
        notice(empty)
    elif len(shown) < len(items):
        notice(f"These are the newest {len(shown):,} of {len(items):,}. Add a filter, or raise --limit.")
