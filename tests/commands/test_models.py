import csv

import pytest


def test_the_catalogues_models_have_their_exact_counts(cli, data):
    listed = {model["name"]: model for model in cli("models", "--json").json}
    rows = list(csv.DictReader((data / "catalog" / "models.csv").read_text().splitlines()))
    assert len(rows) == 20
    for row in rows:
        model = listed[row["name"]]
        assert model["parameters"] == model["active_parameters"] == int(row["params"])
        assert model["shape"].get("position", "rope") == row["position_kind"]


@pytest.mark.parametrize(
    ("name", "total", "active_billions"),
    [
        ("Llama-3.1-70B", 70_553_706_496, 70.6),
        ("deepseek-v3", 671_026_404_352, 37.6),
        ("mixtral-8x7b", 46_702_792_704, 12.9),
        ("qwen3_30b_a3b", 30_532_122_624, 3.4),
        ("kimi-k2.5", 1_026_879_353_328, 33.3),
    ],
)
def test_counts_under_any_spelling_of_the_name(cli, name, total, active_billions):
    model = cli("models", name, "--json").json
    assert model["parameters"] == sum(model["parameters_by_part"].values()) == total
    assert round(model["active_parameters"] / 1e9, 1) == active_billions


def test_deepseeks_blocks_and_its_mtp_layer(cli):
    out = cli("models", "deepseek-v3").out
    assert "embedding, 3 x layer, 58 x moe_layer, mtp, final_norm, head" in out
    assert "671,026,404,352" in out and "MTP" in out


def test_every_preset_is_listed_and_described_in_100_columns(cli):
    listing = cli("models").out
    for model in cli("models", "--json").json:
        text = listing + cli("models", model["name"]).out
        assert f"\n{model['name']} " in listing and max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    ("text", "words"),
    [("llama3-71b", "Did you mean llama3-70b"), ("", "Unknown model"), ("x" * 5000, "Unknown model"),
     ("~nobody-at-all/config.json", "does not exist"), (".", "holds no config.json")],
    ids=["typo", "empty", "long", "no such user", "folder"],
)  # fmt: skip
def test_an_unknown_model_gets_a_message(cli, text, words):
    assert words in cli("models", text, code=2).err
