from dataclasses import replace

import pytest

from pipeline.spec.errors import InputError, StagewiseError
from pipeline.spec.target import Target
from pipeline.store.filters import Filters
from pipeline.store.labels import Labels
from pipeline.store.profiles import label_profile
from pipeline.store.searches import find_search, list_searches, load_candidate, load_search, save_search
from tests.store.values import add_profile, add_search, contents, make_profile, make_search


def test_a_search_loads_back_equal_with_its_own_links_and_the_labels_of_its_time(store):
    profile_id, profile = add_profile(store, cluster="east")
    search = make_search(profile_id, profile, name="n", tags={"a": "b"}, cluster="east", calibration="c")
    curves = search.problem.curves
    curves = replace(curves, links=tuple(link._replace(time_us=link.time_us / 3) for link in curves.links))
    job = replace(search.problem.job, target=Target("mindspeed", "2.0.0"))
    search = replace(search, problem=replace(search.problem, curves=curves, job=job))
    save_search(store, search)
    label_profile(store, profile_id, Labels(name="renamed", cluster="west", device_memory_bytes=1))
    assert load_search(store, "n") == search
    [summary] = list_searches(store, Filters(cluster="west", tags={"a": "b"}))
    assert (summary.profile, summary.best_step_time_s, summary.rejections) == ("renamed", 1.0, 5)


def test_a_cluster_given_to_the_search_stays_when_the_profile_is_corrected(store):
    profile_id, profile = add_profile(store, cluster="east")
    add_search(store, profile_id, profile, cluster="north", options={"cluster": "north"})
    label_profile(store, profile_id, Labels(cluster="west"))
    assert list_searches(store)[0].cluster == "north"


def test_searches_share_their_profiles_curves(store):
    profile_id, profile = add_profile(store)
    before = contents(store)
    add_search(store, profile_id, profile)
    after = contents(store)
    assert (after["block_points"], after["link_points"]) == (before["block_points"], before["link_points"])


def test_references(store):
    stored = add_profile(store)
    with store.write():
        first = add_search(store, *stored, name="a:b", search_id="abcd000000000001")
        second = add_search(store, *stored, search_id="abcd100000000002")
        empty = add_search(store, *stored, candidates=0, created_at="2026-01-01T00:00:00Z")
    with store.read():
        assert find_search(store, "last").id == find_search(store, "abcd1").id == second.search_id
        assert load_candidate(store, "a:b") == (first, first.result.candidates[0])
        assert load_candidate(store, "a:b:3")[1] == first.result.candidates[2]
        assert load_search(store, empty.search_id) == empty
        for reference, message in {
            "abcd": "Several search ids start with",
            "last:4": "ranks run from 1 to 3",
            "last:0": "ranks run from 1 to 3",
            "last:best": "not a rank",
            "a:c": "No search has the name or id",
            empty.search_id: "nothing fit",
        }.items():
            with pytest.raises(InputError, match=message):
                load_candidate(store, reference)


def test_a_search_needs_its_profile(store):
    with pytest.raises(StagewiseError, match="not in the store"):
        add_search(store, "0" * 16, make_profile())
    assert not any(contents(store).values())
