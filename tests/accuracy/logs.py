"""Writes the lines of a Megatron training log, as Megatron formats them."""

ARGUMENTS = {
    "bf16": True,
    "ffn_hidden_size": 14336,
    "global_batch_size": 32,
    "group_query_attention": True,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "add_bias_linear": False,
    "hidden_size": 4096,
    "micro_batch_size": 1,
    "normalization": "RMSNorm",
    "num_attention_heads": 32,
    "num_layers": 32,
    "num_query_groups": 8,
    "pipeline_model_parallel_size": 2,
    "position_embedding_type": "rope",
    "seq_length": 4096,
    "sequence_parallel": True,
    "swiglu": True,
    "tensor_model_parallel_size": 2,
    "transformer_impl": "transformer_engine",
    "untie_embeddings_and_output_weights": True,
    "use_distributed_optimizer": True,
    "use_legacy_models": False,
    "world_size": 8,
}


def dump(**changes):
    arguments = sorted((ARGUMENTS | changes).items())
    return (
        "------------------------ arguments ------------------------\n"
        + "".join(f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in arguments)
        + "-------------------- end of arguments ---------------------\n"
        + " > padded vocab (size: 128256) with 0 dummy tokens (new size: 128256)\n"
    )


def steps(times_ms, first=1, batch=32):
    return "".join(
        f" iteration {step:8d}/    1000 | consumed samples: {step * batch:12d} | "
        f"elapsed time per iteration (ms): {time:.1f} | learning rate: 1.0E-04 | "
        f"global batch size: {batch:5d} | lm loss: 1.1E+01 |\n"
        for step, time in enumerate(times_ms, first)
    )


def timers(**times_ms):
    """A value is (least, most), or one figure for both."""
    pairs = {name: ms if isinstance(ms, tuple) else (ms, ms) for name, ms in times_ms.items()}
    return "(min, max) time across ranks (ms):\n" + "".join(
        f"    {name.replace('_', '-') + ' ':.<48}: ({least:.2f}, {most:.2f})\n"
        for name, (least, most) in pairs.items()
    )


def memory(allocated_mib):
    return (
        f"[Rank 0] (after 1 iterations) memory (MB) | allocated: 10.0 | max allocated: {allocated_mib} | "
        f"reserved: 90000.0 | max reserved: 90000.0\n"
    )
