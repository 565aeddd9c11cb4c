"""What a search skips in a large space: each bound against the plans that it stands for."""

import random
from dataclasses import replace

import numpy as np
import pytest

from pipeline.planning.options import PlanRequest
from pipeline.search import frontier
from pipeline.search.cost_model import CostModel, grid_of
from pipeline.search.frontier import Frontier
from pipeline.search.layouts import Layouts
from pipeline.search.pool import Pool
from pipeline.search.search import search
from pipeline.search.split import bounds
from pipeline.spec.problem import Space
from pipeline.store.store import Store
from pipeline.workflows.resolve import resolve
from tests.search.cases import random_problem
from tests.search.test_brute_force import tight

JOBS = {
    "experts": {"model": "qwen3-30b-a3b", "nodes": 2, "global_batch": 64, "tp": "1,2", "cp": 1, "etp": 1},
    "dualpipev": {
        "model": "deepseek-v2-lite",
        "nodes": 1,
        "global_batch": 32,
        "tp": 1,
        "target": "mindspeed",
    },
    "dense": {"model": "llama3-70b", "nodes": 4, "global_batch": 64, "tp": "2,8", "cp": 1},
}


@pytest.fixture(params=JOBS)
def job(request, monkeypatch):
    monkeypatch.setattr(frontier, "FEW_PIPELINES", 0)
    options = PlanRequest(device="h100-sxm-80gb", seq_len=4096, micro_batch="1,4", **JOBS[request.param])
    return resolve(Store(None), options).problem, replace(options.space(), overlap=None)


def test_no_variant_of_a_pipeline_is_under_its_bounds(job):
    model, space = CostModel(job[0]), job[1]
    layouts, pool, checked = Layouts(model, space), Pool(model, space.recompute), 0
    closed, variants = Frontier(model, layouts, lazy=True), layouts.variants
    least = {
        (grid_of(layout), layout.schedule, layout.vpp): figures for layout, *figures in closed.ruled_out()
    }
    found = closed.rest()
    for vary in (variants.leaner, variants.recomputing_modules, variants.plainer):
        found += [new for old in found[::7] for new in vary(old) if variants.is_legal(new)]
    pool.extend(found)
    plans = {plan.position: plan for plan in pool.solve(np.arange(len(pool.layouts)), 2.0**60)}
    for position, layout in enumerate(pool.layouts):
        if figures := least.get((grid_of(layout), layout.schedule, layout.vpp)):
            assert figures[1] <= plans[position].peak_bytes, layout
            assert figures[0] <= plans[position].step_s or pool.least_s[position] == figures[0] == np.inf, (
                layout
            )
            checked += 1
    assert checked > 100


def test_opening_only_the_promising_grids_keeps_the_best_plans(job, monkeypatch):
    monkeypatch.setattr("pipeline.search.search._ALL_UP_TO", 20)
    monkeypatch.setattr("pipeline.search.rounds.FEW_PIPELINES", 8)
    problem, space = job[0], replace(job[1], keep=5, alternatives=0)
    lazily = search(problem, space)
    monkeypatch.setattr(frontier, "FEW_PIPELINES", 10**9)
    at_once = search(problem, space)
    assert len(lazily.rejections) < len(at_once.rejections)
    assert [c.step_time_s for c in lazily.candidates] == pytest.approx(
        [c.step_time_s for c in at_once.candidates]
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_bounds_for_level_chunks_lose_no_plan_of_the_method_that_keeps_them_level(seed, monkeypatch):
    rng = random.Random(seed)
    pp, vpp = rng.choice([(3, 4), (4, 3), (4, 4), (6, 2)])
    problem = random_problem(seed, 1 + seed % 3, rng.randint(pp * vpp, 4 * pp * vpp), pp)
    problem = replace(problem, job=replace(problem.job, global_batch=pp * rng.choice([2, 4, 16])))
    space = Space(pp=(pp,), vpp=(vpp,), zero=(0,), keep=None, alternatives=0)
    model = CostModel(tight(problem, space, seed))

    def pool_of_all():
        pool = Pool(model, "auto")
        pool.extend(Frontier(model, Layouts(model, space), lazy=False).rest())
        return pool

    least_s = pool_of_all().least_s
    monkeypatch.setattr(bounds, "_LEVEL_ABOVE_CHUNKS", 10**9)
    pool = pool_of_all()
    assert (pool.least_s <= least_s).all()
    for plan in pool.solve(np.arange(len(least_s)), pool.limit_bytes):
        assert least_s[plan.position] <= plan.step_s
