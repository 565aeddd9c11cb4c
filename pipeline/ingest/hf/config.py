"""Reads a Hugging Face config.json into a `Model`, without transformers, weights or the model's code."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.ingest.hf.families import FAMILIES
from pipeline.ingest.hf.family import Family
from pipeline.ingest.hf.keys import Config
from pipeline.ingest.hf.rules import Rule
from pipeline.ingest.hf.unread import key_warnings, lacked_features, unread_keys
from pipeline.ingest.hf.vision import VISION_FAMILIES, VisionFamily
from pipeline.ingest.text import read_json
from pipeline.spec.errors import InputError
from pipeline.spec.model import Model

CONFIG_NAME = "config.json"
_KNOWN = (*FAMILIES, *VISION_FAMILIES)


def _head_dim(config: Config) -> int:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if config.find("head_dim")[1] is None and hidden % heads:
        raise InputError(f"{heads} attention heads do not divide the hidden size, {hidden}. Give head_dim.")
    return config.size("head_dim", hidden // heads)


_LLAMA_FIELDS: dict[str, Rule | bool] = {
    "layers": lambda config: config.layers,
    "hidden": lambda config: config.size("hidden_size"),
    "heads": lambda config: config.size("num_attention_heads"),
    "kv_heads": lambda config: config.size("num_key_value_heads", config.size("num_attention_heads")),
    "head_dim": _head_dim,
    "ffn_hidden": lambda config: config.size("intermediate_size"),
    "gated_mlp": True,
    "vocab": lambda config: config.size("vocab_size"),
    "tied_embeddings": lambda config: config.flag("tie_word_embeddings"),
    "max_positions": lambda config: config.size("max_position_embeddings", 0),
    "hidden_dropout": lambda config: config.number("hidden_dropout") > 0,
    "attention_dropout": lambda config: config.number("attention_dropout") > 0,
}


def read_config(path: Path, name: str | None = None) -> Model:
    """`path` is the file or its folder. The model is named after the folder, or after a renamed file."""
    file = path / CONFIG_NAME if path.is_dir() else path
    if path.is_dir() and not file.exists():
        raise InputError(f"{path} holds no {CONFIG_NAME}. Give the model's folder, or the file itself.")
    values = read_json(file)
    # Not `resolve`: in the Hub's cache the file is a link to a blob that is named by its hash.
    own_name = file.absolute().parent.resolve().name if file.name.lower() == CONFIG_NAME else file.stem
    try:
        return model_from_config(values, name or own_name or "model")
    except InputError as error:
        raise InputError(f"{name or file}: {error}") from None


def model_from_config(values: Mapping[str, Any], name: str) -> Model:
    """No key is dropped in silence: the model names those that are neither modelled nor harmless."""
    kind, whole = _family_name(values, _KNOWN), Config(values, {})
    if kind in FAMILIES:
        if values.get("vision_config"):
            raise InputError(
                f"The config has a vision_config, but the family {kind} is known without a tower."
            )
        family = FAMILIES[kind]
        fields = _text_fields(family, whole.with_defaults(family.defaults))
    else:
        family, fields = _multimodal_fields(VISION_FAMILIES[kind], whole)
    model = Model(name, family=kind, **fields)
    text = values.get("text_config")
    # Some multimodal configs repeat the text model's keys at the top.
    unread = [
        (path, value)
        for path, value in unread_keys(values, whole.read)
        if not (kind in VISION_FAMILIES and isinstance(text, dict) and path in text)
    ]
    return replace(model, warnings=key_warnings(unread, model, family.harmless, family.implied))


def _multimodal_fields(multimodal: VisionFamily, whole: Config) -> tuple[Family, dict[str, Any]]:
    nested = whole.values.get("text_config") is not None
    text = whole.section("text_config", {}) if nested else whole
    family = FAMILIES[
        multimodal.text or _family_name({"model_type": "llama", **text.values}, tuple(FAMILIES))
    ]
    fields = _text_fields(
        family, text.with_defaults({**family.defaults, **(family.nested_defaults if nested else {})})
    )
    stated = text.flag("tie_word_embeddings", multimodal.tied)
    fields["tied_embeddings"] = whole.flag("tie_word_embeddings", stated)
    if whole.values.get("vision_config") is not None or not multimodal.optional:
        fields["vision"] = multimodal.read(whole)
    return family.knowing(*multimodal.harmless), fields


def _text_fields(family: Family, config: Config) -> dict[str, Any]:
    for key, what in family.refused.items():
        config.refuse(key, what)
    joint = family.joint(config)
    rules = {**_LLAMA_FIELDS, **family.fields, **joint}
    if "experts" not in rules and config.size("num_experts", 0) > 1:
        raise InputError(
            f"The config has {config.find('num_experts')[0]}, but its family is known without experts."
        )
    return {field: rule(config) if callable(rule) else rule for field, rule in rules.items()}


def _family_name(values: Mapping[str, Any], known: tuple[str, ...]) -> str:
    """By `model_type`; in a file without one, by the class that it names."""
    stated = values.get("model_type")
    classes = values.get("architectures")
    if not stated and isinstance(classes, list) and classes:
        stated = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", str(classes[0]))
    for name in known:
        if str(stated).lower().replace("_", "") == name.lower().replace("_", ""):
            return name
    lacked = lacked_features(values)
    raise InputError(
        (f"The model_type {stated!r} is not a known family" if stated else "The config has no model_type")
        + ", and an architecture is never guessed. "
        + (f"Beyond a Llama's shape, it asks for: {lacked}. " if lacked else "")
        + "If it is built like a known family, set model_type to that in a copy of it or its text_config; "
        "a warning then names each key that the family lacks. "
        f"Known: {', '.join(sorted(known))}."
    )
