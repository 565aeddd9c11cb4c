"""The scripts that run the tests keep their promises."""

import subprocess
import sys

from tests.release.running import ROOT

SKIPPING = """
import pytest
@pytest.fixture
def data(): pass
def test_with_the_fixture(data): pytest.skip("a file is missing")
def test_by_its_reason(): pytest.skip("../shared/data is not here")
def test_unrelated(): pytest.skip("no GPU")
"""


def test_the_quick_tests_exist():
    paths = (ROOT / "tests" / "quick.txt").read_text().split()
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_ci_fails_a_test_that_needs_the_data_and_skips(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_skipping.py").write_text(SKIPPING)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", "--require-data", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "2 failed, 1 skipped" in done.stdout, done.stdout
    assert "--require-data" in (ROOT / ".ci" / "run").read_text()
