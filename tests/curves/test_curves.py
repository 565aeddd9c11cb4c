"""Curves pass through the medians, and say how each figure was come by."""

import random
import statistics

import pytest

from pipeline.curves.blocks import BlockCurves
from pipeline.curves.derive import derive_curves, derive_links
from pipeline.curves.links import LinkCurves
from pipeline.spec.profile import Block, BlockCost, BlockSample, LinkSample, Profile, ProfileInfo, Sharding
from pipeline.spec.result import Rejection

INFO = ProfileInfo("p", "m", (Block("layer", "layer", 2),), "bf16", "measured")
ONE = Sharding()


def sample(micro_batch, seq_len, forward_us, sharding=ONE, weight_bytes=1000):
    cost = forward_us and BlockCost(
        forward_us, 2 * forward_us, micro_batch * seq_len, weight_bytes, forward_us
    )
    return BlockSample("layer", sharding, micro_batch, seq_len, cost)


def curves(*samples):
    return BlockCurves(derive_curves(Profile(INFO, samples)).blocks)


@pytest.mark.parametrize("seed", range(10))
def test_a_point_is_the_median_of_its_repeats_and_failures_do_not_count(seed):
    rng = random.Random(seed)
    times = [rng.uniform(90, 110) for _ in range(rng.randint(2, 9))]
    [point] = derive_curves(Profile(INFO, (sample(1, 8, None), *(sample(1, 8, t) for t in times)))).blocks
    deciles = statistics.quantiles(times, n=10, method="inclusive")
    assert (point.repeats, point.label) == (len(times), "measured")
    assert point.cost.forward_us == pytest.approx(statistics.median(times))
    assert point.forward_spread_us == pytest.approx((deciles[-1] - deciles[0]) / 2)


def test_between_sizes_is_interpolated_and_beyond_them_needs_asking():
    curve = curves(sample(1, 8, 100), sample(2, 8, 180), sample(4, 8, 300))
    between, beyond = curve.at("layer", ONE, 3, 8), curve.at("layer", ONE, 6, 8, extrapolate=True)
    assert (between.label, between.cost.forward_us, between.cost.weight_bytes) == ("interpolated", 240, 1000)
    assert (beyond.label, beyond.cost.forward_us, beyond.cost.weight_bytes) == ("extrapolated", 420, 1000)
    assert "--extrapolate" in curve.at("layer", ONE, 6, 8).detail


@pytest.mark.parametrize(
    ("lengths", "fixed_us", "wanted"),
    [((1024, 4096), 0, 2048), ((1024, 2048), 0, 16384), ((512, 2048, 8192), 70, 4096)],
)
def test_attention_is_quadratic_in_the_sequence_length(lengths, fixed_us, wanted):
    def forward_us(length):
        return fixed_us + 0.5 * length + 1e-4 * length**2

    curve = curves(*(sample(1, length, forward_us(length)) for length in lengths))
    cost = curve.at("layer", ONE, 1, wanted, extrapolate=True).cost
    assert (cost.forward_us, cost.output_bytes) == pytest.approx((forward_us(wanted), wanted))


def test_a_point_that_ran_out_of_memory_rules_out_larger_ones():
    curve = curves(sample(1, 8, 100), sample(2, 8, 200), sample(4, 8, None))
    assert [curve.at("layer", ONE, size, 8, True).reason for size in (4, 8)] == ["profile_oom"] * 2


def test_only_a_block_without_experts_may_borrow_another_ep():
    sharded = Sharding(ep=2)
    assert curves(sample(1, 8, 100)).at("layer", sharded, 1, 8).cost.forward_us == 100
    experts = curves(sample(1, 8, 100), sample(1, 8, 120, sharded, weight_bytes=600))
    assert isinstance(experts.at("layer", Sharding(ep=4), 1, 8), Rejection)


def links(*samples):
    return LinkCurves(derive_links([LinkSample(*fields) for fields in samples]))


def test_collectives_come_from_the_send_curve_as_rings_and_say_so():
    curve = links(("send_recv", 2, 2, 1000, 10.0), ("send_recv", 2, 2, 3000, 20.0))
    assert curve.at("send_recv", 2, 2, 2000)[:2] == (15, "interpolated")
    derived = curve.at("all_reduce", 4, 4, 3000)
    assert (derived.time_us, derived.label) == (20 * 2 * 3 / 4, "estimated")
    assert "derived from the send/receive curve" in derived.note


def test_a_link_inside_a_node_never_stands_in_for_the_network():
    reading = links(("send_recv", 2, 1, 10**9, 1.0)).at("send_recv", 2, 2, 10**9)
    assert (reading.time_us, reading.label) == (pytest.approx(80_000), "estimated")
    assert "100 Gbit/s" in reading.note


def test_a_ring_with_fewer_ranks_on_each_node_gets_less_of_its_network():
    curve = links(("all_reduce", 16, 2, 1000, 15.0))
    assert curve.at("all_reduce", 16, 2, 1000)[:2] == (15, "measured")
    assert curve.at("all_reduce", 16, 16, 1000).time_us == 8 * 15


def test_a_measurement_displaces_assumed_samples():
    curve = links(("send_recv", 2, 1, 1000, 99.0, True), ("send_recv", 2, 1, 1000, 5.0))
    assert curve.at("send_recv", 2, 1, 1000)[:2] == (5, "measured")
