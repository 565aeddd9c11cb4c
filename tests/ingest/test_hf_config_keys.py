"""Today's public configs are counted exactly, and no key of a config is dropped in silence."""

import json
from dataclasses import replace

import pytest

from pipeline.analytic.parameters import count_parameters
from pipeline.ingest.hf.config import model_from_config, read_config
from pipeline.spec.errors import OTHER_MODEL, InputError
from pipeline.spec.model import layer_pattern
from pipeline.spec.model_dict import model_from_dict, model_to_dict
from pipeline.workflows.catalog import find_model
from tests.analytic.tiny_configs import build, tiny_config

PRESETS = {
    "DeepSeek-V4-Flash": "deepseek-v4-flash",
    "GLM-5": "glm-5",
    "Gemma-4-31B-IT-NVFP4": "gemma4-31b",
    "Llama-4-Maverick-17B-128E-Instruct": "llama4-maverick",
    "MiMo-V2-Flash": "mimo-v2-flash",
    "MiniMax-M3": "minimax-m3",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron-3-nano",
    "Qwen3-235B-A22B-NVFP4": "qwen3-235b-a22b",
    "Qwen3-32B-FP8": "qwen3-32b",
    "Qwen3.5-122B-A10B": "qwen3.5-122b",
    "Qwen3.5-27B": "qwen3.5-27b",
}


@pytest.mark.parametrize("folder", PRESETS)
def test_public_configs_equal_transformers_and_their_presets(data, folder):
    torch = pytest.importorskip("torch")
    path = data / "hf-configs-2026" / folder / "config.json"
    model, values = read_config(path), json.loads(path.read_text())
    values.pop("quantization_config", None)
    if values["model_type"] == "minimax_m3":  # transformers knows it as the text part of minimax_m3_vl.
        values["model_type"] = "minimax_m3_vl_text"
    with torch.device("meta"):
        real = build(values["text_config"] if values["model_type"] == "llama4" else values)
    assert count_parameters(model).total == sum(parameter.numel() for parameter in real.parameters())
    assert model.warnings == ()
    preset = find_model(PRESETS[folder])
    assert count_parameters(preset) == count_parameters(model) and preset.stack == model.stack


def test_no_public_config_of_a_known_family_gets_a_warning(data):
    paths = [path for path in data.rglob("config.json") if "cases" not in path.parts]
    assert len(paths) > 25 and {path: read_config(path).warnings for path in paths} == dict.fromkeys(
        paths, ()
    )


JOB = ("--device", "h100-sxm-80gb", "--seq-len", "1024", "--nodes", "1", "--global-batch", "8")


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("relabelled_hybrid_config.json", "state-space layers (hybrid_override_pattern, ssm_state_size"),
        ("relabelled_linear_config.json", "linear attention (full_attention_interval, linear_num_key_heads"),
    ],
)
def test_a_relabelled_config_is_warned_about_before_any_result(cli, data, file, words):
    path = data / "cases" / file
    commands = [
        ("models", path),
        ("flops", "--model", path, "--seq-len", "1024"),
        ("simulate", "--model", path, *JOB),
        ("search", "--model", path, *JOB),
        ("infer", "--model", path, "--device", "h100-sxm-80gb"),
    ]
    for command in commands:
        shown = cli(*command)
        text = " ".join((shown.err + shown.out).split())
        assert words in text and text.lstrip("- ").startswith(OTHER_MODEL), command
    assert words in cli("models", path, "--json").json["warnings"][0]


def test_the_family_that_was_unknown_is_counted(data):
    model = read_config(data / "cases" / "unknown_family_config.json")
    assert [layer.mixer for layer in model.stack] == ["delta_net", "delta_net", "delta_net", "attention"] * 2


@pytest.mark.parametrize("folder", [name for name in PRESETS if not name.startswith("Qwen3-")])
@pytest.mark.parametrize("label", ["llama", "qwen3_moe", "deepseek_v3"])
def test_no_relabelling_goes_unnoticed(data, folder, label):
    values = json.loads((data / "hf-configs-2026" / folder / "config.json").read_text())
    try:
        model = model_from_config({**values.get("text_config", values), "model_type": label}, "m")
    except InputError:
        return
    assert model.warnings[0].startswith(OTHER_MODEL)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (tiny_config("llama", tie_word_embedings=True),
         "tie_word_embedings (did you mean tie_word_embeddings?)"),
        (tiny_config("llama", total_ut_steps=4),
         "unknown keys, which are taken to change nothing: total_ut_steps"),
        (tiny_config("llama", sliding_window=64), "windowed or chunked attention (sliding_window)"),
        (tiny_config("llama", hidden_act="relu2"), "an MLP without a gate (hidden_act)"),
        (tiny_config("qwen3", attn_output_gate=True), "attention gates (attn_output_gate)"),
        (tiny_config("qwen3_next", attn_output_gate=False), "(attn_output_gate)"),
        (tiny_config("deepseek_v3", index_topk=2048), "sparse attention (index_topk)"),
        (tiny_config("gemma4", audio_config={"hidden_size": 8}), "audio (audio_config)"),
        (tiny_config("gemma3", text_config={"num_kv_shared_layers": 2}),
         "(text_config.num_kv_shared_layers)"),
    ],
)  # fmt: skip
def test_a_key_that_is_not_modelled_is_named(config, words):
    (warning,) = model_from_config(config, "m").warnings
    assert words in warning


def test_a_feature_that_is_switched_off_is_harmless():
    config = tiny_config("llama", sliding_window=None, num_nextn_predict_layers=0, attn_output_gate=False)
    assert model_from_config(config, "m").warnings == ()


def test_one_model_has_one_spelling():
    model = find_model("qwen3.5-27b")
    assert model_to_dict(replace(model, mixers=model.mixers * 16)) == model_to_dict(model)
    plain = find_model("llama3-8b")
    assert model_to_dict(replace(plain, mixers=("attention",) * 3, warnings=("x",))) == model_to_dict(plain)
    hybrid = find_model("nemotron-h-56b")
    values = {key: value for key, value in model_to_dict(hybrid).items() if key not in ("mixers", "layers")}
    assert model_from_dict({**values, "layer_pattern": layer_pattern(hybrid)}) == hybrid
