"""Trains each TOML file for two steps in torchtitan 0.2, on two CPU ranks and random tokens.

Each rank writes what it really ran to FILE.RANK.json.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from tests.pytorch_stack.cpu import stand_in_for_gpu
from tests.pytorch_stack.ranks import on_two_ranks


class RandomTokens:
    def __init__(self, dp_world_size, dp_rank, tokenizer, job_config):
        self.shape = job_config.training.local_batch_size, job_config.training.seq_len + 1
        self.generator = torch.Generator().manual_seed(dp_rank)

    def __iter__(self):
        while True:
            tokens = torch.randint(64, self.shape, generator=self.generator)
            yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


def train(path):
    config = ConfigManager().parse_args(
        ["--job.config-file", path, "--job.dump-folder", f"{path}.out", "--training.steps", "2"]
    )
    config.metrics.log_freq = 1
    trainer, losses = Trainer(config), []
    trainer.metrics_processor.log = lambda step, loss, *rest, **extra: losses.append(loss)
    batches = trainer.batch_generator(trainer.dataloader)
    weight = next(trainer.model_parts[0].parameters())
    before = weight.detach().clone()
    for trainer.step in (1, 2):
        trainer.train_step(batches)
    dims, parts = trainer.parallel_dims, trainer.model_parts
    layers = [layer for part in parts for layer in part.layers.values()]
    ran = {
        "degrees": {name: getattr(dims, name) for name in ("dp_replicate", "dp_shard", "tp", "pp")},
        "schedule": type(trainer.pp_schedule).__name__ if dims.pp_enabled else None,
        "layers": [list(map(int, part.layers)) for part in parts],
        "recomputed": sum(isinstance(layer, CheckpointWrapper) for layer in layers),
        "tokens": trainer.ntokens_seen,
        "losses": losses,
        "weights_changed": not torch.equal(before, weight.detach()),
    }
    Path(f"{path}.{os.environ['RANK']}.json").write_text(json.dumps(ran))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    stand_in_for_gpu()
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
    from torchtitan.config import ConfigManager
    from torchtitan.protocols import train_spec
    from torchtitan.train import Trainer

    specs = {"llama3": train_spec.get_train_spec("llama3")}
    train_spec.get_train_spec = lambda name: replace(
        specs[name], build_dataloader_fn=RandomTokens, build_tokenizer_fn=None
    )
    for path in sys.argv[1:]:
        on_two_ranks(train, path)
