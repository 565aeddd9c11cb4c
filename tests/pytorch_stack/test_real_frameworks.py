"""Exported plans in the frameworks themselves. experiments/pytorch_stack/train.py runs more of them."""

import ast
import math
from importlib.util import find_spec
from pathlib import Path

import pytest

from pipeline.frameworks.torchtitan_flavors import FLAVORS, flavor_of
from pipeline.workflows.catalog import preset_model
from tests.megatron_wheels import NEWEST, wheel_folder
from tests.pytorch_stack.packages import installed
from tests.pytorch_stack.plans import exported, simulated
from tests.pytorch_stack.running import in_deepspeed, in_torchtitan, loaded_recipes

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs the profile extra")


@needs_torch
def test_torchtitan_trains_exported_plans_on_two_ranks(tmp_path):
    fsdp, tp, v = in_torchtitan(
        tmp_path,
        {"recompute": "full"},
        {"tp": 2, "recompute": "selective"},
        {"pp": 2, "schedule": "zb-v", "layers_per_stage": "2,1,3,0"},
    )
    alone = {"dp_replicate": 1, "dp_shard": 1, "tp": 1, "pp": 1}
    assert [ranks[0]["degrees"] for ranks in (fsdp, tp, v)] == [
        alone | {axis: 2} for axis in ("dp_shard", "tp", "pp")
    ]
    assert [ranks[0]["recomputed"] for ranks in (fsdp, tp, v)] == [6, 6, 0]
    assert [ranks[0]["tokens"] for ranks in (fsdp, tp, v)] == [2 * 4 * 32 // 2, 2 * 4 * 32, 2 * 4 * 32]
    assert v[0]["schedule"] == "ScheduleZBVZeroBubble"
    assert [rank["layers"] for rank in v] == [[[0, 1], []], [[2], [3, 4, 5]]]
    for ranks in (fsdp, tp, v):
        assert ranks[0]["losses"] == pytest.approx([math.log(2048)] * 2, rel=0.15)
        assert ranks[0]["weights_changed"]


@needs_torch
def test_deepspeed_takes_a_step_of_lora_under_zero_3(tmp_path):
    for rank in in_deepspeed(tmp_path, zero=3, lora_rank=8, lora_targets="qkv", recompute="full"):
        assert rank.pop("loss") == pytest.approx(math.log(2048), rel=0.1)
        assert rank == {
            "stage": 3,
            "steps": 1,
            "global_batch": 4,
            "micro_batch": 1,
            "offloads_optimizer": False,
            "recomputes": True,
            "trained": 6 * 3 * 8 * (256 + 256),
        }


@needs_torch
@pytest.mark.thorough
def test_torchtitan_0_4_accepts_the_recipes(tmp_path):
    job = {"model": "llama3-8b", "target": "torchtitan@0.4", "nodes": 2, "seq_len": 4096, "global_batch": 64}
    plans = [
        {},
        {"pp": 2, "tp": 2, "schedule": "zb-v", "recompute": "full"},
        {"cp": 2, "offload": "parameters", "dp_shard": 4},
        {"lora_rank": 8, "lora_targets": "linear_qkv,linear_fc2"},
        {"model": "deepseek-v2-lite", "ep": 8, "tp": 2, "lora_rank": 8, "lora_targets": "qkv"},
    ]
    loaded = loaded_recipes(tmp_path, [exported(simulated(**job | plan)).text for plan in plans])
    assert [each["sizes"] for each in loaded] == [*[[32, 4096, 128_256]] * 4, [27, 2048, 102_400]]
    assert {(each["tokens_per_step"], each["loss"]) for each in loaded} == {
        (64 * 4096, "ChunkedLossWrapper.Config")
    }
    assert [each["remat"] for each in loaded[:2]] == ["NoneType", "FullActivationRematConfig"]
    assert [each["adapted"] for each in loaded[2:]] == [[], ["w2", "wqkv"], ["wkv_a", "wkv_b", "wq"]]


def _keywords(call):
    return {each.arg: each.value for each in call.keywords}


@pytest.mark.parametrize("flavor", FLAVORS, ids=lambda flavor: f"{flavor.model}-{flavor.name}")
def test_a_flavor_is_our_preset_and_is_in_the_source(flavor):
    for version in flavor.versions:
        assert not flavor.preset or flavor_of(preset_model(flavor.preset), version) == flavor
        folder = installed(f"torchtitan-{version}") / "torchtitan" / "models" / flavor.model
        tree = ast.parse((folder / ("__init__.py" if version == "0.2" else "flavors.py")).read_text())
        tables = (node for node in ast.walk(tree) if isinstance(node, ast.Dict))
        entries = {
            getattr(key, "value", None): value
            for node in tables
            for key, value in zip(node.keys, node.values, strict=True)
        }
        if version == "0.4":
            assert entries[flavor.name].elts[1].value == flavor.max_seq_len
        else:
            assert _keywords(entries[flavor.name])["n_layers"].value == flavor.sizes[0]


def _fields(*sources):
    """Of the classes that are named as PATH:CLASS."""
    found = set()
    for source in sources:
        path, _, name = str(source).rpartition(":")
        tree = ast.parse(Path(path).read_text())
        own = next(node for node in tree.body if getattr(node, "name", None) == name)
        found |= {node.target.id for node in own.body if isinstance(node, ast.AnnAssign)}
    return found


def test_every_override_for_megatron_bridge_is_a_field_of_its_config():
    bridge, megatron = installed("megatron-bridge") / "megatron/bridge", wheel_folder(NEWEST) / "megatron"
    sections = {
        "": _fields(bridge / "training/config.py:ConfigContainer"),
        "model": _fields(
            bridge / "models/gpt_provider.py:GPTModelProvider",
            megatron / "core/transformer/transformer_config.py:TransformerConfig",
            megatron / "core/model_parallel_config.py:ModelParallelConfig",
        ),
        "optimizer": _fields(megatron / "core/optimizer/optimizer_config.py:OptimizerConfig"),
        "ddp": _fields(
            megatron / "core/distributed/distributed_data_parallel_config.py:DistributedDataParallelConfig"
        ),
        "train": _fields(megatron / "training/config/training_config.py:TrainingConfig"),
        "checkpoint": _fields(megatron / "training/config/training_config.py:CheckpointConfig"),
        "dataset": _fields(bridge / "training/config.py:GPTDatasetConfig"),
        "peft": _fields(bridge / "peft/lora.py:LoRA"),
    }
    job = {
        "model": "qwen3-30b-a3b",
        "target": "megatron-bridge",
        "nodes": 4,
        "seq_len": 4096,
        "global_batch": 64,
    }
    plans = [
        {"ep": 8, "pp": 2, "vpp": 2, "ep_overlap": True, "dispatcher": "deepep", "precision": "fp8-block"},
        {
            "ep": 8,
            "tp": 2,
            "cp": 2,
            "recompute": "selective",
            "recompute_modules": "moe_act",
            "cuda_graphs": "partial",
        },
        {"ep": 8, "pp": 2, "offload": "activations", "layers_per_stage": "25,23", "optimizer": "adam-bf16"},
        {"model": "llama3-8b", "zero": 3, "recompute": "4", "precision": "fp8-delayed"},
        {"model": "llama3-8b", "lora_rank": 8, "offload": "optimizer", "precision": "bf16"},
        {"model": "llama3-8b", "offload": "activations", "device": "b200-sxm-180gb", "precision": "mxfp8"},
    ]
    words = {word for plan in plans for word in exported(simulated(**job | plan)).flags if "=" in word}
    keys = {word.partition("=")[0].rpartition(".")[::2] for word in words}
    assert len(keys) > 40
    assert not [f"{section}.{name}" for section, name in keys if name not in sections[section]]
    precisions = (bridge / "training/mixed_precision.py").read_text()
    named = [word.partition("=")[2] for word in words if word.startswith("mixed_precision=")]
    assert len(named) == 4
    assert all(f"def {name}(" in precisions for name in named)
