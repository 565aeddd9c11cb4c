"""The search against every split of small models."""

import random
from dataclasses import replace

import numpy as np
import pytest

from pipeline.search.cost import price
from pipeline.search.legality import check_strategy
from pipeline.search.search import search
from pipeline.search.split import listed, polish
from pipeline.search.split.solver import Solver
from pipeline.spec.problem import Space
from tests.search.cases import brute_force_s, random_problem

EVERYTHING = Space(vpp=(1,), zero=(0, 1), keep=None, alternatives=0)


def tight(problem, space, seed):
    """A limit somewhere between the leanest plan with full recompute and the fastest plan's need."""
    fastest = search(problem, space).candidates[0].peak_memory_bytes
    leanest = min(c.peak_memory_bytes for c in search(problem, replace(space, recompute="full")).candidates)
    limit = int(0.8 * leanest + random.Random(seed).random() ** 2 * max(fastest - 0.8 * leanest, leanest))
    return replace(problem, job=replace(problem.job, memory_limit_bytes=limit))


def ratios_to_brute_force(problem, space):
    """For each layout that can fit, our time over the best; inf if we missed it."""
    result = search(problem, space)
    found = {c.strategy.layout: c for c in result.candidates}
    ratios = []
    for layout in [*found, *(r.layout for r in result.rejections if r.reason == "memory")]:
        best_s = brute_force_s(problem, layout, space.recompute == "per-stage")
        if layout in found:
            candidate = found[layout]
            assert candidate.fits and not check_strategy(problem, candidate.strategy)
            assert price(problem, candidate.strategy).step_time_s == pytest.approx(
                candidate.step_time_s, rel=1e-12
            )
            ratios.append(candidate.step_time_s / best_s)
        elif np.isfinite(best_s):
            ratios.append(np.inf)
    return ratios


@pytest.mark.parametrize(
    ("kinds", "recompute", "target", "cases", "most_layers"),
    [
        (1, "auto", "megatron", 100, 14),
        (1, "auto", "mindspeed@2.0.0", 60, 14),
        (3, "auto", "megatron", 120, 12),
        (2, "auto", "megatron@0.12", 30, 14),
        (2, "auto", "megatron@0.8", 10, 12),
        (1, "per-stage", "megatron", 30, 8),
        (3, "per-stage", "megatron", 60, 8),
    ],
)
def test_1f1b_equals_brute_force(kinds, recompute, target, cases, most_layers):
    space, ratios = replace(EVERYTHING, recompute=recompute), []
    for seed in range(cases):
        rng = random.Random(seed)
        devices = rng.choice([2, 3, 4, 4, 6] if recompute == "auto" else [2, 3, 4])
        layers = rng.randint(devices, most_layers) if "0." not in target else 12
        problem = tight(random_problem(seed, kinds, layers, devices, target), space, seed)
        found = ratios_to_brute_force(problem, space)
        assert found == pytest.approx([1.0] * len(found), rel=1e-9), seed
        ratios += found
    assert len(ratios) > 2 * cases


def interleaved_cases(count, most_layers, recompute="auto"):
    for seed in range(count):
        rng = random.Random(seed)
        pp, vpp = rng.choice([(2, 2), (2, 2), (2, 3), (3, 2)])
        problem = random_problem(seed, rng.choice([1, 2, 3]), rng.randint(pp * vpp, most_layers), pp)
        problem = replace(problem, job=replace(problem.job, global_batch=pp * rng.choice([2, 4, 16])))
        space = replace(EVERYTHING, pp=(pp,), vpp=(vpp,), recompute=recompute)
        yield tight(problem, space, seed), space


@pytest.mark.parametrize(("recompute", "most_layers"), [("auto", 16), ("per-stage", 9)])
@pytest.mark.thorough
def test_interleaved_is_within_one_percent_of_brute_force(recompute, most_layers):
    for problem, space in interleaved_cases(60, most_layers, recompute):
        assert max(ratios_to_brute_force(problem, space), default=1) < 1.01


@pytest.mark.thorough
def test_the_method_for_large_interleaved_models_comes_near_on_small_ones(monkeypatch):
    monkeypatch.setattr(listed, "FEW", 0)
    monkeypatch.setattr(polish, "_TRY_ALL_UP_TO", 0)
    ratios = [r for case in interleaved_cases(40, 16) for r in ratios_to_brute_force(*case)]
    assert min(ratios) > 1 - 1e-9
    assert np.mean(np.array(ratios) < 1.01) > 0.95


@pytest.mark.parametrize("seed", range(25))
def test_pruning_keeps_the_best_layouts(seed):
    space = Space(vpp=(1,) if seed % 2 else (), keep=None, alternatives=0)
    problem = tight(random_problem(seed, 1 + seed % 3, 10 + seed, 12), space, seed)
    everything, few = search(problem, space), search(problem, replace(space, keep=4))
    times, exact = [c.step_time_s for c in everything.candidates], 4 if space.vpp else 1
    assert [c.step_time_s for c in few.candidates[:exact]] == pytest.approx(times[:exact], rel=1e-9)
    assert len(few.candidates) + len(few.rejections) == len(everything.candidates) + len(
        everything.rejections
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_deep_model_of_one_kind_gets_the_split_of_the_general_method(seed, monkeypatch):
    """Too deep for brute force, and deep enough for whole ranges of recompute counts to be ruled out."""
    space = replace(EVERYTHING, zero=(0,))
    problem = tight(random_problem(seed, 1, 60 + 5 * seed, 6), space, seed)

    def times():
        return {c.strategy.layout: c.step_time_s for c in search(problem, space).candidates}

    monkeypatch.setattr("pipeline.search.split.solver._FEW_CELLS", 2000)
    by_ranges = times()
    monkeypatch.setattr(Solver, "_uniform", False)
    assert by_ranges == pytest.approx(times(), rel=1e-9)
