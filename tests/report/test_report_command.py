from pathlib import Path

import pytest

from pipeline.store.store import Store
from tests.history.values import JOB_OPTIONS, make_profile, store_profile

SEARCH = ("search", "--profile", "old", *JOB_OPTIONS, "--pp", 2)


@pytest.fixture(autouse=True)
def in_a_folder_with_a_profile(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_profile(Store(home), make_profile())


def written(outcome):
    return Path(outcome.json["path"]).read_text(encoding="utf-8")


def test_any_rank_can_be_charted_and_a_name_never_becomes_a_path(cli, tmp_path):
    search_id = cli(*SEARCH, "--name", "../up", "--json").json["search_id"]
    outcome = cli("report", "../up:9", "--json")
    assert outcome.json["path"] == str(tmp_path / f"search-{search_id[:8]}.html")
    assert "Pipeline timeline, rank 9" in written(outcome)


def test_a_search_in_which_nothing_fits_has_a_report(cli):
    cli(*SEARCH, "--memory-limit", "1MiB", code=1)
    page = written(cli("report", "--json"))
    assert "Nothing fits" in page
    assert "GiB over the limit" in page


def test_bad_input_is_explained_and_writes_nothing(cli, tmp_path):
    assert "has none yet" in cli("report", code=2).err
    cli(*SEARCH)
    assert "is a folder" in cli("report", "-o", tmp_path, code=2).err
    assert "no rank 9999" in cli("report", "last:9999", code=2).err
    assert "only for a comparison" in cli("report", "--nodes", 2, code=2).err
    (tmp_path / "file").touch()
    assert "Cannot write" in cli("report", "-o", tmp_path / "file" / "report.html", code=1).err
    assert not list(tmp_path.glob("*.html")) + list(tmp_path.glob(".stagewise*"))
