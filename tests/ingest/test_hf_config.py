"""Reading config.json: the public samples, the families with their own code, and bad files."""

import csv
import json
import random
from dataclasses import replace

import pytest

from pipeline.analytic.parameters import count_parameters
from pipeline.ingest.hf.config import model_from_config, read_config
from pipeline.spec.errors import InputError
from pipeline.spec.model_dict import model_from_dict, model_to_dict
from pipeline.workflows.catalog import find_model, list_models
from tests.analytic.tiny_configs import CONFIGS, tiny_config


def test_public_configs_have_their_exact_counts(cli, data):
    rows = list(csv.DictReader((data / "hf-configs" / "params.csv").read_text().splitlines()))
    counts = [cli("models", data / "hf-configs" / row["file"], "--json").json["parameters"] for row in rows]
    assert counts == [int(row["total_params"]) for row in rows] != []


@pytest.mark.parametrize(
    "folder",
    ["DeepSeek-V2-Lite", "DeepSeek-V3", "GPT-2", "Gemma-3-4B", "Kimi-K2.5", "Llama-2-7B", "Llama-3-8B",
     "Llama-3.1-70B", "Mistral-7B", "Mixtral-8x7B", "Qwen2.5-VL-7B", "Qwen3-30B-A3B", "Qwen3-8B",
     "gpt-oss-20b"],
)  # fmt: skip
def test_a_preset_is_the_same_model_as_its_config(data, folder):
    preset = find_model(folder)
    assert read_config(data / "hf-configs" / folder) == replace(preset, name=folder)


@pytest.mark.parametrize(
    ("preset", "config"),
    [
        ("internlm-20b", {"model_type": "internlm", "bias": False, "num_hidden_layers": 60,
                          "vocab_size": 103168, "intermediate_size": 13824, "max_position_embeddings": 4096}),
        ("baichuan2-13b", {"model_type": "baichuan", "num_hidden_layers": 40, "vocab_size": 125696,
                           "intermediate_size": 13696, "model_max_length": 4096}),
    ],
)  # fmt: skip
def test_families_with_their_own_code_equal_their_presets(preset, config):
    values = {"hidden_size": 5120, "num_attention_heads": 40, **config}
    assert model_from_config(values, preset) == find_model(preset)


def test_old_falcon_keys_mean_the_same_as_the_new():
    old = {"model_type": "RefinedWeb", "n_layer": 4, "hidden_size": 256, "n_head": 32, "n_head_kv": 8}
    new = tiny_config("falcon", new_decoder_architecture=True, num_kv_heads=8)
    assert replace(model_from_config({**old, "vocab_size": 101}, "m"), family="falcon") == model_from_config(
        new, "m"
    )


def test_the_class_names_the_family_where_model_type_is_absent():
    config = tiny_config("qwen3_moe", model_type=None, architectures=["Qwen3MoeForCausalLM"])
    assert model_from_config(config, "m") == model_from_config(tiny_config("qwen3_moe"), "m")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    folder = tmp_path / "模型 v2"
    folder.mkdir()
    text = json.dumps(tiny_config("mixtral", hidden_size="256", vocab_size=101.0), indent=1).replace(
        "\n", "\r\n"
    )
    (folder / "config.json").write_bytes(text.encode(encoding))
    assert find_model(str(folder)) == model_from_config(tiny_config("mixtral"), "模型 v2")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (tiny_config("llama", hidden_size=0), "hidden_size must be a whole number of at least 1, not 0"),
        (tiny_config("gpt2", n_layer=-3), "n_layer must be a whole number of at least 1, not -3"),
        (tiny_config("llama", vocab_size="many"), "vocab_size must be"),
        (tiny_config("llama", intermediate_size=None), "intermediate_size is missing"),
        (tiny_config("llama", num_hidden_layers=10**9), "the limit is 4,096 layers"),
        (tiny_config("llama", num_key_value_heads=5), "5 KV heads do not divide 32"),
        (tiny_config("llama", num_attention_heads=7), "7 attention heads do not divide"),
        (tiny_config("llama", tie_word_embeddings="no"), "true or false"),
        (tiny_config("llama", vision_config={"depth": 2}), "without a tower"),
        (tiny_config("llama", num_local_experts=8), "without experts"),
        (tiny_config("mixtral", num_experts_per_tok=7), "7 of 6 experts"),
        (tiny_config("gpt2", add_cross_attention=True), "cross-attention"),
        (tiny_config("qwen3", layer_types=["linear_attention"] * 4), "linear_attention"),
        (tiny_config("kimi_k25", vision_config={"vt_hidden_size": 0}), "vision_config.vt_hidden_size"),
        (tiny_config("llama", model_type="mamba", state_size=16), "state-space layers (state_size)"),
        ({"hidden_size": 8}, "no model_type"),
    ],
)
def test_a_bad_config_is_refused_with_its_file_and_cause(cli, tmp_path, config, words):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    error = cli("models", path, code=2).err
    assert words in error and str(path) in error


def test_a_truncated_config_is_refused_wherever_it_ends(tmp_path):
    path, text = tmp_path / "config.json", json.dumps(tiny_config("kimi_k25"), indent=1)
    for length in range(0, len(text), 17):
        path.write_text(text[:length])
        with pytest.raises(InputError, match=r"not valid JSON|is empty"):
            read_config(path)


def test_any_value_under_any_key_gives_a_model_or_a_message():
    junk = [
        None,
        0,
        -1,
        1,
        1.5,
        3,
        1e400,
        float("nan"),
        10**30,
        "",
        "x",
        True,
        [],
        [1, "a"],
        [[]],
        {},
        {"a": 1},
    ]
    keys = ["layer_types", "mlp_only_layers", "sliding_window", "head_dim", "architectures", "model_type",
            "merge_kernel_size", "fullatt_block_indexes", "patch_size", "image_size", "mlp_ratio",
            "window_size", "attention_dropout", "q_lora_rank", "num_experts", "text_config",
            "mlp_layer_types"]  # fmt: skip
    rng, outcomes = random.Random(0), set()
    for _ in range(4000):
        config = tiny_config(rng.choice(sorted(CONFIGS)))
        level = rng.choice([config, *(part for part in config.values() if isinstance(part, dict))])
        level[rng.choice([*level, *keys])] = rng.choice(junk)
        try:
            outcomes.add(count_parameters(model_from_config(config, "m")).total > 0)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_every_preset_survives_json():
    for model in list_models():
        assert model_from_dict(json.loads(json.dumps(model_to_dict(model)))) == model
