"""Tiny models, and what every adapter's profile must satisfy."""

import json
from collections import Counter

from pipeline.ingest.native import read_folder
from pipeline.spec.profile import LAYER_ROLES

DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
MOE = DENSE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
SEQ_LEN, REPEATS = 32, 2


def model_folder(parent, config, name="tiny"):
    folder = parent / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check_contract(folder, framework):
    """Returns the costs of the first repeat, by block, sharding and micro-batch."""
    profile = read_folder(folder)
    info = profile.info
    assert (info.source, info.framework, info.device) == ("measured", framework, "cpu")
    assert "torch" in info.library_versions
    assert info.command.startswith("stagewise profile ") and info.measured_at and info.shape
    assert set(Counter(sample[:4] for sample in profile.samples).values()) == {REPEATS}
    roles = {block.name: block.role for block in info.blocks}
    assert {sample.block for sample in profile.samples} == set(roles)
    width = 4 if info.dtype == "fp32" else 2
    for block, sharding, micro_batch, seq_len, cost in profile.samples:
        assert min(cost.forward_us, cost.backward_us, cost.optimizer_us, cost.weight_bytes) > 0
        assert cost.workspace_bytes > 0
        takes_tokens = roles[block] == "embedding" and framework != "toy"  # They need no gradient.
        least_us = cost.backward_us if takes_tokens else 0
        assert least_us <= cost.weight_gradient_us <= cost.backward_us
        if roles[block] != "head":
            tokens = micro_batch * seq_len // (sharding.tp if sharding.sp else 1)
            assert cost.output_bytes == tokens * info.shape.hidden * width
        if roles[block] in LAYER_ROLES:
            assert 0 < cost.selective_us < cost.forward_us
            assert 0 < cost.selective_bytes < cost.activation_bytes
        if roles[block] == "moe_layer":
            assert 0 < cost.expert_us < cost.forward_us + cost.backward_us
            assert 0 < cost.expert_activation_bytes < cost.activation_bytes
            assert info.tags["routing"] == "forced even"
    return {sample[:3]: sample.cost for sample in reversed(profile.samples)}
