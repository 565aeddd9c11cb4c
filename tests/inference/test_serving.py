"""Continuous batching: the steady state against a simulated scheduler, the ranking, and the commands."""

import random
import re
import shlex
import subprocess
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from pipeline.accuracy.inference_engines import preset_constants
from pipeline.analytic.serving import Replica, estimate_serving
from pipeline.analytic.serving_sizing import Layout, fitting_replica, serving_layouts
from pipeline.analytic.serving_steps import StepCosts, experts_reached, step_costs, step_parts
from pipeline.spec.serving import Service, ServingConstants
from pipeline.store.inference import list_inferences
from pipeline.store.store import Store
from pipeline.tracking.inference import inference_record
from pipeline.workflows.catalog import find_device
from tests.inference.deployments import deployment_for

CONSTANTS = preset_constants(ServingConstants)["vllm"]
LENGTHS = ("--seq-len", 2000, "--generate-len", 500)


def deployment(model="llama3-8b", device="h100-sxm-80gb", **options):
    return deployment_for(
        model=model, device=device, **{"tp": 1, "seq_len": 2000, "generate_len": 100, **options}
    )


def infer(cli, model, device, *arguments):
    return cli("infer", "--model", model, "--device", device, *LENGTHS, *arguments, "--json").json


def scheduled(service, room, constants):
    """Runs an engine's loop step by step, for clients whose lengths vary around the means."""
    chance, costs, served = random.Random(0), step_costs(service.deployment), service.deployment
    now, finished = 0.0, []

    def request():
        new = chance.randint(served.generate_len // 2, served.generate_len * 3 // 2)
        return {"sent": now, "prompt": served.seq_len, "new": new, "left": new}

    requests = [request() for _ in range(service.concurrency)]
    while len(finished) < 14 * service.concurrency:
        decoding = [each for each in requests[:room] if not each["prompt"]]
        budget, reading = service.step_tokens, []
        for each in (each for each in requests[:room] if each["prompt"]):
            taken = min(budget, each["prompt"])
            each["prompt"], budget = each["prompt"] - taken, budget - taken
            reading += [each] * (not each["prompt"])
        tokens = service.step_tokens - budget
        decoding = decoding if service.mixes_prefill or not tokens else []
        now += sum(step_parts(costs, constants, len(decoding), tokens, len(decoding) + tokens).values())
        for each in decoding + reading:
            each.setdefault("first", now)
            each["left"] -= 1
            if not each["left"]:
                finished.append(each | {"done": now})
        requests = [each for each in requests if each["left"]]
        requests += [request() for _ in range(service.concurrency - len(requests))]
    late = finished[3 * service.concurrency :]
    return (
        fmean(each["first"] - each["sent"] for each in late),
        sum(each["done"] - each["first"] for each in late) / sum(each["new"] - 1 for each in late),
        sum(each["new"] for each in late) / (now - late[0]["done"]),
    )


@pytest.mark.parametrize(
    ("concurrency", "changes", "options"),
    [
        (1, {}, {}),
        (24, {}, {}),
        (24, {"mixes_prefill": False}, {}),
        (8, {"step_tokens": 512}, {}),
        (24, {}, {"model": "qwen3-30b-a3b"}),
        (30, {}, {"memory_limit": "19GiB"}),
    ],
)
def test_the_steady_state_is_that_of_a_scheduler(concurrency, changes, options):
    constants = CONSTANTS._replace(request_overhead_ms=0, waiting_steps=0, burst_share=0)
    service = Service(deployment(**options), concurrency, **changes)
    estimate = estimate_serving(service, constants)
    assert (estimate.running < concurrency) == ("memory_limit" in options)
    ttft_s, tpot_s, tokens_per_s = scheduled(service, estimate.capacity, constants)
    assert estimate.tpot_s == pytest.approx(tpot_s, rel=0.05)
    assert estimate.tokens_per_s == pytest.approx(tokens_per_s, rel=0.08)
    assert estimate.ttft_s == pytest.approx(ttft_s, rel=0.2)


@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_the_experts_reached_are_those_of_sampled_routing(tokens):
    chance, evenness = np.random.default_rng(0), 2.0
    reached = [
        len(
            {
                expert
                for _ in range(tokens)
                for expert in chance.choice(256, 4, False, popularity / popularity.sum())
            }
        )
        for popularity in chance.gamma(evenness, size=(30, 256))
    ]
    share = experts_reached(StepCosts(experts=256, top_k=4), tokens, evenness)
    assert 256 * share == pytest.approx(fmean(reached), rel=0.05)


@pytest.mark.parametrize(("ep", "measured_us"), [(16, 118 + 195), (32, 155 + 273), (64, 173 + 314)])
def test_the_all_to_all_takes_about_as_long_as_deepeps(ep, measured_us):
    """DeepEP's README (MIT): low-latency dispatch plus combine of 128 tokens on H800s at 400 Gbit/s."""
    costs = step_costs(deployment("deepseek-v3", "h800-sxm-80gb", ep=ep, weight_dtype="fp8"))
    layer_us = step_parts(costs, CONSTANTS, 128, 0, 128 * ep)["ep_traffic"] / 58 * 1e6
    assert layer_us == pytest.approx(measured_us, rel=0.2)


def test_wide_expert_parallelism_decodes_about_as_fast_as_sglang_reports():
    """Its post on 96 H100s: 22,282 tokens/s a node at ep 72, with the all-to-all overlapped with compute."""
    costs = step_costs(deployment("deepseek-v3", ep=72, weight_dtype="fp8"))
    parts = step_parts(costs, preset_constants(ServingConstants)["sglang"], 256, 0, 256 * 72)
    exposed = 8 * 256 / sum(parts.values())
    hidden = 8 * 256 / (sum(parts.values()) - parts["ep_traffic"])
    assert 22_282 / 1.5 < exposed < 22_282 < hidden < 22_282 * 1.5


def test_an_nvlink_domain_keeps_the_all_to_all_off_the_network():
    rack = deployment("deepseek-v3", "gb200-nvl72", ep=32)
    apart = replace(rack, device=replace(rack.device, nvlink_domain=None))
    assert step_costs(rack).ep_network_token_s == 0 < step_costs(apart).ep_network_token_s


def test_attention_dp_holds_each_latent_once_and_each_expert_once():
    by_tp, by_dp = (
        Replica(Service(deployment("deepseek-v3", "b300-sxm", weight_dtype="fp8", **layout), 8))
        for layout in ({"tp": 8}, {"ep": 8})
    )
    (tp_stage,), (dp_stage,) = by_tp.pool.stages(1), by_dp.pool.stages(1)
    assert tp_stage.kv_cache_bytes == dp_stage.kv_cache_bytes == 61 * 576 * 2 * 2112
    assert by_dp.capacity > 7 * by_tp.capacity
    experts, rest = 653.9e9, 15.2e9 + 2 * 1.96e9
    assert dp_stage.weight_bytes == pytest.approx(experts / 8 + rest, rel=0.01)


def test_a_hybrid_keeps_a_fixed_state_in_its_linear_layers(cli, data):
    model = data / "serving" / "Qwen3.5-397B-A17B"
    result = infer(cli, model, "b300-sxm", "--tp", 8, "--concurrency", 1)
    keys_and_values, state = 15 * 2 * 256 * 2 * 2512, 45 * (64 * 128 * 128 * 4 + 3 * 12288 * 2) / 8
    assert result["kv_cache_bytes"] == keys_and_values + state


def test_a_full_cache_is_a_queue_and_is_said_first(cli):
    arguments = (
        "infer",
        "--model",
        "llama3-70b",
        "--device",
        "h100-sxm-80gb",
        "--tp",
        2,
        *LENGTHS,
        "--concurrency",
    )
    room = cli(*arguments, 1, "--json").json["max_batch"]
    full, over = (cli(*arguments, count, "--json") for count in (room, 2 * room))
    assert full.json["queue_ms"] == 0
    assert over.json["tokens_per_s"] == full.json["tokens_per_s"]
    assert over.json["queue_ms"] == pytest.approx(room * 500 / full.json["tokens_per_s"] * 1e3)
    assert over.err.startswith("- Warning: a replica runs")


def test_the_ranking_is_the_cheapest_that_meets_the_targets(cli):
    targets = ("--max-ttft-ms", 700, "--max-tpot-ms", 18)
    result = infer(cli, "qwen3-30b-a3b", "h100-sxm-80gb", "--devices", 8, "--concurrency", 96, *targets)
    pattern, costs = deployment("qwen3-30b-a3b", generate_len=500), []
    for layout in serving_layouts(pattern, 8):
        replica = fitting_replica(Service(pattern, 96), layout)
        for dp in range(1, 8 // layout.devices + 1):
            each = replica.estimate(Service(replace(replica.service.deployment, dp=dp), 96), CONSTANTS)
            if each.ttft_s <= 0.7 and each.tpot_s <= 0.018:
                costs.append(2 * each.deployment.devices / 3600 / each.tokens_per_s * 1e6)
    assert len(costs) > len(result["ranking"]) > 1
    assert result["cost_per_million_tokens"] == pytest.approx(min(costs))
    assert all(row["ttft_ms"] <= 700 and row["tpot_ms"] <= 18 for row in result["ranking"])


def test_an_open_concurrency_rises_to_the_target_and_can_be_priced_again(cli):
    arguments = ("llama3-70b", "h200-sxm-141gb", "--max-tpot-ms", 30, "--concurrency")
    best = infer(cli, *arguments, "max", "--devices", 16)
    layout = ("--tp", best["tp"], "--dp", best["dp"])
    assert infer(cli, *arguments, best["concurrency"], *layout)["tokens_per_s"] == best["tokens_per_s"]
    assert infer(cli, *arguments, best["concurrency"] * 11 // 10, *layout)["missed_targets"] == ["tpot_ms"]


def test_deepseek_on_72_h100s_gets_expert_parallelism_and_no_borrowed_error(cli):
    arguments = ("deepseek-v3", "h100-sxm-80gb", "--devices", 72, "--engine", "vllm")
    served, static = infer(cli, *arguments, "--concurrency", "max"), infer(cli, *arguments)
    assert (served["pp"], served["attention_dp"]) == (1, served["ep"] // served["tp"])
    assert served["ep"] >= 16
    assert served["constants_error"] is static["constants_error"] is None
    assert any("Disaggregated prefill, speculative decoding" in note for note in served["notes"])
    assert any(note.startswith("Warning") and "--concurrency max" in note for note in static["notes"])


@pytest.mark.parametrize(
    ("arguments", "cause", "code"),
    [
        (("--concurrency", 0), "at least 1", 2),
        (("--concurrency", "many"), "or max", 2),
        (("--concurrency", 4, "--batch", 4), "forms its own batches", 2),
        (("--concurrency", 4, "--no-kv-cache"), "--no-kv-cache is for a static batch", 2),
        (("--concurrency", 4, "--mode", "training"), "is for serving", 2),
        (("--ep", 2), "need experts", 2),
        (("--model", "mixtral-8x7b", "--ep", 3, "--tp", 4), "does not divide the 4 device", 2),
        (("--model", "mixtral-8x7b", "--ep", 16), "more than the 8 experts", 2),
        (("--weight-dtype", "fp6"), "Use one of", 2),
        (("--kv-dtype", "fp8", "--kv-bytes", 1), "Give one of them", 2),
        (("--concurrency", 4, "--devices", 4, "--tp", 8), "more than the 4", 2),
        (("--concurrency", 4, "--devices", 1), "It needs 2 device", 1),
        (("--concurrency", 4, "--devices", 8, "--max-tpot-ms", 1), "The least of each: tpot_ms", 1),
    ],
)
def test_a_refusal_names_its_cause(cli, home, arguments, cause, code):
    assert cause in " ".join(cli("infer", *arguments, code=code).err.split())
    assert not home.exists()


def launched(command, node_rank=0):
    """The arguments that the shell would hand to the engine."""
    stubs = "".join(f'{name}() {{ printf "%s\\n" "$@"; }}\n' for name in ("vllm", "python3", "trtllm-serve"))
    script = f"set -eu\n{stubs}MODEL=m HEAD_ADDR=head NODE_RANK={node_rank}\n{command}"
    words = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    following = [*words[1:], "--"]
    flags = {
        word: True if then.startswith("--") else then for word, then in zip(words, following, strict=True)
    }
    return words, flags


def test_vllms_command_spreads_attention_ranks_over_nodes(cli):
    result = infer(
        cli, "deepseek-v3", "h200-sxm-141gb", "--tp", 2, "--ep", 16, "--concurrency", 800, "--kv-dtype", "fp8"
    )
    (_, head), (_, worker) = (launched(result["serve_command"], rank) for rank in (0, 1))
    expected = {"--tensor-parallel-size": "2", "--data-parallel-size": "8", "--data-parallel-size-local": "4"}
    expected |= {"--enable-expert-parallel": True, "--max-num-seqs": "100", "--kv-cache-dtype": "fp8"}
    assert expected.items() <= head.items()
    assert "--headless" not in head
    assert (worker["--headless"], worker["--data-parallel-start-rank"]) == (True, "4")
    used_bytes = float(head["--gpu-memory-utilization"]) * find_device("h200-sxm-141gb").usable_memory_bytes
    assert result["peak_memory_bytes"] < used_bytes < result["memory_limit_bytes"]


def test_sglangs_command_counts_every_device_as_tp(cli):
    arguments = ("--engine", "sglang", "--ep", 72, "--concurrency", 7200)
    _, flags = launched(infer(cli, "deepseek-v3", "h100-sxm-80gb", *arguments)["serve_command"])
    expected = {"--tp-size": "72", "--dp-size": "72", "--ep-size": "72", "--nnodes": "9"}
    expected |= {"--ep-num-redundant-experts": "32", "--chunked-prefill-size": str(72 * 8192)}
    assert expected.items() <= flags.items()


def test_a_folders_name_stays_text_in_the_command(cli, tmp_path):
    folder = tmp_path / "my $(model); 'x'"
    folder.mkdir()
    shape = '"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64'
    (folder / "config.json").write_text(f'{{"model_type": "llama", {shape}, "vocab_size": 100}}')
    result = infer(cli, folder, "h100-sxm-80gb", "--concurrency", 2, "--weight-dtype", "fp8")
    words, flags = launched(result["serve_command"])
    assert (words[:2], flags["--quantization"]) == (["serve", str(folder)], "fp8")


def test_a_layout_that_the_engine_lacks_gets_a_reason_and_no_command(cli):
    result = infer(cli, "mixtral-8x7b", "h100-sxm-80gb", "--tp", 4, "--ep", 2, "--concurrency", 8)
    assert result["serve_command"] is None
    assert any("vLLM's ep is 1 or" in note for note in result["notes"])


def test_no_ranked_layout_cuts_a_block_of_fp8_scales(cli):
    """Each of this model's experts is 12 blocks wide."""
    arguments = ("qwen3-235b-a22b", "h100-sxm-80gb", "--weight-dtype", "fp8", "--concurrency", 512)
    rows = infer(cli, *arguments, "--devices", 8, "--top", 99)["ranking"]
    assert {row["ep"] for row in rows if row["tp"] == 8} == {8}
    assert infer(cli, *arguments)["ep"] == 8
    assert any("Give --ep 8" in note for note in infer(cli, *arguments, "--tp", 8)["notes"])


def test_every_ranked_layout_is_one_that_vllm_launches():
    layouts = serving_layouts(deployment("deepseek-v3", "b200-sxm-180gb"), 64)
    assert {Layout(8), Layout(8, ep=8), Layout(1, ep=64, attention_dp=64), Layout(8, pp=2)} <= set(layouts)
    assert all(each.ep in (1, each.tp * each.attention_dp) and each.devices <= 64 for each in layouts)


def test_a_ranking_is_shown_stored_logged_and_repeated(cli, tmp_path):
    arguments = (
        "infer",
        "--model",
        "gpt-oss-120b",
        "--device",
        "b200-sxm-180gb",
        "--devices",
        8,
        "--concurrency",
        "1,024",
    )
    shown = cli(*arguments, "--plot", tmp_path / "plots.html").out
    assert shown.startswith("Rank 1: ")
    assert max(map(len, shown.splitlines())) <= 100
    assert re.search(r'data-chart="Throughput a device', (tmp_path / "plots.html").read_text())
    keys = ("concurrency", "ep", "attention_dp", "weight_dtype", "serve_command", "batching", "command")
    (row,) = cli("sql", f"SELECT {', '.join(keys)} FROM inferences", "--json").json
    result = cli(*shlex.split(row["command"])[1:], "--json").json
    assert row == {key: result[key] for key in keys}
    (record,) = map(inference_record, list_inferences(Store()))
    assert record.metrics["cost_per_million_tokens"] == result["cost_per_million_tokens"]
    assert record.artifacts["serve.sh"]().strip() == result["serve_command"]
