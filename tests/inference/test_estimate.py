"""The inference model against hand arithmetic, and against each fault seen in other tools."""

import csv
import json
from dataclasses import replace

import pytest

from pipeline.analytic.inference import estimate_inference
from pipeline.spec.errors import InputError
from pipeline.spec.inference import EngineConstants
from pipeline.store.store import Store
from pipeline.workflows.catalog import device_names, model_names, preset_model
from pipeline.workflows.infer import run_infer
from pipeline.workflows.inference.request import InferRequest
from tests.inference.deployments import deployment_for


def infer(**options):
    return run_infer(Store(), InferRequest(**options)).result


def operation(result, phase, name):
    return next(op for op in result[phase]["operations"] if op["name"] == name)


def test_grouped_queries_share_their_cache():
    # Keys and values, 80 layers, 8 KV heads over tp 4, 128 wide, 2 bytes, 2 sequences of 340 tokens.
    assert infer()["kv_cache_bytes"] == 2 * 80 * 2 * 128 * 2 * 2 * 340 == 55_705_600


def test_a_kv_head_is_copied_when_tp_exceeds_their_number():
    assert infer(tp=16)["kv_cache_bytes"] == infer(tp=8)["kv_cache_bytes"]


def test_mla_caches_the_latent_on_every_rank():
    for tp in (1, 8):
        assert infer(model="deepseek-v3", tp=tp)["kv_cache_bytes"] == 61 * (512 + 64) * 2 * 2 * 340


def test_a_window_caps_the_cache_and_the_time_to_read_it():
    at_window, beyond = (infer(model="mistral-7b", tp=1, seq_len=length) for length in (4096, 16384))
    assert at_window["kv_cache_bytes"] == beyond["kv_cache_bytes"] == 2 * 32 * 8 * 128 * 2 * 2 * 4096
    assert beyond["tpot_ms"] == pytest.approx(at_window["tpot_ms"])


def test_only_the_windowed_layers_of_a_mixed_model_are_capped():
    result = infer(model="gpt-oss-20b", tp=1, batch=1, seq_len=1000, generate_len=24)
    assert result["kv_cache_bytes"] == 2 * 8 * 64 * 2 * (12 * 1024 + 12 * 128)


def test_parameters_are_counted_not_taken_as_12_h_h_l():
    assert infer()["parameters"] == 68_976_648_192 != 12 * 8192**2 * 80


@pytest.mark.parametrize(
    ("model", "parameters"),
    [("llama-7b", 6_738_415_616), ("gpt2", 124_439_808), ("qwen3-30b-a3b", 30_532_122_624)],
    ids=["untied head", "tied head", "all experts"],
)
def test_one_device_holds_every_parameter_once(model, parameters):
    assert infer(model=model, tp=1)["weight_bytes"] == 2 * parameters


def test_a_tied_head_on_another_stage_needs_its_own_table():
    stages = infer(model="gpt2", tp=1, pp=2)["stages"]
    assert sum(stage["weight_bytes"] for stage in stages) == 2 * (124_439_808 + 50257 * 768)


def test_prompt_flops_are_two_for_each_weight_and_token_plus_attention():
    layer = 4096 * (4 * 4096 + 3 * 11008)
    expected = 2 * (32 * (2 * layer * 300 + 2 * 4096 * 300**2) + 2 * 4096 * 32000)
    assert infer(model="llama-7b")["prefill"]["flops"] == expected


def test_peaks_are_dense():
    result = infer(device="h100-sxm-80gb", batch=64, seq_len=2048, flops_efficiency=1, memory_efficiency=1)
    product = operation(result, "prefill", "mlp_up")
    assert product["bound"] == "compute"
    assert product["flops"] / product["time_ms"] * 1e3 == pytest.approx(989e12, rel=0.01)


def test_links_count_one_way():
    traffic = infer(batch=64, seq_len=2048, intra_node_efficiency=1)["prefill"]["time_ms_by_part"][
        "tp_traffic"
    ]
    # 161 ring all-reduces, in each of which a rank sends 2 x 3/4 of the buffer at 300 GB/s.
    assert traffic == pytest.approx(161 * 1.5 * 64 * 2048 * 8192 * 2 / 300e9 * 1e3, rel=0.01)


def test_a_later_token_waits_for_the_weights():
    result = infer(model="llama-7b", tp=1, batch=1, memory_efficiency=1)
    product = operation(result, "decode", "mlp_up")
    assert product["bound"] == "memory"
    assert product["time_ms"] == pytest.approx(32 * 4096 * 2 * 11008 * 2 / 2039e9 * 1e3, rel=0.01)


@pytest.mark.parametrize("pp", [2, 3, 8])
def test_pp_divides_memory_but_not_latency(pp):
    whole, staged = infer(batch=1), infer(batch=1, pp=pp)
    for key in ("ttft_ms", "tpot_ms", "total_ms"):
        assert whole[key] < staged[key] < 1.05 * whole[key]
    assert staged["weight_bytes"] == pytest.approx(whole["weight_bytes"] / pp, rel=0.05)
    assert infer(pp=pp)["tpot_ms"] > 0.98 * infer()["tpot_ms"]


def test_dp_multiplies_throughput_and_leaves_latency():
    one, four = infer(), infer(dp=4)
    assert (four["tpot_ms"], four["ttft_ms"]) == (one["tpot_ms"], one["ttft_ms"])
    assert four["tokens_per_s"] == pytest.approx(4 * one["tokens_per_s"])
    assert four["cost_per_1k_tokens"] == pytest.approx(one["cost_per_1k_tokens"])


def test_cost_is_the_devices_time_at_their_price():
    result = infer(price=3.6)
    assert result["cost_per_1k_tokens"] == pytest.approx(4 * result["total_ms"] / 1000 * 0.001 / 80 * 1000)


def test_tp_32_crosses_nodes():
    def traffic_ms(**options):
        return infer(tp=32, **options)["prefill"]["time_ms_by_part"]["tp_traffic"]

    assert traffic_ms(inter_node_efficiency=0.05) > 2 * traffic_ms()
    assert traffic_ms(inter_node_efficiency=0.05, devices_per_node=32) == traffic_ms(devices_per_node=32)
    assert any("crosses nodes" in note for note in infer(tp=32)["notes"])


def test_a_larger_batch_reads_more_experts():
    def experts_read(batch):
        result = infer(model="qwen3-30b-a3b", tp=1, batch=batch)
        return operation(result, "decode", "experts_down")["moved_bytes"] / (48 * 768 * 2048 * 2)

    assert experts_read(1) == pytest.approx(8, rel=0.01)
    assert experts_read(8) == pytest.approx(128 * (1 - (120 / 128) ** 8), rel=0.01)
    times = [infer(model="qwen3-30b-a3b", tp=1, batch=batch)["tpot_ms"] for batch in (1, 32)]
    assert times[1] > 3 * times[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "mistral-7b", "seq_len": 4000}, {"kv_cache": False}],
    ids=["linear", "across the window", "no cache"],
)
def test_sampled_decoding_agrees_with_pricing_every_token(options):
    deployment = deployment_for(generate_len=201, batch=16, **options)
    each_s = [
        estimate_inference(
            replace(deployment, seq_len=length, generate_len=2), EngineConstants()
        ).decode.time_s
        for length in range(deployment.seq_len, deployment.seq_len + 200)
    ]
    sampled_s = estimate_inference(deployment, EngineConstants()).decode.time_s
    assert sampled_s == pytest.approx(sum(each_s) / 200, rel=0.002)


@pytest.mark.parametrize("options", [{}, {"pp": 3}, {"kv_cache": False}, {"model": "gpt-oss-20b", "tp": 1}])
def test_the_largest_batch_is_the_last_that_fits(options):
    most = infer(**options)["max_batch"]
    assert infer(batch=most, **options)["fits"]
    assert not infer(batch=most + 1, **options)["fits"]
    assert infer(**options)["max_tokens"] >= most * 340


# The input, its new value, the rest of the request, and each output with the way that it must move.
MOVES = [
    ("bytes_per_param", 0.5, {}, {"weight_bytes": -1, "tpot_ms": -1, "kv_cache_bytes": 0}),
    ("batch", 8, {}, {"kv_cache_bytes": 1, "ttft_ms": 1, "tokens_per_s": 1, "weight_bytes": 0}),
    ("seq_len", 900, {}, {"kv_cache_bytes": 1, "ttft_ms": 1, "tpot_ms": 1, "max_batch": -1}),
    ("generate_len", 400, {}, {"kv_cache_bytes": 1, "total_ms": 1, "ttft_ms": 0}),
    ("zero", 3, {"dp": 2}, {"weight_bytes": -1, "tpot_ms": 1}),
    ("dp", 2, {}, {"tokens_per_s": 1, "total_ms": 0}),
    ("tp", 8, {}, {"weight_bytes": -1, "kv_cache_bytes": -1, "tpot_ms": -1}),
    ("pp", 2, {}, {"weight_bytes": -1, "kv_cache_bytes": -1}),
    ("sp", 4, {}, {"activation_bytes": -1, "weight_bytes": 0}),
    ("kv_cache", False, {}, {"kv_cache_bytes": -1, "tpot_ms": 1}),
    ("norm_bytes", 4, {}, {"activation_bytes": 1, "ttft_ms": 1, "weight_bytes": 0}),
    ("kv_bytes", 1, {}, {"kv_cache_bytes": -1, "tpot_ms": -1, "max_batch": 1}),
    ("flops_efficiency", 0.3, {}, {"ttft_ms": 1}),
    ("memory_efficiency", 0.3, {}, {"tpot_ms": 1}),
    ("intra_node_efficiency", 0.1, {}, {"ttft_ms": 1, "tpot_ms": 1}),
    ("inter_node_efficiency", 0.1, {"tp": 16}, {"ttft_ms": 1, "tpot_ms": 1}),
    ("dtype", "fp8", {"device": "h100-sxm-80gb"}, {"ttft_ms": -1, "weight_bytes": -1}),
    ("price", 5, {}, {"cost_per_1k_tokens": 1, "total_ms": 0}),
    ("memory_limit", "40GiB", {}, {"max_batch": -1, "total_ms": 0}),
]


@pytest.mark.parametrize(("name", "value", "rest", "moves"), MOVES, ids=[move[0] for move in MOVES])
def test_each_input_moves_what_it_should(name, value, rest, moves):
    before, after = infer(**rest), infer(**rest, **{name: value})
    assert {key: (after[key] > before[key]) - (after[key] < before[key]) for key in moves} == moves
    assert not any("no effect" in note for note in after["notes"])


@pytest.mark.parametrize(
    ("name", "value", "rest"),
    [
        ("zero", 1, {"dp": 2}),
        ("zero", 2, {"dp": 2}),
        ("zero", 3, {}),
        ("kv_bytes", 1, {"kv_cache": False}),
        ("intra_node_efficiency", 0.1, {"tp": 1}),
        ("inter_node_efficiency", 0.1, {"dp": 8}),
        ("top", 3, {}),
        ("generate_len", 7, {"mode": "training"}),
        ("kv_bytes", 1, {"mode": "training"}),
        ("norm_bytes", 4, {"mode": "training"}),
        ("engine", "vllm", {"mode": "training"}),
    ],
)
def test_an_input_that_cannot_matter_says_so(name, value, rest):
    before, after = infer(**rest), infer(**rest, **{name: value})
    for key in ("tokens_per_s", "peak_memory_bytes"):
        assert before[key] == after[key]
    assert any(note.startswith(f"--{name.replace('_', '-')} has no effect") for note in after["notes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 7}, "does not divide the 64 attention heads.*1, 2, 4, 8"),
        ({"batch": -1}, "--batch must be a whole number of at least 1"),
        ({"generate_len": 0}, "--generate-len must be"),
        ({"pp": 81}, "has 80"),
        ({"sp": 3}, r"1 \(off\) or 4|does not divide"),
        ({"sp": 2, "tp": 4}, r"1 \(off\) or 4"),
        ({"zero": 4}, "--zero must be one of"),
        ({"flops_efficiency": 70}, "share of the peak"),
        ({"memory_efficiency": float("nan")}, "share of the peak"),
        ({"bytes_per_param": 0}, "width in bytes"),
        ({"dp": 2**20}, "limit is 1,048,576"),
        ({"model": "gpt2", "seq_len": 1024}, "1,024 positions"),
        ({"dtype": "fp8"}, "no fp8 peak"),
        ({"mode": "serve"}, "inference, training"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        infer(**options)


def _check_answer(model, device):
    result = infer(model=model, device=device)
    assert 0 < result["ttft_ms"] < result["total_ms"] < 1e7
    assert result["fits"] == (result["max_batch"] >= 2) == (not result["would_fit"])


def test_the_twenty_models_on_the_fourteen_devices(data):
    models, devices = (
        [row["name"] for row in csv.DictReader((data / "catalog" / name).read_text().splitlines())]
        for name in ("models.csv", "devices.csv")
    )
    assert len(models) == 20
    for model in models:
        for device in devices[:14]:
            _check_answer(model, device)


def test_every_preset_gives_an_answer_or_says_what_would_fit():
    for model in model_names():
        _check_answer(model, "h100-sxm-80gb")
        weights = infer(model=model, tp=1, bytes_per_param=2)
        assert weights["weight_bytes"] == 2 * weights["parameters"], preset_model(model)
    for device in device_names():
        _check_answer("llama2-70b", device)


def test_the_largest_sizes_still_give_an_answer():
    result = infer(model="mixtral-8x7b", batch=2**40, seq_len=2**40, generate_len=2**40)
    assert not result["fits"]
    assert json.dumps(result, allow_nan=False)
