"""Telling a change from noise, with and without a plan."""

from dataclasses import replace

import pytest

from pipeline.curves.derive import derive_curves
from pipeline.history.comparison import Comparison, Side, parse_threshold, regressions
from pipeline.history.profiles import compare_samples
from pipeline.history.step import Plan, priced_change
from pipeline.spec.errors import InputError
from tests.history.values import make_profile, noisy, problem_of, slow_block, slow_link, strategy_of

OLD = make_profile()


def samples(old, new):
    return compare_samples((old.info, derive_curves(old)), (new.info, derive_curves(new)))


def failures(old, new, with_plan=False):
    series, step = samples(old, new).series, None
    if with_plan:
        step = priced_change(*(Plan(problem_of(each), strategy_of([6, 6])) for each in (old, new)), series)
    return regressions(Comparison("profiles", Side("a", "a"), Side("b", "b"), (), series, step), 0.05)


def test_the_slowed_block_leads_with_its_ratio_and_the_rest_is_the_same():
    first, *rest = samples(OLD, slow_block(OLD, "head", "backward_us", 1.3)).series
    assert (first.name, first.quantity, first.verdict) == ("head", "backward", "higher")
    assert first.overall.change == pytest.approx(0.3)
    assert {each.verdict for each in rest} == {"same"}


def test_the_slowed_link_leads_among_noise():
    first = samples(noisy(OLD, 0.02, 5, 1), noisy(slow_link(OLD, "all_reduce", 2, 1.5), 0.02, 5, 2)).series[0]
    assert first.name == "all_reduce inter-node"
    assert first.overall.change == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("with_plan", [False, True])
@pytest.mark.parametrize(("sigma", "repeats"), [(0.1, 3), (0.1, 9), (0.03, 1)])
def test_noise_alone_seldom_fails_the_gate(sigma, repeats, with_plan):
    profiles = [noisy(OLD, sigma, repeats, seed) for seed in range(11)]
    assert sum(bool(failures(*profiles[n : n + 2], with_plan)) for n in range(10)) <= 1


@pytest.mark.parametrize("with_plan", [False, True])
def test_a_real_slowdown_among_noise_fails_the_gate(with_plan):
    slow = slow_block(OLD, "layer", "backward_us", 1.25)
    assert all(failures(noisy(OLD, 0.04, 5, n), noisy(slow, 0.04, 5, 9 + n), with_plan) for n in range(5))


@pytest.mark.parametrize("with_plan", [False, True])
def test_a_shift_above_the_threshold_but_within_the_spread_passes(with_plan):
    def shifted(profile):
        return slow_block(slow_block(profile, "layer", "backward_us", 1.1), "layer", "forward_us", 1.1)

    wide, narrow = noisy(OLD, 0.15, 7, 0), noisy(OLD, 0.005, 7, 0)
    assert not failures(wide, shifted(wide), with_plan)
    assert failures(narrow, shifted(narrow), with_plan)


def test_a_slowdown_at_one_sharding_is_not_averaged_away():
    old = noisy(OLD, 0.005, 3, 0)
    new = slow_block(old, "layer", "forward_us", 1.09, lambda sample: sample.sharding.tp == 2)
    assert failures(old, new) == ["layer forward rose by 9.0% (tp 2)"]


def test_jitter_in_a_pass_of_microseconds_does_not_fail_the_gate():
    old = slow_block(OLD, "embedding", "backward_us", 0.005)
    assert not failures(old, slow_block(old, "embedding", "backward_us", 2))


def test_different_points_are_compared_on_the_curves_and_that_is_said():
    other = slow_block(make_profile(micro_batches=(1, 3, 8)), "layer", "forward_us", 1.2)
    found = samples(OLD, other)
    assert found.series[0].overall.change == pytest.approx(0.2)
    assert [point.on_curve for point in found.series[0].points[:4]] == [False, True, True, True]
    assert "curves" in " ".join(found.notes)
    assert "6 block points are left out" in " ".join(found.notes)


def test_a_gate_with_nothing_to_compare_does_not_pass():
    longer = replace(OLD, samples=tuple(sample._replace(seq_len=4096) for sample in OLD.samples), links=())
    with pytest.raises(InputError, match="nothing to judge"):
        failures(OLD, longer)


@pytest.mark.parametrize(
    ("text", "share"), [("5%", 0.05), ("5", 0.05), (" 2,5 % ", 0.025), ("0.5%", 0.005), ("0", 0)]
)
def test_thresholds(text, share):
    assert parse_threshold(text) == pytest.approx(share)


@pytest.mark.parametrize("text", ["", "five", "-5%", "nan", "0.05"])
def test_bad_or_ambiguous_thresholds_are_refused(text):
    with pytest.raises(InputError, match="--fail-above"):
        parse_threshold(text)
