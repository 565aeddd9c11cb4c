"""`stagewise ui`."""

from typing import Annotated

import typer

from pipeline.commands import options
from pipeline.commands.serving import until_stopped


def ui(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but this machine's own needs a login.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: the first free one from 7860.")
    ] = None,
    track: options.Track = None,
    home: options.Home = None,
) -> None:
    """Serve a web page for inference sizing, training plans, and FLOPs and MFU.

    Set STAGEWISE_UI_USER and STAGEWISE_UI_PASSWORD to ask for a login.

    Example: stagewise ui --port 7860
    """
    import time

    from pipeline.report.terminal import notice
    from pipeline.store.store import Store
    from pipeline.web.server import serve

    with until_stopped(), serve(Store(home), host, port, track) as address:
        typer.echo(address)
        notice("Open the link above. Ctrl-C stops the page.")
        while True:
            time.sleep(3600)
