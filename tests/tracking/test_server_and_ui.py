"""Against a real MLflow server, started by `stagewise mlflow-ui`."""

import json
import os
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from pipeline.store.store import Store
from pipeline.tracking.logbook import Logbook
from pipeline.workflows.track import track_stored
from pipeline.workflows.tracking import track_search
from tests.ingest.files import native_folder
from tests.store.values import add_run
from tests.tracking.random_edits import edit_at_random
from tests.tracking.runs import STAGEWISE, add_small_search, logged_ranks, logged_runs


@pytest.fixture(scope="module")
def ui(tmp_path_factory, empty_database):
    """The link that `mlflow-ui` prints after a real search, and that search."""
    home = tmp_path_factory.mktemp("served 层")
    shutil.copy(empty_database, home / "mlflow.db")
    environment = os.environ | {"STAGEWISE_HOME": str(home), "MLFLOW_TRACKING_URI": ""}

    def run(*arguments):
        command = [*STAGEWISE, *arguments, "--json"]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    run("ingest", native_folder(home / "profile"))
    search = run("search", "--profile", "tiny", "--nodes", "1", "--global-batch", "64", "--track", "5")
    command = [*STAGEWISE, "mlflow-ui", "--port", "0", "--json"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
        try:
            link = json.loads(server.stdout.readline())["url"]
            yield link, search
        finally:
            server.terminate()
    assert server.returncode == 0
    socket.create_server(("127.0.0.1", urlsplit(link).port)).close()  # The server ended with its command.


@pytest.fixture
def server(ui):
    return ui[0].partition("/#")[0]


@pytest.mark.thorough
def test_the_link_opens_the_recommended_candidate_and_then_the_best(browser, ui, tmp_path):
    link, search = ui
    assert link.startswith("http://127.0.0.1:")
    elsewhere = []

    def refuse(route):
        elsewhere.append(route.request.url)
        route.abort()

    with browser.new_page(viewport={"width": 1900, "height": 800}) as page:
        page.set_default_timeout(120_000)
        page.route(
            lambda url: url.startswith("http") and urlsplit(url).netloc != urlsplit(link).netloc, refuse
        )
        page.goto(link)

        def cell(row, column):
            return page.locator(f'[row-index="{row}"] [col-id="{column}"]').inner_text()

        for row, candidate in enumerate(sorted(search["candidates"], key=lambda c: not c["recommended"])[:5]):
            assert float(cell(row, "metrics.`step_time_s`")) == pytest.approx(candidate["step_time_s"])
            assert f"pp{candidate['pp']} " in cell(row, "attributes.`Run Name`")
        page.screenshot(path=tmp_path / "mlflow.png")
    assert elsewhere == []


@pytest.mark.thorough
def test_two_homes_log_a_bundled_search_to_one_server_once(store, server, cli, tmp_path, monkeypatch, capsys):
    search = add_small_search(store, 4)
    cli("bundle", "export", tmp_path / "team.bundle")
    cli("bundle", "import", tmp_path / "team.bundle", "--home", tmp_path / "other")
    cli("track", "--to", server, "--best", 2)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    assert cli("track", "--home", tmp_path / "other", "--json").json["new_runs"] == 2
    track_search(store, search.search_id)
    link = capsys.readouterr().err.split()[-1]
    assert link.startswith(f"{server}/#/experiments/") and search.search_id in link
    assert logged_ranks(store, search, server) == [1, 2, 3, 4]
    assert len(logged_runs(store, server, kind="profile", profile_id=search.profile_id)) == 1
    assert logged_runs(store) == [], "the home's own MLflow store is not the destination"
    assert cli("mlflow-ui").out.startswith(f"{server}/#/experiments/")


@pytest.mark.parametrize("moment", ["_find", "_candidates"])
@pytest.mark.thorough
def test_two_homes_that_log_at_the_same_moment_leave_one_of_each(
    store, server, cli, tmp_path, monkeypatch, moment
):
    """The other home does all its work between our looking for runs and our creating them."""
    search = add_small_search(store, 2)
    cli("bundle", "export", tmp_path / "team.bundle")
    cli("bundle", "import", tmp_path / "team.bundle", "--home", tmp_path / "other")
    look = getattr(Logbook, moment)

    def look_then_be_overtaken(*arguments):
        found = look(*arguments)
        monkeypatch.setattr(Logbook, moment, look)
        assert track_stored(Store(tmp_path / "other"), uri=server).new_runs >= 2
        return found

    monkeypatch.setattr(Logbook, moment, look_then_be_overtaken)
    assert track_stored(store, uri=server).new_runs, "it must have made doubles"
    assert logged_ranks(store, search, server) == [1, 2]


def test_a_port_in_use_is_named(store, cli, server):
    assert "--port" in cli("mlflow-ui", "--port", urlsplit(server).port, code=2).err


def test_random_edits_leave_a_server_equal_to_the_store(store, server, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    edit_at_random(store, cli, tmp_path, monkeypatch, seed=2, steps=14, uri=server)


@pytest.mark.thorough
def test_a_home_takes_nothing_from_a_server_that_is_not_its_own_to_take(store, server, cli, tmp_path):
    search, other = add_small_search(store, 2), ("--home", tmp_path / "other")
    cli("bundle", "export", tmp_path / "team.bundle")
    cli("bundle", "import", tmp_path / "team.bundle", *other)
    add_run(store, search, 1.25)
    cli("track", "--to", server)

    cli("track", "--to", server, *other)
    cli("delete", "search", search.search_id, "--yes", *other)
    assert cli("track", "--to", server, "--json", *other).json["deleted_runs"] == 0
    store.path.unlink()  # A store that is lost has deleted nothing.
    assert cli("track", "--to", server, "--json").json["deleted_runs"] == 0
    best, _ = logged_runs(store, server, kind="candidate", search_id=search.search_id)
    assert best.data.metrics["measured_step_time_s"] == 1.25
