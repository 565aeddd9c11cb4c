import shutil

import pytest

from pipeline.store.store import Store


@pytest.fixture
def stores_are_copied():
    """Here a store is made as it is for a user."""


@pytest.fixture
def new_store(tmp_path, empty_store_file):
    """Makes stores by copying one, which is quicker than migrating each."""

    def make(name):
        store = Store(tmp_path / name)
        store.home.mkdir()
        shutil.copyfile(empty_store_file, store.path)
        return store

    return make


@pytest.fixture
def store(new_store, home):
    """The store that `cli` uses."""
    return new_store(home.name)
