"""Against what Tinker's own search returned for the shared profiles."""

import csv
from functools import cache

import pytest

from pipeline.curves.derive import derive_curves
from pipeline.ingest.reader import Hints
from pipeline.ingest.tinker import read_tinker
from pipeline.planning.options import PlanRequest
from pipeline.search.cost import price
from pipeline.search.search import search
from pipeline.spec.problem import Space
from pipeline.spec.strategy import Layout, Strategy
from pipeline.spec.units import MIB
from pipeline.store.profiles import save_profile
from pipeline.store.store import Store
from pipeline.workflows.resolve import resolve


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    """Each row, with the job as the commands would resolve it and Tinker's strategy."""
    store = Store(tmp_path_factory.mktemp("home"))

    @cache
    def problem(name, nodes, batch, limit):
        profile = read_tinker(data / "tinker" / name, Hints())
        saved = save_profile(store, profile, derive_curves(profile))
        request = PlanRequest(
            profile=saved.profile_id, nodes=nodes, global_batch=int(batch), memory_limit=f"{limit}MiB"
        )
        return resolve(store, request).problem

    def strategy(row):
        sizes = {axis: int(row[axis]) for axis in ("tp", "pp", "dp", "micro_batch", "zero")}
        split = tuple(map(int, row["layers_per_stage"].split(",")))
        counts = (max(split) * (row["recompute"] == "full"),) * len(split)
        return Strategy(Layout(sp=row["sp"] == "1", etp=sizes["tp"], **sizes), split, counts)

    with (data / "tinker" / "reference.csv").open() as file:
        job = ("profile", "nodes", "global_batch", "memory_limit_mib")
        return [(row, problem(*(row[key] for key in job)), strategy(row)) for row in csv.DictReader(file)]


def test_every_row_is_priced_as_tinker_prices_it(reference):
    assert len(reference) == 110
    for row, problem, strategy in reference:
        found = price(problem, strategy)
        assert found.pipeline_time_s == pytest.approx(float(row["pipeline_time_ms"]) / 1e3, rel=0.02), row
        if row["profile"].startswith("dense"):
            assert found.fits, row
            if row["recompute"] == "none":
                assert found.peak_memory_bytes / MIB == pytest.approx(
                    float(row["peak_memory_mib"]), rel=0.05
                ), row


def test_our_best_is_never_slower_than_any_of_tinkers(reference):
    best = cache(lambda index: search(reference[index][1], Space()).candidates[0])
    for index, (row, problem, strategy) in enumerate(reference):
        if row["profile"].startswith("dense"):
            ours = best(index - int(row["rank"]) + 1)
            assert ours.step_time_s <= price(problem, strategy).step_time_s * (1 + 1e-12), row


def test_per_stage_recompute_gains_a_tenth_where_memory_is_tight(reference):
    _, problem, tinkers = next(case for case in reference if case[0]["memory_limit_mib"] == "50000")
    freed, shared = search(problem, Space(recompute="per-stage")).candidates[0], search(problem, Space())
    assert freed.fits and freed.step_time_s < 0.9 * price(problem, tinkers).step_time_s
    gain = 1 - freed.step_time_s / shared.candidates[0].step_time_s
    assert any("per-stage" in note and f"{gain:.1%}" in note for note in shared.notes)
