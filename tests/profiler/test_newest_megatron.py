"""The megatron adapter on the newest megatron-core, and the launch rules that it keeps."""

import os

import pytest

from pipeline.ingest.native import read_folder
from pipeline.profiler.worker import megatron_adapter
from pipeline.profiler.worker.hardware import Hardware
from pipeline.profiler.worker.plan import Point
from pipeline.spec.precision import LOW_PRECISIONS
from pipeline.workflows.profile_plan import ProfileRequest, find_subject, make_plan
from tests.megatron_wheels import NEWEST, wheel_folder
from tests.profiler.tiny import DENSE, REPEATS, SEQ_LEN, check_contract, model_folder

WITH_EVERY_BLOCK = DENSE | {
    "model_type": "glm4_moe",
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_nextn_predict_layers": 1,
}


def test_every_block_is_measured(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(wheel_folder(NEWEST)), prepend=os.pathsep)
    options = ["--seq-len", SEQ_LEN, "--micro-batch", 1, "--tp", 1, "--ep", 1, "--devices", 1, "--no-links"]
    options += ["--framework", "megatron", "--repeats", REPEATS, "-o", tmp_path / "out"]
    cli("profile", "--model", model_folder(tmp_path, WITH_EVERY_BLOCK), *options)
    check_contract(tmp_path / "out", "megatron")
    assert read_folder(tmp_path / "out").info.framework_version.startswith(NEWEST)


def plan_of(model="llama3-8b", **options):
    request = ProfileRequest(model=model, seq_lens=(8192,), framework="megatron", **options)
    return make_plan(request, find_subject(request))


@pytest.mark.parametrize("precision", LOW_PRECISIONS)
def test_each_precision_reaches_megatrons_config_and_the_profile(precision):
    plan, point = plan_of(precision=precision), Point("layer", 1, False, 1, 1, 1, 1, 8192)
    assert plan.info["precision"] == precision and plan.digest != plan_of().digest
    assert "Transformer Engine" in megatron_adapter.MegatronAdapter.refusal(plan, point, "cpu")
    # Not through __init__, which would patch this process's torch.
    adapter = object.__new__(megatron_adapter.MegatronAdapter)
    adapter.plan, adapter.engine = plan, False
    shape = plan.shapes["layer"]
    changes = adapter._config_changes(shape, point)
    config = megatron_adapter.megatron_config(shape, point, Hardware("cpu", 0, 1, "bf16"), False, **changes)
    recipe = config.fp4_recipe if config.fp4 else config.fp8 and config.fp8_recipe
    assert recipe == {"fp8-current": "tensorwise", "fp8-delayed": "delayed", "fp8-block": "blockwise"}.get(
        precision, precision
    )


def test_plain_fp8_is_the_devices_usual_recipe(cli):
    assert plan_of(precision="fp8", device="b200-sxm-180gb").precision == "mxfp8"
    options = ("profile", "--model", "gpt2", "--seq-len", 32, "--precision")
    assert "--device" in cli(*options, "fp8", code=2).err
    assert "torch adapter does not run in mxfp8" in cli(*options, "mxfp8", code=2).err


def test_points_that_would_not_launch_are_left_out(monkeypatch):
    monkeypatch.setattr(megatron_adapter, "_core_is_before", lambda *version: version > (0, 16))
    refusal = megatron_adapter.MegatronAdapter.refusal
    monkeypatch.setattr(megatron_adapter, "_uses_engine", lambda plan, kind: False)
    assert "RMSNorm" in refusal(plan_of(), Point("layer", 2, True, 1, 1, 2, 1, 8192), "cuda")
    monkeypatch.setattr(megatron_adapter, "_uses_engine", lambda plan, kind: True)
    windowed = plan_of("mistral-7b")
    assert "sliding window" in refusal(windowed, Point("layer", 8, True, 2, 1, 8, 1, 8192), "cuda")
    assert refusal(windowed, Point("layer", 4, True, 2, 1, 4, 1, 8192), "cuda") is None
