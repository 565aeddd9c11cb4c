"""Fixtures for every test: a private home, the shared data, a browser and the command line."""

import gc
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from pipeline.commands.app import main
from pipeline.store.store import Store

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SLOWEST_FIRST = ("tests/profiler", "tests/web", "tests/tracking", "tests/release", "tests/launch")
"""So that short files are left at the end, and both of CI's workers finish together."""

gc.set_threshold(200_000)  # As the command does. It takes a quarter off importing torch.


def pytest_addoption(parser):
    parser.addoption(
        "--require-data", action="store_true", help="fail a test that needs ../shared/data and skips"
    )
    parser.addoption("--thorough", action="store_true", help="also run the slow tests that CI leaves out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]
    items.sort(key=lambda item: [not item.nodeid.startswith(folder) for folder in SLOWEST_FIRST])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _unless_skipped_for_data((yield), item, "data" in getattr(item, "fixturenames", ()))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _unless_skipped_for_data((yield), collector, False)


def _unless_skipped_for_data(report, node, uses_data):
    if report.skipped and not hasattr(report, "wasxfail") and node.config.getoption("--require-data"):
        reason = report.longrepr[-1]
        if uses_data or "shared/" in reason:
            report.outcome, report.longrepr = "failed", f"It needs ../shared/data, and did not run. {reason}"
    return report


@pytest.fixture(scope="session")
def empty_store_file(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("empty"))
    with store.write():
        pass
    return store.path


@pytest.fixture(autouse=True)
def stores_are_copied(empty_store_file, monkeypatch):
    """Copying a new store is far quicker than migrating one. tests/store overrides this."""
    monkeypatch.setattr(Store, "_create", lambda store: shutil.copyfile(empty_store_file, store.path))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has its own home, and logs nothing to MLflow unless it asks."""
    folder = tmp_path / "home"
    monkeypatch.setenv("STAGEWISE_HOME", str(folder))
    monkeypatch.setenv("STAGEWISE_TRACK", "none")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return folder


@pytest.fixture(scope="session")
def data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public measurements in ../shared/data are not here")
    return SHARED_DATA


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def as_user():
    """Put it before a command that must obey permissions. Root ignores them until it gives up that right."""
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip("running as root, with no way to obey permissions")
    return prefix


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and check its exit code (`code=None` accepts any)."""

    def run(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stopped.value.code or 0, *capsys.readouterr())
        assert code is None or outcome.code == code, outcome.out + outcome.err
        return outcome

    return run
