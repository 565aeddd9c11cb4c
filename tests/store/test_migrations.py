"""Stores and bundles of any earlier format come through the migrations that follow."""

import shutil

import pytest

from pipeline.store import migrations, sql_files
from pipeline.store.bundle_import import import_bundles
from pipeline.store.profiles import list_profiles
from pipeline.store.store import Store
from pipeline.workflows.bundle import export_bundle
from pipeline.workflows.query import run_query
from tests.store.values import add_profile, add_search, contents, downgrade


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    """Adds files to sql/, as a later release would."""

    def add(files):
        folder = shutil.copytree(sql_files.SQL_FOLDER, tmp_path / "sql")
        monkeypatch.setattr(sql_files, "SQL_FOLDER", folder)
        for name, text in files.items():
            (folder / name).write_text(text)

    return add


def test_the_numbers_have_no_gap_and_no_repeat():
    numbers = [file.name.partition("_")[0] for file in sql_files.sql_files("migrations")]
    assert numbers == [f"{number + 1:03}" for number in range(len(numbers))]


def test_a_store_at_the_first_migration_ends_as_a_new_one_does(store):
    add_search(store, *add_profile(store))
    before = contents(store, "main")
    downgrade(store)
    assert contents(store, "main") == before


def test_a_changed_view_needs_no_migration_and_may_read_another(store, later_release):
    add_profile(store)
    later_release(
        {
            "views/a.sql": "-- From b.\nFROM main.z JOIN profiles USING (name)",
            "views/z.sql": "SELECT name FROM profiles",
        }
    )
    assert run_query(store, "SELECT name FROM a") == [{"name": "tiny"}]
    written = store.path.read_bytes()
    list_profiles(store)
    assert store.path.read_bytes() == written


def test_a_store_and_its_bundle_gain_the_same_columns_and_tables(store, later_release, tmp_path):
    add_search(store, *add_profile(store))
    bundle = export_bundle(store, tmp_path / "old.zip").path
    last = migrations.latest_version()
    later_release(
        {
            f"migrations/{last + 1:03}_a.sql": "ALTER TABLE raw.candidates ADD later VARCHAR DEFAULT 'usual';"
            "ALTER TABLE raw.searches ADD later INTEGER; CREATE TABLE raw.p95 (a INTEGER)",
            f"migrations/{last + 2:03}_b.sql": "UPDATE raw.searches SET later = candidates",
            "views/later.sql": "SELECT DISTINCT c.later, s.later = candidates AS filled "
            "FROM raw.candidates c, raw.searches s",
        }
    )
    other = Store(tmp_path / "other")
    import_bundles(other, [bundle])
    assert run_query(other, "FROM later") == [{"later": "usual", "filled": True}]
    assert contents(other) == contents(store)
