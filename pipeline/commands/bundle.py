"""`bundle export` and `bundle import`."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.commands import filters, options

bundle = typer.Typer(no_args_is_help=True, rich_markup_mode=None)


@bundle.callback()
def _group() -> None:
    """Carry profiles and searches from one store to another, as Parquet.

    Example: stagewise bundle export plans.zip --search last
    """


@bundle.command("export")
def export_(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A new folder, or a file that ends in .zip.")],
    profiles: Annotated[
        list[str] | None, typer.Option("--profile", metavar="NAME", help="A profile; may be repeated.")
    ] = None,
    searches: Annotated[
        list[str] | None, typer.Option("--search", metavar="SEARCH", help="A search; may be repeated.")
    ] = None,
    model: filters.ModelFilter = None,
    cluster: filters.ClusterFilter = None,
    device: filters.DeviceFilter = None,
    framework_version: filters.VersionFilter = None,
    since: filters.Since = None,
    until: filters.Until = None,
    tags: filters.TagFilter = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a bundle that is at PATH.")] = False,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Write the named profiles and searches, and those that match the filters, with all that they depend on.

    With no name and no filter, write the whole store.

    Example: stagewise bundle export east.zip --cluster east --since 2026-03-01
    """
    from pipeline.report.listing import by_kind_json, count_items
    from pipeline.report.terminal import notice, print_json, say
    from pipeline.store.store import Store
    from pipeline.workflows.bundle import export_bundle

    wanted = filters.build_filters(model, cluster, device, framework_version, since, until, tags)
    exported = export_bundle(Store(home), path, profiles or (), searches or (), wanted, force)
    for text in exported.notices:
        notice(text)
    if as_json:
        print_json({"path": str(exported.path), "exported": by_kind_json(exported.counts)})
    else:
        say(f"Wrote {exported.path}: {count_items(exported.counts)}.")


@bundle.command("import")
def import_(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Bundles: folders or zip files.")],
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Merge bundles into this store: all or, if one is damaged, none. Importing twice changes nothing.

    Example: stagewise bundle import east.zip west.zip
    """
    from pipeline.report.listing import imported_json, print_imported
    from pipeline.report.terminal import print_json
    from pipeline.store.bundle_import import import_bundles
    from pipeline.store.store import Store

    imported = list(zip(paths, import_bundles(Store(home), paths), strict=True))
    if as_json:
        print_json([imported_json(path, merged) for path, merged in imported])
        return
    for path, merged in imported:
        print_imported(path, merged)
