"""Serves the page: where it listens, who may log in, and that nothing leaves the machine."""

import ipaddress
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from hmac import compare_digest
from importlib.util import find_spec
from io import StringIO
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from pipeline.spec.errors import InputError, StagewiseError, missing_extra
from pipeline.spec.limits import MAX_DOCUMENT_BYTES
from pipeline.store.store import Store
from pipeline.tracking.destination import find_destination
from pipeline.web.site import MLFLOW_ROUTE, Site
from pipeline.workflows.tracking import check_track

LOGIN_VARIABLES = ("STAGEWISE_UI_USER", "STAGEWISE_UI_PASSWORD")
_FONTS = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def login_for(host: str) -> Callable[[str, str], bool] | None:
    """The check of the environment's login; None where there is none and none is needed."""
    expected = [os.environ.get(name, "") for name in LOGIN_VARIABLES]
    both = " and ".join(LOGIN_VARIABLES)
    if not all(expected):
        if any(expected):
            raise InputError(f"Only half of a login is set. Set both {both}, or neither.")
        if not is_loopback(host):
            raise InputError(f"--host {host!r} can be reached by others, so it needs a login. Set {both}.")
        return None

    def accepts(user: str, password: str) -> bool:
        pairs = zip((user, password), expected, strict=True)
        return sum(compare_digest(*(text.encode(errors="replace") for text in pair)) for pair in pairs) == 2

    return accepts


@contextmanager
def serve(store: Store, host: str, port: int | None, track: str | None) -> Iterator[str]:
    """The page's address, for as long as the block lasts."""
    login = login_for(host)
    mode = check_track(track)
    if find_spec("gradio") is None:
        raise missing_extra("ui", "The web page")
    with ExitStack() as stack:
        scratch = stack.enter_context(TemporaryDirectory(prefix="stagewise-ui-"))
        os.environ |= {"GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_TEMP_DIR": scratch}
        from pipeline.web.page import build_page

        site = Site(store, mode, bool(login), not login or find_destination(store.home).is_server)
        page = build_page(site)
        stack.callback(page.close, verbose=False)
        app, address = _launch(page, host, port, login)
        if site.links_to_mlflow:
            _add_mlflow_routes(app, site, stack)
        yield address


def _launch(
    page: Any, host: str, port: int | None, login: Callable[[str, str], bool] | None
) -> tuple[Any, str]:
    import gradio

    from pipeline.web.page import head_html, own_file

    # Gradio calls its own address once, which must not go through a proxy.
    os.environ["no_proxy"] = ",".join(filter(None, (os.environ.get("no_proxy"), "localhost", host)))
    try:
        with redirect_stdout(StringIO()):
            app, address, _ = page.launch(
                server_name=f"[{host}]" if ":" in host and not host.startswith("[") else host,
                server_port=port or None,
                auth=login,
                theme=gradio.themes.Default(primary_hue="blue", spacing_size="sm", **_FONTS),
                css=own_file("page.css"),
                head=head_html(),
                max_file_size=MAX_DOCUMENT_BYTES,
                footer_links=[],
                prevent_thread_lock=True,
                quiet=True,
                # Each of these would otherwise follow an environment variable.
                share=False,
                ssr_mode=False,
                mcp_server=False,
                enable_monitoring=False,
                run_history=False,
            )
    except OSError as error:
        where = f"port {port}" if port else "any port from 7860"
        raise InputError(f"Cannot listen on {host}, {where}. Choose another --port or --host.") from error
    return app, address


def _add_mlflow_routes(app: Any, site: Site, stack: ExitStack) -> None:
    """MLflow's UI is large and slow to start, so it starts when a link to a run is first followed."""
    from starlette.concurrency import run_in_threadpool
    from starlette.requests import Request
    from starlette.responses import PlainTextResponse, RedirectResponse, Response
    from starlette.routing import Route

    lock, started = Lock(), list[str]()

    def find(kind: str | None, key: str) -> Response:
        from pipeline.workflows.track import item_link, open_ui

        try:
            with lock:
                if not started:
                    link, _ = stack.enter_context(open_ui(site.store, None, "127.0.0.1", None))
                    started.append(link.partition("/#")[0])
            found = item_link(site.store, started[0], kind, [key]) if kind else f"{started[0]}/"
        except StagewiseError as error:
            return PlainTextResponse(str(error), status_code=503)
        if found is None:
            return PlainTextResponse(
                "This is not in MLflow. To log it, run: stagewise track", status_code=404
            )
        return RedirectResponse(found)

    async def follow(request: Request) -> Response:
        if site.has_login and await app.get_current_user(request) is None:
            return RedirectResponse("/")
        kind = request.url.path.removeprefix(MLFLOW_ROUTE).split("/")[1]
        return await run_in_threadpool(find, kind, request.path_params.get("key", ""))

    # A link to the bare route names its run in the fragment, which the browser keeps across the redirect.
    for path in ("/", "/search/{key}", "/inference/{key}"):
        app.router.routes.insert(0, Route(MLFLOW_ROUTE + path, follow))
