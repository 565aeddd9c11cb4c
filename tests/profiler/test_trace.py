"""Traces with fake tensors, which also take every kind of block through its code."""

from dataclasses import replace

import pytest

from pipeline.analytic.estimate import estimate_profile
from pipeline.ingest.native import read_folder
from pipeline.spec.model import Experts, LatentAttention, Model, Window
from pipeline.spec.profile import Sharding
from pipeline.spec.vision import Images
from pipeline.workflows import profile_plan
from pipeline.workflows.catalog import find_device, find_model


@pytest.mark.thorough
def test_a_full_size_llama_layer(cli, tmp_path):
    options = ["--model", "llama3-70b", "--seq-len", 4096, "--tp", 8, "--no-sp", "--output", tmp_path / "out"]
    document = cli("profile", "--trace-only", *options, "--json").json
    layer = next(point for point in document["points"] if point["block"] == "layer")
    tokens, hidden, width = 4096, 8192, 28672 // 8
    matrices = hidden * (2 * 1024 + 2 * 128 + 3 * width)
    assert layer["weight_bytes"] == 2 * (matrices + 2 * hidden)
    # The fused kernel's backward pass works out the scores again: 7 products of that size in all.
    assert layer["flops"] == 6 * tokens * matrices + 7 * 2 * tokens**2 * 1024

    model, sharding = find_model("llama3-70b"), Sharding(8, etp=8)
    estimate = estimate_profile(model, find_device("h100-sxm-80gb"), tokens, shardings=[sharding])
    estimated = next(sample.cost for sample in estimate.samples if sample.block == "layer")
    # Unfused, each norm also keeps an fp32 copy of its input, and SwiGLU keeps the gate after SiLU.
    assert layer["activation_bytes"] == estimated.activation_bytes + tokens * (2 * 4 * hidden + 2 * width)

    info = read_folder(tmp_path / "out").info
    assert (info.source, document["source"], info.tags["memory"]) == ("estimated", "estimated", "traced")
    assert any("none was measured" in note for note in info.notes)


def mixed_model():
    """Latent attention, dense and expert layers, shared experts, a window, MTP and a vision tower."""

    vision = replace(
        find_model("qwen2.5-vl-7b").vision, layers=2, hidden=64, heads=4, ffn_hidden=96, full_layers=(1,)
    )
    return Model(
        "mixed", 4, 128, 4, 4, 48, 256, True, 512, False,
        experts=Experts(8, 2, 64, 64, (0,)), mla=LatentAttention(32, 32, 16, 32, 64), mtp_layers=1,
        window=Window(16, (0, 1)), vision=vision,
    )  # fmt: skip


@pytest.mark.parametrize("name", ["mixed", pytest.param("gpt2", marks=pytest.mark.thorough)])
def test_traced_weights_equal_the_counted_ones(cli, monkeypatch, name):
    model = mixed_model() if name == "mixed" else find_model(name)
    monkeypatch.setattr(profile_plan, "find_model", lambda _: model)
    extra = ["--images", 2, "--image-size", 224, "--ep", 2] if model.vision else []
    options = ["--model", name, "--seq-len", 256, "--tp", 2, "--sp", *extra]
    points = cli("profile", "--trace-only", *options, "--json").json["points"]

    images = Images(2, 224, 224) if model.vision else None
    sharding = Sharding(2, True, ep=2 if model.experts else 1, etp=2)
    estimate = estimate_profile(model, find_device("h100-sxm-80gb"), 256, shardings=[sharding], images=images)
    counted = {sample.block: sample.cost.weight_bytes for sample in estimate.samples}
    # Megatron pads the vocabulary, and cuts MTP's projection by tp; plain torch does neither.
    assert {point["block"]: point["weight_bytes"] for point in points} == pytest.approx(counted, rel=0.16)
    for point in points:
        if "layer" in point["block"]:
            assert point["weight_bytes"] == counted[point["block"]], point["block"]
        frozen = "vision" in point["block"]
        assert (point["activation_bytes"] == 0) == frozen or point["block"] == "embedding"
