import hashlib
import json
import shutil
from itertools import permutations

import duckdb
import pytest

from pipeline.spec.calibration import Calibration, Corrections
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.store.bundle_import import import_bundles
from pipeline.store.calibrations import load_calibration, save_calibration
from pipeline.store.filters import Filters
from pipeline.store.inference import save_inference
from pipeline.store.kinds import CURVE_TABLES, KINDS
from pipeline.store.labels import Labels
from pipeline.store.links import load_links, save_links
from pipeline.store.migrations import latest_version
from pipeline.store.profiles import find_profile, label_profile, list_profiles
from pipeline.store.runs import list_runs
from pipeline.store.searches import load_search
from pipeline.store.store import Store
from pipeline.workflows.bundle import export_bundle
from tests.store.test_failures import room_for
from tests.store.values import add_profile, add_run, add_search, contents


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A store with two clusters' work. The search 'chosen' ran on east, with a calibration."""
    store = Store(tmp_path_factory.mktemp("source"))
    with store.write():
        east = add_profile(store, "east", cluster="east", tags={"a": "b"})
        west = add_profile(store, "west", 2.0, cluster="west")
        save_links(store, "east", east[1].links)
        save_links(store, "west", east[1].links[1:])
        for name in ("fitted", "unused"):
            save_calibration(store, Calibration(name, Corrections(1.1), 3, 0.1, 0.05, "2026-03-01T00:00:00Z"))
        add_run(store, add_search(store, *east, name="chosen", cluster="east", calibration="fitted"))
        add_run(store, step_time_s=9.0)
        add_search(store, *west)
        save_inference(store, {"model": "gpt"}, "tester", {})
    export_bundle(store, store.home / "whole")
    return store


@pytest.fixture
def bundle(source, tmp_path):
    return shutil.copytree(source.home / "whole", tmp_path / "a [bundle] 'é'")


def test_every_table_belongs_to_a_kind(store):
    assert set(contents(store)) == {
        *CURVE_TABLES,
        *(table for kind in KINDS for table in (kind.table, *kind.parts)),
    }


def test_a_whole_store_arrives_whole_and_a_second_import_changes_nothing(source, bundle, store, cli):
    assert cli("bundle", "import", bundle, "--json").json[0]["added"]["searches"] == 2
    assert contents(store) == contents(source)
    zipped = shutil.make_archive(bundle.parent / "by-hand", "zip", bundle.parent, bundle.name)
    assert "added nothing" in " ".join(cli("bundle", "import", zipped).out.split())
    assert contents(store) == contents(source)


def test_a_search_travels_with_all_that_it_depended_on_and_no_more(source, store, cli, tmp_path):
    cli("bundle", "export", tmp_path / "one.zip", "--search", "chosen", "--home", source.home)
    cli("bundle", "import", tmp_path / "one.zip")
    assert load_search(store, "chosen") == load_search(source, "chosen")
    assert list_profiles(store) == [find_profile(source, "east")]
    assert (load_links(store, "east"), load_links(store, "west")) == (load_links(source, "east"), ())
    assert load_calibration(store, "fitted") == load_calibration(source, "fitted")
    assert len(contents(store)["calibrations"]) == 1
    assert [each.run.measured.step_time_s for each in list_runs(store)] == [1.25]


def test_filters_choose_profiles_and_searches(source, tmp_path):
    counts = export_bundle(source, tmp_path / "west", filters=Filters(cluster="west")).counts
    assert {kind: count for kind, count in counts.items() if count} == {
        "profiles": 1,
        "searches": 1,
        "link runs": 1,
    }
    with pytest.raises(InputError, match="nothing matches"):
        export_bundle(source, tmp_path / "none", filters=Filters(cluster="north"))
    assert [path.name for path in tmp_path.iterdir()] == ["west"]


def test_merging_in_any_order_gives_the_same_store(new_store, tmp_path):
    stores = [new_store(name) for name in "abc"]
    for number, store in enumerate(stores):
        with store.write():
            shared = add_profile(store, f"shared-{number}")
            add_profile(store, f"never-labelled-{number}", 9.0)
            add_profile(store, "namesake", 2.0 + number)
            add_search(store, *shared)
    label_profile(stores[2], shared[0], Labels(cluster="early"))
    label_profile(stores[1], shared[0], Labels(cluster="late"))
    bundles = [export_bundle(store, tmp_path / f"bundle-{store.home.name}").path for store in stores]
    for store, (_, *others) in zip(stores, list(permutations(bundles))[1::2], strict=True):
        import_bundles(store, others)
    assert contents(stores[0]) == contents(stores[1]) == contents(stores[2])
    assert contents(stores[0], "main") == contents(stores[2], "main")
    info = find_profile(stores[0], shared[0]).info
    assert (info.name, info.cluster) == ("shared-1", "late")
    assert find_profile(stores[2], "never-labelled-0")


def edit_manifest(bundle, **changes):
    manifest = json.loads((bundle / "bundle.json").read_text())
    (bundle / "bundle.json").write_text(json.dumps(manifest | changes))


def rehash(bundle):
    files = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in bundle.glob("*.parquet")}
    edit_manifest(bundle, sha256=files)


def flip_a_bit(bundle):
    data = bytearray((bundle / "stages.parquet").read_bytes())
    data[len(data) // 3] ^= 1
    (bundle / "stages.parquet").write_bytes(data)


def rewritten(table, query):
    def damage(bundle):
        file, edited = bundle / f"{table}.parquet", bundle.parent / "edited.parquet"
        shutil.copyfile(file, edited)
        with duckdb.connect() as connection:
            connection.read_parquet(str(edited)).query("t", query).write_parquet(str(file))
        rehash(bundle)

    return damage


def unlisted(bundle):
    (bundle / "rejections.parquet").unlink()
    rehash(bundle)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "stages.parquet is not as it was exported"),
        (lambda bundle: (bundle / "searches.parquet").unlink(), "searches.parquet is missing"),
        (lambda bundle: (bundle / "bundle.json").unlink(), "has no bundle.json"),
        (lambda bundle: (bundle / "bundle.json").write_text('{"format": 1, "sto'), "could not be unpacked"),
        (lambda bundle: edit_manifest(bundle, format=2), "newer release"),
        (lambda bundle: edit_manifest(bundle, store_format=latest_version() + 1), "newer release"),
        (lambda bundle: edit_manifest(bundle, sha256={"../x.parquet": ""}), "no valid list of files"),
        (unlisted, "wrong about rejections.parquet"),
        (rewritten("profiles", "FROM t LIMIT 1"), "lacks its profile"),
        (rewritten("stages", "FROM t OFFSET 1"), "wrong number of stages"),
        (rewritten("block_samples", "FROM t OFFSET 1"), "wrong number of block_samples"),
        (rewritten("link_points", "FROM t LIMIT 0"), "missing from link_points"),
        (rewritten("candidates", "SELECT * EXCLUDE (mfu) FROM t"), "candidates.parquet cannot be loaded"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused_whole(bundle, cli, home, damage, message):
    damage(bundle)
    assert message in cli("bundle", "import", bundle, code=2).err
    assert not home.exists()


def test_one_cut_off_zip_file_stops_the_good_bundles_too(source, bundle, store, cli, tmp_path):
    zipped = export_bundle(source, tmp_path / "cut.zip").path
    zipped.write_bytes(zipped.read_bytes()[:-100])
    assert "damaged" in cli("bundle", "import", bundle, zipped, code=2).err
    assert not any(contents(store).values())


def test_export_replaces_only_a_bundle_and_only_when_told(source, bundle, cli):
    export = ("bundle", "export", bundle, "--profile", "west", "--home", source.home)
    assert "--force" in cli(*export, code=2).err
    assert cli(*export, "--force", "--json").json["exported"]["searches"] == 0
    (bundle / "thesis.tex").write_text("years of work")
    assert "more than a bundle" in cli(*export, "--force", code=2).err
    assert (bundle / "thesis.tex").exists()


@pytest.mark.parametrize("room_bytes", [0, 4096, 20_000, 300_000])
def test_no_room_for_temporary_files_is_not_called_damage(bundle, home, tmp_path, monkeypatch, room_bytes):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    with (
        pytest.raises(StagewiseError, match=r"Cannot write temporary files.*Set TMPDIR"),
        room_for(room_bytes),
    ):
        import_bundles(Store(home), [bundle])
    assert not home.exists() and not any((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("labelled", ["unread", "read"])
def test_a_log_read_again_keeps_its_steps_whichever_copy_was_labelled_last(new_store, tmp_path, labelled):
    stores = {name: new_store(name) for name in ("unread", "read")}
    for name, store in stores.items():
        run_id = add_run(store)
        with store.write() as connection:
            if name == "read":
                connection.execute("UPDATE raw.measured_runs SET parameters = 7, log_id = 'log'")
                connection.execute("INSERT INTO raw.run_steps VALUES (?, 0, 1, 1.25, 'steady', 0)", [run_id])
            if name == labelled:
                connection.execute("UPDATE raw.measured_runs SET name = 'late', labelled_at = '2100-01-01'")
    bundles = [export_bundle(store, tmp_path / f"bundle-{name}").path for name, store in stores.items()]
    for store in stores.values():
        import_bundles(store, bundles)
        with store.read() as connection:
            query = "SELECT name, parameters, log_id, time_s FROM raw.measured_runs, raw.run_steps"
            assert connection.execute(query).fetchall() == [("late", 7, "log", 1.25)]
    assert contents(stores["unread"]) == contents(stores["read"])
