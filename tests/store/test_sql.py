import csv
import io
from dataclasses import replace

import duckdb
import pytest

from pipeline.store.links import save_links
from pipeline.store.profiles import save_profile
from pipeline.workflows.query import run_query
from tests.store.values import add_profile, add_search, contents, curves_of, make_profile


def test_search_id_joins_the_views(store, cli):
    search = add_search(store, *add_profile(store))
    query = """
        SELECT rank, max(memory_bytes) AS peak, sum(layers) AS layers, any_value(layers_per_stage) AS split,
            (SELECT count(*) FROM rejections AS r WHERE r.search_id = s.search_id) AS rejected
        FROM searches AS s JOIN candidates USING (search_id) JOIN stages USING (search_id, rank)
        GROUP BY s.search_id, rank ORDER BY rank
    """
    assert cli("sql", query, "--json").json == [
        {"rank": each.rank, "peak": each.peak_memory_bytes, "layers": 64, "split": [32, 32], "rejected": 5}
        for each in search.result.candidates
    ]


def test_sql_changes_nothing_and_reaches_no_file(store, cli, tmp_path):
    add_profile(store)
    before = contents(store)
    present, absent = tmp_path / "present.csv", tmp_path / "absent"
    present.write_text("private\n1\n")
    for query in [
        "DELETE FROM raw.profiles",
        "DROP VIEW profiles",
        "SELECT 1; DROP VIEW profiles",
        "SET enable_external_access = true",
        f"COPY profiles TO '{absent}'",
        f"EXPLAIN ANALYZE COPY profiles TO '{store.path}'",
        f"COPY (PIVOT profiles ON name USING count(*)) TO '{store.path}'",
        f"WITH c AS (COPY profiles TO '{store.path}.wal.recovery') FROM c",
        f"FROM read_blob('{store.path}')",
        f"EXPORT DATABASE '{absent}'",
        f"ATTACH '{absent}'",
        f"FROM '{present}'",
        f"FROM read_text('{present}')",
        f"FROM glob('{tmp_path}/*')",
    ]:
        refused = cli("sql", query, code=2)
        assert refused.out == ""
        assert "private" not in refused.err
    assert not absent.exists()
    assert list(store.home.iterdir()) == [store.path]
    assert contents(store) == before


def test_reading_statements_are_allowed(store, cli):
    add_profile(store)
    for query in [
        "SHOW TABLES",
        "DESCRIBE stages",
        "/* a */ EXPLAIN FROM profiles;",
        "PIVOT profiles ON name",
    ]:
        assert cli("sql", query, "--json").json


def test_mistakes_are_explained(store, cli):
    for arguments, message in [
        (["FROM candidate"], "Did you mean candidates"),
        (["SELECT nope FROM profiles"], "nope"),
        (["SELEC 1"], "syntax error"),
        (["SELECT 'a'::INTEGER", "--json"], "The query failed"),
        (["SELECT 'caf\udce9'"], "not valid UTF-8"),
        (["SELECT $x", "--param", "x=caf\udce9"], "UTF-8"),
        (["SELECT $x"], "--param x=VALUE"),
        (["SELECT 1", "--param", "x=1"], "has no $x"),
        (["--named", "pareto"], "Did you mean pareto_front"),
        (["--named", "cluster_links", "--param", "clutser=a"], "Did you mean cluster"),
        (["--named", "chosen_on_date", "--param", "date=2026-13"], "write the date as"),
        (["--named", "cluster_links", "SELECT 1"], "either"),
    ]:
        failed = cli("sql", *arguments, code=2)
        assert message in failed.err
        assert failed.out == ""


def test_users_text_stays_text(store, cli):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "<script>", "'; drop", 'a,"b"\nc', "x;=1+1"]
    with store.write():
        for scale, name in enumerate(names, 1):
            add_profile(store, name, scale)
    query = 'SELECT name AS "=name", -1.5 AS number FROM profiles ORDER BY stored_at'
    assert [row["=name"] for row in cli("sql", query, "--json").json] == names
    out = cli("sql", query, "--csv").out
    guarded = [f"'{name}" for name in names[:6]] + names[6:]
    assert list(csv.reader(io.StringIO(out))) == [["'=name", "number"], *([name, "-1.5"] for name in guarded)]
    assert '"x;=1+1"' in out
    chosen = cli("sql", "SELECT name FROM profiles WHERE name = $n", "--param", "n='; drop", "--json")
    assert chosen.json == [{"name": "'; drop"}]


def test_json_holds_every_type(store, cli):
    query = """SELECT 1 AS a, 2 AS a, 'nan'::DOUBLE AS nan, 1.5 AS decimal, DATE '2026-03-01' AS day,
        MAP {1: [NULL]} AS map, '{"k": 1}'::JSON AS json, INTERVAL 2 MINUTE AS span, 'A'::BLOB AS blob"""
    assert cli("sql", query, "--json").json == [
        {"a": 1, "a_1": 2, "nan": None, "decimal": 1.5, "day": "2026-03-01", "map": {"1": [None]}}
        | {"json": {"k": 1}, "span": 120.0, "blob": "41"}
    ]


def test_a_wide_table_fits_100_columns_and_loses_no_column(store, cli):
    add_search(store, *add_profile(store))
    for query in ("FROM candidates", "FROM candidates LIMIT 1"):
        out = cli("sql", query).out
        assert max(map(len, out.splitlines())) <= 100
        assert set(cli("sql", query, "--json").json[0]) <= set(out.split())
    assert "Only the first 1,000 rows" in cli("sql", "FROM range(1001)").err


@pytest.fixture
def history(store):
    with store.write():
        east, west = (add_profile(store, name, cluster=name) for name in ("east", "west"))
        return [
            add_search(store, *stored, step_time_s=step_time_s, created_at=f"2026-{day}T23:59:00Z").search_id
            for stored, step_time_s, day in [(east, 2.0, "02-28"), (east, 3.0, "03-01"), (west, 4.0, "03-02")]
        ]


def test_named_queries_on_searches(store, history):
    def column(named, name, **parameters):
        return [row[name] for row in run_query(store, named=named, parameters=parameters)]

    assert column("best-plan-per-cluster", "search_id") == [history[0], history[2]]
    assert column("best_plan_per_cluster", "search_id", devices="8") == []
    assert column("chosen_on_date", "search_id", date="2026-03-01") == [history[1]]
    assert column("chosen_on_date", "search_id", date="2026-03") == history[1:]
    assert column("chosen_on_date", "search_id") == history[2:]
    assert column("pareto_front", "step_time_s", search=history[1][:6]) == [3.0]
    assert column("tightest_stages", "rank", top="2") == [1, 2]
    assert run_query(store, named="rejection_reasons") == [
        {"reason": "batch", "layouts": 3, "least_needed_gib": None, "example": "no"},
        {"reason": "memory", "layouts": 2, "least_needed_gib": 64.0, "example": "too big"},
    ]


def test_cluster_links(store):
    save_links(store, "east", make_profile().links)
    [row] = run_query(store, named="cluster_links")
    assert (row["samples"], row["best_gb_per_s"]) == (3, round(2**30 / (5 + 2**30 / 1e5) / 1e3, 2))


def add_version(store, version, slower, spread=0.0, **info):
    """A profile whose layer's backward pass takes `slower` times as long."""
    profile = make_profile(framework_version=version, **info)
    curves = curves_of(profile)
    points = [
        point._replace(
            cost=point.cost._replace(backward_us=point.cost.backward_us * slower),
            backward_spread_us=point.cost.backward_us * spread,
        )
        if point.block == "layer" and point.cost
        else point
        for point in curves.blocks
    ]
    save_profile(store, profile, replace(curves, blocks=tuple(points)))


def test_version_regressions_follow_version_order_and_ignore_noise(store):
    with store.write():
        add_version(store, "0.10", 1.2)
        add_version(store, "0.10rc1", 1.0)
        add_version(store, "0.9", 1.0)
        add_version(store, "0.11", 1.25, spread=0.1)
        add_version(store, "0.12", 9.0, cluster="elsewhere")
    [row] = run_query(store, named="version_regressions")
    found = [
        row[name] for name in ("old_version", "new_version", "block", "pass", "points", "slower_percent")
    ]
    assert found == ["0.10rc1", "0.10", "layer", "backward", 4, 20.0]
    [row] = run_query(store, named="version_regressions", parameters={"versions": "0.9,0.11"})
    assert (row["old_version"], row["slower_percent"]) == ("0.9", 25.0)


def test_a_client_on_a_snapshot_blocks_nobody(store, cli, tmp_path):
    add_profile(store, "first")
    path = cli("snapshot", "--json").json["path"]
    with duckdb.connect(path) as client:
        add_profile(store, "second", 2.0)
        assert client.execute("SELECT name FROM profiles").fetchall() == [("first",)]
    cli("snapshot")
    with duckdb.connect(path, read_only=True) as client:
        assert client.execute("SELECT count(*) FROM profiles").fetchall() == [(2,)]

    mine = tmp_path / "notes.txt"
    mine.write_text("mine")
    assert "--force" in cli("snapshot", mine, code=2).err
    assert mine.read_text() == "mine"
    assert "keeps for itself" in cli("snapshot", store.path, "--force", code=2).err
    assert "does not exist" in cli("snapshot", tmp_path / "no" / "copy.duckdb", code=2).err
