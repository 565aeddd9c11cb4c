"""What torchtitan, DeepSpeed and Megatron-Bridge can launch, and what a plan for each assumes."""

import json

import pytest

from pipeline.spec.errors import InputError
from tests.pytorch_stack.plans import exported, simulated

JOB = {"model": "llama3-8b", "nodes": 2, "seq_len": 4096, "global_batch": 64}
OPTIONS = ["--device", "h100-sxm-80gb", "--nodes", 2, "--seq-len", 4096, "--global-batch", 64]


@pytest.mark.parametrize(
    ("version", "plan", "reason"),
    [
        ("0.2", {"model": "qwen3-8b", "pp": 2}, "no pipeline for qwen3"),
        ("0.2", {"model": "gpt-oss-20b", "cp": 2}, "no context parallelism"),
        ("0.2", {"tp": 2, "dp_shard": 1}, "is DDP"),
        ("0.2", {"precision": "fp8", "compile": False}, "beside FP8"),
        ("0.2", {"recompute": "20"}, "that number of layers"),
        ("0.4", {"model": "qwen3-30b-a3b", "tp": 4, "ep": 2}, "ep must be at least tp"),
        ("0.4", {"model": "qwen3-8b", "seq_len": 65_536}, "at most 40960 tokens"),
    ],
)
def test_what_torchtitan_would_refuse_is_refused(version, plan, reason):
    with pytest.raises(InputError, match=reason):
        simulated(**JOB | plan, target=f"torchtitan@{version}")


@pytest.mark.parametrize("compiled", [False, True])
def test_tp_overlap_is_priced_only_where_it_is_exported(compiled):
    plan = simulated(**JOB, target="torchtitan@0.2", tp=2, compile=compiled)
    assert plan.candidate.strategy.layout.overlaps_tp == compiled == ("async_tensor" in exported(plan).text)


def test_offload_leaves_the_weights_that_a_pipeline_keeps_gathered():
    stages = simulated(**JOB, target="torchtitan@0.2", pp=2, offload="parameters").candidate.stages
    assert sum(stage.weight_bytes for stage in stages) == pytest.approx(2 * 8.03e9, rel=0.01)


def test_offload_says_what_the_host_must_hold():
    notes = simulated(**JOB, target="deepspeed", offload="optimizer").notes
    assert f"about {16 * 8.03e9 / 2 / 2**30:.0f} GiB in each node's host memory" in " ".join(notes)


def test_a_model_that_torchtitan_lacks_is_warned_of_before_the_plan():
    notes = simulated(**JOB | {"model": "qwen2.5-7b"}, target="torchtitan").notes
    assert [note for note in notes if note.startswith("Warning") and "no flavor" in note]


def test_megatron_bridge_is_priced_with_the_gradients_of_its_named_precision():
    plan = simulated(**JOB, target="megatron-bridge")
    assert plan.problem.runtime.gradient_bytes == 4
    assert not [note for note in exported(plan).notes if note.startswith("Warning")]


def test_a_search_says_what_compile_would_gain_and_knows_a_file_of_its_own_plan(cli, tmp_path):
    pins = ["--tp", 1, "--cp", 1, "--pp", 1]
    first = cli(
        "search", "--model", "llama3-8b", *OPTIONS, *pins, "--target", "torchtitan@0.2", "--name", "t"
    )
    assert "--compile would give" in first.out + first.err
    cli("export", "t:recommended", "-o", tmp_path / "plan.toml")
    again = cli("search", "--script", tmp_path / "plan.toml", "--device", "h100-sxm-80gb", *pins)
    assert "It is the recommended plan." in " ".join(again.out.split())


def test_two_nodes_to_a_config_file_and_its_command(cli, tmp_path):
    cli(
        "search", "--model", "llama3-70b", *OPTIONS, "--target", "deepspeed", "--lora-rank", 16, "--name", "t"
    )
    path = tmp_path / "our config.json"
    command = cli("export", "t:recommended", "-o", path).err.splitlines()[-1]
    assert json.loads(path.read_text())["zero_optimization"]["stage"] == 3
    assert command.startswith("torchrun --nnodes 2 ")
    assert f"--deepspeed '{path}'" in command and command.endswith("down_proj")
    assert "priced for deepspeed" in cli("export", "t", "--target", "torchtitan", code=2).err
