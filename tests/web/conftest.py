"""A real server, started as a user starts it, and a browser that can reach nothing else."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

CLI = Path(__file__).resolve().parents[2] / "cli.py"
PATIENCE_MS = 240_000


@contextmanager
def _running(home, *arguments, **environment):
    pytest.importorskip("gradio", reason="the web page needs the ui extra")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STAGEWISE_", "MLFLOW_"))}
    command = [sys.executable, CLI, "ui", "--home", home, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=inherited | environment) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            yield address
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.fixture(scope="session")
def running():
    return _running


@pytest.fixture(scope="module")
def browser(browser):
    pytest.importorskip("playwright.sync_api").expect.set_options(timeout=PATIENCE_MS)
    return browser


@pytest.fixture
def visit(browser):
    """Opens an address as a new user. A request to any other host is stopped, and fails the test."""
    contexts, outside = [], []

    def stop(route):
        outside.append(route.request.url)
        route.abort()

    def open_page(address):
        context = browser.new_context(viewport={"width": 1440, "height": 900})
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", stop)
        page = context.new_page()
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not outside
