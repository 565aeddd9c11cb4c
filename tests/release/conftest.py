"""A working folder with the made-up inputs, and a home with the frozen store."""

import shutil
import signal

import pytest

from tests.release.freeze import thaw
from tests.release.running import INPUTS


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    folder = shutil.copytree(INPUTS, tmp_path / "work")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def frozen_home(home):
    return thaw(home)


@pytest.fixture
def interruptible():
    """A test run that was started in the background ignores Ctrl-C, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
