"""What a DeepSpeed config says about the job. The model and the length are never in it."""

from collections.abc import Iterator

from pipeline.frameworks.deepspeed import BUCKET_ELEMENTS
from pipeline.frameworks.registry import parse_target
from pipeline.launch.config_keys import ConfigKeys
from pipeline.launch.job import ScriptJob
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.recipe import Recipe
from pipeline.spec.strategy import Layout, Strategy

TOP_KEYS = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "bf16", "fp16")
"""A DeepSpeed config has at least one of these."""
_ZERO = "zero_optimization"
_HARMLESS = (
    "optimizer.params.*", "scheduler.*", "fp16.*", "gradient_clipping", "steps_per_print", "dump_state",
    "wall_clock_breakdown", "memory_breakdown", "prescale_gradients", "gradient_predivide_factor",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "checkpoint.*", "tensorboard.*",
    "wandb.*", "comet.*", "csv_monitor.*", "flops_profiler.*", "comms_logger.*",
    *(f"{_ZERO}.{key}" for key in (
        "contiguous_gradients", "allgather_partitions", "reduce_scatter", "round_robin_gradients",
        "sub_group_size", "*.pin_memory", "stage3_gather_*", "stage3_prefetch_bucket_size",
        "stage3_param_persistence_threshold", "stage3_max_live_parameters", "stage3_max_reuse_distance",
    )),
)  # fmt: skip
_DEFAULT_BUCKET_ELEMENTS = 500_000_000
_GRAD_DTYPES = ("bf16", "fp16", "fp32")


def deepspeed_job(keys: ConfigKeys, model: Model | None) -> ScriptJob:
    global_batch, micro_batch, steps = (
        keys.count(key)
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    )
    if not (steps or keys.is_auto("gradient_accumulation_steps") or (global_batch and micro_batch)):
        steps = 1  # DeepSpeed's default, where the other two do not imply it.
    implies_micro_batch = bool(global_batch and steps and not micro_batch)
    replica_batch = micro_batch and steps and micro_batch * steps
    if global_batch and replica_batch and global_batch % replica_batch:
        raise keys.error("train_batch_size", f"Make it a multiple of the {replica_batch} sequences a device.")
    if (stage := keys.count(f"{_ZERO}.stage", least=0) or 0) > 3:
        raise keys.error(f"{_ZERO}.stage", "Give 0, 1, 2 or 3.")
    layout = Layout(
        micro_batch=micro_batch or 1,
        zero=stage,
        overlap=keys.switch(f"{_ZERO}.overlap_comm", default=stage == 3),
        offload=_offload(keys, stage),
    )
    wide_gradients = keys.choice("data_types.grad_accum_dtype", _GRAD_DTYPES) == "fp32"
    recipe = Recipe(
        dtype=_dtype(keys),
        grad_dtype="fp32" if wide_gradients else None,
        global_batch=global_batch,
        target=parse_target("deepspeed"),
    )
    notes = [
        *_notes(keys, layout, bool(micro_batch) or implies_micro_batch),
        *keys.unread_warnings(_HARMLESS),
    ]
    absent = f"{keys.path} does not say: a DeepSpeed config never does."
    return ScriptJob(
        path=keys.path,
        recipe=recipe,
        layers=None,
        strategy=Strategy(layout, (model.layers,), (0,)) if model else None,
        notes=tuple(notes),
        missing={
            **dict.fromkeys(("model", "seq_len"), absent),
            **dict.fromkeys(("nodes", "global_batch"), f"{keys.path} leaves the batch sizes to Trainer."),
            "strategy": f"Give --model. {absent}",
        },
        devices=global_batch and replica_batch and global_batch // replica_batch,
        replica_batch=replica_batch,
        accumulation_steps=steps if implies_micro_batch else None,
    )


def _dtype(keys: ConfigKeys) -> str | None:
    """None where Trainer decides."""
    is_on = {name: keys.switch(f"{name}.enabled") for name in ("bf16", "bfloat16", "fp16")}
    if is_on["fp16"] and sum(is_on.values()) > 1:
        raise InputError(f"{keys.path} enables both bf16 and fp16. Keep one.")
    if any(is_on.values()):
        return "fp16" if is_on["fp16"] else "bf16"
    return None if any(keys.is_auto(f"{name}.enabled") for name in is_on) else "fp32"


def _offload(keys: ConfigKeys, stage: int) -> str:
    optimizer, parameters = (
        keys.choice(f"{_ZERO}.offload_{what}.device", ("none", "cpu")) == "cpu"
        for what in ("optimizer", "param")
    )
    optimizer |= keys.switch(f"{_ZERO}.cpu_offload")
    if parameters and stage == 3 and not optimizer:
        raise keys.error(f"{_ZERO}.offload_param.device", "That is modelled only with offload_optimizer too.")
    return "parameters" if parameters and stage == 3 else "optimizer" if optimizer and stage else "none"


def _notes(keys: ConfigKeys, layout: Layout, has_micro_batch: bool) -> Iterator[str]:
    name = keys.path.name
    if "adam" not in (optimizer := keys.text("optimizer.type", "adam")).lower():
        yield f"Warning: {name} has the optimizer {optimizer[:40]!r}, which is priced as Adam."
    for key in (f"{_ZERO}.reduce_bucket_size", f"{_ZERO}.allgather_bucket_size"):
        size = keys.count(key) or (0 if keys.is_auto(key) else _DEFAULT_BUCKET_ELEMENTS)
        if size > BUCKET_ELEMENTS and layout.zero and ("reduce" in key or layout.zero < 3):
            yield f"Warning: {key} is {size:,}, and the smaller {BUCKET_ELEMENTS:,} is priced."
    if not has_micro_batch:
        yield f"{name} leaves the micro-batch to Trainer: it counts as 1 unless you give --micro-batch."
    yield f"Recompute and LoRA are not in {name}: it has neither unless you give --recompute or --lora-rank."
