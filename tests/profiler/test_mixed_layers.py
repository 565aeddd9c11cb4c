"""The torch adapter builds every new kind of layer, with the weights that the table of operations counts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.analytic.operations import block_table
from pipeline.analytic.table import Work
from pipeline.ingest.hf.config import model_from_config
from pipeline.profiler.worker.plan import plan_to_json
from pipeline.spec.profile import Sharding
from pipeline.workflows.profile_plan import ProfileRequest, Subject, make_plan
from tests.analytic.tiny_configs import tiny_config
from tests.profiler.tiny import model_folder

pytest.importorskip("transformers")

CONFIGS = {
    "nemotron_h": {"moe_latent_size": 48},
    "qwen3_5_text": {"mtp_num_hidden_layers": 1},
    "glm_moe_dsa": {"index_topk_pattern": "FSFS"},
    "minimax_m3_vl_text": {},
    "deepseek_v4": {"compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 8, "num_nextn_predict_layers": 1},
    "gemma4_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "mimo_v2_flash": {"add_swa_attention_sink_bias": False},
    "longcat_flash": {"zero_expert_num": 0},
    "llama4_text": {"use_qk_norm": False},
}
MODELS = {name: model_from_config(tiny_config(name, **changes), name) for name, changes in CONFIGS.items()}


@pytest.fixture(scope="module")
def measured():
    """By family and block: the sizes at tp 1, and as rank 0 of tp 2."""
    request = ProfileRequest(tp=(1, 2), sp=(True,), ep=(1,), micro_batches=(1,))
    plans = {
        name: plan_to_json(make_plan(request, Subject(model, None, (32,), "torch", None, None, None, ())))
        for name, model in MODELS.items()
    }
    command = [sys.executable, Path(__file__).with_name("one_rank.py")]
    done = subprocess.run(command, input=json.dumps(plans), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("family", CONFIGS)
def test_measured_layers_hold_the_counted_weights(measured, family):
    model, hidden = MODELS[family], MODELS[family].hidden
    layers = [block for block in model.blocks() if block.role.endswith("layer")]
    assert set(measured[family]) >= {block.name for block in layers}
    for block in layers:
        for tp, sizes in zip((1, 2), measured[family][block.name], strict=True):
            table = block_table(model, block, Work(1, 32, Sharding(tp, tp > 1, etp=tp), 4))
            # The profile's notes name Gemma's two further norms. The adapter cuts MiniMax's indexer by tp.
            counted = [op for op in table.operations if op.name != "output_norm"]
            cut = (
                model.indexer.heads * model.indexer.head_dim * hidden * (1 - 1 / tp)
                if "minimax" in family
                else 0
            )
            expected = sum(op.parameters for op in counted) - cut * ("sparse" in block.name)
            assert (block.name, tp, sizes["weight_bytes"]) == (block.name, tp, 4 * expected)
            assert sizes["output_bytes"] == table.output_bytes and sizes["activation_bytes"] > 0


@pytest.mark.thorough
def test_a_hybrid_is_traced_and_searched(cli, tmp_path):
    folder = model_folder(tmp_path, tiny_config("nemotron_h", mamba_head_dim=8, ssm_state_size=8))
    options = ["--seq-len", 32, "--tp", 1, "--ep", 1, "--name", "hybrid", "--json"]
    outcome = cli("profile", "--trace-only", "--model", folder, *options).json
    layers = {"mamba_layer", "attention_layer", "mlp_layer", "moe_layer"}
    assert layers <= {point["block"] for point in outcome["points"] if point["status"] == "ok"}
    assert any("reference code" in note for note in outcome["notes"])
    assert cli("search", "--profile", "hybrid", "--nodes", 1, "--global-batch", 8, "--json").json[
        "candidates"
    ]


def test_an_adapter_without_these_layers_refuses_them(cli, tmp_path):
    folder = model_folder(tmp_path, tiny_config("qwen3_5_text"))
    error = cli("profile", "--model", folder, "--seq-len", 32, "--framework", "megatron", code=2).err
    assert "delta_net_layer cannot be measured" in error and "--framework torch" in error
