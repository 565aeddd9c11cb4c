import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pipeline.spec.errors import InputError
from pipeline.spec.profile import BlockCost, LinkSample, ProfileInfo
from pipeline.store.filters import Filters
from pipeline.store.labels import Labels
from pipeline.store.links import load_links, save_links
from pipeline.store.profile_id import profile_id_of
from pipeline.store.profiles import find_profile, list_profiles, load_curves, load_profile, save_profile
from pipeline.store.records import SAMPLE_COLUMNS
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_model
from tests.store.values import add_profile, contents, curves_of, make_profile


def test_a_profile_loads_back_equal_with_every_field_set(store):
    profile = make_profile(
        "名前 '; drop",
        device="h100",
        attention="flash",
        device_memory_bytes=80 * 2**30,
        devices_per_node=8,
        cluster="east",
        framework="megatron",
        framework_version="0.16.1",
        library_versions={"torch": "2.13"},
        measured_at="2026-03-01T10:00:00Z",
        command='profile --x "y"',
        tags={"a b": 'c"d', "": "\n"},
        notes=("one", "two"),
        shape=find_model("deepseek-v3"),
    )
    rng = random.Random(0)
    cost = BlockCost(*(rng.random() * 10 ** rng.randint(-9, 15) for _ in BlockCost._fields))
    profile = replace(profile, samples=(*profile.samples, profile.samples[0]._replace(cost=cost)))
    profile_id, outcome = save_profile(store, profile, curves_of(profile))
    assert outcome.status == "stored"
    assert load_profile(store, profile_id) == profile
    assert load_curves(store, profile_id) == curves_of(profile)


def test_recipe_1_is_frozen():
    assert profile_id_of(make_profile(tags={"a": "b"})) == "58cc04ef16a27660"


def test_a_field_that_is_added_changes_an_id_only_where_it_is_set(monkeypatch):
    profile = make_profile()
    before = profile_id_of(profile)
    monkeypatch.setattr("pipeline.store.profile_id.SAMPLE_COLUMNS", (*SAMPLE_COLUMNS, "later_us"))

    @dataclass(frozen=True)
    class LaterInfo(ProfileInfo):
        later: str = "usual"

    def id_with(later_us=None, **info):
        width = len(BlockCost._fields)
        samples = [each._replace(cost=(*(each.cost or [None] * width), later_us)) for each in profile.samples]
        return profile_id_of(replace(profile, info=LaterInfo(**vars(profile.info), **info), samples=samples))

    assert id_with() == before
    assert len({before, id_with(0.0), id_with(5.0), id_with(later="other")}) == 4


def test_later_costs_default_to_none_as_older_stores_and_folders_give_them():
    assert {name for name, value in BlockCost._field_defaults.items() if value is not None} == {
        "workspace_bytes"
    }


def test_the_id_ignores_order_number_types_and_wording():
    profile = make_profile()
    samples = [
        sample._replace(
            micro_batch=np.int64(sample.micro_batch), cost=BlockCost(*map(float, sample.cost[:6]))
        )
        if sample.cost
        else sample
        for sample in reversed(profile.samples)
    ]
    info = replace(profile.info, name="other", command="again", notes=("reworded",))
    assert profile_id_of(replace(profile, info=info, samples=tuple(samples))) == profile_id_of(profile)


def test_the_id_follows_samples_and_what_the_files_say():
    base = make_profile()
    variants = [
        base,
        make_profile(scale=1 + 1e-12),
        replace(base, samples=base.samples + base.samples[:1]),
        replace(base, links=base.links[1:]),
        make_profile(blocks=base.info.blocks[:2]),
        *(
            make_profile(**{name: "x"})
            for name in ("cluster", "device", "framework_version", "attention", "dtype")
        ),
        make_profile(measured_at="2026-01-01"),
    ]
    assert len(set(map(profile_id_of, variants))) == len(variants)


def test_saving_again_stores_once_and_corrects_only_what_is_typed(store):
    profile = make_profile(cluster="from-file")
    first, _ = save_profile(store, profile, curves_of(profile), Labels(name="mine", tags={"a": "1"}))
    before = contents(store)
    assert save_profile(store, profile, curves_of(profile))[1].status == "unchanged"
    assert contents(store) == before

    second, outcome = save_profile(
        store, profile, curves_of(profile), Labels(cluster="west", tags={"b": "2"})
    )
    assert second == first
    assert str(outcome) == "already stored; corrected cluster: 'from-file' -> 'west'; tag b: none -> '2'"
    [stored] = list_profiles(store)
    assert (stored.info.name, stored.info.cluster, stored.info.tags) == ("mine", "west", {"a": "1", "b": "2"})
    assert contents(store)["block_samples"] == before["block_samples"]


def test_names_versions_and_id_prefixes(store):
    old, _ = add_profile(store, "llama", framework_version="0.15")
    new, _ = add_profile(store, "llama", framework_version="0.16")
    odd, _ = add_profile(store, "me@home", 2.0)
    newest = find_profile(store, "llama")
    assert newest.profile_id == new
    assert "taking the newest" in newest.notices[0]
    for reference, expected in {"llama@0.15": old, "LLaMA@0.16": new, old[:6]: old, "me@home": odd}.items():
        found = find_profile(store, reference)
        assert (found.profile_id, found.notices) == (expected, ())
    with pytest.raises(InputError, match=r"Its versions: 0\.15, 0\.16"):
        find_profile(store, "llama@0.17")
    with pytest.raises(InputError, match="Did you mean llama"):
        find_profile(store, "lama")
    with pytest.raises(InputError, match="No profile has the name or id"):
        find_profile(store, "%")


def test_reading_a_home_without_a_store_creates_nothing(home):
    assert list_profiles(Store()) == []
    assert not home.exists()


def test_a_transaction_that_fails_stores_none_of_its_profiles(store):
    with pytest.raises(InputError, match="name cannot be empty"), store.write():
        add_profile(store, "good")
        add_profile(store, "bad", 2.0, labels=Labels(name=" "))
    assert not any(contents(store).values())


@pytest.mark.parametrize("info", [{"device_memory_bytes": 10**30}, {"cluster": "caf\udce9"}])
def test_a_value_that_cannot_be_stored_is_bad_input(store, info):
    with pytest.raises(InputError, match="too large to store, or is not valid text"):
        add_profile(store, **info)
    assert list_profiles(store) == []


def test_filters(store):
    add_profile(
        store, "a", model="Llama_3", cluster="east", measured_at="2026-03-01T23:30:00Z", tags={"t": "1"}
    )
    add_profile(
        store, "b", model="llama-3", device="h100", measured_at="2026-03-02", framework_version="0.16.1"
    )
    cases = [
        (Filters(model="llama_3"), "a"),
        (Filters(model="llama*"), "ba"),
        (Filters(model="%"), ""),
        (Filters(cluster="EAST"), "a"),
        (Filters(device="h100", framework_version="0.16*"), "b"),
        (Filters(device="h100", cluster="east"), ""),
        (Filters(tags={"t": "1"}), "a"),
        (Filters(tags={"t": "2"}), ""),
        (Filters(until="2026-03-01"), "a"),
        (Filters(until="2026-03-01T23:00"), ""),
        (Filters(until="9999-12-31"), "ba"),
        (Filters(since="2026-03-02"), "b"),
        (Filters(since="2026-03-02T01:00+02:00"), "ba"),
    ]
    with store.read():
        for filters, names in cases:
            assert "".join(each.info.name for each in list_profiles(store, filters)) == names, filters
    with pytest.raises(InputError, match="--since 'March' is not a date"):
        list_profiles(store, Filters(since="March"))


def sweep(time_us, sizes, op="all_reduce"):
    return [LinkSample(op, 16, 2, size, time_us) for size in sizes]


def test_a_later_ingest_replaces_a_clusters_links_over_the_sizes_that_it_covers(store):
    with store.write():
        save_links(store, "east", sweep(10.0, [1, 4, 16, 64]))
        save_links(store, "east", sweep(11.0, [1]))
        save_links(store, "east", sweep(12.0, [16], "all_gather"))
    save_links(store, "east", sweep(20.0, [8, 64]))
    save_links(store, "west", sweep(30.0, [1, 64]))
    expected = sweep(10.0, [1, 4]) + sweep(11.0, [1]) + sweep(12.0, [16], "all_gather") + sweep(20.0, [8, 64])
    assert sorted(load_links(store, "east")) == sorted(expected)


def test_links_are_stored_once_and_their_cluster_can_be_corrected(store):
    samples = sweep(10.0, [1, 4])
    assert save_links(store, "eats", samples)[1].status == "stored"
    assert save_links(store, "eats", samples[::-1])[1].status == "unchanged"
    assert save_links(store, "east", samples)[1].changes == ("cluster: 'eats' -> 'east'",)
    assert (load_links(store, "eats"), load_links(store, "east")) == ((), tuple(samples))
