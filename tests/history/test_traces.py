"""Faults planted in made-up GPU traces must be named, and noise must not."""

import os
import subprocess
import sys

import pytest

from pipeline.history.kernels import kernel_series
from pipeline.spec.rates import KernelSample
from tests.ingest.traces import KERNELS_US, STEP_US, write_job

MATMUL, ATTENTION, TRITON = KERNELS_US


@pytest.fixture
def compare(cli, tmp_path):
    def run(code, **changes):
        cli("ingest", write_job(tmp_path / "old"), write_job(tmp_path / "new", seed=10, **changes))
        document = cli("compare", "old", "new", "--fail-above", "5%", "--json", code=code).json
        assert sum(each["change_s"] for each in document["contributions"]) == pytest.approx(
            document["total_change_s"]
        )
        return document

    return run


def test_noise_and_renumbered_kernels_are_no_change(compare):
    document = compare(0, kernels_us={name.replace("_7", "_9"): us for name, us in KERNELS_US.items()})
    assert (document["kernels"], document["awaited_rank"]) == ([], None)
    assert document["within_spread_s"] == document["total_change_s"]


def test_kernels_that_appeared_vanished_or_slowed_are_listed(compare, cli):
    document = compare(1, kernels_us={MATMUL: 4200, "fmha_cutlassF_bf16": 1700, TRITON: 500})
    changes = [(each["term"], each["change_s"]) for each in document["contributions"][:2]]
    assert changes == [
        ("attention", pytest.approx(0.0021, rel=0.02)),
        ("matmul", pytest.approx(0.0006, rel=0.05)),
    ]
    assert [each["verdict"] for each in document["kernels"]] == ["appeared", "vanished", "slower"]
    assert "fmha_cutlassF_bf16 appeared" in cli("compare", "old", "new").out


def test_a_slow_rank_is_named_and_the_waiting_is_not_blamed(compare, cli):
    document = compare(
        1, wait_us=3000, by_rank={2: {"wait_us": 0, "kernels_us": KERNELS_US | {MATMUL: 5000}}}
    )
    assert (document["awaited_rank"], document["contributions"][0]["term"]) == (2, "matmul")
    assert document["after"]["awaited"]["wait_s"] == pytest.approx(0.003, rel=0.01)
    for names in (["new"], ["new:0", "new:2"]):
        assert cli("compare", *names).out.startswith("The other ranks wait for rank 2")


def test_a_starved_device_names_what_the_host_was_doing(compare):
    document = compare(1, loading_us=2000)
    assert (document["contributions"][0]["term"], document["total_change_s"]) == (
        "idle",
        pytest.approx(0.002, rel=0.02),
    )
    assert "DataLoader" in document["kernels"][0]["kernel"]


def test_a_trace_is_set_beside_its_plan(cli, tmp_path):
    job = "--model llama3-8b --device h100-sxm-80gb --seq-len 4096 --nodes 1 --global-batch 8 --micro-batch 1"
    search = cli("search", *job.split(), "--tp", 1, "--cp", 1, "--pp", 1, "--zero", 1, "--json").json
    cli("ingest", write_job(tmp_path / "job", [0], 8), "--name", "job", "--candidate", "last")
    terms = cli("compare", "job", "--json").json["predicted_vs_measured"][0]["terms"]
    assert [1e6 * term["measured_s"] for term in terms[:4]] == pytest.approx(
        [5500, 11000, 700, 300], rel=0.003
    )
    assert sum(term["measured_s"] for term in terms) == pytest.approx(STEP_US / 1e6, rel=0.003)
    assert sum(term["predicted_s"] for term in terms) == pytest.approx(search["candidates"][0]["step_time_s"])


def test_traces_give_a_cluster_its_kernel_rates_and_links(cli, tmp_path):
    for cluster, scale in (("east", 1), ("west", 1.5)):
        kernels_us = KERNELS_US | {MATMUL: 3200 * scale}
        folder = write_job(tmp_path / f"on-{cluster}", [0, 1], 8, kernels_us=kernels_us, link_scale=scale**2)
        cli("ingest", folder, "--cluster", cluster)
    document = cli("compare", "east", "west", "--json").json
    ratios = [(each["kernel"], each["ratio"]) for each in document["kernels"]]
    assert ratios == [("matmul", pytest.approx(1.5, rel=0.01))]
    assert [each["ratio"] for each in document["links"]] == [pytest.approx(2.25, rel=0.01)]
    job = "--model llama3-8b --device h100-sxm-80gb --seq-len 4096 --nodes 1 --global-batch 8 --zero 1 --json"
    plain, east, west = (
        cli("simulate", *job.split(), *cluster).json
        for cluster in ((), ("--cluster", "east"), ("--cluster", "west"))
    )
    assert 1.2 < west["pipeline_time_s"] / east["pipeline_time_s"] < 1.5
    assert west["gradient_sync_s"] / east["gradient_sync_s"] == pytest.approx(2.25, rel=0.05)
    assert not any("on-east" in note or "on-west" in note for note in plain["notes"])


def test_products_of_other_shapes_are_compared_through_their_rates():
    def products(sides, flops_per_s):
        return [KernelSample("matmul", "bf16", 1, n, n, n, 2e6 * n**3 / flops_per_s) for n in sides]

    [series] = kernel_series(products((4096, 8192), 700e12), products((5120, 10240), 500e12), [])
    assert series.overall.change == pytest.approx(0.4, abs=0.02)


def test_an_operation_planted_in_real_training_on_the_cpu_is_named(cli, tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0)
    adam, batch = torch.optim.Adam(model.parameters()), torch.randn(64, 4, 64)
    for name in ("plain", "sorting"):
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
        with torch.profiler.profile(schedule=schedule, record_shapes=True) as profile:
            for _ in range(4):
                output = model(batch)
                if name == "sorting":
                    output.detach().flatten().repeat(30).sort()
                output.sum().backward()
                adam.step()
                profile.step()
        profile.export_chrome_trace(str(tmp_path / f"{name}.json"))
        cli("ingest", tmp_path / f"{name}.json")
    document = cli("compare", "plain", "sorting", "--json").json
    assert "aten::sort" in [each["kernel"] for each in document["kernels"] if each["verdict"] == "appeared"]
    assert {"matmul", "attention", "optimizer"} <= {each["kernel_class"] for each in document["classes"]}


TWO_RANKS = """
import os, sys, time, torch
folder, rank = sys.argv[1], int(os.fork() == 0)
torch.distributed.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
schedule = torch.profiler.schedule(wait=0, warmup=2, active=3, repeat=1)
with torch.profiler.profile(schedule=schedule) as profile:
    for _ in range(5):
        with torch.profiler.record_function("load_batch"):
            time.sleep(0.4 * rank)
        model(torch.randn(8, 64)).sum().backward()
        profile.step()
profile.export_chrome_trace(f"{folder}/rank{rank}_trace.json")
os._exit(os.wait()[1] > 0 if rank == 0 else 0)
"""


def test_a_slow_rank_in_real_training_on_the_cpu_is_named(cli, tmp_path):
    pytest.importorskip("torch")
    (folder := tmp_path / "job").mkdir()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", TWO_RANKS, folder], env=environment, check=True, timeout=300)
    cli("ingest", folder)
    late = cli("compare", "job", "--json").json["after"]["awaited"]
    assert (late["rank"], late["kernel_class"], late["kernel"]) == (1, "idle", "load_batch")
