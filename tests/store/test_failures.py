"""Nothing is lost when processes collide, are killed, or meet a bad disk or file."""

import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pytest

from pipeline.spec.errors import StagewiseError
from pipeline.store import locking, migrations
from pipeline.store.profiles import list_profiles, load_profile
from pipeline.store.searches import list_searches, load_search
from pipeline.store.store import Store, log_of
from pipeline.workflows.snapshot import take_snapshot
from tests.at_once import run_at_once
from tests.store import crash_driver
from tests.store.values import add_profile, add_search, contents, downgrade, make_search

ROOT = Path(__file__).resolve().parents[2]
LABEL = [sys.executable, ROOT / "cli.py", "label", "profile", "tiny", "--tag", "a=b"]


def python(code, *arguments):
    """Start a process that prints a line when it is ready, and may then wait for its stdin to close."""
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextmanager
def held_by(code, path):
    with python(f"import sys\n{code}\nprint(flush=True); sys.stdin.read()", path) as process:
        process.stdout.readline()
        yield process


def test_eight_searches_at_once_on_a_new_home(home):
    line = "search --model llama3-8b --device h100-sxm-80gb --seq-len 2048 --nodes 1 --global-batch 8"
    words = f"{line} --tp 4 --pp 2 --vpp 1 --micro-batch 1".split()
    assert run_at_once([words] * 8, ["pipeline.workflows.plan", "pipeline.commands.search"]) == [0] * 8
    assert (len(list_profiles(Store())), len(list_searches(Store()))) == (1, 8)
    assert [path.name for path in home.iterdir()] == ["store.duckdb"]


def test_threads_read_and_write_at_once(store):
    def work(number):
        add_profile(Store(), f"p{number}", 1.0 + number)
        return len(list_profiles(Store()))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(4))) == 4


@pytest.mark.parametrize("operation", ["create", "migrate", "ingest", "search"])
def test_kill_9_leaves_each_item_whole_or_absent(new_store, tmp_path, operation):
    base_id = ""
    if operation != "create":
        base = new_store("base")
        base_id, _ = add_profile(base, "base")
        if operation == "migrate":
            downgrade(base)
    name = "ingest" if operation == "create" else operation
    driver = [sys.executable, "-m", "tests.store.crash_driver", name, tmp_path / "base", "7", base_id]
    report = subprocess.run(driver, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert " -9" in report

    def counts(store):
        return {table: len(rows) for table, rows in contents(store).items()}

    before, after = counts(Store(tmp_path / "base")), counts(Store(tmp_path / "whole"))
    for number in range(7):
        store = Store(tmp_path / f"killed-{number}")
        assert counts(store) in (before, after)
        with store.write():
            if base_id:
                assert load_profile(store, base_id) == crash_driver.BASE_PROFILE
            if list_searches(store):
                expected = make_search(base_id, crash_driver.BASE_PROFILE, **crash_driver.SEARCH)
                assert load_search(store, "last") == expected
        # DuckDB keeps its log until a write that changes something.
        assert set(store.home.iterdir()) - {log_of(store.path)} == {store.path}


def test_a_commit_that_reached_only_the_log_is_read_and_copied(store):
    with store.write() as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown")
        add_profile(store)
    assert log_of(store.path).exists()
    with duckdb.connect(take_snapshot(store), read_only=True) as client:
        assert client.execute("SELECT name FROM profiles").fetchall() == [("tiny",)]
    assert len(list_profiles(store)) == 1


def test_a_migration_that_fails_leaves_the_older_store_as_it_was(store, tmp_path, monkeypatch):
    add_profile(store)
    before = contents(store)
    broken = tmp_path / "999_broken.sql"
    broken.write_text("DELETE FROM raw.profiles; CREATE TABLE raw.half (a INTEGER); SELECT error('midway')")
    files = migrations.sql_files
    with monkeypatch.context() as patch, pytest.raises(duckdb.Error, match="midway"):
        patch.setattr(migrations, "sql_files", lambda kind: files(kind) + [broken] * (kind == "migrations"))
        list_profiles(store)
    assert contents(store) == before


@contextmanager
def room_for(size_bytes):
    """No file of this process may grow past the size, as on a full disk or at a quota."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_a_full_disk(store, tmp_path):
    stored = add_profile(store)
    before = contents(store)
    with pytest.raises(StagewiseError, match=r"disk that holds .* is full"), room_for(50_000):
        add_search(store, *stored, rejections=5000)
    assert contents(store) == before
    add_search(store, *stored)

    with pytest.raises(StagewiseError, match="is full"), room_for(5000):
        add_profile(Store(tmp_path / "new"))
    assert list((tmp_path / "new").iterdir()) == []
    with pytest.raises(StagewiseError, match=r"Cannot write .*copy\.duckdb"), room_for(5000):
        take_snapshot(store, tmp_path / "copy.duckdb")
    assert not (tmp_path / "copy.duckdb").exists()


@pytest.mark.parametrize("is_older", [False, True])
def test_a_read_only_home_can_be_read_and_says_why_it_cannot_be_written(store, is_older, as_user):
    add_profile(store)
    if is_older:
        downgrade(store)
    store.path.chmod(0o444)
    store.home.chmod(0o555)
    try:
        listed = subprocess.run([*as_user, *LABEL[:2], "profiles"], capture_output=True, text=True)
        refused = subprocess.run([*as_user, *LABEL], capture_output=True, text=True)
    finally:
        store.home.chmod(0o755)
    assert "tiny" in listed.stdout
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "read-only" in refused.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"name,value\n" * 5000,
        lambda data: data[: len(data) // 2],
        lambda data: data[:100],
        lambda data: data[:12288] + bytes(len(data) - 12288),
    ],
    ids=["empty", "text", "cut in half", "cut in the header", "zeroed"],
)
def test_a_corrupt_store_is_reported_and_left_alone(store, cli, damage):
    add_profile(store)
    damaged = damage(store.path.read_bytes())
    store.path.write_bytes(damaged)
    for command in (["profiles"], ["sql", "FROM block_samples"]):
        assert "is damaged" in cli(*command, code=1).err
    with pytest.raises(StagewiseError, match="is damaged"):
        add_profile(store)
    assert store.path.read_bytes() == damaged


def test_someone_elses_database_is_not_taken_over(home, cli):
    home.mkdir()
    with duckdb.connect(home / "store.duckdb") as connection:
        connection.execute("CREATE TABLE profiles (a INTEGER)")
    assert "not a Stagewise store" in cli("profiles", code=1).err
    assert "is a file" in cli("profiles", "--home", home / "store.duckdb", code=2).err


def test_odd_homes(tmp_path, cli):
    odd = Store(tmp_path / "我的 plans [1] 'a' *%#")
    add_profile(odd)
    assert len(cli("profiles", "--home", odd.home, "--json").json) == 1
    assert "without '?'" in cli("profiles", "--home", tmp_path / "what?", code=2).err


def test_a_newer_store_is_refused_and_left_alone(store, cli):
    with store.write() as connection:
        connection.execute("INSERT INTO raw.migrations VALUES (999, '999_future')")
    before = store.path.read_bytes()
    assert "Upgrade Stagewise" in cli("profiles", code=1).err
    with pytest.raises(StagewiseError, match="newer release"):
        add_profile(store)
    assert store.path.read_bytes() == before


def test_a_store_held_by_another_program_names_it(store, cli, monkeypatch):
    monkeypatch.setattr("pipeline.store.store.WAIT_FOR_OTHERS_S", 0.1)
    add_profile(store)
    with held_by("import duckdb; held = duckdb.connect(sys.argv[1], read_only=True)", store.path) as client:
        cli("profiles")
        message = cli(*LABEL[2:], code=1).err
    assert f"PID {client.pid}" in message
    assert "stagewise snapshot" in message
    cli(*LABEL[2:])


def test_the_wait_for_another_command_is_bounded(store, cli, monkeypatch):
    monkeypatch.setattr(locking, "WAIT_FOR_STAGEWISE_S", 0.1)
    with locking.turn(store.home, writing=True):
        assert "Another stagewise command" in cli("profiles", code=1).err


def test_the_file_is_in_the_format_of_duckdb_1_4(store):
    add_profile(store)
    with store.read() as connection:
        query = "SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = 'store'"
        assert connection.execute(query).fetchall() == [("v1.4.0+",)]
