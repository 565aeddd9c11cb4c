"""The store with the real search, cost model and MLflow around it."""

from dataclasses import replace

import pytest

from pipeline.planning.options import PlanRequest
from pipeline.report.plan_json import ranked_json
from pipeline.store.bundle_import import import_bundles
from pipeline.store.links import save_links
from pipeline.store.named_queries import named_queries
from pipeline.store.searches import load_search
from pipeline.workflows.bundle import export_bundle
from pipeline.workflows.plan import rerun_search, run_search
from pipeline.workflows.query import run_query
from tests.store.values import add_profile, make_profile

REQUEST = PlanRequest(
    profile="tiny", nodes=2, global_batch=32, memory_limit="40GiB", pp="2,4", vpp=1, keep=2, alternatives=0
)


def links(slower):
    return [link._replace(nodes=2, time_us=link.time_us * slower) for link in make_profile().links]


def test_the_views_hold_a_candidates_json(store):
    add_profile(store)
    search = run_search(store, REQUEST)
    expected = [ranked_json(search, each) for each in search.result.candidates]
    stages = [stage for each in expected for stage in each.pop("stages")]
    assert run_query(store, "SELECT * EXCLUDE (search_id) FROM candidates ORDER BY rank") == expected
    assert run_query(store, "SELECT * EXCLUDE (search_id, rank) FROM stages ORDER BY rank, stage") == stages


def test_a_search_reruns_alike_after_its_links_and_labels_have_changed(store, cli):
    add_profile(store, cluster="east")
    save_links(store, "east", links(2))
    search = run_search(store, replace(REQUEST, name="first"))
    save_links(store, "east", links(50))
    assert (
        run_search(store, REQUEST).result.candidates[0].step_time_s > search.result.candidates[0].step_time_s
    )
    cli("label", "profile", "tiny", "--name", "renamed", "--cluster", "west", "--framework-version", "0.9")
    cli("delete", "links", "east", "--yes")
    assert load_search(store, "first") == search
    assert rerun_search(store, "first")[1].result.candidates == search.result.candidates


@pytest.mark.thorough
def test_merged_stores_answer_alike_rerun_alike_and_log_once(new_store, cli, tmp_path):
    stores, searches = [new_store("east"), new_store("west")], []
    for slower, store in enumerate(stores, 1):
        add_profile(store, scale=slower, cluster=store.home.name)
        save_links(store, store.home.name, links(slower))
        searches.append(run_search(store, REQUEST))
    bundles = [export_bundle(store, tmp_path / f"{store.home.name}.zip").path for store in stores]
    for store, bundle in zip(stores, reversed(bundles), strict=True):
        import_bundles(store, [bundle])

    for query in named_queries():
        assert run_query(stores[0], named=query.name) == run_query(stores[1], named=query.name)

    server = f"sqlite:///{tmp_path / 'team.db'}"
    for store in stores:
        cli("track", "--to", server, "--home", store.home)
    from mlflow import MlflowClient

    client = MlflowClient(server)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert len(runs) == sum(2 + len(search.result.candidates) for search in searches)

    assert (
        rerun_search(stores[1], searches[0].search_id)[1].result.candidates == searches[0].result.candidates
    )
