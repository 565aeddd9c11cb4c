"""What a launch script says about the job: model, batch, cluster size and present strategy."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pipeline.frameworks.registry import parse_target
from pipeline.ingest.megatron.arguments import Arguments, UnknownValueError, flag_of
from pipeline.ingest.megatron.model import read_layers, read_model, read_vocab
from pipeline.ingest.megatron.plan import read_model_parallel_size, read_seq_len, read_strategy
from pipeline.ingest.megatron.training import read_training
from pipeline.ingest.megatron.unmodelled import model_warnings, refused_features
from pipeline.launch.command import Quantity
from pipeline.launch.dialects import effective_arguments, is_mindspeed
from pipeline.launch.notes import hiding_place, may_hold_flags, other_unknowns, pricing_notes, script_notes
from pipeline.launch.script import Script
from pipeline.launch.shell.text import HOLE
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.recipe import Recipe, training_of
from pipeline.spec.strategy import Strategy
from pipeline.spec.target import Target

T = TypeVar("T")
_OTHER_ENTRY = re.compile(r"pretrain_(bert|t5|retro|ict|vision\w*|vlm)\.py")
"""Megatron's entry points for models that are no plain decoder."""


@dataclass(frozen=True)
class ScriptJob:
    """A field is None where the script does not tell; `missing` then says why, and what to do."""

    path: Path
    recipe: Recipe
    """Its target is MindSpeed's newest version for a script in that dialect: no script states one."""
    layers: int | None
    strategy: Strategy | None
    """Its dp is for the script's own cluster, or 1 where the size of that is unknown."""
    notes: tuple[str, ...]
    missing: Mapping[str, str]
    nodes: int | None = None
    devices_per_node: int | None = None
    entry: str = ""
    arguments: tuple[str, ...] = ()
    """The words after the entry point. A part that is unknown reads $NAME."""
    devices: int | None = None
    """A config file may imply this, but not how many make a node."""
    replica_batch: int | None = None
    """The sequences of one data-parallel replica, from which a global batch that is not stated follows."""
    accumulation_steps: int | None = None
    """Where the micro-batch is not stated, and follows from these and the global batch."""
    state_copies: int = 1
    """With HSDP, the groups that each hold all of the state."""

    def on_devices(self, devices: int) -> "ScriptJob":
        """With what a config file leaves to the size of the cluster."""
        if not (self.strategy and (self.replica_batch or self.accumulation_steps)):
            return self
        layout = self.strategy.layout
        dp = max(devices // (layout.tp * layout.cp * layout.pp), 1)
        if dp % self.state_copies:
            raise InputError(
                f"{self.path} has {self.state_copies} sharding groups, which do not divide dp {dp}. "
                "Give other --nodes."
            )
        layout = layout._replace(dp=dp, dp_shard=dp // self.state_copies if self.state_copies > 1 else None)
        recipe = self.recipe.over(Recipe(global_batch=self.replica_batch and dp * self.replica_batch))
        if self.accumulation_steps and recipe.global_batch:
            layout = layout._replace(micro_batch=max(recipe.global_batch // dp // self.accumulation_steps, 1))
        return replace(self, recipe=recipe, strategy=replace(self.strategy, layout=layout))


def describe_job(
    script: Script,
    presets: Callable[[], Iterable[Model]],
    model: Model | None = None,
    vocab: int | None = None,
    target: Target | None = None,
) -> ScriptJob:
    """`model` and `vocab` outrank the script's. `presets` may know a vocabulary that nothing states."""
    args, mindspeed = effective_arguments(script, target), is_mindspeed(script)
    if model and not args.has("num_layers", "encoder_num_layers"):
        args = replace(args, values={**args.values, "num_layers": str(model.layers)})
    missing: dict[str, str] = {}
    notes = [*script_notes(script), *pricing_notes(script, args)]

    def attempt(field: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except UnknownValueError as error:
            missing[field] = str(error) + other_unknowns(script, str(error))
            # No option of ours can stand in for one unknown part of today's plan.
            if field == "strategy":
                raise InputError(missing[field]) from None
        except InputError as error:
            missing[field] = str(error) + hiding_place(script)
        return None

    per_node = attempt("devices_per_node", lambda: _size(script, "devices_per_node"))
    nodes = attempt("nodes", lambda: _nodes(script, per_node))
    if "--set" in missing.get("devices_per_node", ""):
        notes.append(missing["devices_per_node"])
    own_model = None if model else attempt("model", lambda: _model(script, args, vocab, presets, notes))
    recipe = Recipe(
        **training_of(read_training(args)),
        model=own_model,
        seq_len=attempt("seq_len", lambda: read_seq_len(args)),
        global_batch=attempt("global_batch", lambda: args.need("global_batch_size")),
        target=parse_target("mindspeed") if mindspeed else None,
    )
    if packs := next(
        (name for name in ("reset_attention_mask", "neat_pack", "packing") if args.is_on(name)), None
    ):
        notes.append(f"The script packs documents ({flag_of(packs)}): give their --packed-mean-len.")
    strategy = attempt("strategy", lambda: _strategy(script, args, (nodes or 0) * (per_node or 0)))
    # Another model in its place does not make up for frozen weights, or for a tower.
    refused = [f"{flag_of(name)} ({feature})" for name, feature in refused_features(args).items()]
    return ScriptJob(
        path=Path(script.origin),
        recipe=recipe,
        layers=attempt("layers", lambda: read_layers(args)),
        nodes=nodes,
        devices_per_node=per_node,
        strategy=strategy,
        entry=_entry(script),
        arguments=tuple(_spelled_arguments(script)),
        notes=(*model_warnings(args, refused), *notes),
        missing=missing,
    )


def _entry(script: Script) -> str:
    return script.command.entry.string.rpartition("/")[2].replace(HOLE, "")


def _spelled_arguments(script: Script) -> Iterable[str]:
    before = ""
    for word in script.command.arguments:
        cause = word.unknown
        if word.string.strip(HOLE) or not cause or not (cause.maybe or may_hold_flags(before, cause)):
            yield "".join(f"${piece.unknown.name}" if piece.unknown else piece.text for piece in word.pieces)
        before = word.string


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
    script: Script,
    args: Arguments,
    vocab: int | None,
    presets: Callable[[], Iterable[Model]],
    notes: list[str],
) -> Model:
    vocab = vocab or read_vocab(args)
    shape = read_model(args, Path(script.origin).stem, vocab or 1)
    if _OTHER_ENTRY.fullmatch(_entry(script)):
        raise InputError(
            f"{args.origin}: {_entry(script)} trains a kind of model that is not read from flags."
        )
    if vocab:
        return shape
    twins = [preset for preset in presets() if _widths(preset) == _widths(shape)]
    # Llama 2 and 3, say, share a shape; a script nearly always names its model in some path.
    text = re.sub(r"[-_]", "", Path(script.origin).name + script.code).lower()
    twins = [twin for twin in twins if _series(twin) in text] or twins
    if len({twin.vocab for twin in twins}) != 1:
        raise InputError(
            f"{args.origin}: --vocab-size is not given, and the tokenizer's files are not read. "
            "Or give only the size, with --vocab-size N."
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
