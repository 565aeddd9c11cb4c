"""What a launch script says about the job: model, batch, cluster size and present strategy."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pipeline.frameworks.registry import parse_target
from pipeline.ingest.megatron.arguments import Arguments, UnknownValueError
from pipeline.ingest.megatron.model import read_layers, read_model, read_vocab
from pipeline.ingest.megatron.plan import (
    read_attention,
    read_dtype,
    read_model_parallel_size,
    read_strategy,
)
from pipeline.launch.command import Quantity
from pipeline.launch.script import Script
from pipeline.launch.shell.text import HOLE, Piece, Unknown
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.recipe import Recipe
from pipeline.spec.strategy import Strategy

T = TypeVar("T")

_MINDSPEED_FLAGS = {
    "num_layer_list",
    "noop_layers",
    "context_parallel_algo",
    "first_k_dense_replace",
    "use_fused_rmsnorm",
    "use_fused_swiglu",
    "use_fused_rotary_pos_emb",
    "reuse_fp32_param",
    "moe_tp_extend_ep",
    "use_mc2",
}
_ASCEND = re.compile(r"^[^#\n]*?\b(NPUS_PER_NODE|HCCL_\w+|ASCEND_\w+|PYTORCH_NPU_\w+)=", re.MULTILINE)
_COUNTS = re.compile(r"_size$|_layers$|^seq_length$|^num_(attention_heads|query_groups|experts)$")
_NOT_PRICED = re.compile(
    r"fp8(_format)?|swap_\w+(?<!_times)|reuse_fp32_param|optimizer_cpu_offload|cpu_offloading"
    r"|use_precision_aware_optimizer|grad_reduce_in_bf16|recompute_(activation_function|norm|modules|in_\w+)"
    r"|moe_(layer_recompute|fb_overlap|zero_memory)|overlap_moe_expert_parallel_comm|lora_r|rampup_batch_size"
    r"|use_tp_pp_dp_mapping|distribute_saved_activations|enable_recompute_layers_per_pp_rank|deepspeed"
    r"|hybrid_(override|layer)_pattern"
)
"""Flags that change time or memory in a way that the cost model does not follow."""


@dataclass(frozen=True)
class ScriptJob:
    """A field is None where the script does not tell; `missing` then says why, and what to do."""

    path: Path
    recipe: Recipe
    """Its target is MindSpeed's newest version for a script in that dialect: no script states one."""
    layers: int | None
    nodes: int | None
    devices_per_node: int | None
    strategy: Strategy | None
    """Its dp is for the script's own cluster, or 1 where the size of that is unknown."""
    entry: str
    arguments: tuple[str, ...]
    """The words after the entry point. A part that is unknown reads $NAME."""
    notes: tuple[str, ...]
    missing: Mapping[str, str]


def is_mindspeed(script: Script) -> bool:
    names = {option.name for option in script.command.options}
    return bool(names & _MINDSPEED_FLAGS or _ASCEND.search(script.code))


def describe_job(script: Script, presets: Callable[[], Iterable[Model]]) -> ScriptJob:
    """`presets` supplies the vocabulary's size where only the tokenizer's files state it."""
    args, mindspeed = script.arguments(), is_mindspeed(script)
    if not (mindspeed or args.is_on("deepspeed", "checkpoint_activations")):
        args = replace(args, values={"transformer_impl": "transformer_engine", **args.values})
    missing: dict[str, str] = {}
    notes = script_notes(script)

    def attempt(field: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except UnknownValueError as error:
            missing[field] = str(error) + _other_unknowns(script, str(error))
            # No option of ours can stand in for one unknown part of today's plan.
            if field == "strategy":
                raise InputError(missing[field]) from None
        except InputError as error:
            missing[field] = str(error) + _hint(script)
        return None

    per_node = attempt("devices_per_node", lambda: _size(script, "devices_per_node"))
    nodes = attempt("nodes", lambda: _nodes(script, per_node))
    if "--set" in missing.get("devices_per_node", ""):
        notes.append(missing["devices_per_node"])
    fused_loss = args.is_on("cross_entropy_loss_fusion")
    recipe = Recipe(
        model=attempt("model", lambda: _model(script, args, presets, notes)),
        seq_len=attempt("seq_len", lambda: args.need("seq_length", "encoder_seq_length")),
        global_batch=attempt("global_batch", lambda: args.need("global_batch_size")),
        dtype=read_dtype(args),
        attention=read_attention(args),
        fused_cross_entropy=fused_loss,
        cross_entropy_fusion_impl=args.values.get("cross_entropy_fusion_impl", "native")
        if fused_loss
        else None,
        target=parse_target("mindspeed") if mindspeed else None,
    )
    job = ScriptJob(
        path=Path(script.origin),
        recipe=recipe,
        layers=attempt("layers", lambda: read_layers(args)),
        nodes=nodes,
        devices_per_node=per_node,
        strategy=attempt("strategy", lambda: _strategy(script, args, (nodes or 0) * (per_node or 0))),
        entry=script.command.entry.string.rpartition("/")[2].replace(HOLE, ""),
        arguments=tuple(_spelled_arguments(script)),
        notes=(),
        missing=missing,
    )
    if not_priced := [o.flag.string for o in script.command.options if _NOT_PRICED.fullmatch(o.name)]:
        notes.append(f"The script is priced as if it did not pass {', '.join(dict.fromkeys(not_priced))}.")
    layout = job.strategy.layout if job.strategy else None
    if layout and layout.overlap and layout.sp and not args.has("tp_comm_overlap") and not mindspeed:
        notes.append(
            "The script overlaps its gradients, and is priced as if it passed --tp-comm-overlap too."
        )
    return replace(job, notes=tuple(notes))


def script_notes(script: Script) -> list[str]:
    """What was assumed about the world outside the script."""
    notes = []
    if loose := _loose_unknowns(script):
        listed = "; ".join(f"{_called(cause)} (line {cause.line}) {cause.reason}" for cause in loose[:5])
        notes.append(f"Taken to hold no flags, unless given with --set NAME=VALUE: {listed}.")
    if script.taken_as_unset:
        listed = ", ".join(f"${cause.name} (line {cause.line})" for cause in script.taken_as_unset[:10])
        notes.append(f"The script's conditions were read with {listed} unset; --set NAME=VALUE changes that.")
    pieces = _pieces_that_matter(script)
    if defaults := {piece.default_of: piece.text for piece in pieces if piece.default_of}:
        listed = ", ".join(f"{name}={text}" for name, text in defaults.items())
        notes.append(f"The script's defaults were taken for {listed}; --set NAME=VALUE changes that.")
    if script.unused_variables:
        names = ", ".join(script.unused_variables)
        notes.append(f"--set {names} had no effect: the script sets that itself, or never reads it.")
    return notes


def _pieces_that_matter(script: Script) -> list[Piece]:
    """Those of the numbers that describe the model, the batch, the plan and the cluster."""
    options = [option for option in script.command.options if _COUNTS.search(option.name)]
    values = [*(size.value for size in script.command.sizes), *(o.values[0] for o in options if o.values)]
    return [piece for value in values for piece in value.pieces]


def _other_unknowns(script: Script, message: str) -> str:
    names = [piece.unknown.name for piece in _pieces_that_matter(script) if piece.unknown]
    others = [f"${name}" for name in dict.fromkeys(names) if name and f"--set {name}=" not in message]
    return f" Also unknown: {', '.join(others)}." if others else ""


def _called(cause: Unknown) -> str:
    return f"${cause.name}" if cause.name else "a word that"


def _loose_unknowns(script: Script) -> list[Unknown]:
    """Unknown words that are no flag's first value, and so could be whole groups of flags."""
    words = script.command.arguments
    causes = [
        word.unknown
        for before, word in zip((script.command.entry, *words), words, strict=False)
        if word.unknown and word.string.strip(HOLE) == "" and not word.unknown.maybe
        if not before.string.startswith("--") or re.search("ARG|OPT|FLAG", word.unknown.name.upper())
    ]
    return list({cause.name: cause for cause in causes}.values())


def _hint(script: Script) -> str:
    loose = _loose_unknowns(script)
    return (
        " It may be in a group of flags that is unknown. " + script.explain("That", loose[0]) if loose else ""
    )


def _spelled_arguments(script: Script) -> Iterable[str]:
    before = ""
    for word in script.command.arguments:
        if word.string.strip(HOLE) or not word.unknown or _needs_value(before, word.unknown):
            yield "".join(f"${piece.unknown.name}" if piece.unknown else piece.text for piece in word.pieces)
        before = word.string


def _needs_value(flag: str, cause: Unknown) -> bool:
    return flag.startswith("--") and not cause.maybe and not re.search("ARG|OPT|FLAG", cause.name.upper())


def _size(script: Script, quantity: Quantity) -> int:
    sizes = [size for size in script.command.sizes if size.quantity == quantity]
    if number := next((size.number for size in sizes if size.number), None):
        return number
    if sizes and sizes[0].value.unknown:
        raise UnknownValueError(script.explain(sizes[0].option.flag.string, sizes[0].value.unknown))
    option = "--nodes" if quantity == "nodes" else "--devices-per-node"
    raise InputError(
        f"{script.origin}, line {script.command.line}: the launch states no {option}; give that option."
    )


def _nodes(script: Script, per_node: int | None) -> int:
    sizes = script.command.sizes
    if not any(size.quantity == "nodes" for size in sizes):
        if per_node and any(size.quantity == "devices" for size in sizes):
            return -(-_size(script, "devices") // per_node)
        if any(size.option.name == "nproc_per_node" for size in sizes):
            return 1
    return _size(script, "nodes")


def _model(
    script: Script, args: Arguments, presets: Callable[[], Iterable[Model]], notes: list[str]
) -> Model:
    shape = read_model(args, Path(script.origin).stem, read_vocab(args) or 1)
    if read_vocab(args):
        return shape
    twins = [preset for preset in presets() if _widths(preset) == _widths(shape)]
    # Llama 2 and 3, say, share a shape; a script nearly always names its model in some path.
    text = re.sub(r"[-_]", "", Path(script.origin).name + script.code).lower()
    twins = [twin for twin in twins if _series(twin) in text] or twins
    if len({twin.vocab for twin in twins}) != 1:
        raise InputError(
            f"{args.origin}: --vocab-size is not given, and the tokenizer's files are not read. "
            "Add it to the script, or give --model."
        )
    twin = min(twins, key=lambda preset: len(preset.name))
    notes.append(f"The script states no vocabulary size: {twin.vocab:,} is taken from {twin.name}, its twin.")
    return replace(shape, vocab=twin.vocab)


def _series(model: Model) -> str:
    """'llama3' for llama-3.1-70b, and 'mistral' for mistral-7b."""
    return "".join(re.findall(r"^([a-z]+)(?:-?(\d)(?=[-.]))?", model.name.lower())[0])


def _widths(model: Model) -> tuple[int, ...]:
    experts = model.experts
    mlp = (experts.count, experts.ffn_hidden) if experts else (model.ffn_hidden,)
    return (model.layers, model.hidden, model.heads, model.kv_heads, *mlp)


def _strategy(script: Script, args: Arguments, devices: int) -> Strategy:
    strategy = read_strategy(args, devices or read_model_parallel_size(args))
    counts = script.command.per_stage_counts
    if counts is None:
        return strategy
    if not re.fullmatch(r"\d{1,4}(,\d{1,4})*", counts) or counts.count(",") + 1 != strategy.layout.pp:
        raise InputError(f"{args.origin}: the per-stage launcher needs one count for each pipeline stage.")
    return replace(strategy, recompute_counts=tuple(map(int, counts.split(","))))
