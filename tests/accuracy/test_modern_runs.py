"""The runs of 2024 to 2026. They are in the fit, so these ceilings only guard against change."""

import csv
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from pipeline.accuracy.prediction import predict
from pipeline.accuracy.scoring import summarise
from pipeline.analytic.block_cost import BlockPricer
from pipeline.analytic.mlp import add_experts
from pipeline.analytic.table import Table, Work
from pipeline.planning.constants import default_efficiency, shipped_constants
from pipeline.spec.kernels import Kernels
from pipeline.spec.model import Experts
from pipeline.spec.profile import Sharding
from pipeline.store.store import Store
from pipeline.workflows.accuracy import RunsRequest, validate_runs
from pipeline.workflows.catalog import find_device, find_model

MEGATRON = ("megatron-core", "megatron-bridge", "nemo")


@pytest.fixture(scope="module")
def validation(data, tmp_path_factory):
    return validate_runs(Store(tmp_path_factory.mktemp("home")), RunsRequest(data / "runs" / "modern.csv"))


@pytest.fixture(scope="module")
def pretraining(validation):
    runs = [one for one in validation.scored if one.run.setup.framework in MEGATRON]
    return [one for one in runs if one.run.setup.task == "pretrain"]


def test_every_row_is_priced_and_every_column_read(validation, pretraining):
    assert [one.reason for one in pretraining if one.prediction is None] == []
    assert not [notice for notice in validation.notices if "column" in notice]


@pytest.mark.parametrize(("has_experts", "most_median"), [(False, 0.035), (True, 0.06)])
def test_step_times_and_their_ranges(pretraining, has_experts, most_median):
    runs = [one for one in pretraining if bool(one.run.setup.widths.experts) == has_experts]
    timed = [(one.prediction.candidate, one.run.measured.step_time_s) for one in runs if one.time_error]
    assert summarise(one.time_error for one in runs).median <= most_median
    assert 0.8 <= fmean(ours.step_time_low_s <= took <= ours.step_time_high_s for ours, took in timed) <= 0.95


def test_runs_that_ran_are_said_to_fit(validation):
    ran = [
        one.prediction.fits for one in validation.scored if one.prediction and one.run.measured.status == "ok"
    ]
    assert fmean(ran) >= 0.97


def test_the_fit_prices_runs_as_validate_does(pretraining, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments" / "accuracy")
    from batch import Batch

    del sys.modules["batch"]
    for one in pretraining[::7]:
        batch = Batch(one.run)
        values = {
            name: np.full(2, value) for name, value in shipped_constants().values(batch.framework).items()
        }
        ours = [found.step_time_s for found in batch.predictions(values)]
        assert ours == pytest.approx([predict(one.prediction.case).step_time_s] * 2, rel=1e-9)


def test_dispatchers_compare_as_in_megatrons_layer_benchmark(data):
    """One MoE layer on 8 H100s, not in the fit. Timed alone it is quicker, so ratios are compared."""
    device, ratios = find_device("h100-sxm-80gb"), {}
    for row in csv.DictReader((data / "kernels" / "moe-layer-training.csv").read_text().splitlines()):
        sizes = (
            row[name] or 0 for name in ("experts", "top_k", "expert_ffn_hidden", "shared_expert_ffn_hidden")
        )
        experts, kernels = Experts(*map(int, sizes)), Kernels(precision=row["dtype"])
        model = replace(find_model("mixtral-8x7b"), hidden=int(row["hidden"]), experts=experts)
        table = Table(Work(1, 4096, Sharding(ep=8), kernels=kernels), 4096)
        add_experts(table, model, experts)
        cost = BlockPricer(device, "bf16", kernels, default_efficiency(device), 8, True).block_cost(table)
        ours_us = getattr(cost, f"{row['dispatcher']}_us", cost.forward_us + cost.backward_us)
        ratio = ours_us / (float(row["forward_us"]) + float(row["backward_us"]))
        assert ratio / ratios.setdefault((row["dtype"], row["hidden"]), ratio) == pytest.approx(1, abs=0.15)
