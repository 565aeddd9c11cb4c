"""What each release wrote must open, whole, in every later one."""

import gzip
import json
import re

import duckdb
import pytest

from pipeline.search.cost_model import VERSION
from pipeline.store.named_queries import named_queries
from pipeline.store.sql_files import sql_files
from tests.release.freeze import ENVIRONMENT, FROZEN, freeze, thaw, view_rows

SEARCHES = ("calibrated", "tight", "experts", "vision")
VIEWS = {file.stem for file in sql_files("views")}


@pytest.fixture(scope="module", params=FROZEN, ids=lambda folder: folder.name)
def frozen(request):
    return request.param


@pytest.fixture
def frozen_home(home, frozen):
    return thaw(home, frozen)


@pytest.fixture(scope="module")
def views(frozen):
    """Every row of every view, as the release that wrote the files showed it."""
    return json.loads(gzip.decompress((frozen / "views.json.gz").read_bytes()))


@pytest.fixture(params=["store", "bundle"])
def opened(request, cli, home, frozen):
    if request.param == "store":
        thaw(home, frozen)
    else:
        cli("bundle", "import", frozen / "bundle.zip")


@pytest.mark.thorough
def test_this_release_can_be_frozen(tmp_path, monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    freeze(tmp_path, tmp_path / "frozen")
    assert set(json.loads(gzip.decompress((tmp_path / "frozen/views.json.gz").read_bytes()))) == VIEWS


def test_the_frozen_store_has_a_row_in_every_table_and_view(frozen_home, views):
    with duckdb.connect(str(frozen_home / "store.duckdb"), read_only=True) as store:
        tables = store.sql("SELECT table_name, estimated_size FROM duckdb_tables()").fetchall()
    assert len(tables) >= 17
    assert [name for name, rows in tables if not rows] == []
    assert [name for name, rows in views.items() if not rows] == []


def test_every_row_reads_as_it_did(opened, views):
    for view, rows in views.items():
        assert view_rows(view, ", ".join(f'"{column}"' for column in rows[0])) == rows, view


def test_the_named_queries_answer(opened, cli, views):
    unanswered = set()
    for query in named_queries():
        if any(view not in views for view in re.findall(r"(?:FROM|JOIN) (\w+)", query.sql) if view in VIEWS):
            continue  # It asks about something that this release could not store.
        takes_search = any(parameter.name == "search" for parameter in query.parameters)
        if not cli(
            "sql", "--named", query.name, *["--param=search=calibrated"] * takes_search, "--json"
        ).json:
            unanswered.add(query.name)
    # No model in it has two framework versions.
    assert unanswered == {"version_regressions"}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_stored_search_is_shown_exported_and_rerun(frozen_home, cli, views, name):
    (stored,) = (row for row in views["searches"] if row["name"] == name)
    before = {
        row["strategy"]: row["step_time_s"]
        for row in views["candidates"]
        if row["search_id"] == stored["search_id"] and row["rank"] == 1
    }
    shown = cli("show", name, "--json").json
    assert {shown["strategy"]: shown["step_time_s"]} == before
    assert "--tensor-model-parallel-size" in cli("export", name, "--json").json["flags"]

    again = cli("rerun", name, "--json").json
    assert again["rerun_of"] == stored["search_id"] and again["candidates"]
    if stored["cost_model_version"] == VERSION:
        # A search records its curves and constants, so refitting those moves nothing here.
        # If a formula changed, raise cost_model.VERSION.
        assert again["candidates"][0]["step_time_s"] == pytest.approx(shown["step_time_s"], rel=1e-6)


def test_stored_profiles_runs_and_calibrations_still_serve(opened, cli, views):
    job = ("--nodes", 2, "--global-batch", 64, "--tp", 2, "--pp", 2, "--zero", 1)
    assert cli("search", "--profile", "dense", *job, "--calibration", "ours", "--json").json["candidates"]
    assert (
        cli("compare", "dense", "slower", "--candidate", "calibrated:1", "--json").json["total_change_s"] > 0
    )
    runs = cli("validate", "--device", "h100-sxm-80gb", "--calibration", "ours", "--json").json["runs"]
    assert len(runs) == len(views["measured_runs"]) and all(run["predicted_step_time_s"] for run in runs)
    runs = cli("validate", "--inference", "--calibration", "serving", "--json").json["runs"]
    assert len(runs) == len(views["inference_runs"]) and all(run["predicted_total_ms"] for run in runs)


def test_its_runs_are_known_when_they_are_ingested_again(frozen_home, workplace, cli, views):
    cli("ingest", "runs.csv", "inference.csv")
    for view in ("measured_runs", "inference_runs"):
        assert len(view_rows(view, "1")) == len(views[view])


def test_the_bundle_adds_nothing_to_the_store_that_it_came_from(frozen, frozen_home, cli, views):
    cli("bundle", "import", frozen / "bundle.zip")
    assert {view: len(view_rows(view)) for view in views} == {view: len(rows) for view, rows in views.items()}


def test_the_profile_folder_gives_the_samples_and_the_id_that_it_did(frozen, cli, views):
    (stored,) = (row for row in views["profiles"] if row["name"] == "dense")
    cli("ingest", frozen / "profile")
    assert view_rows("profiles", "profile_id") == [{"profile_id": stored["profile_id"]}]
    columns = ("block", "tp", "sp", "micro_batch", "forward_us", "backward_us", "activation_bytes")
    samples = [
        {column: row[column] for column in columns}
        for row in views["block_samples"]
        if row["profile_id"] == stored["profile_id"]
    ]
    assert view_rows("block_samples", ", ".join(columns)) == sorted(samples, key=json.dumps)
