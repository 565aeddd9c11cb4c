"""Sizes are checked against the 1F1B formula worked by hand: sum of t + (m - 1) * max t."""

import random
from dataclasses import replace

import pytest

from pipeline.history.attribution import CONSTANTS, MAX_BLOCK_INPUTS, OTHER_BLOCKS, attribute
from pipeline.history.step import Plan, priced_change
from pipeline.search.cost import price
from pipeline.spec.profile import Block
from pipeline.spec.runtime import Runtime
from tests.history.values import JOB, labelled, make_profile, problem_of, slow_block, slow_link, strategy_of

OLD = make_profile()


def changes(new, strategy, old=OLD):
    found = attribute(problem_of(old), problem_of(new), strategy)
    return {(change.block, change.term): change.change_s for change in found}


def test_equal_profiles_have_no_changes():
    assert changes(OLD, strategy_of([6, 6])) == {}


def test_a_slower_backward_is_the_only_change():
    # 16 micro-batches; 400 us more in each of 12 layers, 6 of them on the slowest stage.
    found = changes(slow_block(OLD, "layer", "backward_us", 1.2), strategy_of([6, 6]))
    assert found == pytest.approx({("layer", "backward"): 400e-6 * (12 + 15 * 6)})


def test_unchanged_blocks_are_not_blamed_when_another_stage_becomes_the_slowest():
    # Stage 0 takes 0.6 + 7 * 3 = 21.6 ms. Stage 1 goes from 5 * 3 + 4.5 = 19.5 ms to 25.5 ms.
    found = changes(slow_block(OLD, "head", "backward_us", 3), strategy_of([7, 5]))
    assert found == pytest.approx({("head", "backward"): 6e-3 + 15 * (25.5e-3 - 21.6e-3)})


def test_a_block_off_the_slowest_stage_counts_once():
    found = changes(slow_block(OLD, "embedding", "backward_us", 2), strategy_of([6, 6]))
    assert found == pytest.approx({("embedding", "backward"): 400e-6})


def test_a_slower_forward_also_slows_its_recompute():
    found = changes(slow_block(OLD, "layer", "forward_us", 1.5), strategy_of([6, 6], recompute=3))
    forward_s = 500e-6 * (12 + 15 * 6)
    assert found == pytest.approx({("layer", "forward"): forward_s, ("layer", "recompute"): forward_s / 2})


def test_a_slower_link_is_charged_to_its_sends():
    hop_s = (10 + 8 * 2**20 / 2e4) * 1e-6
    found = changes(slow_link(OLD, "send_recv", 2, 2), strategy_of([6, 6]))
    assert found == pytest.approx({("send_recv inter-node", "send"): hop_s * (2 + 15)})


def test_a_slower_collective_is_charged_to_gradient_sync():
    strategy = strategy_of([12])
    found = changes(slow_link(OLD, "all_reduce", 2, 1.5), strategy)
    sync_s = price(problem_of(OLD), strategy).gradient_sync_s
    assert found == pytest.approx({("all_reduce inter-node", "gradient_sync"): sync_s / 2})


def test_a_link_that_the_plan_does_not_use_is_not_blamed():
    assert changes(slow_link(OLD, "send_recv", 1, 5), strategy_of([6, 6])) == {}


@pytest.mark.parametrize("seed", range(12))
def test_changes_sum_to_the_total_name_only_what_changed_and_reverse(seed):
    rng = random.Random(seed)
    slowed = rng.sample([(b, t) for b in ("embedding", "layer", "head") for t in ("forward", "backward")], 3)
    new = slow_link(OLD, "send_recv", 2, rng.uniform(0.5, 3))
    for block, term in slowed:
        new = slow_block(new, block, f"{term}_us", rng.uniform(0.5, 4))
    split, vpp = rng.choice([([7, 5], 1), ([4, 3, 3, 2], 1), ([3, 3, 3, 3], 2)])
    strategy = strategy_of(
        split, vpp=vpp, zero=rng.randrange(2), overlap=rng.random() < 0.5, tp=rng.choice([1, 2])
    )
    found = changes(new, strategy)
    total_s = price(problem_of(new), strategy).step_time_s - price(problem_of(OLD), strategy).step_time_s
    assert sum(found.values()) == pytest.approx(total_s, abs=1e-12)
    assert set(found) <= {*slowed, ("send_recv inter-node", "send")}
    assert changes(OLD, strategy, old=new) == pytest.approx({key: -value for key, value in found.items()})


def test_blocks_are_matched_by_role_and_an_extra_block_is_a_change():
    names = {"embedding": "embed", "layer": "block", "head": "post"}
    blocks = [replace(block, name=names[block.name]) for block in OLD.info.blocks]
    samples = [sample._replace(block=names[sample.block]) for sample in OLD.samples]
    norm = [
        s._replace(block="norm", cost=s.cost._replace(weight_bytes=0))
        for s in OLD.samples
        if s.block == "embedding"
    ]
    blocks.insert(2, Block("norm", "final_norm", 1))
    new = labelled(replace(OLD, samples=(*samples, *norm)), blocks=tuple(blocks))
    found = changes(new, strategy_of([6, 6]))
    assert found == pytest.approx({("norm", "forward"): 16 * 200e-6, ("norm", "backward"): 16 * 400e-6})


def test_other_constants_are_not_passed_off_as_a_block():
    problem = problem_of(OLD)
    found = attribute(problem, replace(problem, runtime=Runtime(compute_scale=1.1)), strategy_of([6, 6]))
    assert {change.block for change in found} == {CONSTANTS}


def test_with_very_many_changed_blocks_the_largest_is_still_named():
    names = [f"layer{index}" for index in range(MAX_BLOCK_INPUTS + 4)]
    layer = next(sample for sample in OLD.samples if sample.block == "layer")
    old = replace(OLD, samples=tuple(layer._replace(block=name) for name in names), links=())
    old = new = labelled(old, blocks=tuple(Block(name, "layer", 1) for name in names))
    for name in names:
        new = slow_block(new, name, "backward_us", 9 if name == names[-1] else 1.01)
    found = changes(new, strategy_of([len(names)]), old)
    assert next(iter(found.items())) == ((names[-1], "backward"), pytest.approx(8 * 16e-3))
    assert found[OTHER_BLOCKS, "backward"] == pytest.approx(4 * 8 * 20e-6)


def test_a_new_plan_and_a_new_job_are_causes_of_their_own():
    new = problem_of(slow_block(OLD, "layer", "backward_us", 1.2), replace(JOB, global_batch=128))
    step = priced_change(Plan(problem_of(OLD), strategy_of([6, 6])), Plan(new, strategy_of([12])), ())
    found = {(change.block, change.term): change.change_s for change in step.changes}
    assert found.pop(("layer", "backward")) == pytest.approx(400e-6 * (12 + 15 * 6))
    assert {block for block, _ in found} == {"change of job and plan"}
    assert sum(change.change_s for change in step.changes) == pytest.approx(step.total_s)
    assert step.slowdown == pytest.approx(
        step.plans[0].tokens_per_device_s / step.plans[1].tokens_per_device_s - 1
    )


def test_training_a_block_that_was_frozen_is_charged_to_its_backward_pass():
    frozen = labelled(OLD, blocks=(replace(OLD.info.blocks[0], frozen=True), *OLD.info.blocks[1:]))
    found = changes(OLD, strategy_of([12]), old=frozen)
    assert {block for block, _ in found} == {"embedding"}
    assert found["embedding", "backward"] == pytest.approx(8 * 400e-6)
