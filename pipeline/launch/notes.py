"""What the reading of a script had to assume, and what of it a price leaves out."""

import re
from contextlib import suppress

from pipeline.ingest.megatron.arguments import Arguments, flag_of
from pipeline.ingest.megatron.options import unpriced_values
from pipeline.ingest.megatron.unmodelled import unknown_flags_warning, unpriced_flags
from pipeline.launch.dialects import is_slime
from pipeline.launch.script import Script
from pipeline.launch.shell.text import HOLE, Piece, Unknown
from pipeline.spec.errors import InputError

_COUNTS = re.compile(r"_size$|_layers$|^seq_length$|^num_(attention_heads|query_groups|experts)$")
_MOST_LISTED = 5


def script_notes(script: Script) -> list[str]:
    """What was assumed about the world outside the script, and the flags that are unknown."""
    unknown = unknown_flags_warning(o.name for o in script.command.options if o.name and HOLE not in o.name)
    notes = [unknown] if unknown else []
    if read := {str(file.path): file.line for file in script.sourced if file.path}:
        listed = ", ".join(f"{path} (line {line})" for path, line in list(read.items())[:_MOST_LISTED])
        notes.append(f"Read with the script, which sources it: {listed}.")
    if loose := _loose_unknowns(script)[:_MOST_LISTED]:
        listed = "; ".join(f"{_called(cause)} (line {cause.line}) {cause.reason}" for cause in loose)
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


def pricing_notes(script: Script, args: Arguments) -> list[str]:
    """Where the job that is priced is not quite the script's."""
    notes = []
    for size in script.command.sizes:
        if size.quantity == "nodes" and size.number and size.value.string != str(size.number):
            written = f"{size.option.flag.string} {size.value.string}"
            notes.append(
                f"{written} is taken for its largest size, {size.number} nodes; --nodes gives another."
            )
    if is_slime(script):
        notes.append(
            "Warning: of this slime job, only the actor's training step is priced, with no rollout engine "
            "beside it. Each sample is taken to be as long as --max-tokens-per-gpu allows, or as --seq-len."
        )
    unpriced = [flag_of(name) for name in unpriced_flags(args)]
    with suppress(InputError):  # The plan's reader says what is wrong.
        unpriced += unpriced_values(args)
    if unpriced:
        notes.append(f"The script is priced as if it did not pass {', '.join(unpriced)}.")
    if (
        args.has("overlap_grad_reduce")
        and args.has("use_distributed_optimizer")
        and not args.has("overlap_param_gather")
    ):
        notes.append("The script overlaps its gradients, and is priced as if it overlapped its weights too.")
    if args.has("interleave_sliding_window"):
        notes.append("MindSpeed applies --interleave-sliding-window as a mask, so it may save less time.")
    if args.has("enable_dsa_indexer") and not args.has("use_sparse_flash_attn"):
        notes.append("Warning: sparse attention is priced, but without --use-sparse-flash-attn it is a mask.")
    return notes


def other_unknowns(script: Script, message: str) -> str:
    """A sentence on the variables that matter and that `message` does not name."""
    names = [piece.unknown.name for piece in _pieces_that_matter(script) if piece.unknown]
    others = [f"${name}" for name in dict.fromkeys(names) if name and f"--set {name}=" not in message]
    return f" Also unknown: {', '.join(others)}." if others else ""


def hiding_place(script: Script) -> str:
    """A sentence on where a flag that seems to be missing may be."""
    loose = _loose_unknowns(script)
    if not loose:
        return ""
    unread = [f" {file.written} {file.problem}." for file in script.sourced if not file.path]
    cause = script.explain("That", loose[0]) + "".join(unread[-1:])
    return f" It may be in a group of flags that is unknown. {cause}"


def may_hold_flags(before: str, cause: Unknown) -> bool:
    """Whether an unknown word after the word `before` could be a whole group of flags."""
    return not before.startswith("--") or bool(re.search("ARG|OPT|FLAG", cause.name.upper()))


def _pieces_that_matter(script: Script) -> list[Piece]:
    """Those of the numbers that describe the model, the batch, the plan and the cluster."""
    options = [option for option in script.command.options if _COUNTS.search(option.name)]
    values = [*(size.value for size in script.command.sizes), *(o.values[0] for o in options if o.values)]
    return [piece for value in values for piece in value.pieces]


def _called(cause: Unknown) -> str:
    return f"${cause.name}" if cause.name else "a word that"


def _loose_unknowns(script: Script) -> list[Unknown]:
    words = script.command.arguments
    causes = [
        word.unknown
        for before, word in zip((script.command.entry, *words), words, strict=False)
        if word.unknown and word.string.strip(HOLE) == "" and not word.unknown.maybe
        if may_hold_flags(before.string, word.unknown)
    ]
    return list({cause.name: cause for cause in causes}.values())
