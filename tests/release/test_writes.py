"""Every file is written through workflows/files.py, so no path that a user names can harm the home."""

import ast
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.spec.errors import InputError, StagewiseError
from pipeline.store.scratch import scratch_folder
from pipeline.workflows.files import drafted, write_files, write_whole
from tests.ingest.files import tinker_folder
from tests.release.running import ROOT, all_commands
from tests.store.test_failures import room_for

MAY_WRITE = {
    "workflows/files.py": "is the way",
    "workflows/profile.py:_put_away": "renames a sweep in the home",
    "store/store.py": "makes the store, and copies it into a draft",
    "store/bundle_export.py": "fills a draft",
    "store/bundle_files.py": "fills a draft or a scratch folder",
    "tracking/background.py": "keeps its queue and log in the home",
    "tracking/client.py": "makes MLflow's database",
    "tracking/ownership.py": "keeps its notes in the home",
    "tracking/ui.py": "keeps its log in the home",
    "profiler/worker/": "runs without Stagewise, in a folder that workflows/profile.py has checked",
}
_WRITES = re.compile(
    r"write_(text|bytes|html|image|parquet|ipc|ndjson|excel)|sink_\w+|to_(csv|parquet)|savefig|touch|truncate"
    r"|rename|symlink_to|hardlink_to|copyfile|copytree|make_archive|extractall"
)
_QUALIFIED = re.compile(r"shutil\.(copy2?|move)|os\.(replace|link|symlink)|(np|torch)\.save\w*")


def is_write(node):
    if isinstance(node, ast.Constant):
        return bool(re.match(r"\s*(COPY |EXPORT DATABASE)", str(node.value)))
    if not isinstance(node, ast.Call):
        return False
    called = ast.unparse(node.func)
    name = called.rpartition(".")[2]
    if name in ("open", "ZipFile"):
        values = [*node.args, *(keyword.value for keyword in node.keywords)]
        return any(re.search(r"^'[rbt]*[wax+][bt+]*'$|O_(WRONLY|RDWR)", ast.unparse(each)) for each in values)
    # Path.replace takes one argument; that of a string takes two, and that of a dataclass keywords.
    renames = called.endswith(".replace") and len(node.args) == 1 and not node.keywords
    return renames or bool(_WRITES.fullmatch(name) or _QUALIFIED.fullmatch(called))


@pytest.mark.parametrize(
    "code",
    [
        "p.write_text(t)",
        "open(p, 'w')",
        "p.open(mode='ab')",
        "a.replace(b)",
        "shutil.copy(a, b)",
        "f'COPY {t}'",
    ],
)
def test_the_scan_knows_a_write(code):
    assert any(map(is_write, ast.walk(ast.parse(code))))


def test_no_code_writes_a_file_by_another_way():
    package = ROOT / "pipeline"
    writers = {
        f"{path.relative_to(package).as_posix()}:{getattr(definition, 'name', '')}"
        for path in package.rglob("*.py")
        for definition in ast.parse(path.read_text(encoding="utf-8")).body
        if any(map(is_write, ast.walk(definition)))
    }
    assert {each for each in writers if not each.startswith(tuple(MAY_WRITE))} == set()


WRITERS = (
    "export calibrated --force --output {}",
    "export calibrated --script train.sh --force --output {}",
    "report calibrated --output {}",
    "trends --model llama3-8b --output {}",
    "infer --plot {}",
    "snapshot {} --force",
    "bundle export {} --force",
    "estimate --model config.json --device h100-sxm-80gb --seq-len 64 --tp 1 --output {}",
    "profile --model config.json --seq-len 64 --write-worker {}",
    "profile --model config.json --seq-len 64 --output {}",
    "validate runs.csv --plot {}",
    "tinker --profiled_data_path tinker --global_batch_size 8 --num_nodes 1 --mode search --output_dir {}",
)


def test_every_output_option_is_tried_below():
    tried = {(line.split()[0], word) for line in WRITERS for word in line.split()}
    offered = {
        (name.split()[0], option)
        for name, command in all_commands().items()
        for parameter in command.params
        for option in parameter.opts
        if option in ("--output", "--output_dir", "--plot", "--write-worker")
    }
    assert len(offered) > 5 and offered <= tried


@pytest.mark.parametrize("line", WRITERS)
def test_no_command_writes_over_the_homes_files(line, cli, frozen_home, workplace, monkeypatch):
    monkeypatch.setenv("STAGEWISE_HOME", "elsewhere")
    tinker_folder(Path("tinker"), layers=2, shardings=((4, 1),))
    own = frozen_home / "mlflow.db"
    own.write_text("runs")
    Path("link.html").symlink_to(own)
    refused = cli(*shlex.split(line.format("link.html")), "--home", frozen_home, code=2)
    assert "keeps for itself" in refused.err
    assert own.read_text() == "runs"


def test_the_python_api_does_not_either(frozen_home):
    with pytest.raises(InputError, match="keeps for itself"):
        pipeline.export("calibrated", output=frozen_home / "store.duckdb", force=True)
    assert pipeline.show("calibrated")["step_time_s"]


def test_every_route_to_the_homes_files_is_refused(home, tmp_path):
    (home / "artifacts").mkdir(parents=True)
    (tmp_path / "other").mkdir()
    kept = [home / "store.duckdb", home / "artifacts/a.csv", tmp_path / "moved", tmp_path / "other/mlflow.db"]
    for file in kept:
        file.write_text("kept")
    (home / "mlflow.db").symlink_to(tmp_path / "moved")
    (tmp_path / "folder").symlink_to(home)
    (tmp_path / "dangling").symlink_to(home / "store.duckdb.wal")
    (tmp_path / "hard").hardlink_to(kept[0])
    (tmp_path / "hard.csv").hardlink_to(kept[1])
    routes = "folder/store.duckdb dangling hard hard.csv home/artifacts/../Store.DuckDB home/tracking/a/b"
    for path in (*kept, *(tmp_path / route for route in routes.split())):
        for named_home in (home, tmp_path / "named"):
            with pytest.raises(InputError, match="would overwrite"):
                write_whole(path, b"lost", named_home)
    assert {file.read_text() for file in kept} == {"kept"}
    write_whole(home / "plan.sh", b"mine", home)
    assert sorted(os.listdir(home)) == ["artifacts", "mlflow.db", "plan.sh", "store.duckdb"]  # noqa: PTH208


def test_a_failed_write_leaves_the_older_files(home, tmp_path):
    folder = tmp_path / "out"
    write_files(folder, {"a": "old", "b": "old"}, home)
    for texts in ({"a": "new", "b": "new" * 1000}, {"a": "new" * 1000, "b": "new"}):
        with pytest.raises(StagewiseError, match="disk is full"), room_for(100):
            write_files(folder, texts, home)
    with pytest.raises(KeyboardInterrupt), drafted(folder, home) as draft:
        draft.mkdir()
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"a": "old", "b": "old"}
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(("ending", "left"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_killed_process_leaves_no_scratch_folder_for_long(tmp_path, ending, left):
    program = """if True:
        import pathlib, sys
        from pipeline.store.scratch import scratch_folder
        with scratch_folder(pathlib.Path(sys.argv[1])):
            print(flush=True); sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], cwd=ROOT, **pipes) as process:
        process.stdout.readline()
        with scratch_folder(tmp_path):
            assert len(list(tmp_path.iterdir())) == 2
        process.send_signal(ending)
        assert process.wait() == -ending
    assert len(list(tmp_path.iterdir())) == left
    with scratch_folder(tmp_path) as folder:
        assert list(tmp_path.iterdir()) == [folder]
