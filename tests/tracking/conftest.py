"""A home with a ready MLflow store."""

import shutil

import pytest

from pipeline.store.store import Store
from pipeline.tracking.client import connect
from pipeline.tracking.destination import Destination


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow's migrations take seconds, so they run once."""
    destination = Destination(tmp_path_factory.mktemp("template"))
    with connect(destination):
        pass
    return destination.database


@pytest.fixture
def store(home, empty_database, monkeypatch):
    # Tests may share their cores with others, and only one of them is about waiting.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")
    home.mkdir()
    shutil.copy(empty_database, home / "mlflow.db")
    return Store(home)
