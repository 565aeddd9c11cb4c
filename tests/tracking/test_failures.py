import errno
import os
import sqlite3
from contextlib import closing

import pytest

from pipeline.tracking.client import describe_failure
from pipeline.tracking.destination import Destination


@pytest.mark.parametrize(
    ("pragma", "cause"), [("max_page_count = 1", "disk is full"), ("query_only = 1", "read-only")]
)
def test_a_database_that_cannot_be_written_is_explained(tmp_path, pragma, cause):
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        database.execute(f"PRAGMA {pragma}")
        with pytest.raises(sqlite3.OperationalError) as raised:
            database.execute("CREATE TABLE runs (name TEXT)")
    message = describe_failure(raised.value, Destination(tmp_path))
    assert message.startswith("cannot be written")
    assert cause in message


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES])
def test_a_sound_database_is_never_called_damaged(tmp_path, number):
    error = OSError(number, os.strerror(number), "schema-study/mlflow.db")
    assert describe_failure(error, Destination(tmp_path)).startswith("cannot be written")
