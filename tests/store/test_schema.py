import re

import pytest

from pipeline.spec.profile import BlockCost, LinkSample
from pipeline.store.links import save_links
from pipeline.store.named_queries import named_queries
from pipeline.store.schema import describe_views
from pipeline.store.store import Store
from pipeline.workflows.query import run_query
from tests.store.schema_page import PAGE, render
from tests.store.values import add_profile, add_run, add_search


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("filled"))
    with store.write():
        for scale, version in ((1.0, "0.15"), (1.2, "0.16")):
            stored = add_profile(store, "tiny", scale, cluster="east", framework_version=version)
            add_run(store, add_search(store, *stored), scale)
        save_links(store, "east", stored[1].links)
    return store


@pytest.fixture(scope="module")
def views(filled):
    with filled.read() as connection:
        return describe_views(connection)


def test_the_schema_page_is_current(views):
    assert PAGE.read_text(encoding="utf-8") == render(views), "run: python -m tests.store.schema_page"


def test_every_view_and_column_says_what_it_means(views):
    assert [view.name for view in views if not view.meaning] == []
    assert [(view.name, each.name) for view in views for each in view.columns if not each.meaning] == []


def test_sample_views_have_every_stored_field(views):
    columns = {view.name: {each.name for each in view.columns} for view in views}
    assert {*BlockCost._fields, "status"} <= columns["block_samples"] <= columns["cost_curves"]
    assert set(LinkSample._fields) <= columns["link_samples"]


@pytest.mark.parametrize("name", [query.name for query in named_queries()])
def test_every_named_query_answers_and_is_listed(filled, cli, name):
    assert run_query(filled, named=name)
    assert name in cli("sql", "--list").out


def test_every_query_in_the_docs_runs(filled):
    blocks = {
        page.name: re.findall(r"```sql\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        for page in PAGE.parent.glob("*.md")
    }
    assert blocks["sql.md"]
    for page, queries in blocks.items():
        for query in queries:
            rows = run_query(filled, query)
            assert rows or page != "sql.md", query
