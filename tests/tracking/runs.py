"""Reads back what was logged, with MLflow's own client."""

import sys
from collections import Counter
from pathlib import Path

from pipeline.tracking.client import connect
from pipeline.tracking.destination import Destination
from tests.store.values import add_profile, add_search

ROOT = Path(__file__).resolve().parents[2]
STAGEWISE = (sys.executable, str(ROOT / "cli.py"))


def add_small_search(store, candidates=3, **fields):
    return add_search(store, *add_profile(store), candidates=candidates, **fields)


def logged_runs(store, uri=None, **tags):
    with connect(Destination(store.home, uri)) as client:
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        runs = client.search_runs(experiments)
    return [run for run in runs if tags.items() <= run.data.tags.items()]


def logged_ranks(store, search, uri=None):
    """The ranks under the search's one parent run. Every run must be finished, and there once."""
    runs = logged_runs(store, uri, search_id=search.search_id)
    assert {run.info.status for run in runs} == {"FINISHED"}
    parents = Counter(run.data.tags.get("mlflow.parentRunId") for run in runs)
    [parent] = [run for run in runs if run.data.tags["kind"] == "search"]
    assert parents == {None: 1, parent.info.run_id: len(runs) - 1}
    return sorted(int(run.data.metrics["rank"]) for run in runs if run is not parent)
