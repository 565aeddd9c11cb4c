"""What would fit, and the ranking, against trying everything."""

import shlex
from dataclasses import replace

import pytest

from pipeline.analytic.inference import estimate_inference
from pipeline.spec.inference import EngineConstants
from pipeline.store.store import Store
from pipeline.workflows.infer import run_infer
from pipeline.workflows.inference.request import InferRequest
from tests.inference.deployments import deployment_for


@pytest.mark.parametrize(
    "arguments",
    [("--tp", 1), ("--batch", 900), ("--model", "opt-175b", "--device", "t4-pcie-15gb", "--batch", 64)],
)
def test_each_remedy_fits_when_it_is_tried(cli, arguments):
    result = cli("infer", *arguments, "--json").json
    assert not result["fits"]
    assert result["would_fit"]
    for remedy in result["would_fit"]:
        tried = cli("infer", *arguments, *shlex.split(remedy["options"]), "--json").json
        assert tried["fits"]
        assert tried["peak_memory_bytes"] == remedy["peak_memory_bytes"]
    assert "does not fit" in cli("infer", *arguments).out


@pytest.mark.parametrize("rank_by", ["throughput", "cost"])
def test_the_ranking_agrees_with_trying_every_layout_and_batch(rank_by):
    request = InferRequest(seq_len=2000, devices=6, max_ttft_ms=5000, max_tpot_ms=62, rank_by=rank_by, top=99)
    inference = run_infer(Store(), request)
    best = {}
    for tp, pp in [(size, stages) for size in (1, 2, 4) for stages in range(1, 6 // size + 1)]:
        for batch in range(1, 30):
            deployment = replace(deployment_for(seq_len=2000), tp=tp, pp=pp, dp=6 // (tp * pp), batch=batch)
            each = estimate_inference(deployment, EngineConstants(**inference.result["constants"]))
            if each.fits and each.prefill.time_s <= 5 and each.decode.time_s <= 0.062:
                assert batch < 29, "the brute force must reach past the best batch"
                share = deployment.devices if rank_by == "cost" else 1
                best[tp, pp] = max(best.get((tp, pp), (0, 0)), (each.tokens_per_s / share, batch))
    expected = [(*layout, batch) for layout, (_, batch) in sorted(best.items(), key=lambda item: -item[1][0])]
    assert len(expected) > 2
    assert [(row["tp"], row["pp"], row["batch"]) for row in inference.result["ranking"]] == expected


def test_what_is_given_stays_as_given(cli):
    rows = cli("infer", "--devices", 16, "--tp", 4, "--batch", 5, "--json").json["ranking"]
    assert {(row["tp"], row["batch"]) for row in rows} == {(4, 5)}
    assert {(row["pp"], row["dp"]) for row in rows} == {(1, 4), (2, 2), (3, 1), (4, 1)}


def test_an_empty_ranking_names_the_nearest_miss(cli):
    assert "tpot_ms" in cli("infer", "--devices", 8, "--max-tpot-ms", 1, code=1).err
    assert "It would with --tp 2 --pp 1" in cli("infer", "--devices", 1, code=1).err
    assert "need 8 devices" in cli("infer", "--devices", 4, "--tp", 8, code=2).err


def test_targets_alone_judge_the_given_layout(cli):
    result = cli("infer", "--max-tpot-ms", 1, "--max-ttft-ms", 9000, "--json").json
    assert result["missed_targets"] == ["tpot_ms"]
