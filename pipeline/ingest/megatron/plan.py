"""The strategy, dtype and attention kernel that Megatron's arguments ask for."""

import re

from pipeline.frameworks.megatron_family import SHARDING_STAGES
from pipeline.ingest.megatron.arguments import Arguments
from pipeline.ingest.megatron.mixers import PATTERN, pattern_stages
from pipeline.ingest.megatron.model import has_experts, read_layers, read_slots, real_layers
from pipeline.ingest.megatron.options import read_options
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS
from pipeline.spec.schedule import ONE_F_ONE_B
from pipeline.spec.strategy import Layout, Strategy, layout_string_chunks

_PP = ("pipeline_model_parallel_size",)
_LAYOUT = ("pipeline_model_parallel_layout",)


def read_seq_len(args: Arguments) -> int:
    """Beside a vision tower, --seq-length is the tower's."""
    return args.number("decoder_seq_length") or args.need("seq_length", "encoder_seq_length")


def read_strategy(args: Arguments, devices: int) -> Strategy:
    pp = args.number(*_PP) or 1
    if pp > MAX_BLOCKS:
        raise args.error(_PP, f"is {pp}; the limit is {MAX_BLOCKS:,}.")
    chunks = tuple(_chunks(args, pp))
    layout = _layout(args, devices, pp, len(chunks) // pp)
    if layout.schedule != ONE_F_ONE_B and layout.vpp != 2:
        raise args.error(("schedules_method",), "needs two equal chunks a stage: remove the list of layers.")
    return Strategy(layout, chunks, (_recompute_count(args, max(chunks)),) * pp)


def read_model_parallel_size(args: Arguments) -> int:
    """The devices that one copy of the dense model spans."""
    return _tp(args) * _cp(args) * (args.number(*_PP) or 1)


def _tp(args: Arguments) -> int:
    return args.number("tensor_model_parallel_size", "model_parallel_size") or 1


def _cp(args: Arguments) -> int:
    return args.number("context_parallel_size", "ds_sequence_parallel_size") or 1


def _layout(args: Arguments, devices: int, pp: int, vpp: int) -> Layout:
    tp, replica = _tp(args), read_model_parallel_size(args)
    if devices % replica:
        raise InputError(
            f"{args.origin}: tp x cp x pp is {replica}, which does not divide {devices} devices."
        )
    dp, copies = devices // replica, args.number("num_distributed_optimizer_instances") or 1
    ep, etp = 1, tp
    if has_experts(args) or not args.has("num_experts"):
        ep = args.number("expert_model_parallel_size", "moe_expert_parallel_size") or 1
        etp = args.number("expert_tensor_parallel_size") or tp
        if args.is_on("moe_tp_extend_ep", "moe_extended_tp"):
            ep, etp = ep * tp, 1
    return Layout(
        tp=tp,
        sp=args.is_on("sequence_parallel") and tp > 1,
        cp=_cp(args),
        ep=ep,
        etp=etp if ep > 1 or has_experts(args) else tp,
        pp=pp,
        vpp=vpp,
        schedule=_schedule(args),
        dp=dp,
        micro_batch=args.need("micro_batch_size", "batch_size"),
        zero=_zero(args),
        dp_shard=dp // copies if _zero(args) > 1 and copies > 1 and not dp % copies else None,
        **read_options(args, recomputes_layers=_recompute_count(args, 1) > 0),
    )


def _schedule(args: Arguments) -> str:
    """MindSpeed's flag has one value. It does nothing without a pipeline."""
    method = args.text("schedules_method")
    if method not in (None, "dualpipev"):
        raise args.error(("schedules_method",), f"is {method[:40]!r}, but only dualpipev is known.")
    return method if method and (args.number(*_PP) or 1) > 1 else ONE_F_ONE_B


def _zero(args: Arguments) -> int:
    # A dump shows zero_stage and the sharding strategy even where nothing reads them.
    if args.is_on("deepspeed") and args.has("zero_stage"):
        return (
            int(float(stage)) if re.fullmatch(r"[0-3](\.0)?", stage := args.text("zero_stage") or "") else 1
        )
    if args.is_on("use_torch_fsdp2"):
        return 3
    if args.is_on("use_megatron_fsdp", "use_custom_fsdp"):
        # The default of core 0.18 and later. A dump of an older one states its own.
        sharding = args.text("data_parallel_sharding_strategy") or "optim_grads_params"
        if sharding not in SHARDING_STAGES:
            raise args.error(("data_parallel_sharding_strategy",), f"must be {' or '.join(SHARDING_STAGES)}.")
        return SHARDING_STAGES[sharding]
    is_layer_wise = (
        args.is_on("use_layer_wise_distributed_optimizer") or args.text("optimizer") == "dist_muon"
    )
    return int(args.is_on("use_distributed_optimizer") or is_layer_wise)


def _recompute_count(args: Arguments, largest_chunk: int) -> int:
    if args.is_on("recompute_activations"):
        return 0
    if args.is_on("checkpoint_activations"):
        return largest_chunk
    if args.text("recompute_granularity") != "full":
        return 0
    if args.text("recompute_method", "activations_checkpoint_method") != "block":
        return largest_chunk
    return min(args.number("recompute_num_layers", least=0) or 0, largest_chunk)


def _chunks(args: Arguments, pp: int) -> list[int]:
    """Real layers per chunk, in model order."""
    layers = read_layers(args)
    source: tuple[str, ...]
    if args.has(*_LAYOUT):
        source, chunks = _LAYOUT, _layout_chunks(args)
    elif len(stages := pattern_stages(args) or ()) > 1:
        source, chunks = PATTERN, [len(stage) for stage in stages]
    elif args.has("noop_layers"):
        return _without_noop(args, _even_chunks(args, pp))
    elif args.has("num_layer_list"):
        source, chunks = ("num_layer_list",), args.numbers("num_layer_list") or []
        if len(chunks) != pp:
            raise args.error(source, f"has {len(chunks)} entries, but pp is {pp}.")
    elif by_rank := args.numbers("pipeline_num_transformer_layers"):
        source, vpp = ("pipeline_num_transformer_layers",), len(by_rank) // pp
        chunks = [count for chunk in range(vpp) for count in by_rank[chunk::vpp]]
    else:
        return _even_chunks(args, pp)
    if len(chunks) % pp:
        raise args.error(source, f"has {len(chunks)} stages, which pp {pp} does not divide.")
    if sum(chunks) != layers or min(chunks) < 0:
        raise args.error(source, f"places {sum(chunks)} layers, but the model has {layers}.")
    return chunks


def _layout_chunks(args: Arguments) -> list[int]:
    try:
        return list(layout_string_chunks(args.text(*_LAYOUT) or "", ""))
    except InputError as error:
        raise args.error(_LAYOUT, str(error).strip()) from None


def _without_noop(args: Arguments, padded: list[int]) -> list[int]:
    real, chunks, start = set(real_layers(args)), [], 0
    for size in padded:
        chunks.append(len(real.intersection(range(start, start + size))))
        start += size
    return chunks


def _even_chunks(args: Arguments, pp: int) -> list[int]:
    """The split that Megatron works out by itself, from the first and last counts if they are given."""
    slots = read_slots(args)
    first = args.number("decoder_first_pipeline_num_layers")
    last = args.number("decoder_last_pipeline_num_layers")
    embedding = int(args.is_on("account_for_embedding_in_pipeline_split"))
    loss = int(args.is_on("account_for_loss_in_pipeline_split"))
    if args.is_on("deepspeed") and slots % pp:
        # DeepSpeed then balances by itself; it is usually told to count both ends as layers.
        if (slots + 2) % pp:
            return [slots // pp + (stage < slots % pp) for stage in range(pp)]
        embedding = loss = 1
    head, tail = [first] if first else [], [last] if last else []
    middle, rest = pp - len(head + tail), slots + embedding + loss - sum(head + tail)
    if middle < 0 or rest < 0 or (rest % middle if middle else rest):
        raise args.error(_PP, f"is {pp}, but {rest} layers do not divide over {middle} equal stages.")
    stages = head + [rest // max(middle, 1)] * middle + tail
    vpp = _vpp(args, stages)
    chunks = [layers // vpp for layers in stages] * vpp
    chunks[0] -= embedding
    chunks[-1] -= loss
    return chunks


def _vpp(args: Arguments, stages: list[int]) -> int:
    names = ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size")
    per_chunk = args.number("num_layers_per_virtual_pipeline_stage")
    if per_chunk and any(layers % per_chunk for layers in stages):
        raise args.error(
            ("num_layers_per_virtual_pipeline_stage",), f"does not divide {stages[0]} layers a stage."
        )
    vpp = stages[0] // per_chunk if per_chunk else args.number(*names) or 1
    if _schedule(args) != ONE_F_ONE_B:
        if any(layers % 2 for layers in stages):
            fix = "Pad --num-layers to a multiple of 2 x pp with --noop-layers."
            raise args.error(("schedules_method",), f"cannot halve a stage of {stages[0]} layers. {fix}")
        return 2
    if any(layers % vpp for layers in stages):
        raise args.error(names, f"is {vpp}, which does not divide every stage's layers.")
    return vpp if len(stages) > 1 else 1
