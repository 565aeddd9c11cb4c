"""Takes one step with Trainer, DeepSpeed and peft, on two CPU ranks and random tokens.

The arguments are a model's config.json, a file for the results, and then the words of an export.
Each rank writes what it really ran to RESULTS.RANK.json.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import deepspeed
import peft
import torch
from transformers import AutoConfig, HfArgumentParser, LlamaForCausalLM, Trainer, TrainingArguments

from tests.pytorch_stack.ranks import on_two_ranks


def train(model_config, results, words):
    # The adapters' arguments are named as in TRL's scripts, which hand them to peft.
    own = argparse.ArgumentParser(allow_abbrev=False)
    own.add_argument("--use_peft", action="store_true")
    own.add_argument("--lora_r", type=int)
    own.add_argument("--lora_target_modules", nargs="+")
    own.add_argument("--max_length", type=int)
    own.add_argument("--lora_dropout", type=float)
    stated, words = own.parse_known_args(words)
    deepspeed.init_distributed("gloo")  # On GPUs, TrainingArguments does this.
    words += ["--output_dir", f"{results}.out", "--max_steps", "1", "--save_strategy", "no"]
    words += ["--use_cpu", "--ddp_backend", "gloo", "--report_to", "none", "--disable_tqdm", "true"]
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(words)
    model = LlamaForCausalLM._from_config(AutoConfig.from_pretrained(model_config))
    if stated.use_peft:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=stated.lora_r, target_modules=stated.lora_target_modules)
        )
    tokens = torch.randint(64, (256, stated.max_length), generator=torch.Generator().manual_seed(0))
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
    loss = trainer.train().training_loss
    engine = trainer.model_wrapped
    ran = {
        "stage": int(engine.zero_optimization_stage()),
        "steps": engine.global_steps,
        "global_batch": engine.train_batch_size(),
        "micro_batch": engine.train_micro_batch_size_per_gpu(),
        "offloads_optimizer": bool(engine.zero_use_cpu_optimizer()),
        "recomputes": model.is_gradient_checkpointing,
        "trained": sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters() if p.requires_grad),
        "loss": loss,
    }
    Path(f"{results}.{os.environ['RANK']}.json").write_text(json.dumps(ran))


if __name__ == "__main__":
    # It would compile this operator for minutes, and gloo does without it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    on_two_ranks(train, sys.argv[1], sys.argv[2], sys.argv[3:])
