"""Quantised checkpoints: reading their configs, and the memory that they take."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.ingest.hf.config import read_config
from pipeline.ingest.hf.quantization import MAX_PATTERNS, quantization_from_config, read_quantization
from pipeline.spec.errors import InputError
from pipeline.spec.units import GIB
from pipeline.workflows.catalog import preset_model

LLAMA = {
    "model_type": "llama", "num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8,
    "intermediate_size": 4096, "vocab_size": 1000,
}  # fmt: skip
ATTENTION, MLP, REST = 4 * 4 * 1024**2, 4 * 3 * 1024 * 4096, 2 * 1000 * 1024 + 9 * 1024
INT4 = {"weights": {"type": "int", "num_bits": 4, "group_size": 32}, "targets": ["Linear"]}


def checkpoint(folder, config=None, modelopt=None):
    (folder / "config.json").write_text(json.dumps({**LLAMA, "quantization_config": config}))
    if modelopt:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
    return folder


def infer(cli, model, *arguments, device="h100-sxm-80gb"):
    return cli("infer", "--model", model, "--device", device, *arguments, "--json").json


@pytest.mark.parametrize("load", [(), ("--concurrency", 1)])
@pytest.mark.parametrize(
    ("model", "arguments", "loaded_gib"),
    [("gpt-oss-120b", ("--tp", 1), 65), ("llama3.1-405b", ("--tp", 8, "--weight-dtype", "fp8"), 57.75)],
)
def test_weights_are_what_vllm_reports(cli, model, arguments, loaded_gib, load):
    result = infer(cli, model, *arguments, *load)
    assert result["weight_bytes"] / GIB == pytest.approx(loaded_gib, rel=0.03)
    assert result["fits"]


@pytest.mark.parametrize("load", [(), ("--concurrency", 16)])
def test_deepseek_fits_eight_h20s_and_not_four(cli, load):
    result = infer(cli, "deepseek-v3", "--tp", 4, *load, device="h20-96gb")
    assert (result["fits"], result["smallest_tp"]) == (False, 8)


@pytest.mark.parametrize(
    ("config", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128, 4 + 20 / 128),
        ({"quant_method": "GPTQ", "bits": "8", "group_size": -1}, 8, 8),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, 16, 4.25),
        ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn", "model.layers.1"]}, 16, 10),
        # The router of a mixture is called gate. It is no prefix of gate_proj.
        ({"quant_method": "fp8", "ignored_layers": ["mlp.gate", "visual.blocks.0.mlp"]}, 8, 8),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": INT4}, "ignore": ["re:.*attn.*"]},
            16,
            4.5,
        ),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": INT4 | {"targets": ["re:.*attn"]}}},
            4.5,
            16,
        ),
    ],
)
def test_scales_and_wide_modules_are_counted(cli, tmp_path, config, attention_bits, mlp_bits):
    result = infer(cli, checkpoint(tmp_path, config), "--tp", 1)
    expected = (ATTENTION * attention_bits + MLP * mlp_bits) / 8 + 2 * REST
    assert result["weight_bytes"] == pytest.approx(expected, rel=1e-3)
    assert result["weight_bytes"] == pytest.approx(result["parameters"] * result["bytes_per_param"])
    assert any("by its quantization_config" in note for note in result["notes"])


def test_modelopts_file_sets_the_weights_and_the_cache(cli, tmp_path):
    wide = infer(cli, checkpoint(tmp_path), "--tp", 1)
    modelopt = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["model.layers.0*"]}
    result = infer(cli, checkpoint(tmp_path, modelopt=modelopt), "--tp", 1)
    assert result["weight_bytes"] == (ATTENTION + MLP) * (0.75 * 4.5 + 0.25 * 16) / 8 + 2 * REST
    assert (result["kv_dtype"], 2 * result["kv_cache_bytes"]) == ("fp8", wide["kv_cache_bytes"])
    overruled = infer(cli, tmp_path, "--tp", 1, "--weight-dtype", "bf16", "--kv-bytes", 2)
    assert overruled["peak_memory_bytes"] == wide["peak_memory_bytes"]
    assert any("checkpoint is in nvfp4" in note for note in overruled["notes"])


@pytest.mark.parametrize(
    ("folder", "dtype", "quantised", "wide"),
    [
        ("hf-configs-2026/Gemma-4-31B-IT-NVFP4", "nvfp4", "mlp", "attention"),
        ("hf-configs-2026/Qwen3-235B-A22B-NVFP4", "nvfp4", "attention", "router"),
        ("hf-configs/Kimi-K2.5", "int4", "routed_experts", "mlp"),
        ("hf-configs/gpt-oss-20b", "mxfp4", "routed_experts", "attention_output"),
    ],
)
def test_published_configs(data, folder, dtype, quantised, wide):
    found = read_quantization(data / folder, read_config(data / folder))
    assert (found.dtype, found.share(quantised), found.share(wide)) == (dtype, 1, 0)


@pytest.mark.parametrize(
    ("preset", "folder"),
    [
        ("deepseek-r1", "DeepSeek-R1-0528"),
        ("kimi-k2.5", "Kimi-K2.5"),
        ("gpt-oss-120b", "gpt-oss-120b"),
        ("deepseek-v4-flash", "../hf-configs-2026/DeepSeek-V4-Flash"),
    ],
)
def test_a_preset_weighs_what_its_config_says(cli, data, preset, folder):
    sizes = [infer(cli, model, "--tp", 8)["weight_bytes"] for model in (preset, data / "serving" / folder)]
    assert sizes[0] == pytest.approx(sizes[1], rel=1e-3)


def test_a_bare_width_keeps_its_meaning_unless_it_names_the_checkpoints_format(cli):
    def weight_bytes(model, *arguments):
        return infer(cli, model, "--tp", 1, *arguments)["weight_bytes"]

    assert weight_bytes("gpt-oss-120b", "--bytes-per-param", 0.5) == weight_bytes("gpt-oss-120b")
    assert weight_bytes("gpt-oss-120b", "--bytes-per-param", 2) / GIB == pytest.approx(217.6, abs=0.1)
    assert weight_bytes("llama3.1-405b", "--dtype", "fp8") == weight_bytes("llama3.1-405b") / 2


def test_only_a_device_with_the_units_multiplies_in_fp4(cli):
    def prefill_gain(device):
        arguments = ("--tp", 1, "--seq-len", 4096, "--weight-dtype")
        wide, narrow = (
            infer(cli, "llama3-8b", *arguments, each, device=device) for each in ("bf16", "nvfp4")
        )
        return wide["ttft_ms"] / narrow["ttft_ms"]

    assert prefill_gain("h100-sxm-80gb") < 1.05 < 2 < prefill_gain("b200-sxm-180gb")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "hqq"}, "'hqq' is not one of"),
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ({"quant_method": "fp8", "ignore": ["re:(a+)+b"]}, "too intricate"),
        ({"quant_method": "fp8", "ignore": [f"a{index}*" for index in range(MAX_PATTERNS + 1)]}, "limit"),
        ("fp8", "must be an object"),
    ],
)
def test_a_format_that_is_not_modelled_is_refused_until_one_is_given(cli, tmp_path, config, cause):
    error = " ".join(cli("infer", "--model", checkpoint(tmp_path, config), code=2).err.split())
    assert cause in error
    assert "config.json" in error
    assert infer(cli, tmp_path, "--weight-dtype", "int4")["notes"][0].startswith("Warning")


KEYS = (
    "bits",
    "group_size",
    "ignore",
    "quant_algo",
    "config_groups",
    "weights",
    "num_bits",
    "targets",
    "type",
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 130) | st.floats() | st.text("re:.*(lmp_FP8", max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(("fp8", "awq", "modelopt", "compressed-tensors", "bitsandbytes")),
    st.dictionaries(st.sampled_from((*KEYS, "kv_cache_scheme", "quantization")), VALUES, max_size=3),
)
def test_any_config_is_read_or_refused(method, values):
    with suppress(InputError):
        found = quantization_from_config({"quant_method": method, **values}, preset_model("gpt2"), "")
        assert 0.5 <= found.bytes_per_weight <= 5
        assert all(0 < share <= 1 for _, share in found.shares)
