"""`label` and `delete`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.spec.errors import InputError


class Labellable(StrEnum):
    PROFILE = "profile"
    SEARCH = "search"


class Deletable(StrEnum):
    PROFILE = "profile"
    SEARCH = "search"
    LINKS = "links"
    RUN = "run"
    RUNS = "runs"
    TRACE = "trace"
    CALIBRATION = "calibration"
    INFERENCE = "inference"


def label(
    kind: Annotated[Labellable, typer.Argument(metavar="KIND")],
    references: Annotated[list[str], typer.Argument(metavar="NAME", help="Names or ids.")],
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="A new name.")] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="NAME", help="The model's name.")] = None,
    device: Annotated[str | None, typer.Option("--device", metavar="NAME", help="The device's name.")] = None,
    cluster: options.Cluster = None,
    framework: Annotated[
        str | None, typer.Option("--framework", metavar="NAME", help="The training framework.")
    ] = None,
    framework_version: Annotated[
        str | None, typer.Option("--framework-version", metavar="VERSION", help="Its version.")
    ] = None,
    measured_at: Annotated[
        str | None, typer.Option("--measured-at", metavar="DATE", help="When it was measured, as 2026-03-01.")
    ] = None,
    tags: options.Tags = None,
    removed_tags: Annotated[
        list[str] | None,
        typer.Option("--remove-tag", metavar="KEY", help="A tag to remove; may be repeated."),
    ] = None,
    track: options.TrackChanges = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Name, tag or correct profiles and searches. An empty value clears a label.

    A search takes a name and tags. No id, sample or result changes.

    Example: stagewise label search last --name march-plan --tag status=launched
    """
    from pipeline.report.terminal import notice, print_json, say
    from pipeline.store.labels import Labels
    from pipeline.store.store import Store
    from pipeline.workflows.manage import label_items
    from pipeline.workflows.tracking import check_track, track_labelled

    check_track(track)
    store = Store(home)
    labels = Labels(
        name=name,
        model=model,
        device=device,
        cluster=cluster,
        framework=framework,
        framework_version=framework_version,
        measured_at=measured_at,
        tags=options.parse_pairs(tags, "--tag"),
        removed_tags=tuple(removed_tags or ()),
    )
    labelled = label_items(store, kind.value, references, labels)
    for each in labelled:
        for text in each.notices:
            notice(text)
        if not as_json:
            say(f"{kind.capitalize()} {each.id}: {'; '.join(each.outcome.changes) or 'nothing changed'}.")
    if as_json:
        print_json([{f"{kind}_id": each.id, "changes": each.outcome.changes} for each in labelled])
    track_labelled(store, kind.value, [each.id for each in labelled if each.outcome.changes], track)


def delete(
    kind: Annotated[Deletable, typer.Argument(metavar="KIND")],
    references: Annotated[
        list[str],
        typer.Argument(metavar="NAME", help="Names or ids; for links a cluster, for runs their file."),
    ],
    with_searches: Annotated[
        bool, typer.Option("--with-searches", help="Also delete the searches that rest on a profile.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    track: options.TrackChanges = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Delete items from the store for good, and their runs from MLflow. It asks first.

    Example: stagewise delete profile old-cluster --with-searches --yes
    """
    from pipeline.report.listing import by_kind_json, name_items
    from pipeline.report.terminal import print_json, say
    from pipeline.store.deletion import delete_items
    from pipeline.store.store import Store
    from pipeline.workflows.manage import plan_deletion
    from pipeline.workflows.tracking import check_track, tracked_deletion

    check_track(track)
    store = Store(home)
    selection = plan_deletion(store, kind.value, references, with_searches)
    ids = {each.name: chosen for each, chosen in selection.items()}
    if not yes and not sys.stdin.isatty():
        raise InputError(f"Nothing was deleted. Add --yes to delete {name_items(ids)} for good.")
    if not yes:
        typer.confirm(f"Delete {name_items(ids)} for good?", abort=True, err=True)
    with tracked_deletion(store, selection, track):
        delete_items(store, selection)
        if as_json:
            print_json({"deleted": by_kind_json(ids)})
        else:
            say(f"Deleted {name_items(ids)}.")
