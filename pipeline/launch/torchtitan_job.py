"""What a config of torchtitan 0.2 says about the job. A key that is not stated has that version's default."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from pipeline.frameworks.registry import parse_target
from pipeline.frameworks.torchtitan_files import every_nth_layer
from pipeline.frameworks.torchtitan_flavors import flavor_named
from pipeline.launch.config_keys import ConfigKeys
from pipeline.launch.job import ScriptJob
from pipeline.spec.limits import MAX_BLOCKS, MAX_DEVICES, check_limit
from pipeline.spec.model import Model
from pipeline.spec.recipe import Recipe
from pipeline.spec.schedule import ONE_F_ONE_B, family_of, known_schedule
from pipeline.spec.strategy import Layout, Strategy

TOP_KEYS = ("training", "parallelism", "activation_checkpoint")
"""A config of torchtitan has at least one of these tables."""
_HARMLESS = (
    "job.*", "profiling.*", "metrics.*", "lr_scheduler.*", "checkpoint.*", "validation.*", "comm.*",
    "model.hf_assets_path", "model.tokenizer_path", "model.print_after_conversion", "optimizer.lr",
    "optimizer.beta?", "optimizer.eps", "optimizer.weight_decay", "optimizer.implementation",
    "training.dataset*", "training.dataloader.*", "training.steps", "training.max_norm", "training.gc_*",
    "parallelism.context_parallel_load_balancer", "parallelism.context_parallel_rotate_method",
    "parallelism.pipeline_parallel_*_less_layers", "parallelism.pipeline_parallel_layers_per_stage",
    "parallelism.pipeline_parallel_schedule", "parallelism.pipeline_parallel_microbatch_size",
    "parallelism.module_fqns_per_model_part", "activation_checkpoint.*", "compile.backend",
    "debug.*", "quantize.*", "memory_estimation.disable_fake_mode", "fault_tolerance.*_*",
)  # fmt: skip
"""These change no cost, or only beside a key that is read or warned of."""
_CONVERTERS = {
    "quantize.linear.float8": "fp8-current",
    "float8": "fp8-current",
    "quantize.linear.mx": "mxfp8",
}
_DTYPES = {"bfloat16": "bf16", "float32": "fp32"}


def torchtitan_job(keys: ConfigKeys, model: Model | None, preset: Callable[[str], Model | None]) -> ScriptJob:
    """`model` outranks the file's flavor, which `preset` looks up."""
    name, flavor = keys.text("model.name", "llama3"), keys.text("model.flavor", "debugmodel")
    known = flavor_named(name, flavor)
    own = preset(known.preset) if known and known.preset and not model else None
    own = own and replace(own, mtp_layers=0, vision=None)  # torchtitan builds the plain decoder.
    shape, local_batch = model or own, keys.count("training.local_batch_size") or 8
    copies = keys.count("parallelism.data_parallel_replicate_degree") or 1
    shard = keys.count_or_rest("parallelism.data_parallel_shard_degree")
    converters = keys.names("model.converters")
    recipe = Recipe(
        model=own,
        seq_len=keys.count("training.seq_len") or 2048,
        global_batch=keys.count_or_rest("training.global_batch_size"),
        dtype=_DTYPES[keys.choice("training.mixed_precision_param", _DTYPES)],
        precision=next((_CONVERTERS[each] for each in converters if each in _CONVERTERS), None),
        compile="model" in keys.names("compile.components", ("model",)) and keys.switch("compile.enable"),
        target=parse_target("torchtitan@0.2"),
    )
    layout = _layout(keys, local_batch, is_ddp=shard == 1 < copies, has_experts=bool(shape and shape.experts))
    devices = shard and shard * copies * layout.devices
    check_limit(str(keys.path), devices or layout.devices, MAX_DEVICES, "devices")
    strategy = _strategy(keys, layout, shape.layers) if shape else None
    notes = [*_warnings(keys, recipe, layout, converters), *keys.unread_warnings(_HARMLESS)]
    unknown = f"{keys.path}: no preset is known to be torchtitan's {name[:40]!r} {flavor[:40]!r}."
    return ScriptJob(
        path=keys.path,
        recipe=recipe,
        layers=own.layers if own else None,
        strategy=strategy,
        notes=tuple(notes),
        missing={
            "model": unknown,
            "strategy": f"Give --model. {unknown}",
            "nodes": f"{keys.path} shards over however many devices there are.",
        },
        devices=devices,
        replica_batch=local_batch,
        state_copies=copies if layout.zero else 1,
    )


def _layout(keys: ConfigKeys, local_batch: int, is_ddp: bool, has_experts: bool) -> Layout:
    """Its dp is 1, and the split sets its vpp."""
    tp, cp, ep, etp, pp = (
        keys.count(f"parallelism.{axis}_parallel_degree") or 1
        for axis in ("tensor", "context", "expert", "expert_tensor", "pipeline")
    )
    schedule, micro_batch = ONE_F_ONE_B, local_batch
    if pp > 1:
        key = "parallelism.pipeline_parallel_schedule"
        if (schedule := known_schedule(keys.text(key, "1F1B")) or "") == "":
            raise keys.error(
                key, "Modelled are 1F1B, Interleaved1F1B, the zero-bubble schedules and DualPipeV."
            )
        micro_batch = keys.count("parallelism.pipeline_parallel_microbatch_size") or 1
        if local_batch % micro_batch:
            raise keys.error(
                "training.local_batch_size", f"Make it a multiple of the micro-batch, {micro_batch}."
            )
    keeps_gathered = keys.choice("parallelism.fsdp_reshard_after_forward", ("default", "always", "never"))
    dispatcher = keys.choice("parallelism.expert_parallel_comm_backend", ("standard", "deepep"))
    pairs_passes = keys.switch("parallelism.pipeline_parallel_expert_parallel_overlap", default=True)
    return Layout(
        tp=tp,
        sp=tp > 1,
        cp=cp,
        ep=ep if has_experts else 1,
        etp=etp if has_experts and ep > 1 else tp,
        pp=pp,
        vpp=1 if schedule == ONE_F_ONE_B else 2,
        schedule=family_of(schedule),
        micro_batch=micro_batch,
        zero=0 if is_ddp and cp == 1 else 2 if keeps_gathered == "never" and pp == 1 else 3,
        overlap=True,
        tp_overlap=None if keys.switch("parallelism.enable_async_tensor_parallel") or tp == 1 else False,
        dispatcher=("deepep" if dispatcher == "deepep" else "alltoall") if has_experts else None,
        ep_overlap=pairs_passes and has_experts and ep > 1 and schedule == "dualpipev",
        offload="parameters" if keys.switch("training.enable_cpu_offload") else "none",
    )


def _strategy(keys: ConfigKeys, layout: Layout, layers: int) -> Strategy:
    split = (layers,) if layout.pp == 1 else _stated_split(keys, layers) or _usual_split(keys, layout, layers)
    layout = layout._replace(vpp=len(split) // layout.pp)
    if len(split) % layout.pp:
        raise keys.error(
            "parallelism.pipeline_parallel_degree", f"It must divide the {len(split)} model parts."
        )
    mode = keys.choice("activation_checkpoint.mode", ("selective", "full", "none"))
    option = str(keys.get("activation_checkpoint.selective_ac_option", "2"))
    plain = Strategy(layout, split, (0,) * layout.pp)
    if mode != "selective":
        return plain if mode == "none" else replace(plain, recompute_counts=(max(split),) * layout.pp)
    if option == "op":
        return replace(plain, layout=layout._replace(selective=True))
    if not re.fullmatch(r"[0-9]{1,4}", option):
        raise keys.error(
            "activation_checkpoint.selective_ac_option", 'Give "op", or "2" for every second layer.'
        )
    return every_nth_layer(plain, int(option) or 1)


def _stated_split(keys: ConfigKeys, layers: int) -> tuple[int, ...]:
    key = "parallelism.module_fqns_per_model_part"
    parts = keys.get(key, [])
    if not isinstance(parts, list) or not all(isinstance(part, list) for part in parts):
        raise keys.error(key, "Give a list of module names for each model part.")
    split = tuple(sum(str(name).startswith("layers.") for name in part) for part in parts)
    if parts and sum(split) != layers:
        raise keys.error(key, f"It names {sum(split)} layers, but the model has {layers}.")
    return split


def _usual_split(keys: ConfigKeys, layout: Layout, layers: int) -> tuple[int, ...]:
    """The embedding and the head count as layers, and the first parts take what is left over."""
    stated = (
        keys.count(f"parallelism.pipeline_parallel_{end}_stage_less_layers", 0) for end in ("first", "last")
    )
    first, last = (1 if count is None else count for count in stated)
    each = keys.count("parallelism.pipeline_parallel_layers_per_stage")
    total = first + layers + last
    parts = -(-total // each) if each else layout.chunks
    check_limit(str(keys.path), parts, MAX_BLOCKS, "model parts")
    least, spare = divmod(total, parts)
    if least < max(first, last, 1):
        raise keys.error(
            "parallelism.pipeline_parallel_degree", f"{layers} layers cannot fill {parts} model parts."
        )
    return tuple(
        least + (part < spare) - first * (part == 0) - last * (part == parts - 1) for part in range(parts)
    )


def _warnings(keys: ConfigKeys, recipe: Recipe, layout: Layout, converters: tuple[str, ...]) -> Iterator[str]:
    priced_as = {
        "training.dtype": "float32",
        "training.mixed_precision_reduce": "float32",
        **({"quantize.linear.float8.recipe_name": "tensorwise"} if recipe.precision == "fp8-current" else {}),
        **({"parallelism.fsdp_reshard_after_forward": "default"} if layout.pp > 1 else {}),
    }
    for key, usual in priced_as.items():
        if (stated := keys.text(key, usual)) not in (usual, "never"):
            yield f"Warning: {keys.path.name} has {key} = {stated[:40]!r}, which is priced as {usual!r}."
    if "adam" not in (optimizer := keys.text("optimizer.name", "AdamW")).lower():
        yield f"Warning: {keys.path.name} has the optimizer {optimizer[:40]!r}, which is priced as Adam."
    for converter in converters:
        if converter not in _CONVERTERS:
            yield f"Warning: {keys.path.name} is priced without its converter {converter[:60]!r}."
