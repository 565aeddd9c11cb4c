"""The cost model against figures worked by hand, and against replays of the schedule."""

import random
from dataclasses import replace

import numpy as np
import pytest

from pipeline.search.chain import level_split
from pipeline.search.cost import price
from pipeline.search.explain import contributions
from pipeline.search.schedules.registry import find_schedule
from pipeline.spec.curves import Curves
from pipeline.spec.problem import Job, Problem
from pipeline.spec.profile import Block, BlockCost, ProfileInfo
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import MIB
from tests.search.cases import links, point, random_problem

COSTS = {
    "embedding": BlockCost(100, 200, 4 * MIB, 20 * MIB, 4 * MIB, 1 * MIB, optimizer_us=40),
    "layer": BlockCost(1000, 2000, 4 * MIB, 10 * MIB, 50 * MIB, 2 * MIB, optimizer_us=20),
    "head": BlockCost(500, 1000, 0, 20 * MIB, 30 * MIB, 9 * MIB, optimizer_us=40),
}


def plain_problem(nodes, per_node, global_batch, layers=8, dtype="bf16", costs=COSTS, link=None):
    blocks = (Block("embedding", "embedding", 1), Block("layer", "layer", layers), Block("head", "head", 1))
    curves = Curves(tuple(point(name, cost) for name, cost in costs.items()), link or links(10, 100))
    return Problem(
        ProfileInfo("p", "m", blocks, dtype, "measured"),
        curves,
        Job(nodes, per_node, global_batch, 1024, 2**40),
    )


def test_a_two_stage_plan_worked_by_hand():
    # Each stage has a node to itself, so sends cross the network and gradients do not.
    plan = Strategy(Layout(pp=2, dp=2, zero=1), (5, 3), (2, 2))
    found = price(plain_problem(2, 2, 8), plan)
    first_us, last_us = 300 + 5 * 3000 + 2 * 1000 + 400, 3 * 3000 + 2 * 1000 + 1500 + 400
    assert found.pipeline_time_s == pytest.approx((first_us + last_us + 3 * first_us) * 1e-6)
    # 35 Mi parameters: 4 bytes scattered and 2 gathered, of which a ring of two moves half.
    assert found.gradient_sync_s == pytest.approx(35 * 6 / 2 * 10e-6)
    assert found.optimizer_s == pytest.approx((40 + 5 * 20) / 2 * 1e-6)
    assert found.step_time_s == pytest.approx(
        found.pipeline_time_s + found.gradient_sync_s + found.optimizer_s
    )
    activations = 2 * (4 + 2 * 4 + 3 * 50)
    assert [size / MIB for size in found.stages[0][9:]] == [70, 140, 35 * 6, activations, 46, 2]
    assert [size / MIB for size in found.stages[1][9:]] == [50, 100, 25 * 6, 2 * 4 + 50 + 30, 46, 9]
    assert found.peak_memory_bytes == found.stages[0].memory_bytes


@pytest.mark.parametrize(
    ("dtype", "zero", "expected"),
    [
        ("bf16", 0, 18),
        ("bf16", 1, 6 + 12 / 4),
        ("bf16", 2, 2 + 16 / 4),
        ("bf16", 3, 18 / 4),
        ("fp16", 0, 20),
        ("fp16", 1, 4 + 16 / 4),
        ("fp32", 0, 16),
        ("fp32", 1, 8 + 8 / 4),
    ],
)
def test_bytes_per_parameter_are_megatrons(dtype, zero, expected):
    [stage] = price(plain_problem(1, 4, 4, dtype=dtype), Strategy(Layout(dp=4, zero=zero), (8,), (0,))).stages
    parameters = 120 * MIB / (4 if dtype == "fp32" else 2)
    assert (stage.weight_bytes + stage.gradient_bytes + stage.optimizer_bytes) / parameters == expected


def held_at_peak(pp, vpp, micro_batches, stage, bytes_of_chunk):
    held = [
        (1 if step.kind == "forward" else -1) * bytes_of_chunk[step.chunk]
        for step in find_schedule("1f1b", pp, vpp).passes(micro_batches, stage)
    ]
    return max(np.cumsum(held))


@pytest.mark.parametrize(
    ("vpp", "micro_batches", "expected"),
    [(1, 8, [4, 3, 2, 1]), (1, 2, [2, 2, 2, 1]), (2, 8, [11, 9, 7, 5]), (2, 4, [8, 8, 7, 5])],
)
def test_micro_batches_in_flight_are_megatrons(vpp, micro_batches, expected):
    assert (
        find_schedule("1f1b", 4, vpp).in_flight(np.array([micro_batches]))[0].sum(axis=2).max(axis=1).tolist()
        == expected
    )
    assert [held_at_peak(4, vpp, micro_batches, stage, [1] * 8) for stage in range(4)] == expected


@pytest.mark.parametrize("seed", range(60))
def test_activations_equal_a_replay_with_uneven_chunks(seed):
    rng = random.Random(seed)
    pp, vpp = rng.choice([2, 3, 4, 8]), rng.choice([1, 2, 3, 5])
    micro_batches = pp * rng.choice([1, 2, 3, 7]) if vpp > 1 else rng.randint(1, 12)
    split, count = tuple(rng.randint(0, 6) + (chunk == 1) for chunk in range(pp * vpp)), rng.randint(0, 2)
    plan = Strategy(Layout(pp=pp, vpp=vpp), split, (count,) * pp)
    saved = [4 * min(count, layers) + 50 * max(layers - count, 0) for layers in split]
    saved[0], saved[-1] = saved[0] + 4, saved[-1] + 30
    found = price(plain_problem(1, pp, micro_batches, sum(split)), plan)
    replayed = [held_at_peak(pp, vpp, micro_batches, stage, saved) * MIB for stage in range(pp)]
    assert [stage.activation_bytes for stage in found.stages] == replayed


def replayed_s(pp, vpp, micro_batches, chunk_s):
    """Event by event, with a third of each chunk's time in its forward pass."""
    queues, clocks, ended = (
        [find_schedule("1f1b", pp, vpp).passes(micro_batches, s)[::-1] for s in range(pp)],
        [0.0] * pp,
        {},
    )
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                kind, batch, chunk = queue[-1]
                forward = kind == "forward"
                after = (kind, batch, chunk - 1 if forward else chunk + 1)
                if 0 <= after[2] < pp * vpp and after not in ended:
                    break
                clocks[stage] = max(clocks[stage], ended.get(after, 0)) + chunk_s[chunk] * (2 - forward) / 3
                ended[queue.pop()] = clocks[stage]
    return max(clocks)


def against_replay(pp, vpp, micro_batches, split):
    idle = BlockCost(0, 0, 0, 0, 0)
    costs = {**COSTS, "embedding": idle, "head": idle}
    problem = plain_problem(1, pp, micro_batches, sum(split), costs=costs, link=links(0, 0))
    found = price(problem, Strategy(Layout(pp=pp, vpp=vpp), split, (0,) * pp))
    return found.pipeline_time_s / replayed_s(pp, vpp, micro_batches, [0.003 * layers for layers in split])


@pytest.mark.parametrize(
    ("pp", "vpp", "micro_batches"), [(4, 1, 2), (4, 1, 9), (2, 2, 4), (4, 3, 16), (8, 2, 8)]
)
def test_pipeline_time_equals_a_replay_with_even_chunks(pp, vpp, micro_batches):
    assert against_replay(pp, vpp, micro_batches, (2,) * (pp * vpp)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("pp", "vpp", "split"),
    [
        (4, 2, (2, 2, 2, 2, 6, 6, 6, 6)),
        (4, 2, (2, 6, 2, 6, 6, 2, 6, 2)),
        (8, 8, (1,) * 48 + (2,) * 16),
        (8, 2, (2,) * 7 + (1,) + (2,) * 7 + (3,)),
        (8, 3, level_split(80, 24)),
    ],
)
def test_uneven_interleaved_chunks_stall_even_balanced_ranks(pp, vpp, split):
    assert against_replay(pp, vpp, 4 * pp, split) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("seed", range(30))
def test_contributions_and_stages_add_up(seed):
    rng = random.Random(seed)
    problem, vpp = random_problem(seed, 3, 14, 4), rng.choice([1, 2, 3])
    problem = replace(problem, job=replace(problem.job, global_batch=16))
    cuts = sorted(rng.choices(range(15), k=2 * vpp - 1))
    layout = Layout(pp=2, vpp=vpp, dp=2, zero=rng.randrange(2), overlap=rng.random() < 0.5)
    plan = Strategy(layout, tuple(np.diff([0, *cuts, 14]).tolist()), (rng.randrange(4), rng.randrange(4)))
    found = price(problem, plan)
    assert sum(share.time_s for share in contributions(problem, plan)) == pytest.approx(found.step_time_s)
    assert max(stage.memory_bytes for stage in found.stages) == found.peak_memory_bytes
    assert 8 * max(stage.time_s for stage in found.stages) + found.bubble_s == pytest.approx(
        found.pipeline_time_s
    )
    assert tuple(stage.recompute_layers for stage in found.stages) == plan.recompute_layers
