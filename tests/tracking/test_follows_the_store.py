"""MLflow shows what the store holds, whatever was done to the store."""

import pytest

from pipeline.tracking.client import connect
from pipeline.tracking.destination import Destination
from tests.store.values import add_run
from tests.tracking.random_edits import edit_at_random
from tests.tracking.runs import add_small_search, logged_runs


@pytest.mark.parametrize("seed", [0])
@pytest.mark.thorough
def test_random_edits_leave_mlflow_equal_to_the_store(store, cli, tmp_path, monkeypatch, seed):
    history = edit_at_random(store, cli, tmp_path, monkeypatch, seed, steps=30)
    assert {command[0] for command in history} == {"track", "ingest", "label", "delete"}


def test_a_deleted_measurement_goes_and_a_tag_added_in_mlflow_stays(store, cli):
    search = add_small_search(store, 1)
    cli("track")
    [unmeasured] = logged_runs(store, kind="candidate")
    with connect(Destination(store.home)) as client:
        client.set_tag(unmeasured.info.run_id, "reviewed", "yes")
    first = add_run(store, search, 2.5)
    cli("track")
    [measured] = logged_runs(store, kind="candidate")
    assert measured.info.run_id == unmeasured.info.run_id, "an addition keeps links to the run working"

    cli("delete", "run", first, "--yes")
    add_run(store, search, 1.25)
    cli("track")
    [replaced] = logged_runs(store, kind="candidate")
    assert (replaced.data.metrics["measured_step_time_s"], replaced.data.tags["reviewed"]) == (1.25, "yes")
