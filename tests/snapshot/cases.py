"""The seeded jobs of the snapshot. Each has its own seed, so that adding one leaves the others alone."""

import random

MODELS = {
    "llama3-8b": {},
    "llama3-70b": {},
    "llama3.2-3b": {},  # tied embeddings
    "opt-13b": {},
    "mistral-7b": {},  # a window in every layer
    "gemma3-4b": {},  # windows beside full layers
    "qwen2.5-vl-7b": {"images": 2},
    "mixtral-8x7b": {},
    "qwen3-30b-a3b": {},
    "deepseek-v3": {},  # dense layers first, MLA and MTP
    "gpt-oss-20b": {},
    "qwen3-vl-30b-a3b": {"images": 1, "train_vision": True},
}
MOE = ("mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b", "qwen3-vl-30b-a3b")
TARGETS = (
    None,
    None,
    None,
    "megatron@0.16",
    "megatron@0.12",
    "megatron@0.9",
    "mindspeed@2.3.0",
    "mindspeed@1.1",
)
DEVICES = ("h100-sxm-80gb", "h100-sxm-80gb", "a100-sxm-80gb", "b200-sxm-180gb")
FRAMEWORKS = (
    "",
    "megatron-core",
    "Megatron-LM",
    "megatron-legacy",
    "megatron-deepspeed",
    "nemo",
    "mindspeed",
)
FRAMEWORKS += ("composer", "nanotron", "in-house")
PROFILE = "measured-llama3-8b"


def _job(rng, number):
    model = list(MODELS)[number % len(MODELS)]
    target = rng.choice(TARGETS)
    return {
        "model": model,
        **MODELS[model],
        "device": "910b-64gb" if target and "mindspeed" in target else rng.choice(DEVICES),
        "target": target,
        "nodes": rng.choice([2, 4, 8]) * (8 if model == "deepseek-v3" else 1),
        "seq_len": rng.choice([2048] if model == "opt-13b" else [4096, 8192]),
        "global_batch": 1024,
    }


def _plan(rng, has_experts, plain=False):
    tp, pp = rng.choice([1, 2, 4]), rng.choice([1, 1, 2, 4])
    return {
        "tp": tp,
        "sp": rng.choice([None, True] if has_experts else [None, True, False]),
        "cp": 1 if plain else rng.choice([1, 1, 1, 2]),
        "ep": rng.choice([1, 2, 4]) if has_experts else None,
        "etp": rng.choice([None, 1, tp]) if has_experts else None,
        "pp": pp,
        "vpp": rng.choice([1, 2, 4]) if pp > 1 and not plain else 1,
        "micro_batch": rng.choice([1, 1, 2]),
        "zero": rng.choice([0, 1, 1] + [2, 3] * (pp == 1 and not plain)),
        "recompute": rng.choice(["none", "none", "selective", "full", "2"]),
        "overlap": rng.random() < 0.5 and not plain,
    }


def estimated_plans():
    for number in range(144):
        rng = random.Random(f"estimated {number}")
        job = _job(rng, number)
        plan = _plan(rng, job["model"] in MOE, plain=job["target"] == "mindspeed@1.1" and number % 3 > 0)
        extras = [
            *[{}] * 6,
            {"recompute": "auto"},
            {"recompute": "per-stage"},
            {"fused_cross_entropy": True},
            {"attention": "unfused", "cp": 1},
            {"dtype": "fp16"},
            {"imbalance": 1.3},
        ]
        yield job | plan | rng.choice(extras)


def plans_with_options():
    """One for each precision, optimizer, dispatcher, offload, schedule, adapter and target."""
    job = {"device": "h100-sxm-80gb", "nodes": 4, "seq_len": 4096, "global_batch": 256, "zero": 1}
    dense, moe = job | {"model": "llama3-8b"}, job | {"model": "qwen3-30b-a3b", "ep": 16, "overlap": True}
    rack, titan = {"device": "gb200-nvl72", "nodes": 16}, {"target": "torchtitan@0.2", "zero": 3}
    for precision in ("fp8-current", "fp8-delayed", "fp8-block", "mxfp8", "nvfp4"):
        yield dense | rack | {"precision": precision, "tp": 2, "sp": True, "overlap": True}
    for optimizer in ("adam-bf16", "adam-8bit", "muon"):
        yield dense | {"optimizer": optimizer, "grad_dtype": "bf16"}
    for dispatcher in ("allgather", "alltoall", "deepep", "hybridep"):
        yield moe | {"dispatcher": dispatcher}
    for graphs in ("none", "partial", "full"):
        yield (
            moe
            | rack
            | {"cuda_graphs": graphs, "precision": "fp8", "dispatcher": "hybridep", "ep_overlap": True}
        )
    for offload in ("optimizer", "activations"):
        yield dense | {"offload": offload}
    for schedule in ("zb-1p", "zb-v", "dualpipev"):
        yield dense | titan | {"pp": 4, "schedule": schedule}
    for target in ("megatron-bridge", "torchtitan", "deepspeed"):
        yield dense | {"target": target, "zero": 3, "lora_rank": 16, "packed_mean_len": 512}
    yield dense | titan | {"dp_shard": 8, "recompute": "selective"}
    yield moe | {"recompute": "selective", "recompute_modules": "layernorm,moe_act"}
    for model in ("nemotron-3-nano-30b-a3b", "qwen3-next-80b-a3b"):
        yield moe | {"model": model}


def measured_plans():
    for number in range(16):
        rng = random.Random(f"measured {number}")
        job = {"profile": PROFILE, "nodes": rng.choice([2, 4]), "global_batch": 256}
        yield job | _plan(rng, has_experts=False) | {"tp": rng.choice([2, 4]), "cp": 1}


def searches():
    for number in range(len(MODELS)):
        rng = random.Random(f"search {number}")
        yield _job(rng, number) | {"tp": "1,4", "cp": 1, "pp": "1,2,8", "micro_batch": 1, "alternatives": 0}


def rows():
    """Of a runs file."""
    dense = {"layers": 32, "hidden": 4096, "ffn_hidden": 14336, "heads": 32, "kv_heads": 8}
    shapes = [{"layers": 24, "hidden": 2048, "heads": 16}, dense, dense | {"experts": 8, "top_k": 2}]
    for number in range(3 * len(FRAMEWORKS)):
        rng, shape = random.Random(f"row {number}"), shapes[number % 3]
        job = {"framework": FRAMEWORKS[number // 3], "device": rng.choice(DEVICES), "devices": 32}
        plan = _plan(rng, "experts" in shape) | {"cp": 1}
        yield job | shape | {"seq_len": 2048, "global_batch": 256} | plan
