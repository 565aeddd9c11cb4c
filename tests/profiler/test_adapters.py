"""The torch and megatron adapters on two real CPU ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.ingest.native import read_folder
from pipeline.spec.profile import Sharding
from pipeline.store.store import Store
from pipeline.workflows.profile import ProfileRequest, run_profile
from tests.profiler.tiny import DENSE, MOE, REPEATS, SEQ_LEN, check_contract, model_folder

CASES = ["torch-dense", "torch-moe", "megatron-dense", "megatron-moe"]
WHOLE, TP2, TP2_SP, EP2 = Sharding(), Sharding(2, etp=2), Sharding(2, True, etp=2), Sharding(ep=2)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """A folder with a home, and each case's sweep."""
    root = tmp_path_factory.mktemp("swept")
    models = {"dense": model_folder(root, DENSE, "dense"), "moe": model_folder(root, MOE, "moe")}
    for case in CASES:
        framework, model = case.split("-")
        request = ProfileRequest(
            model=str(models[model]),
            seq_lens=(SEQ_LEN,),
            framework=framework,
            micro_batches=(2,),
            repeats=REPEATS,
            links=case == "torch-dense",
            name=case,
            cluster="desk",
            output=root / case,
        )
        run_profile(Store(root / "home"), request)
    return root


@pytest.fixture(scope="module")
def torchs_word(swept):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += [
        "--nproc-per-node",
        "2",
        Path(__file__).with_name("two_ranks.py"),
        *(swept / c for c in CASES),
    ]
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return {
        case: [json.loads((swept / f"{case}-rank{r}.json").read_text()) for r in (0, 1)] for case in CASES
    }


@pytest.mark.parametrize("case", CASES)
def test_contract(swept, case):
    costs = check_contract(swept / case, case.split("-")[0])
    block = "moe_layer" if "moe" in case else "layer"
    expected = {WHOLE, TP2_SP, EP2} if "moe" in case else {WHOLE, TP2, TP2_SP}
    assert expected <= {sharding for name, sharding, _ in costs if name == block}
    assert costs[block, TP2_SP, 2].weight_bytes < 0.52 * costs[block, WHOLE, 2].weight_bytes
    if "moe" in case:
        whole, half = costs[block, WHOLE, 2], costs[block, EP2, 2]
        assert whole.expert_weight_bytes == 2 * half.expert_weight_bytes == 4 * 3 * 64 * 128 * 4
        # With even routing a rank receives as many tokens as it sends.
        assert half.activation_bytes == pytest.approx(whole.activation_bytes, rel=0.02)


@pytest.mark.parametrize("case", CASES)
def test_weights_and_activations_equal_torchs_memory_tracker(swept, torchs_word, case):
    costs = {sample[:2]: sample.cost for sample in read_folder(swept / case).samples}
    assert len(torchs_word[case][0]) == len(costs)
    for first, second in zip(*torchs_word[case], strict=True):
        cost = costs[first[0][0], Sharding(*first[0][1:6])]
        assert [cost.weight_bytes, cost.activation_bytes] == list(map(max, first[1:3], second[1:3])), first[0]


@pytest.mark.parametrize("case", ["torch-dense", "torch-moe"])
def test_sharded_torch_blocks_compute_what_whole_ones_do(torchs_word, case):
    errors = {str(row[0]): row[3] for rows in torchs_word[case] for row in rows if row[3] is not None}
    assert len(errors) >= 5
    assert max(errors.values()) < 1e-4, errors


def test_links_cover_every_operation_over_a_range_of_sizes(swept):
    links = read_folder(swept / "torch-dense").links
    assert {link.op for link in links} == {
        "send_recv",
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
    }
    assert {(link.ranks, link.nodes, link.assumed) for link in links} == {(2, 1, False)}
    assert max(link.bytes for link in links) == 4096 * min(link.bytes for link in links)


@pytest.mark.parametrize("case", CASES)
def test_a_search_runs_on_the_stored_profile(swept, cli, case):
    options = ["--profile", case, "--nodes", 1, "--devices-per-node", 2, "--global-batch", 8]
    candidates = cli("search", *options, "--home", swept / "home", "--json").json["candidates"]
    assert {1, 2} == {one["tp"] for one in candidates}
    assert {one["ep"] for one in candidates} == ({1, 2} if "moe" in case else {1})
