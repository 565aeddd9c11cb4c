"""The schedules against torch's own: the order of passes, the time, the activations, and every bound."""

import random
from dataclasses import replace

import numpy as np
import pytest

from pipeline.frameworks.base import Launchable
from pipeline.search.chain import starts_of
from pipeline.search.cost import price, price_all
from pipeline.search.cost_model import CostModel
from pipeline.search.explain import chunk_times, contributions
from pipeline.search.load import quick_step_s, rank_load
from pipeline.search.schedules.registry import schedule_of
from pipeline.search.search import search
from pipeline.search.split.bounds import Relaxed
from pipeline.spec.problem import Space
from pipeline.spec.schedule import SCHEDULES, V_SCHEDULES, family_of
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import MIB
from tests.search.cases import compositions, even_problem, random_problem
from tests.search.torch_schedules import peaks, replayed_s, torch_order

ZERO_BUBBLE = ("zb-1p", *V_SCHEDULES)


def sizes(name, seed, most=40):
    """A layout and a number of micro-batches that both torch and we accept."""
    rng = random.Random(f"{name} {seed}")
    pp = rng.choice([2, 3, 4, 5, 8])
    vpp = {"1f1b": 1, "interleaved-1f1b": rng.randint(2, 4), "zb-1p": rng.randint(1, 4)}.get(name, 2)
    allowed = {
        "1f1b": lambda count: count >= pp,
        "interleaved-1f1b": lambda count: count % pp == 0,
        "zb-1p": lambda count: count % max(1, count // pp) == 0,
        "zb-v": lambda count: True,
        "dualpipev": lambda count: count >= 2 * pp,
    }[name]
    counts = [count for count in range(1, max(rng.choice([pp, 3 * pp, most]), 2 * pp) + 1) if allowed(count)]
    return Layout(pp=pp, vpp=vpp, schedule=family_of(name)), rng.choice(counts), rng


def uneven_plan(layout, count, rng, seed, kinds=2):
    """Every chunk between the ends has a layer, as in the search."""
    chunks = layout.pp * layout.vpp
    split = tuple(rng.randint(0 < chunk < chunks - 1, 4) + (chunk == 1) for chunk in range(chunks))
    problem = random_problem(seed, kinds, sum(split), layout.pp)
    problem = replace(problem, job=replace(problem.job, global_batch=count))
    return problem, Strategy(layout, split, (rng.randint(0, 2),) * layout.pp)


def torch_pipeline_s(problem, plan):
    layout, times = plan.strategy.layout, chunk_times(problem, plan)
    return replayed_s(
        torch_order(layout.schedule_name, layout.pp, layout.vpp, problem.job.global_batch),
        [chunk.forward_s + chunk.send_s / 2 for chunk in times],
        [chunk.backward_s - chunk.weight_s + chunk.recompute_s + chunk.send_s / 2 for chunk in times],
        [chunk.weight_s for chunk in times],
    )


@pytest.mark.parametrize(
    ("name", "span", "held"),
    [
        ("interleaved-1f1b", 57, [11, 9, 7, 5]),
        ("zb-1p", 51, [8] * 4),
        ("zb-v", 51, [8] * 4),
        ("dualpipev", 51, [9] * 4),
    ],
)
def test_four_ranks_and_eight_micro_batches(name, span, held):
    layout = Layout(pp=4, vpp=2, schedule=family_of(name))
    plan = price(even_problem(4, 8, 8), Strategy(layout, (1,) * 8, (0,) * 4))
    assert plan.pipeline_time_s == pytest.approx(span)
    assert [stage.activation_bytes / MIB for stage in plan.stages] == held


@pytest.mark.parametrize("name", SCHEDULES)
def test_order_time_and_activations_are_torchs(name):
    for seed in range(25):
        layout, count, rng = sizes(name, seed)
        pp, chunks, order = layout.pp, layout.pp * layout.vpp, torch_order(name, layout.pp, layout.vpp, count)
        assert [schedule_of(layout).passes(count, rank) for rank in range(pp)] == order, seed
        even = price(even_problem(pp, count, chunks), Strategy(layout, (1,) * chunks, (0,) * pp))
        assert even.pipeline_time_s == pytest.approx(replayed_s(order, *[[1] * chunks] * 3)), seed
        split = tuple(rng.randint(1, 6) for _ in range(chunks))
        uneven = price(even_problem(pp, count, sum(split)), Strategy(layout, split, (0,) * pp))
        assert [stage.activation_bytes / MIB for stage in uneven.stages] == peaks(order, split), seed
        if name in ZERO_BUBBLE:
            assert uneven.pipeline_time_s == pytest.approx(replayed_s(order, split, split, split)), seed


@pytest.mark.parametrize("name", ZERO_BUBBLE)
def test_a_long_step_is_extrapolated_to_within_half_a_percent(name):
    for seed in range(4):
        layout, _, rng = sizes(name, seed)
        problem, strategy = uneven_plan(layout, layout.pp * (160 // layout.pp), rng, seed)
        plan = price(problem, strategy)
        assert plan.pipeline_time_s == pytest.approx(torch_pipeline_s(problem, plan), rel=0.005), seed


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_bound_is_above_the_time_or_memory_of_any_split(name):
    """A replayed schedule's time comes from torch's order; the others' from the formula that is searched."""
    for seed in range(25):
        layout, count, rng = sizes(name, seed)
        for kinds in (1, 3):
            problem, strategy = uneven_plan(layout, count, rng, seed, kinds)
            plan, costs = price(problem, strategy), CostModel(problem).costs([layout])
            if name in ZERO_BUBBLE:
                assert plan.pipeline_time_s == pytest.approx(torch_pipeline_s(problem, plan)), seed
            assert sum(part.time_s for part in contributions(problem, strategy)) == pytest.approx(
                plan.step_time_s
            )
            split, counts = np.array([strategy.layers_per_chunk]), np.array([strategy.counts_per_chunk])
            quick_s = quick_step_s(costs, rank_load(costs, starts_of(split), split, counts))[0]
            relaxed, one_count = Relaxed(costs, level_chunks=False), counts[:, :1]
            bounds = relaxed.bounds(np.array([plan.peak_memory_bytes + 1.0]), one_count, one_count)
            assert bounds.step_s[0, 0] <= quick_s <= plan.step_time_s * (1 + 1e-9), seed
            assert relaxed.least_bytes(np.array([one_count.any()]))[0] <= plan.peak_memory_bytes + 1, seed
            assert relaxed.widest(np.array([plan.step_time_s]))[0] >= max(strategy.layers_per_stage), seed


@pytest.mark.parametrize("name", ZERO_BUBBLE)
def test_the_search_comes_near_the_best_replayed_split(name, monkeypatch):
    monkeypatch.setattr(Launchable, "schedules", ZERO_BUBBLE)
    ratios = []
    for seed in range(8):
        rng = random.Random(seed)
        pp, vpp = (rng.choice([3, 4]), 1) if name == "zb-1p" else (2, 2)
        problem = random_problem(seed, 1 + seed % 2, layers := rng.randint(6, 10), pp)
        problem = replace(problem, job=replace(problem.job, global_batch=pp * rng.choice([2, 4])))
        space = Space(pp=(pp,), vpp=(vpp,), schedule=(name,), micro_batch=(1,), zero=(0,), recompute="none")
        best = search(problem, space).candidates[0]
        plans = [
            replace(best.strategy, layers_per_chunk=split)
            for split in compositions(layers, (0, *[1] * (pp * vpp - 2), 0))
        ]
        model = CostModel(problem)
        priced = price_all(model, model.costs([best.strategy.layout] * len(plans)), plans)
        ratios.append(best.step_time_s / min(plan.step_time_s for plan in priced))
    assert 1 - 1e-9 < min(ratios) <= max(ratios) < 1.01
