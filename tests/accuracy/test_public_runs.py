"""Fails when predictions of the public runs get worse.

These are the runs that the constants were fitted to, so the ceilings guard against change; the errors on
runs left out of the fit are in docs/accuracy.md. Each source has its own ceilings, since errors cancel in
a mean. Lower a ceiling when the model improves.
"""

import random
from dataclasses import replace
from statistics import fmean, median

import pytest

from pipeline.accuracy.calibration import Observation, fit_corrections
from pipeline.accuracy.prediction import predict
from pipeline.accuracy.scoring import Scored, mean_regret, score_sources, summarise
from pipeline.analytic.estimate import estimate_profile
from pipeline.frameworks.priced_only import MegatronLegacy
from pipeline.ingest.aceso import read_aceso
from pipeline.ingest.reader import Hints
from pipeline.planning.calibrated import corrected
from pipeline.planning.constants import shipped_constants
from pipeline.store.store import Store
from pipeline.workflows.accuracy import RunsRequest, validate_runs
from pipeline.workflows.catalog import find_device, find_model

# The median and the 90th percentile of the error in step time.
TIME_CEILINGS = {
    "ascend-modellink": (0.119, 0.24),
    "bigscience": (0.046, 0.17),
    "megatron-selene": (0.022, 0.05),
    "moe-modelzoo": (0.133, 0.69),
    "mosaicml": (0.032, 0.07),
    "nanotron": (0.073, 0.7),
    "nvidia-dgxc": (0.041, 0.06),
    "simumax": (0.051, 0.09),
    "vtrain-multi": (0.055, 0.22),
    "vtrain-single": (0.058, 0.2),
}
REGRET_CEILINGS = {"bigscience": 0.03, "nanotron": 0.01, "vtrain-multi": 0.01, "vtrain-single": 0.043}


@pytest.fixture(scope="module")
def scored(data, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("home"))
    return validate_runs(store, RunsRequest(data / "runs" / "training.csv")).scored


@pytest.fixture(scope="module")
def scores(scored):
    return {score.source: score for score in score_sources(scored)}


@pytest.mark.parametrize("source", TIME_CEILINGS)
def test_step_times(scores, source):
    score, (most_median, most_p90) = scores[source], TIME_CEILINGS[source]
    assert score.priced == score.runs
    assert score.time.median <= most_median
    assert score.time.p90 <= most_p90


@pytest.mark.parametrize("source", REGRET_CEILINGS)
def test_our_pick_is_near_the_measured_best(scores, source):
    assert mean_regret(scores[source].sweeps) <= REGRET_CEILINGS[source]


def test_fit_verdicts_are_right_and_err_toward_does_not_fit(scores):
    score = scores["nanotron"]
    assert score.verdict_accuracy >= 0.97
    assert score.wrong_fits <= score.wrong_does_not_fit


@pytest.mark.parametrize("group", [(False, False), (True, False), (False, True)], ids=["dense", "moe", "cp"])
def test_allocated_memory(scored, group):
    errors = summarise(
        one.memory_error
        for one in scored
        if one.run.source == "simumax" and (bool(one.run.setup.widths.experts), one.run.setup.cp > 1) == group
    )
    assert errors.median <= 0.01
    assert errors.p90 <= 0.02


def test_eight_runs_calibrate_a_source(scored):
    medians = []
    for source in ("bigscience", "mosaicml", "simumax", "vtrain-multi", "vtrain-single"):
        timed = [one for one in scored if one.run.source == source and one.time_error is not None]
        # A cluster a quarter slower than the one that the constants know.
        drawn = [
            Scored(
                replace(run, measured=run.measured._replace(step_time_s=1.25 * run.measured.step_time_s)),
                known,
            )
            for run, known, *_ in random.Random(0).sample(timed, min(len(timed), 60))
        ]
        by = fit_corrections([Observation(one.prediction, one.run.measured) for one in drawn[:8]]).corrections
        cases = [(one.run, one.prediction.case) for one in drawn[8:]]
        after = [Scored(run, predict(case, corrected(case.problem.runtime, by))) for run, case in cases]
        medians.append(summarise(one.time_error for one in after).median)
    assert fmean(medians) <= 0.05


def test_runs_from_a_measured_profile(cli, data):
    folder = data / "native" / "opt350m-gh200"
    cli("ingest", folder)
    summary = cli("validate", folder / "runs.csv", "--profile", "opt350m-gh200", "--json").json["summary"]
    assert summary["priced"] == 15
    assert summary["mean_median_time_error"] <= 0.06


def test_a_generation_that_the_fit_never_saw(data):
    """Aceso's layers of a 13B GPT on V100s, against the estimate."""
    (profile,) = [one for one in read_aceso(data / "aceso", Hints()) if one.info.layers == 40]
    model = replace(find_model("opt-13b"), hidden_dropout=True, attention_dropout=True)
    device, errors = find_device("v100-sxm-32gb"), []
    for block, setting, batch, seq_len, cost in profile.samples:
        if block == "layer" and cost:
            efficiency = shipped_constants().efficiency(device, MegatronLegacy)
            estimate = estimate_profile(
                model,
                device,
                seq_len,
                shardings=[setting],
                micro_batches=[batch],
                efficiency=efficiency,
                links=False,
            )
            (ours,) = [sample.cost for sample in estimate.samples if sample.block == "layer"]
            errors.append(
                abs((ours.forward_us + ours.backward_us) / (cost.forward_us + cost.backward_us) - 1)
            )
    assert median(errors) <= 0.15


@pytest.mark.parametrize(
    ("plan", "least", "most"),
    [
        ("llama3.1-405b 2048 8192 2048 --tp 8 --sp --pp 16 --vpp 8 --overlap", 0.35, 0.60),
        ("deepseek-v3 256 4096 15360 --pp 16 --ep 64", 0.15, 0.45),
    ],
)
def test_the_largest_published_runs_get_a_believable_mfu(cli, plan, least, most):
    model, nodes, seq_len, batch, *layout = plan.split()
    job = ("--model", model, "--nodes", nodes, "--seq-len", seq_len, "--global-batch", batch, "--zero", 1)
    assert least < cli("simulate", "--device", "h100-sxm-80gb", *job, *layout, "--json").json["mfu"] < most
