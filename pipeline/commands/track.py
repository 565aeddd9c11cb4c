"""`stagewise track` and `stagewise mlflow-ui`."""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.serving import until_stopped


def track(
    searches: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SEARCH]...", help="Ids, names or last. Default: the whole store."),
    ] = None,
    status: Annotated[bool, typer.Option("--status", help="Only show how far MLflow is.")] = False,
    best: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the best N of each search.")
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="URI", help="Another MLflow server. Default: MLFLOW_TRACKING_URI, else the home."
        ),
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Make MLflow equal to the store, and show how far it is.

    It resumes after a failure, or fills a new server. Runs are matched by id, so none is logged twice.

    Example: stagewise track last
    """
    from pipeline.report.terminal import print_json
    from pipeline.report.tracking import print_status, status_json
    from pipeline.store.store import Store
    from pipeline.workflows.track import track_status, track_stored

    store, references = Store(home), searches or []
    result = track_status(store, references, to) if status else track_stored(store, references, to, best)
    if as_json:
        print_json(status_json(result))
    else:
        print_status(result)


def mlflow_ui(
    search: Annotated[
        str | None,
        typer.Argument(metavar="[SEARCH]", help="The search to open. Default: the newest one logged."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. The UI has no login.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: the first free one from 5000.")
    ] = None,
    as_json: options.Json = False,
    home: options.Home = None,
) -> None:
    """Start MLflow's UI on this home, and print a link to the runs table.

    If MLFLOW_TRACKING_URI names a server, only the link to that server is printed.

    Example: stagewise mlflow-ui --port 5001
    """
    from pipeline.report.terminal import notice, print_json
    from pipeline.spec.errors import StagewiseError
    from pipeline.store.store import Store
    from pipeline.workflows.track import open_ui

    with until_stopped():
        notice("Opening MLflow; this takes some seconds.")
        with open_ui(Store(home), search, host, port) as (link, wait):
            if as_json:
                print_json({"url": link})
            else:
                typer.echo(link)
            if wait:
                notice("Open the link above. Ctrl-C stops the UI.")
                if wait():
                    raise StagewiseError(
                        "The MLflow UI stopped. Its output is in the home's tracking folder."
                    )
