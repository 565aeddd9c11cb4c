import pytest

from pipeline.store.store import Store
from tests.history.values import JOB_OPTIONS, make_profile, slow_block, store_profile


@pytest.fixture(autouse=True)
def three_months(home):
    """Stored out of order. April has no sample at micro-batch 2."""
    store, slow = Store(home), slow_block(make_profile(micro_batches=(1, 4)), "layer", "backward_us", 1.5)
    store_profile(store, slow, name="april", cluster="west", measured_at="2026-04-01T00:00:00Z")
    store_profile(store, make_profile(), name="march", cluster="east", measured_at="2026-03-01T00:00:00Z")
    store_profile(store, make_profile(model="other", layers=4), name="may")


def test_block_costs_follow_the_dates_and_are_read_from_curves_where_needed(cli):
    document = cli("trends", "--model", "gpt", "--micro-batch", 2, "--json").json
    assert [row["profile"] for row in document["profiles"]] == ["march", "april"]
    march, april = (row["blocks"][1] for row in document["profiles"])
    assert (march["backward_us"], march["label"]) == (4000, "measured")
    assert (april["backward_us"], april["label"]) == (pytest.approx(6000), "interpolated")
    assert document["profiles"][1]["change"] == pytest.approx(12 * 1000 / (3 * (200 + 12 * 1000 + 1500)))


def test_throughput_is_the_best_search_of_each_profile_and_job(cli):
    def best(profile, *options):
        found = cli("search", "--profile", profile, *JOB_OPTIONS, *options, "--json").json
        return found["candidates"][0]["tokens_per_device_s"]

    april, march, worse = best("april", "--pp", 1), best("march", "--pp", 1), best("march", "--pp", 8)
    rows = cli("trends", "--model", "gpt", "--json").json["throughput"]
    assert worse < march
    assert [row["tokens_per_device_s"] for row in rows] == pytest.approx([march, april])
    assert [row["change"] for row in rows] == [None, pytest.approx(april / march - 1)]
    assert "west" in cli("trends", "--model", "gpt").out


def test_filters_choose_the_profiles(cli):
    for options, expected in ((("--cluster", "w*"), ["april"]), (("--until", "2026-03-31"), ["march"])):
        assert [row["profile"] for row in cli("trends", *options, "--json").json["profiles"]] == expected


def test_a_point_out_of_reach_is_left_empty(cli):
    document = cli("trends", "--model", "gpt", "--seq-len", 8192, "--json").json
    assert [row["model_us"] for row in document["profiles"]] == [None, None]
    assert "do not reach" in document["notes"][0]


def test_bad_input_is_explained(cli):
    assert "gpt, other" in cli("trends", code=2).err
    assert "Did you mean gpt?" in cli("trends", "--model", "gtp", code=2).err
    assert "at tp 8" in cli("trends", "--model", "gpt", "--tp", 8, code=2).err
