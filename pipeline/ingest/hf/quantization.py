"""Reads how a checkpoint is quantised, from `quantization_config` or ModelOpt's hf_quant_config.json."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import translate
from pathlib import Path
from statistics import fmean

from pipeline.ingest.hf.config import CONFIG_NAME
from pipeline.ingest.hf.keys import Config
from pipeline.ingest.text import read_json
from pipeline.spec.errors import InputError
from pipeline.spec.limits import check_limit
from pipeline.spec.model import Model
from pipeline.spec.quantization import FORMATS, Quantization, in_format

MODELOPT_NAME = "hf_quant_config.json"
MAX_PATTERNS = 2_000
"""Of wildcards and regular expressions. Plain module names are bounded only by the file's size."""
_INSTEAD = "Give --weight-dtype or --bytes-per-param, which are then used in its place."
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
_MODELOPT_WORDS = ("nvfp4", "mxfp4", "int4", "w4a16", "w4a8", "mxfp8", "fp8", "int8")
"""In a quant_algo such as W4A8_NVFP4_FP8, the first of these names the weights."""
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|backbone|transformer)\.)+")
_SYNONYMS = {
    **dict.fromkeys(("feed_forward", "block_sparse_moe", "ffn"), "mlp"),
    **dict.fromkeys(("attn", "self_attention"), "self_attn"),
    **dict.fromkeys(("shared_expert", "shared_mlp"), "shared_experts"),
    "in_proj_qkvz": "in_proj_qkv",
}
_GATED = ("gate_proj", "up_proj", "down_proj")


def read_quantization(config_path: Path, model: Model) -> Quantization | None:
    """`config_path` is a config.json or its folder. None for a checkpoint in 16 bits."""
    file = config_path / CONFIG_NAME if config_path.is_dir() else config_path
    values, beside = read_json(file), file.with_name(MODELOPT_NAME)
    text = values.get("text_config")
    stated = values.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    # A renamed config may lie beside the files of another model.
    if file.name.lower() == CONFIG_NAME and beside.is_file():
        file, stated = beside, {"quant_method": "modelopt", **read_json(beside)}
    if not stated:
        return None
    if isinstance(stated, dict) and "expert_dtype" in values:
        stated = {**stated, "expert_dtype": values["expert_dtype"]}
    try:
        origin = MODELOPT_NAME if file is beside else "its quantization_config"
        return quantization_from_config(stated, model, origin)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def quantization_from_config(values: object, model: Model, origin: str) -> Quantization:
    if not isinstance(values, Mapping):
        raise InputError(f"quantization_config must be an object in braces, not {values!r:.40}. {_INSTEAD}")
    config = Config(values, {}, "quantization_config.")
    if "quantization" in values:
        config = config.section("quantization", {})
    method = str(values.get("quant_method") or ("modelopt" if "quant_algo" in config.values else ""))
    reader = _READERS.get(re.sub(r"[-_](marlin|fp4)$|(?<=modelopt)_fp8$", "", method.strip().lower()))
    if reader is None:
        raise InputError(f"The quant_method {method[:40]!r} is not one of {', '.join(_READERS)}. {_INSTEAD}")
    excluded = [name for key in _EXCLUSION_KEYS for name in _names(config, key)]
    found = reader(config)
    if values.get("expert_dtype") == "fp4" and found.dtype == "fp8":
        found = replace(found, expert_dtype="mxfp4")  # DeepSeek-V4.
    # MXFP4 checkpoints name no dense MLP or shared expert to leave out, but quantise only the routed experts.
    only = ("routed_experts",) if method.lower() == "mxfp4" and model.experts else None
    is_excluded = _matcher(excluded)
    is_target = _targets(config)
    by_matrix = defaultdict(list)
    for matrix, name in _modules(model):
        by_matrix[matrix].append(is_target(name) and not is_excluded(name))
    shares = [(matrix, fmean(flags)) for matrix, flags in by_matrix.items() if not only or matrix in only]
    return replace(found, shares=tuple(share for share in shares if share[1]), origin=origin)


def _fp8(config: Config) -> Quantization:
    return replace(in_format("fp8"), matmul_dtype="fp8-block" if config.items("weight_block_size") else "fp8")


def _integer(bits: int) -> str:
    if bits not in (4, 8):
        raise InputError(f"Weights of {bits} bits are not modelled; those of 4 and 8 are. {_INSTEAD}")
    return f"int{bits}"


def _group_size(config: Config, otherwise: int = 0) -> int:
    """-1 is one scale for a whole row, which weighs next to nothing."""
    by_row = config.find("group_size")[1] == -1
    return FORMATS["int8"].group if by_row else config.size("group_size", otherwise)


def _awq_or_gptq(config: Config) -> Quantization:
    bits = config.size("bits", config.size("w_bit", 4))
    return in_format(_integer(bits), _group_size(config, 128), 16 + bits, weight_only=True)


def _bitsandbytes(config: Config) -> Quantization:
    if config.flag("load_in_8bit"):
        return in_format("int8", weight_only=True)
    return in_format("int4", 64, 8 if config.flag("bnb_4bit_use_double_quant") else 32)


def _modelopt(config: Config) -> Quantization:
    key, algorithm = config.find("quant_algo")
    words = str(algorithm).lower().split("_")
    dtype = next((word if word in FORMATS else "int4" for word in _MODELOPT_WORDS if word in words), None)
    if dtype is None:
        raise InputError(f"{key} is {algorithm!r:.40}, which is not modelled. {_INSTEAD}")
    group = _group_size(config) if FORMATS[dtype].bits == 4 else 0
    found = in_format(dtype, group, weight_only="w4a16" in words)
    if "w4a8" in words:
        found = replace(found, matmul_dtype="fp8")
    return replace(found, kv_dtype=_kv_dtype(config))


def _compressed_tensors(config: Config) -> Quantization:
    groups = config.section("config_groups", {})
    found = {_scheme(groups.section(name, {})) for name in groups.values}
    if len(found) != 1:
        raise InputError(f"config_groups holds {len(found)} formats, and one is modelled. {_INSTEAD}")
    return replace(found.pop(), kv_dtype=_kv_dtype(config))


def _scheme(group: Config) -> Quantization:
    weights, weight_only = group.section("weights", {}), not group.values.get("input_activations")
    bits, size = weights.size("num_bits"), _group_size(weights)
    if str(weights.values.get("type")).lower() != "float":
        scale_bits = 16 + bits * (not weights.flag("symmetric", True))
        return in_format(_integer(bits), size or FORMATS["int8"].group, scale_bits, weight_only)
    dtype = {8: "mxfp8" if size == 32 else "fp8", 4: "mxfp4" if size == 32 else "nvfp4"}.get(bits)
    if dtype is None:
        raise InputError(f"Floating-point weights of {bits} bits are not modelled. {_INSTEAD}")
    return in_format(dtype, weight_only=weight_only)


def _kv_dtype(config: Config) -> str | None:
    stated = config.values.get("kv_cache_quant_algo") or config.values.get("kv_cache_scheme")
    if isinstance(stated, dict):
        stated = {8: "fp8" if stated.get("type") == "float" else "int8", 4: "nvfp4"}.get(
            Config(stated, {}, "kv_cache_scheme.").size("num_bits", 8)
        )
    return name if (name := str(stated).lower()) in ("fp8", "int8", "nvfp4") else None


_READERS: dict[str, Callable[[Config], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": lambda _: in_format("mxfp8"),
    "mxfp4": lambda _: in_format("mxfp4"),
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq_or_gptq,
    "gptq": _awq_or_gptq,
    "bitsandbytes": _bitsandbytes,
}


def _names(config: Config, key: str) -> list[str]:
    names = config.items(key)
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise InputError(f"{config.find(key)[0]} must list module names in quotes, not {wrong[0]!r:.40}.")
    return list(names)


def _targets(config: Config) -> Callable[[str], bool]:
    """A scheme names the class `Linear`, or else the modules that it is for."""
    if not config.values.get("config_groups"):
        return lambda _: True
    groups = config.section("config_groups", {})
    names = [name for group in groups.values for name in _names(groups.section(group, {}), "targets")]
    return _matcher(names) if names and "Linear" not in names else lambda _: True


def _modules(model: Model) -> Iterator[tuple[str, str]]:
    """Each weight matrix, as our name for its kind and the name of its module in transformers.

    Embeddings, routers and the head are left out: no format quantises them unless it is asked to.
    """
    inputs = ("q_b_proj", "kv_b_proj") if model.mla else ("q_proj", "k_proj", "v_proj")
    for index, layer in enumerate(model.stack):
        names: list[tuple[str, str, Sequence[str]]] = []
        if layer.attends:
            names += [("attention", "self_attn", inputs), ("attention_output", "self_attn", ["o_proj"])]
        elif layer.mixer != "none":
            names += [
                ("recurrent", "linear_attn", ["in_proj_qkv" if model.delta_net else "in_proj", "out_proj"])
            ]
        if layer.feed_forward == "mlp" or (layer.moe and model.experts and model.experts.shortcut):
            names += [("mlp", "mlp", _GATED)]
        if layer.moe:
            names += [("routed_experts", "mlp.experts.0", _GATED)]
            names += [("shared_experts", "mlp.shared_experts", _GATED)]
        for matrix, module, leaves in names:
            module = re.sub(r"^\w+", "mixer", module) if model.one_part_layers else module
            yield from ((matrix, f"layers.{index}.{module}.{leaf}") for leaf in leaves)


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a list names a module: by some of its dotted parts, by wildcards, or as `re:EXPRESSION`."""
    expressions = [_expression(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
    names = {_spelt(pattern) for pattern in patterns if not pattern.startswith("re:")}
    wild = [name for name in names if "*" in name]
    check_limit("A list of modules", len(wild) + len(expressions), MAX_PATTERNS, "patterns")
    # A wildcard that names a module names all that it holds.
    wildcards = re.compile("|".join(translate(each) for name in wild for each in (name, f"{name}.*")) or "$^")

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return (
            not names.isdisjoint(runs)
            or bool(wildcards.match(name))
            or any(each.match(full) for each in expressions for full in _full_names(name))
        )

    return matches


def _spelt(pattern: str) -> str:
    """As `_modules` spells it."""
    parts = _WRAPPERS.sub("", pattern.strip().removesuffix(".weight")).split(".")
    return ".".join(re.sub(r"\w+", lambda word: _SYNONYMS.get(word[0], word[0]), part) for part in parts)


def _full_names(name: str) -> Iterator[str]:
    others = (name.replace(ours, theirs) for theirs, ours in _SYNONYMS.items() if ours in name)
    for each in (name, *others):
        yield from (
            f"{wrapper}.{each}" for wrapper in ("model", "language_model.model", "model.language_model")
        )


def _expression(text: str) -> re.Pattern[str]:
    # Repeats inside repeats, or many in a row, can take a match for ever.
    if len(text) > 500 or re.search(r"\)[*+{]", text) or len(re.findall(r"(?<!\\)[*+{]", text)) > 4:
        raise InputError(f"The module pattern {text[:60]!r} is too intricate to match. {_INSTEAD}")
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(f"The module pattern {text[:60]!r} is no regular expression: {error}.") from None
