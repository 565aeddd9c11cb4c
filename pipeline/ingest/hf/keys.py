"""The keys of a config.json, each under all the names that families give it."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pipeline.spec.checks import check_size, unquoted
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_BLOCKS, check_limit

T = TypeVar("T")

OTHER_NAMES = {
    "num_hidden_layers": ("n_layer", "num_layers", "depth", "vt_num_hidden_layers"),
    "hidden_size": ("n_embd", "n_embed", "vt_hidden_size"),
    "num_attention_heads": ("n_head", "num_heads", "vt_num_attention_heads"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("ffn_dim", "ffn_hidden_size", "n_inner", "vt_intermediate_size"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "seq_length", "model_max_length"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("experts_per_token",),
    "num_nextn_predict_layers": ("num_mtp_layers", "mtp_num_hidden_layers"),
    "layers_block_type": ("layer_types",),
    "mamba_num_heads": ("mamba_n_heads",),
    "mamba_head_dim": ("mamba_d_head",),
    "ssm_state_size": ("mamba_d_state",),
    "n_groups": ("mamba_n_groups",),
    "conv_kernel": ("mamba_d_conv",),
    "chunk_size": ("mamba_chunk_size",),
    "use_conv_bias": ("mamba_conv_bias",),
    "num_kv_heads": ("n_head_kv",),
    "num_channels": ("in_channels", "in_chans"),
    "pos_emb_height": ("init_pos_emb_height",),
    "pos_emb_width": ("init_pos_emb_width",),
    "hidden_dropout": ("resid_pdrop", "residual_dropout", "dropout"),
    "attention_dropout": ("attn_pdrop",),
}


class Config:
    """One level of a config. An absent key takes its family's default; a null one means that it is off."""

    def __init__(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any],
        place: str = "",
        read: set[str] | None = None,
    ) -> None:
        self.values, self.defaults, self.place = values, defaults, place
        self.read = set() if read is None else read
        """The paths of the keys that were asked for, at any level. A table that was entered ends in a dot."""

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config(self.values, defaults, self.place, self.read)

    def find(self, key: str) -> tuple[str, Any]:
        """The key as the file spells it, and its value."""
        present = [name for name in (key, *OTHER_NAMES.get(key, ())) if name in self.values]
        self.read.update(self.place + name for name in present)
        if not present:
            return self.place + key, self.defaults.get(key)
        name = next((name for name in present if self.values[name] is not None), present[0])
        return self.place + name, unquoted(self.values[name])

    def size(self, key: str, otherwise: int | None = None) -> int:
        """A positive size. It may be 0 only where `otherwise` is."""
        name, value = self.find(key)
        if value is None:
            if otherwise is None:
                raise InputError(f"The key {name} is missing. Is the file complete?")
            return otherwise
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        check_size(name, value, least=0 if otherwise == 0 else 1)
        return int(value)

    @property
    def layers(self) -> int:
        layers = self.size("num_hidden_layers")
        check_limit("The model", layers, MAX_BLOCKS, "layers")
        return layers

    def flag(self, key: str, otherwise: bool = False) -> bool:
        name, value = self.find(key)
        if value not in (None, True, False):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return otherwise if value is None else bool(value)

    def number(self, key: str) -> float:
        name, value = self.find(key)
        if value is not None and not (isinstance(value, int | float) and 0 <= value < 1e9):
            raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
        return float(value or 0)

    def items(self, key: str) -> tuple[Any, ...]:
        name, value = self.find(key)
        if not isinstance(value, list | tuple | None):
            raise InputError(f"{name} must be a list, not {value!r}.")
        return tuple(value or ())

    def choices(self, key: str, meanings: Mapping[Any, T]) -> tuple[T, ...]:
        """What each entry of a list, or each letter of a string, means."""
        name, value = self.find(key)
        entries = tuple(value) if isinstance(value, str) else self.items(key)
        for entry in entries:
            if not isinstance(entry, str | int) or entry not in meanings:
                modelled = ", ".join(map(str, meanings))
                raise InputError(
                    f"{name} holds {entry!r}. For this family, only these are modelled: {modelled}."
                )
        return tuple(meanings[entry] for entry in entries)

    def section(self, key: str, defaults: Mapping[str, Any], required: bool = True) -> "Config":
        name, value = self.find(key)
        if not isinstance(value, dict) and (required or value is not None):
            raise InputError(f"The key {name} is missing, or is not an object in braces.")
        self.read.add(f"{name}.")
        return Config(value or {}, defaults, f"{name}.", self.read)

    def refuse(self, key: str, what: str) -> None:
        """Stop at a switch that changes the architecture in a way that `Model` cannot describe."""
        if self.flag(key):
            raise InputError(f"{self.find(key)[0]} is set, and Stagewise does not model {what}.")
