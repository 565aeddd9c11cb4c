"""The bodies of a stand-in MindSpeed checkout, on real megatron-core. The tests lay them out by version."""

import argparse
import os
import sys
from pathlib import Path

import torch

STATE = argparse.Namespace(args=None, patched=False)


def record(event):
    with Path(os.environ["STAND_IN_LOG"]).open("a") as log:
        log.write(f"{event}\n")


def patch():
    assert "megatron.core" not in sys.modules, "the patches must go in before Megatron is imported"
    assert "--tensor-model-parallel-size" in sys.argv, "the patches read the command line"
    STATE.patched = True


def initialize_megatron():
    from megatron.core import parallel_state

    assert STATE.patched and STATE.args is None
    flags = [word for word in sys.argv if word.startswith("--")]
    assert len(flags) == len(set(flags)), flags
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in (
        "num-layers", "hidden-size", "ffn-hidden-size", "num-attention-heads", "num-query-groups",
        "seq-length", "vocab-size", "num-experts", "moe-router-topk", "micro-batch-size", "global-batch-size",
        "tensor-model-parallel-size", "pipeline-model-parallel-size",
    ):  # fmt: skip
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--expert-model-parallel-size", type=int, default=1)
    for name in (
        "bf16",
        "fp16",
        "sequence-parallel",
        "use-mcore-models",
        "untie-embeddings-and-output-weights",
    ):
        parser.add_argument(f"--{name}", action="store_true")
    args, others = parser.parse_known_args()
    assert not {"--num-layer-list", "--load", "--save", "--recompute-granularity"} & set(others)
    tp = args.tensor_model_parallel_size
    assert args.global_batch_size % (torch.distributed.get_world_size() // tp) == 0
    parallel_state.initialize_model_parallel(
        tp, args.pipeline_model_parallel_size, expert_model_parallel_size=args.expert_model_parallel_size
    )
    STATE.args = args


def get_args():
    return STATE.args


def core_transformer_config_from_args(args):
    from megatron.core.transformer import TransformerConfig

    return TransformerConfig(
        num_layers=args.num_layers,
        hidden_size=args.hidden_size,
        ffn_hidden_size=args.ffn_hidden_size,
        num_attention_heads=args.num_attention_heads,
        num_query_groups=args.num_query_groups,
        num_moe_experts=args.num_experts,
        moe_token_dispatcher_type="alltoall",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        normalization="RMSNorm",
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        sequence_parallel=args.sequence_parallel,
        bf16=args.bf16,
        params_dtype=torch.bfloat16 if args.bf16 else torch.float32,
        use_cpu_initialization=True,
        deallocate_pipeline_outputs=True,
    )


def model_provider(pre_process=True, post_process=True):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    args = get_args()
    assert args.model_type.name == "encoder_or_decoder"
    assert args.num_layers == 1, "the whole model must never be built"
    model = GPTModel(
        core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(args.num_experts, normalization="RMSNorm"),
        -(-args.vocab_size // 128) * 128,
        args.seq_length,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type="rope",
    )
    return model if args.use_mcore_models else _in_legacy_style(model)


def _in_legacy_style(model):
    legacy, language, encoder = torch.nn.Module(), torch.nn.Module(), torch.nn.Module()
    encoder.layers, encoder.final_norm = model.decoder.layers, model.decoder.final_layernorm
    for name in ("embedding", "rotary_pos_emb", "output_layer"):
        setattr(language, name, getattr(model, name, None))
    legacy.language_model, language.encoder = language, encoder
    return legacy


class Float16Module(torch.nn.Module):
    def __init__(self, module, args):
        super().__init__()
        assert args.bf16
        record("legacy Float16Module")
        self.module = module.bfloat16()


def train_valid_test_datasets_provider():
    return "pre-training", get_args().seq_length


def tuning_datasets_provider():
    """Fine-tuning pads a batch only to its longest sample."""
    return "fine-tuning", get_args().seq_length - 8


def build_train_valid_test_data_iterators(provider):
    assert provider.is_distributed and get_args().iteration == 0
    return iter([provider()]), None, None


def get_batch(iterator, expected="pre-training"):
    task, length = next(iterator)
    assert task == expected
    record(f"{task} batch")
    tokens = torch.arange(length).repeat(get_args().micro_batch_size, 1)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return {
        "tokens": tokens,
        "labels": tokens + 1,
        "loss_mask": None,
        "mask": mask,
        "positions": tokens,
    }.values()


class SFTTrainer:
    @staticmethod
    def get_batch(iterator):
        return get_batch(iterator, "fine-tuning")
