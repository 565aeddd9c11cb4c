"""The wheel holds all that the commands need, under one name, and declares what they import."""

import ast
import json
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest

from tests.release.running import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def build(source, kind, output):
    """With the build tools that are installed, so that no index is needed."""
    command = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "--outdir", output, source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (built,) = output.iterdir()
    return built


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {entry.filename: entry.CRC for entry in archive.infolist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT, "wheel", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs the wheel's own entry point, away from the checkout, as if no extra were installed."""
    site = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return entry_point(site, tmp_path_factory.mktemp("elsewhere"))


def entry_point(site, folder):
    program = f"""
import sys
from importlib.metadata import distributions
sys.path = [{str(site)!r}, *(path for path in sys.path if path not in ("", {str(ROOT)!r}))]
sys.modules.update(dict.fromkeys(["torch", "transformers", "megatron", "gradio"]))
(distribution,) = distributions(path=sys.path[:1])
main = distribution.entry_points["stagewise"].load()
assert main.__code__.co_filename.startswith(sys.path[0])
main()
"""

    def run(*arguments):
        environment = {name: value for name, value in os.environ.items() if name != "STAGEWISE_TRACK"}
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    return run


def test_the_only_top_level_name_is_pipeline(wheel):
    names = {name.partition("/")[0] for name in contents(wheel)}
    assert names == {"pipeline", f"stagewise-{PROJECT['version']}.dist-info"}


def test_the_wheel_holds_every_source_and_data_file(wheel):
    files = [path for folder in ("pipeline", "sql") for path in (ROOT / folder).rglob("*") if path.is_file()]
    names = (path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts)
    wanted = {re.sub(r"^sql/", "pipeline/sql/", name) for name in names}
    assert {name for name in contents(wheel) if name.startswith("pipeline/")} == wanted
    assert {"pipeline/py.typed", "pipeline/spec/presets/models.toml"} <= wanted
    assert "pipeline/sql/migrations/001_store.sql" in wanted


def test_the_sdist_builds_the_same_wheel(wheel, tmp_path):
    with tarfile.open(build(ROOT, "sdist", tmp_path / "sdist")) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    assert contents(build(source, "wheel", tmp_path / "wheel")) == contents(wheel)


@pytest.mark.thorough
def test_the_demo_runs_from_the_wheel_with_no_extras(installed):
    done = installed("demo", "--json")
    assert done.returncode == 0, done.stderr
    candidates = json.loads(done.stdout)["candidates"]
    assert f"Logged {len(candidates)} of {len(candidates)} candidates to MLflow" in done.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_a_git_url_installs_the_wheels_files_and_runs_the_demo(wheel, tmp_path):
    """From a commit of the working tree, so a file that .gitignore hides by mistake is missed."""
    repository, site = tmp_path / "stagewise.git", tmp_path / "site"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", "--git-dir", repository, "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email="]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "-m", "All"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", "--target", site, f"git+{repository.as_uri()}"], check=True)
    files = {path.relative_to(site).as_posix() for path in (site / "pipeline").rglob("*") if path.is_file()}
    assert files == {name for name in contents(wheel) if name.startswith("pipeline/")}
    done = entry_point(site, tmp_path)("demo", "--track", "none", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["candidates"], done.stderr


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("profile --model llama3-8b --seq-len 128", "profile"),
        ("profile --model llama3-8b --seq-len 128 --trace-only", "profile"),
        ("profile --model llama3-8b --seq-len 128 --framework megatron", "megatron"),
        ("ui", "ui"),
    ],
)
def test_a_missing_extra_is_one_line_with_the_command_that_installs_it(installed, line, extra):
    done = installed(*line.split())
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1 and f"pip install '.[{extra}]'" in message


def distribution_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported_modules():
    for path in (ROOT / "pipeline").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_what_the_source_imports():
    extras = [
        each for name, group in PROJECT["optional-dependencies"].items() if name != "dev" for each in group
    ]
    declared = set(map(distribution_name, [*PROJECT["dependencies"], *extras]))
    providers = packages_distributions() | {"megatron": ["megatron-core"]}
    used = set()
    for module in set(imported_modules()) - sys.stdlib_module_names - {"pipeline"}:
        found = declared & set(map(distribution_name, providers.get(module, [module])))
        assert found, f"{module} is imported, and not declared"
        used |= found
    assert used == declared


def test_the_constraints_pin_every_declared_dependency():
    groups = (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pinned = {distribution_name(line) for line in lines if "==" in line}
    assert {distribution_name(each) for group in groups for each in group} <= pinned
