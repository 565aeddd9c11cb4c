"""Precision, optimizers, topology, dispatchers, recompute by module and offload, in `simulate`."""

from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.analytic.estimate import estimate_profile
from pipeline.analytic.parameters import count_parameters
from pipeline.frameworks.priced_only import MegatronLegacy
from pipeline.planning.constants import shipped_constants
from pipeline.planning.links import by_domain
from pipeline.planning.options import PlanRequest
from pipeline.spec.curves import LinkPoint
from pipeline.spec.errors import InputError
from pipeline.spec.problem import Job
from pipeline.spec.profile import Sharding
from pipeline.store.store import Store
from pipeline.workflows.catalog import find_device, find_model
from pipeline.workflows.simulate import run_simulate

LLAMA = {"model": "llama3-8b", "device": "h100-sxm-80gb", "seq_len": 8192, "nodes": 1, "global_batch": 128}
QWEN = {"model": "qwen3-235b-a22b", "seq_len": 4096, "nodes": 8, "global_batch": 1024, "ep": 32, "zero": 1}


@pytest.fixture
def price(home):
    return lambda **options: run_simulate(Store(home), PlanRequest(**LLAMA | options)).candidate


def state_bytes(stage):
    return stage.weight_bytes + stage.gradient_bytes + stage.optimizer_bytes


@pytest.mark.parametrize(
    ("options", "each"),
    [
        # Megatron-LM's dist_optimizer.md, at dp 8.
        ({}, 18),
        ({"zero": 1}, 6 + 12 / 8),
        ({"zero": 1, "grad_dtype": "bf16"}, 4 + 16 / 8),
        ({"zero": 1, "dtype": "fp16"}, 4 + 16 / 8),
        ({"zero": 1, "dtype": "fp32"}, 8 + 8 / 8),
        # A 16-bit remainder of the master weight and two 16-bit moments.
        ({"zero": 1, "optimizer": "adam-bf16"}, 6 + 6 / 8),
        ({"zero": 1, "offload": "optimizer"}, 6),
    ],
)
def test_bytes_of_state_per_parameter(price, options, each):
    parameters = count_parameters(find_model("llama3-8b")).total
    assert state_bytes(price(**options).stages[0]) == pytest.approx(each * parameters, rel=1e-4)


def test_muon_keeps_one_moment_for_the_layers_and_takes_longer(price):
    counted = count_parameters(find_model("llama3-8b"))
    in_layers = counted.total - counted.by_part["embedding"] - counted.by_part["head"]
    adam, muon = price().stages[0], price(optimizer="muon").stages[0]
    assert adam.optimizer_bytes - muon.optimizer_bytes == pytest.approx(4 * in_layers, rel=1e-4)
    assert muon.optimizer_s > 2 * adam.optimizer_s


def test_fp8_gains_what_nvidia_measured(price):
    # dgxc-benchmarking 24.12: 13,885 against 10,256 tokens/s.
    wide, low = (price(cp=2, zero=1, overlap=True, precision=name) for name in ("bf16", "fp8-delayed"))
    assert wide.step_time_s / low.step_time_s == pytest.approx(1.354, rel=0.06)
    assert low.stages[0].activation_bytes < wide.stages[0].activation_bytes


def test_low_copies_come_on_top_of_weights_that_are_not_gathered(price):
    gathered, beside = (price(precision="fp8", zero=zero).stages[0].weight_bytes for zero in (1, 0))
    assert gathered == price().stages[0].weight_bytes < beside


def test_a_published_fp8_layout_fits_and_takes_its_time(home):
    script = Path(__file__).parents[1] / "launch" / "cases" / "fp8_70b.sh"
    found = run_simulate(Store(home), PlanRequest(script=script, device="h100-sxm-80gb")).candidate
    assert found.fits
    assert found.step_time_s == pytest.approx(19.7, rel=0.08)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "mxfp8"}, "no units for mxfp8"),
        ({"precision": "fp8", "device": "a100-sxm-80gb"}, "Use --precision bf16"),
        ({"precision": "fp8", "dtype": "fp32"}, "16-bit weights"),
        ({"cuda_graphs": "partial:atn"}, "Unknown --cuda-graphs"),
        ({"recompute_modules": "mpl"}, "Unknown --recompute-modules"),
        ({"recompute_modules": "mlp", "recompute": "full"}, "Drop one"),
        ({"recompute_modules": "mla_up_proj"}, "latent attention"),
        ({"dispatcher": "deepep"}, "with experts"),
        ({"offload": "weights"}, "Unknown --offload"),
    ],
)
def test_what_cannot_run_is_refused(price, options, words):
    with pytest.raises(InputError, match=words):
        price(**options)


def test_sequence_parallelism_is_slightly_faster_as_korthikanti_measured():
    """Table 4 of arXiv 2205.05198: a layer of the 22B model takes 19.6 ms, and 19.0 ms with it."""
    sizes = {"hidden": 6144, "ffn_hidden": 24576, "heads": 64, "kv_heads": 64, "head_dim": 96}
    model = replace(find_model("opt-13b"), **sizes, hidden_dropout=True, attention_dropout=True)
    device = find_device("a100-sxm-80gb")
    profile = estimate_profile(
        model,
        device,
        2048,
        attention="unfused",
        shardings=[Sharding(8, sp, etp=8) for sp in (False, True)],
        micro_batches=[4],
        efficiency=shipped_constants().efficiency(device, MegatronLegacy),
        links=False,
    )
    plain, sp = (s.cost.forward_us + s.cost.backward_us for s in profile.samples if s.block == "layer")
    assert plain == pytest.approx(19_600, rel=0.1)
    assert 0.9 < sp / plain < 1


def test_sequence_parallelism_costs_no_more_than_a_few_percent_on_hopper(price):
    plain, sp = (price(nodes=8, tp=8, sp=on, zero=1).step_time_s for on in (False, True))
    assert sp == pytest.approx(plain, rel=0.03)


def test_flat_fsdp_pays_a_latency_for_each_rank(price):
    speeds = [price(nodes=n, global_batch=8 * n, zero=3).tokens_per_device_s for n in (8, 128, 2048)]
    assert speeds[1] < 0.92 * speeds[0]
    assert speeds[2] < 0.3 * speeds[0]


def test_a_group_inside_a_domain_uses_nvlink_across_hosts(price, tmp_path):
    hosts = tmp_path / "hosts.toml"
    hosts.write_text('base = "gb200-nvl72"\nnvlink_domain = 4\n')
    job = QWEN | {"nodes": 16, "dispatcher": "alltoall", "micro_batch": 4}
    rack, apart = (price(**job, device=device) for device in ("gb200-nvl72", str(hosts)))
    assert apart.step_time_s > 2 * rack.step_time_s


@pytest.mark.parametrize(("nodes", "domain"), [(1, 4), (8, 32), (18, 72), (36, 72), (32, 64), (24, 64)])
def test_a_job_takes_whole_racks_or_64_of_each(home, nodes, domain):
    request = PlanRequest(**LLAMA | {"device": "gb200-nvl72", "nodes": nodes, "global_batch": 4 * nodes})
    job = run_simulate(Store(home), request).problem.job
    assert (job.devices_per_node, job.domain) == (4, domain)


def test_a_benchmark_over_the_hosts_of_one_rack_is_not_taken_for_the_network():
    points = [LinkPoint("all_reduce", 4 * hosts, hosts, 2**30, 1e3, 1, 0.0, "measured") for hosts in (2, 32)]
    job = Job(64, 4, 256, 4096, 2**40, nvlink_domain=64)
    assert [(point.ranks, point.nodes) for point in by_domain(tuple(points), job)] == [(8, 1), (128, 2)]


def test_dispatchers_and_expert_overlap_across_the_network(price):
    times = {name: price(**QWEN, dispatcher=name).step_time_s for name in ("allgather", "alltoall", "deepep")}
    assert times["deepep"] < 0.85 * min(times["alltoall"], times["allgather"])
    overlapped = price(**QWEN, dispatcher="deepep", ep_overlap=True)
    assert 0.5 * times["deepep"] < overlapped.step_time_s < 0.9 * times["deepep"]
    assert overlapped.peak_memory_bytes > price(**QWEN).peak_memory_bytes


def test_cuda_graphs_help_only_where_the_host_is_the_limit(price):
    def gain(**job):
        return price(**job).step_time_s / price(**job, cuda_graphs="full").step_time_s

    assert gain(device="b200-sxm-180gb", seq_len=1024, tp=8, sp=True) > 2
    assert gain() == pytest.approx(1, abs=0.01)


def test_recomputing_the_mlp_drops_its_inner_activations(price):
    plain, rerun = price().stages[0], price(recompute_modules="mlp").stages[0]
    # For each token and layer: gate, up and their product, in 16 bits.
    assert plain.activation_bytes - rerun.activation_bytes == 32 * 8192 * 3 * 14336 * 2
    assert 0.55 < rerun.recompute_s / plain.forward_s < 0.7


def test_moe_takes_in_the_modules_inside_it(price):
    alone, both = (price(**QWEN, recompute_modules=names) for names in ("moe", "moe_act+MOE"))
    assert (alone.step_time_s, alone.peak_memory_bytes) == (both.step_time_s, both.peak_memory_bytes)


def test_offloaded_activations_cost_what_the_host_link_cannot_hide(price):
    def slowdown(device):
        kept, moved = (price(device=device, offload=what) for what in ("none", "activations"))
        assert 0.5 < moved.stages[0].activation_bytes / kept.stages[0].activation_bytes < 0.7
        return moved.step_time_s / kept.step_time_s

    assert slowdown("b200-sxm-180gb") > 1.5
    assert 1.02 < slowdown("gb200-nvl72") < 1.15


def test_the_range_is_wider_for_experts_and_for_borrowed_rates(price):
    def width(**job):
        found = price(**job)
        return found.step_time_high_s / found.step_time_low_s

    assert width() < min(width(**QWEN), width(device="l40s-48gb"))
