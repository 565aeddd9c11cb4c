"""Reads the argument dump at the start of a Megatron log, also where a launcher has cut its lines."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from pipeline.ingest.megatron.arguments import Arguments
from pipeline.ingest.megatron.unmodelled import flags

# A name of 47 characters or more leaves room for one dot, or for none.
_ARGUMENT = re.compile(r"(?:^|\s)([a-z]\w*+)(?: \.++ |(?<=\w{47})\s\s)[ \t]*+([^\n]*)", re.MULTILINE)
_WHOLE = re.compile(r" *[a-zA-Z]\w*+ \.++ +\S.*")
_BEGINNING = re.compile(r" *(?:[a-z]\w*+(?: \.*+ ?)?)?")
_NO_VALUE = re.compile(r"(?:^|\s)([a-z]\w*+) \.{2,}+(?! )", re.MULTILINE)
_REST_OF_VALUE = re.compile(r"(?!--)[\w.,|*()+\[\]-]{1,200}")
_NUMBER = re.compile(r"[\d.e-]+")
_WORD_VALUE = re.compile(r"(?:True|False|None)(?![a-z_])")
_PREFIX = re.compile(r"^(.{0,300}?)  [a-z]\w*+ \.{2,}+ ", re.MULTILINE)

_COMES_WITH = {
    "swiglu": ("ffn_hidden_size",),
    "rotary_percent": (
        *("kv_channels", "swiglu", "bf16", "add_bias_linear", "untie_embeddings_and_output_weights"),
        *("tensor_model_parallel_size", "pipeline_model_parallel_size", "sequence_parallel"),
        *("recompute_granularity", "use_distributed_optimizer"),
    ),
    "num_query_groups": ("group_query_attention",),
    "moe_router_load_balancing_type": ("num_experts", "moe_router_topk", "expert_model_parallel_size"),
}
"""Every version that dumps the one also dumps the others, so a default is never right for those."""
_COUNTS_AND_SWITCHES = re.compile(
    r"_size$|^num_|_layers$|^use_|^(swiglu|bf16|fp16|kv_channels|normalization)$"
)


def parse_dump(text: str) -> dict[str, str]:
    """Each value as printed. One that was lost is empty."""
    text = "\n".join(_rejoined(text))
    values = dict.fromkeys(_NO_VALUE.findall(text), "")
    # Where another rank's line repeats a name, the dump's own came first.
    for name, value in reversed(_ARGUMENT.findall(text)):
        word = _WORD_VALUE.match(value)
        values[name] = word[0] if word else value.strip()
    return values


def _rejoined(text: str) -> Iterator[str]:
    """srun and mpirun pass output on in pieces, and put the rank's prefix in front of each piece."""
    prefix = _prefix(text)
    last = ""
    for line in text.splitlines():
        start = prefix.match(line)
        if not start:
            yield line
            continue
        piece = line[start.end() :].rstrip()
        if joined := _joined(last, piece, is_labelled=start.end() > 0):
            last = joined
        elif _ARGUMENT.match(piece.lstrip()) or not _BEGINNING.fullmatch(last) or "." not in last:
            yield last
            last = piece
        else:
            yield piece  # Another rank's line, between the two pieces.
    yield last


def _joined(first: str, second: str, is_labelled: bool) -> str | None:
    if second.startswith("  ") and _ARGUMENT.match(second.lstrip()):
        return None
    if first.strip() and _BEGINNING.fullmatch(first):
        in_dots = first.endswith(".")
        is_plausible = not in_dots or second.startswith(".") or _REST_OF_VALUE.fullmatch(second.strip())
        # A space at the cut may have been lost.
        joins = (first + second, f"{first} {second}")
        return next(filter(_WHOLE.fullmatch, joins), None) if is_plausible else None
    # Without a prefix, a lone word may as well be another rank's.
    if not (is_labelled and _WHOLE.fullmatch(first) and _REST_OF_VALUE.fullmatch(second)):
        return None
    begun = first.rpartition(" ")[2]
    is_rest = _NUMBER.fullmatch(begun + second) if _NUMBER.fullmatch(begun) else not _WORD_VALUE.match(begun)
    return first + second if is_rest else None


def _prefix(text: str) -> re.Pattern[str]:
    """What the dump's own lines start with. Only where that holds a time may its digits vary."""
    found = Counter(_PREFIX.findall(text))
    usual, lines = found.most_common(1)[0] if found else ("", 0)
    if 2 * lines >= found.total():
        return re.compile(re.escape(usual))
    return re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", usual))))


def dump_arguments(values: Mapping[str, str], origin: str) -> Arguments:
    """A value that the price needs and the dump has lost is unknown, and never taken for the default."""
    lost = [n for n, value in values.items() if not value and _COUNTS_AND_SWITCHES.search(n)]
    lost += [
        n for witness, names in _COMES_WITH.items() if witness in values for n in names if not values.get(n)
    ]
    unknown = {
        name: f"{origin}: the argument dump has lost the value of {name}, as when a launcher cuts a line. "
        "Mend that line, or give the output of rank 0 alone."
        for name in lost
        if name in flags().modelled
    }
    # The dump is printed after the checkpoint's arguments have been applied.
    stated = {name: value for name, value in values.items() if value and name != "use_checkpoint_args"}
    return Arguments(stated, origin, unknown=unknown)


def framework_of_dump(args: Arguments) -> str:
    if args.is_on("deepspeed"):
        return "megatron-deepspeed"
    if any(name in args.values for name in ("use_mc2", "use_ascend_mc2", "use_fused_rotary_pos_emb")):
        return "mindspeed"
    # Core was first switched on by one flag, then off by another. Both went with the old code.
    if "use_legacy_models" in args.values:
        is_core = not args.is_on("use_legacy_models")
    else:
        later = ("deprecated_use_mcore_models", "expert_tensor_parallel_size", "attention_backend")
        is_core = args.is_on("use_mcore_models") or any(name in args.values for name in later)
    return "megatron-core" if is_core else "megatron-legacy"
