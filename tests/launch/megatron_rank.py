"""One CPU rank of real megatron-core. It knows a plan only by its flags, as pretrain_gpt.py would.

Arguments: a folder with plans.json, then the flags that the exported launcher gave this rank.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from pipeline.profiler.worker.cpu_shim import install_cpu_shim

LAYERS, SEQ, VOCAB, MICRO_BATCHES = 7, 16, 64, 4


def config_from(flags, layers=LAYERS, mtp=0):
    """The wheel has no argument parser, so this follows Megatron-LM's from flag to config field."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    fields = {
        "--tensor-model-parallel-size": ("tensor_model_parallel_size", int),
        "--pipeline-model-parallel-size": ("pipeline_model_parallel_size", int),
        "--pipeline-model-parallel-layout": ("pipeline_model_parallel_layout", str),
        "--decoder-first-pipeline-num-layers": ("num_layers_in_first_pipeline_stage", int),
        "--decoder-last-pipeline-num-layers": ("num_layers_in_last_pipeline_stage", int),
        "--num-virtual-stages-per-pipeline-rank": ("virtual_pipeline_model_parallel_size", int),
        "--num-layers-per-virtual-pipeline-stage": ("per_chunk", int),
        "--recompute-granularity": ("recompute_granularity", str),
        "--recompute-method": ("recompute_method", str),
        "--recompute-num-layers": ("recompute_num_layers", int),
    }
    for flag, (name, kind) in fields.items():
        parser.add_argument(flag, dest=name, type=kind)
    parser.add_argument("--sequence-parallel", action="store_true")
    given = {name: value for name, value in vars(parser.parse_known_args(flags)[0]).items() if value}
    if per_chunk := given.pop("per_chunk", None):
        given["virtual_pipeline_model_parallel_size"] = (
            layers // given["pipeline_model_parallel_size"] // per_chunk
        )
    return TransformerConfig(
        num_layers=layers,
        mtp_num_layers=mtp or None,
        hidden_size=32,
        num_attention_heads=8,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        overlap_p2p_comm=True,
        batch_p2p_comm=False,
        **given,
    )


def placement(config):
    """(first layer, layers) of each chunk in model order, as Megatron would build them."""
    placed, vpp = [], config.virtual_pipeline_model_parallel_size
    parallel_state.set_pipeline_model_parallel_world_size(config.pipeline_model_parallel_size)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(vpp)
    for chunk in range(vpp) if vpp else [None]:
        for rank in range(config.pipeline_model_parallel_size):
            parallel_state.set_pipeline_model_parallel_rank(rank)
            placed.append(
                (get_transformer_layer_offset(config, chunk), get_num_layers_to_build(config, chunk))
            )
    return placed


def full_name(model, name):
    layers = model.decoder.layers
    return re.sub(r"layers\.(\d+)", lambda match: f"layers.{layers[int(match[1])].layer_number - 1}", name)


def train_step(flags, weights):
    """Gradients by the unsplit model's names, and how often each layer ran forward."""
    config = config_from(flags)
    pp, vpp = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    config.overlap_p2p_comm, config.batch_p2p_comm = bool(vpp), not vpp
    parallel_state.initialize_model_parallel(1, pp, vpp)
    torch.manual_seed(0)
    models, forwards = [], Counter()
    for chunk in range(vpp) if vpp else [None]:
        first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk)
        last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk)
        model = GPTModel(config, get_gpt_layer_local_spec(), VOCAB, SEQ, first, last, vp_stage=chunk)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(weights.setdefault(full_name(model, name), parameter.data.clone()))
        for layer in model.decoder.layers:
            layer.mlp.register_forward_hook(
                lambda *_, number=layer.layer_number - 1: forwards.update([number])
            )
        models.append(model)

    def forward_step(batches, model):
        tokens = next(batches)
        mask = torch.ones(1, 1, SEQ, SEQ, dtype=torch.bool).triu(1)
        output = model(tokens[:, :-1], torch.arange(SEQ)[None], mask, labels=tokens[:, 1:])
        return output, lambda losses: (losses.mean(), {})

    data = torch.randint(VOCAB, (MICRO_BATCHES, 1, SEQ + 1), generator=torch.Generator().manual_seed(1))
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(data) for _ in models],
        model=models,
        num_microbatches=MICRO_BATCHES,
        seq_length=SEQ,
        micro_batch_size=1,
        forward_only=False,
    )
    dist.barrier()
    parallel_state.destroy_model_parallel()
    gradients = {full_name(model, name): p.grad for model in models for name, p in model.named_parameters()}
    return gradients, forwards


def main():
    folder = Path(sys.argv[1])
    plans = json.loads((folder / "plans.json").read_text())
    install_cpu_shim()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    weights = {}
    unsplit, _ = train_step([], weights)
    report = {"parameters": sorted(unsplit)}
    for name, flags in {**plans["run"], "per_stage": sys.argv[2:]}.items():
        gradients, forwards = train_step(flags, weights)
        errors = {
            key: float((g - unsplit[key]).abs().max() / unsplit[key].abs().max())
            for key, g in gradients.items()
        }
        report[name] = {
            "errors": errors,
            "forwards": {n: count / MICRO_BATCHES for n, count in forwards.items()},
        }
    mine = plans["accept"][dist.get_rank() :: 2]
    report["placements"] = [
        placement(config_from(plan["flags"], plan["layers"], plan["mtp"])) for plan in mine
    ]
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
