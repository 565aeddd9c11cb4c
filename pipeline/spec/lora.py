"""Which matrices LoRA adapts, under the names that each framework has for them."""

import re

from pipeline.spec.errors import InputError, did_you_mean

ALL_LINEAR = "all-linear"
MATRICES = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
"""Megatron's matrices, and those of transformers that each one joins."""
_ALIASES = {
    "linear_qkv": ("qkv", "wqkv", "qkv_proj", "query_key_value", "linear_q_proj", "linear_q_up_proj",
                   "linear_q_down_proj", "linear_kv_up_proj", "linear_kv_down_proj"),
    "linear_proj": ("proj", "wo", "dense"),
    "linear_fc1": ("fc1", "w13", "gate_up_proj", "dense_h_to_4h"),
    "linear_fc2": ("fc2", "w2", "dense_4h_to_h"),
}  # fmt: skip
_EVERY = tuple(name for names in MATRICES.values() for name in names)
_MEANS = {
    **{alias: MATRICES[name] for name, aliases in _ALIASES.items() for alias in (name, *aliases)},
    **{name: (name,) for name in _EVERY},
    **dict.fromkeys(("all_linear", "all"), _EVERY),
}


def adapted_projections(targets: str) -> tuple[str, ...]:
    """As transformers names them, from 'qkv', 'all-linear' or a list in any framework's names."""
    words = re.split(r"[\s,+;]+", targets.lower().replace("-", "_").strip(" ,"))
    for word in words:
        if word not in _MEANS:
            raise InputError(
                f"Unknown --lora-targets {word[:40]!r}.{did_you_mean(word, _MEANS)} Use qkv, {ALL_LINEAR}, "
                f"or a list of {', '.join(MATRICES)} or of {', '.join(_EVERY)}."
            )
    return tuple(name for name in _EVERY if any(name in _MEANS[word] for word in words))


def adapted_matrices(targets: str) -> tuple[str, ...]:
    """As Megatron names them. It cannot adapt part of a joined matrix."""
    projections = set(adapted_projections(targets))
    return tuple(name for name, parts in MATRICES.items() if projections.intersection(parts))


def megatron_names(targets: str) -> tuple[str, ...]:
    """For an export. Names that are Megatron's already stay as they are, those of latent attention too."""
    words = tuple(re.findall(r"[\w-]+", targets))
    return words if all(word.startswith("linear_") for word in words) else adapted_matrices(targets)
