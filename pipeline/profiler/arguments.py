"""What the Megatron and MindSpeed adapters take from a launch script's arguments, or in place of them."""

from collections.abc import Sequence
from typing import Any

from pipeline.spec.errors import InputError
from pipeline.spec.model import Model

_SET_BY_THE_SWEEP = (
    "--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--context-parallel-size",
    "--expert-model-parallel-size", "--expert-tensor-parallel-size", "--sequence-parallel",
    "--micro-batch-size", "--global-batch-size", "--rampup-batch-size", "--seq-length", "--bf16", "--fp16",
)  # fmt: skip
_ABOUT_THE_WHOLE_JOB = (
    # The split, recompute and overlap are the search's to choose.
    "--num-layer-list", "--noop-layers", "--num-layers-per-virtual-", "--num-virtual-stages-", "--pipeline-",
    "--decoder-first-pipeline-", "--decoder-last-pipeline-", "--account-for-", "--schedules-method",
    "--recompute-", "--enable-recompute-", "--checkpoint-activations", "--distribute-saved-activations",
    "--swap-", "--overlap-", "--tp-comm-overlap", "--moe-fb-overlap", "--use-distributed-optimizer",
    "--reuse-fp32-param",
    # A profile must not read or write the job's checkpoints and logs.
    "--load", "--save", "--tensorboard-dir", "--wandb-", "--use-wandb", "--profile",
)  # fmt: skip


def _flags(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words that follow it."""
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flags.append((flag, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
    return flags


def _shape_arguments(model: Model, seq_len: int) -> list[str]:
    if (
        model.mla
        or model.mtp_layers
        or model.window
        or model.mixers
        or (model.experts and model.experts.dense_layers)
    ):
        raise InputError(
            f"MindSpeed's versions spell the features of {model.name} differently. Give its launch script "
            "with --script."
        )
    values: dict[str, object] = {
        "--num-layers": model.layers,
        "--hidden-size": model.hidden,
        "--ffn-hidden-size": model.experts.ffn_hidden if model.experts else model.ffn_hidden,
        "--num-attention-heads": model.heads,
        "--kv-channels": model.head_dim,
        "--max-position-embeddings": max(seq_len, model.max_positions),
        "--position-embedding-type": "learned_absolute" if model.position == "learned" else model.position,
        "--normalization": "RMSNorm" if model.norm == "rmsnorm" else "LayerNorm",
        "--hidden-dropout": 0.1 * model.hidden_dropout,
        "--attention-dropout": 0.1 * model.attention_dropout,
        # This tokenizer adds one token, for the end of a document.
        "--tokenizer-type": "NullTokenizer",
        "--vocab-size": model.vocab - 1,
        "--train-iters": 1,
    }
    if model.kv_heads != model.heads:
        values["--num-query-groups"] = model.kv_heads
    if model.experts:
        values |= {"--num-experts": model.experts.count, "--moe-router-topk": model.experts.top_k}
    switches = {
        "--group-query-attention": model.kv_heads != model.heads,
        "--swiglu": model.gated_mlp,
        "--disable-bias-linear": not model.mlp_bias,
        "--add-qkv-bias": model.qkv_bias and not model.mlp_bias,
        "--qk-layernorm": model.qk_norm != "none",
        "--use-mcore-models": model.experts is not None,
        "--no-gradient-accumulation-fusion": True,
        "--no-masked-softmax-fusion": True,
    }
    return [str(word) for pair in values.items() for word in pair] + [
        flag for flag, on in switches.items() if on
    ]


def mindspeed_arguments(
    model: Model, script_words: Sequence[str] | None, seq_len: int, dtype: str | None, attention: str | None
) -> list[str]:
    """All that the worker gives `initialize_megatron`, but for each point's own sizes."""
    words = _shape_arguments(model, seq_len) if script_words is None else script_words
    kept = []
    for flag, values in _flags(words):
        if flag == "--max-position-embeddings" and values and values[0].isdigit():
            values = [str(max(int(values[0]), seq_len))]
        replaced = flag in _SET_BY_THE_SWEEP or (flag == "--use-flash-attn" and attention is not None)
        if not replaced and not flag.startswith(_ABOUT_THE_WHOLE_JOB):
            kept += [flag, *values]
    return kept + [f"--{dtype}"] * (dtype in ("bf16", "fp16")) + ["--use-flash-attn"] * (attention == "flash")


def without_low_precision(words: Sequence[str]) -> list[str]:
    return [
        word for flag, values in _flags(words) if not flag.startswith("--fp8") for word in (flag, *values)
    ]


def megatron_options(script_words: Sequence[str] | None) -> dict[str, Any]:
    """The script's choices of kernel, which change a block's cost but not its shape."""
    if script_words is None:
        return {}
    flags = dict(_flags(script_words))
    config: dict[str, Any] = {
        name: f"--{name.replace('_', '-')}" in flags
        for name in (
            "moe_enable_deepep",
            "moe_permute_fusion",
            "cross_entropy_loss_fusion",
            "attention_softmax_in_fp32",
        )
    }
    for name in (
        "moe_token_dispatcher_type",
        "moe_flex_dispatcher_backend",
        "moe_router_dtype",
        "cross_entropy_fusion_impl",
        "cp_comm_type",
    ):
        if values := flags.get(f"--{name.replace('_', '-')}"):
            config[name] = values[0]
    config["moe_grouped_gemm"] = "--moe-grouped-gemm" in flags or None
    for flag, name in (
        ("--no-moe-grouped-gemm", "moe_grouped_gemm"),
        ("--no-rope-fusion", "apply_rope_fusion"),
        ("--no-bias-swiglu-fusion", "bias_activation_fusion"),
        ("--no-bias-gelu-fusion", "bias_activation_fusion"),
        ("--no-bias-dropout-fusion", "bias_dropout_fusion"),
        ("--no-gradient-accumulation-fusion", "gradient_accumulation_fusion"),
    ):
        if flag in flags:
            config[name] = False
    return {"config": config, "transformer_impl": next(iter(flags.get("--transformer-impl", [])), None)}
