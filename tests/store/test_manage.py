"""`profiles`, `searches`, `label` and `delete`."""

from pipeline.store.links import load_links, save_links
from pipeline.store.runs import list_runs
from pipeline.store.searches import load_search
from tests.store.values import add_profile, add_run, add_search, contents


def test_listings_fit_100_columns_and_keep_ids_whole(store, cli):
    long = {name: f"{name}-" * 5 for name in ("model", "cluster", "device", "framework_version")}
    profile_id, profile = add_profile(store, "[bold]x" * 6, tags={"team": "vision"}, **long)
    search = add_search(store, profile_id, profile, name="a-rather-long-name-for-a-search")
    for command, item in (("profiles", profile_id), ("searches", search.search_id)):
        out = cli(command).out
        assert max(map(len, out.splitlines())) <= 100
        assert item[:8] in out
        assert "[bold]" in out


def test_listings_filter_and_limit(store, cli):
    with store.write():
        east, west = (add_profile(store, name, cluster=name) for name in ("east", "west"))
        ids = [add_search(store, *stored).search_id for stored in (east, west, west)]
    assert [row["name"] for row in cli("profiles", "--json").json] == ["west", "east"]
    assert [row["search_id"] for row in cli("searches", "--profile", "west", "--json").json] == [
        ids[2],
        ids[1],
    ]
    limited = cli("searches", "--limit", 1, "--json")
    assert len(limited.json) == 1
    assert "newest 1 of 3" in limited.err
    assert "No profile matches" in cli("profiles", "--cluster", "north").err


def test_label(store, cli):
    profile_id, profile = add_profile(store, device="h100", tags={"old": "1"})
    search = add_search(store, profile_id, profile)
    options = ["--name", "new", "--device", "", "--remove-tag", "old", "--measured-at", "2026-02-01"]
    assert "device: 'h100' -> none" in cli("label", "profile", "tiny", *options).out
    [row] = cli("profiles", "--until", "2026-02-01", "--json").json
    assert (row["profile_id"], row["name"], row["device"], row["tags"]) == (profile_id, "new", None, {})

    cli("label", "search", "last", "--name", "march", "--tag", "status=launched")
    assert load_search(store, "march").result == search.result
    assert len(cli("searches", "--tag", "status=launched", "--json").json) == 1
    assert "only a name and tags" in cli("label", "search", "march", "--cluster", "x", code=2).err
    assert "cannot be named 'last'" in cli("label", "search", "march", "--name", "last", code=2).err
    assert "Give a label" in cli("label", "search", "march", code=2).err


def test_delete_is_deliberate_and_leaves_nothing_behind(store, cli):
    kept = add_profile(store, "kept")
    add_search(store, *kept)
    without = contents(store)
    # Its links are those of the kept profile, so the two share link curves.
    doomed = add_profile(store, "doomed", 2.0)
    search = add_search(store, *doomed)
    whole = contents(store)

    assert "1 search rests on doomed" in cli("delete", "profile", "doomed", "--yes", code=2).err
    assert "Add --yes" in cli("delete", "profile", "doomed", "--with-searches", code=2).err
    cli("delete", "profile", "doomed", "unknown", "--with-searches", "--yes", code=2)
    assert contents(store) == whole

    deleted = cli("delete", "profile", "doomed", "--with-searches", "--yes", "--json").json
    assert deleted == {"deleted": {"profiles": [doomed[0]], "searches": [search.search_id]}}
    assert contents(store) == without


def test_delete_never_guesses_between_namesakes(store, cli):
    old, _ = add_profile(store, "twin")
    new, _ = add_profile(store, "twin", 2.0)
    assert f"{new} {old}" in cli("delete", "profile", "twin", "--yes", code=2).err
    cli("delete", "profile", old, "--yes")
    assert [row["profile_id"] for row in cli("profiles", "--json").json] == [new]


def test_delete_a_clusters_links(store, cli):
    _, profile = add_profile(store)
    save_links(store, "east", profile.links)
    assert "Did you mean east" in cli("delete", "links", "eats", "--yes", code=2).err
    cli("delete", "links", "east", "--yes")
    assert load_links(store, "east") == ()


def test_delete_runs_by_their_file_or_id(store, cli):
    with store.write():
        origins = ("a.csv:2", "a.csv:3", "b.csv:2", "train.log")
        ids = [add_run(store, step_time_s=1.0 + n, origin=origin) for n, origin in enumerate(origins)]
    assert "Deleted 2 measured runs" in cli("delete", "runs", "a.csv", "--yes").out
    cli("delete", "run", ids[3][:8], "--yes")
    assert [each.run_id for each in list_runs(store)] == [ids[2]]
